"""The self-contained demonstrations."""
