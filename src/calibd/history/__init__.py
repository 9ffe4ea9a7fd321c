"""Offline use of a stored journal: selecting results, exporting labelled scans, and replay."""
