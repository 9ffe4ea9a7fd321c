"""Galactic (GRAMS) SPC files, read with spc-io."""

from pathlib import Path

import numpy as np

from calibd.io.files import guard_extra
from calibd.io.readers.base import ReadOptions, StatedUnits, build_spectra, concatenate_spectra
from calibd.spectra.table import Spectra

# The keys are the constants of the format's header file, SPC.H.
_AXIS_UNITS = {"XWAVEN": "cm-1", "XRAMANS": "cm-1", "XUMETR": "um", "XNMETR": "nm"}
_SIGNAL_UNITS = {
    "YABSRB": "absorbance",
    "YLOGDR": "absorbance",
    "YKMONK": "kubelka_munk",
    "YTRANS": "transmittance",
    "YREFLEC": "reflectance",
}


def read_spc(path: Path, options: ReadOptions) -> Spectra:
    """Read every spectrum (subfile) of an SPC file."""
    with guard_extra("spc", path, "an SPC file"), path.open("rb") as stream:
        from spc_io.low_level import SpcRaw

        file = SpcRaw.from_bytes_io(stream)
        header = file.main_header
        if not header.ftflgs.TMULTI:
            # A single spectrum is scaled by the main header's exponent; spc-io uses the subfile's.
            file.subs[0].header.subexp = header.fexp
        x_type, y_type = str(header.fxtype), str(header.fytype)
        units = StatedUnits(_AXIS_UNITS.get(x_type, ""), _SIGNAL_UNITS.get(y_type, ""))
        note = f"Galactic SPC: axis type {x_type}, value type {y_type}"
        if header.ftflgs.TXYXYS:
            parts = [build_spectra(path, sub.xarray, sub.yarray, units, note) for sub in file.subs]
            return concatenate_spectra(parts, str(path), number_ids=True)
        uniform = np.linspace(header.ffirst, header.flast, header.fnpts)
        positions = file.xarray if header.ftflgs.TXVALS else uniform
        return build_spectra(path, positions, [sub.yarray for sub in file.subs], units, note)
