"""Axes, units, tables of spectra, resampling and THz pulses. Nothing here does I/O."""
