"""Parsing of the CSV that commands print."""

import csv
import io


def parse_csv(text):
    """Return each row as a dict, keyed by the header."""
    return list(csv.DictReader(io.StringIO(text, newline="")))
