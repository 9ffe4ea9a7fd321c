"""THz time-domain spectroscopy: from pulses to transmission and optical constants."""

from calibd.spectra.optics.analysis import optics
from calibd.spectra.pulse import Measurement

__all__ = ["Measurement", "optics"]
