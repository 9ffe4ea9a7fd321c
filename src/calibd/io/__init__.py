"""Readers and writers of spectra, lab and pulse files, and the directory watcher."""
