"""Thermo OMNIC files (SPA, and SPG groups), read with spectrochempy-omnic."""

from pathlib import Path

from calibd.io.files import guard_extra
from calibd.io.readers.base import ReadOptions, StatedUnits, build_spectra, parse_units
from calibd.spectra.table import Spectra

SIGNATURE = rb"Spectral Data File|Spectral Exte File"


def read_omnic(path: Path, options: ReadOptions) -> Spectra:
    """Read the spectra of an OMNIC file, without its interferograms."""
    suffix = ".spg" if path.suffix.lower() == ".spg" else ".spa"
    with guard_extra("omnic", path, "an OMNIC file"):
        from spectrochempy_omnic import OMNICReader

        # Given a file name in place of bytes, the library would download one that looks like a URL.
        file = OMNICReader(path.read_bytes(), suffix=suffix)
        signal_unit = parse_units(f"{file.title} {file.units}").signal
        units = StatedUnits(parse_units(str(file.x_units)).axis, signal_unit)
        note = f"OMNIC: {file.title} against {file.x_title}"
        return build_spectra(path, file.x, file.data, units, note)
