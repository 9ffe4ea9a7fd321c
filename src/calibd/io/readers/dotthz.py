"""dotTHz files as spectra. `calibd.io.pulse_files` reads their pulses."""

from pathlib import Path

from calibd.io.pulse_files import read_dotthz
from calibd.io.readers.base import ReadOptions
from calibd.spectra.optics.recipes import build_pulse_table
from calibd.spectra.table import Spectra


def read_dotthz_spectra(path: Path, options: ReadOptions) -> Spectra:
    """Compute a spectrum from each measurement, with its thickness as a column."""
    names, measurements = zip(*read_dotthz(path).items(), strict=True)
    thicknesses = tuple(str(measurement.thickness_mm or "") for measurement in measurements)
    return build_pulse_table(names, measurements, {"thickness_mm": thicknesses}, str(path))
