"""Readers of spectra files. `read_spectra` accepts every format in `registry.FILE_FORMATS`."""

from calibd.io.readers.base import ReadOptions
from calibd.io.readers.registry import read_spectra

__all__ = ["ReadOptions", "read_spectra"]
