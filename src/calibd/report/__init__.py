"""Self-contained HTML reports, and the tables that they share with the command line."""
