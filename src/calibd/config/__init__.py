"""The configuration file, as typed settings."""
