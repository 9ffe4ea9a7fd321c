"""The command line. Each command parses its arguments, calls a lower layer and prints."""
