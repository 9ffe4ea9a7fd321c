"""Typed scans, results, events and commands, and their wire formats."""
