"""Calibration transfer: from a model and standards to the model of a secondary instrument."""
