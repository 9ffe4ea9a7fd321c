"""Offline workflows: fit, classify, transfer, compare, validate and import."""
