"""Bruker OPUS files, read with brukeropus."""

from pathlib import Path

from calibd.errors import InputError
from calibd.io.files import guard_extra
from calibd.io.readers.base import ReadOptions, StatedUnits, build_spectra
from calibd.spectra.table import Spectra

SIGNATURE = rb"\n\n\xfe\xfe"
# The blocks that hold a processed spectrum, by brukeropus key, in order of preference. Of several
# blocks of one type, the latest has the bare key, and earlier ones are "a_2" and so on.
_BLOCK_UNITS = {
    "a": "absorbance",
    "t": "transmittance",
    "r": "reflectance",
    "logr": "absorbance",
    "atr": "absorbance",
    "km": "kubelka_munk",
}
_AXIS_UNITS = {"WN": "cm-1", "MI": "um"}


def read_opus(path: Path, options: ReadOptions) -> Spectra:
    """Read the block `options.block`; by default absorbance, or else another processed spectrum."""
    with guard_extra("opus", path, "an OPUS file"):
        import brukeropus

        file = brukeropus.read_opus(str(path))
        blocks = {key: getattr(file, key) for key in file.all_data_keys}
        labels = {key: f"{key} ({block.label})" for key, block in blocks.items()}
        size = path.stat().st_size
        if not blocks or any(entry["start"] + entry["size"] > size for entry in file.directory.toc):
            raise EOFError("it ends before its last block")
        key = options.block or next((key for key in _BLOCK_UNITS if key in blocks), "")
        if key not in blocks:
            missing = f"block {key!r}" if key else "absorbance, transmittance or reflectance block"
            raise InputError(
                f"{path}: no {missing}; choose one with --block: {', '.join(labels.values())}"
            )
        block = blocks[key]
        note = f"Bruker OPUS, block {labels.pop(key)}"
        if labels:
            note += f"; --block can choose {', '.join(labels.values())}"
        signal_unit = _BLOCK_UNITS.get(key.split("_")[0], "")
        units = StatedUnits(_AXIS_UNITS.get(block.params.dxu, ""), signal_unit)
        return build_spectra(path, block.x, block.y, units, note)
