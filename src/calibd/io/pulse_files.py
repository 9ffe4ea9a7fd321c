"""Files of THz pulses: one pulse as text, an index of such files, and dotTHz."""

import math
import re
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from calibd.arrays import Floats
from calibd.errors import InputError, prefix_errors
from calibd.io.cells import read_cells
from calibd.io.columns import ColumnTable, parse_columns, read_numeric_columns
from calibd.io.files import check_file_size, guard_extra
from calibd.spectra.names import is_id_name
from calibd.spectra.numbers import parse_number
from calibd.spectra.optics.recipes import build_pulse_table
from calibd.spectra.pulse import Measurement, Pulse
from calibd.spectra.table import Spectra

DOTTHZ_SUFFIX = ".thz"
_TIME_UNIT = re.compile(r"(?:time|delay|\bt\b)[\w ]*?[/(\[_ ]\s*(fs|ps|ns|s)\b", re.IGNORECASE)
_THICKNESS_UNIT = re.compile(r"[(\[_ ](mm|cm|um|µm|μm)\b")
_MM_PER_UNIT = {"mm": 1.0, "cm": 10.0, "um": 1e-3, "µm": 1e-3, "μm": 1e-3}


def read_pulse(path: str | Path, *, reference: bool = False) -> Pulse:
    """Read a pulse from text columns of time and field, or from a dotTHz file.

    The text header may state the time unit. Otherwise it is ps, or s if the times are that small.
    Of a dotTHz file, the first measurement is read: its sample pulse, or with `reference` its
    reference pulse.
    """
    if Path(path).suffix.lower() == DOTTHZ_SUFFIX:
        measurement = next(iter(read_dotthz(path).values()))
        return measurement.reference if reference else measurement.sample
    titles, values = read_numeric_columns(path)
    unit = _TIME_UNIT.search("\n".join(reversed(titles)))
    return _build_pulse(values, str(path), unit[1].lower() if unit else "")


def is_pulse_index(path: str | Path) -> bool:
    """Return whether the file is a table with columns `file`, and `reference` or `thickness_mm`."""
    try:
        table = parse_columns(read_cells(path), "file")
    except InputError:
        return False
    has_channels = sum(name[:1].isdigit() for name in table.names) > 2
    file, reference, thickness = map(table.find_column, ("file", "reference", "thickness_mm"))
    return bool(file and (reference or thickness)) and not has_channels


def read_pulse_index(path: str | Path) -> Spectra:
    """Read the pulses that an index lists by relative path, with the index's other columns.

    The ids come from an id column, or else from the file names.
    """
    table = parse_columns(read_cells(path), "file")
    if not table.rows:
        raise InputError(f"{path}: the index names no pulse; add a row for each")
    read_cached = cache(read_pulse)

    def read_column(column: str) -> list[Pulse]:
        pulses = []
        for line, name in zip(table.line_numbers, table.get_text(column), strict=True):
            file = Path(path).parent / name.replace("\\", "/")
            if not file.is_file():
                raise InputError(
                    f"{path}, line {line}: no {column} {name!r}; give a path relative to the index"
                )
            pulses.append(read_cached(file, reference=column == "reference"))
        return pulses

    pulses = read_column("file"), read_column("reference")
    measurements = list(map(Measurement, *pulses, _parse_thicknesses(table), strict=True))
    columns = {name: table.get_normalized(name) for name in table.names}
    return build_pulse_table(_get_sample_ids(table), measurements, columns, str(Path(path)))


def read_dotthz(path: str | Path) -> dict[str, Measurement]:
    """Read the measurements of a dotTHz file, by name.

    Besides a pellet's "Sample" and its blank's "Reference", a file may hold the empty beam as
    "Baseline". That is then the reference, since n and α are measured relative to air.
    """
    path = Path(path)
    if sys.version_info >= (3, 15) and find_spec("pydotthz") is None:
        raise InputError(
            f"{path}: reading dotTHz files needs h5py, which has no build for Python 3.15; "
            "install 'calibd[thz]' on Python 3.14, or export the pulses as text"
        )
    check_file_size(path)
    with guard_extra("thz", path, "a dotTHz file"):
        from pydotthz import DotthzFile

        with DotthzFile(path) as file:
            measurements = {
                str(name): _read_measurement(group, f"{path}, {name}")
                for name, group in file.items()
            }
    if not measurements:
        raise InputError(f"{path}: the file holds no measurement")
    return measurements


def _build_pulse(values: Floats, location: str, time_unit: str = "") -> Pulse:
    """Build a pulse from two columns or two rows of `values`, after an optional row counter."""
    if values.ndim != 2 or min(values.shape) < 2:
        raise InputError(f"{location}: expected two columns of numbers, the time and the field")
    columns = values.T if len(values) > values.shape[1] else values
    if len(columns) > 2 and (np.diff(columns[0]) == 1).all():
        steps = np.diff(columns[1])
        if (steps > 0).all() or (steps < 0).all():
            columns = columns[1:]
    with prefix_errors(location):
        return Pulse.from_values(columns[0], np.ascontiguousarray(columns[1]), time_unit)


def _get_sample_ids(table: ColumnTable) -> tuple[str, ...]:
    for name in table.names:
        if name != table.find_column("file") and is_id_name(name):
            return table.get_text(name)
    files = table.get_text("file")
    stems = tuple(Path(name.replace("\\", "/")).stem for name in files)
    return stems if len(set(stems)) == len(set(files)) else files


def _parse_thicknesses(table: ColumnTable) -> list[float | None]:
    if not table.find_column("thickness_mm"):
        return [None] * len(table.rows)
    values = map(parse_number, table.get_normalized("thickness_mm"))
    return [None if math.isnan(value) else value for value in values]


def _read_measurement(group: Any, location: str) -> Measurement:
    names = list(group.datasets)

    def find_dataset(*keywords: str) -> str | None:
        return next((name for key in keywords for name in names if key in name.lower()), None)

    reference = find_dataset("baseline", "ref")
    sample = find_dataset("sample") or next((name for name in names if name != reference), None)
    if sample is None:
        raise InputError(f"{location}: no sample pulse among its data sets ({', '.join(names)})")
    # A file without a reference can still serve as one, or be given one: its sample stands in.
    sample_pulse, reference_pulse = (
        _build_pulse(np.asarray(group.datasets[name]), location)
        for name in (sample, reference or sample)
    )
    return Measurement(sample_pulse, reference_pulse, _get_thickness_mm(group.metadata))


def _get_thickness_mm(metadata: Any) -> float | None:
    """Return the value of the first field named like "Sample Thickness (mm)", in mm."""
    for name in metadata:
        if "thickness" in name.lower() and "ref" not in name.lower():
            unit = _THICKNESS_UNIT.search(name)
            try:
                return float(metadata[name]) * _MM_PER_UNIT[unit[1] if unit else "mm"]
            except TypeError, ValueError:
                return None
    return None
