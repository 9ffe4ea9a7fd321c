"""Importers for regressions and transfer matrices that were fitted outside calibd."""
