"""CSV output of every command, with protection against spreadsheet formula injection."""

import csv
import math
import re
from collections.abc import Iterable, Sequence
from types import SimpleNamespace
from typing import TextIO

import msgspec
import numpy as np

from calibd.spectra.table import Spectra

# A spreadsheet evaluates a cell that starts with one of these characters. Text with apostrophes
# before one is escaped too, so that `unescape_formula` is the exact inverse of `escape_formula`.
_FORMULA = re.compile(r"'*(?:\s*[=+\-@]|[\t\r])")
_SIGNED_NUMBER = re.compile(r"[+-](?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?")
# `writerow` returns the result of `write`, here the formatted line. The default "\r\n" terminator
# makes the writer quote both kinds of line break inside a cell.
_FORMATTER = csv.writer(SimpleNamespace(write=str))


def escape_formula(text: str) -> str:
    """Prefix `text` with an apostrophe if a spreadsheet would evaluate it as a formula."""
    return "'" + text if _FORMULA.match(text) and not _SIGNED_NUMBER.fullmatch(text) else text


def unescape_formula(cell: str) -> str:
    """Invert `escape_formula`."""
    return cell[1:] if cell[:1] == "'" and _FORMULA.match(cell) else cell


def write_csv(stream: TextIO, header: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    """Stream `rows` under `header`. Floats keep every digit; None and NaN become empty cells."""
    stream.write(_format_row(header) + "\n")
    stream.writelines(_format_row(row) + "\n" for row in rows)


def write_spectra_csv(stream: TextIO, spectra: Spectra, *, header: bool = True) -> None:
    """Write one spectrum per row, so that `read_spectra` returns the same table.

    The units go in the header of the id column, which leaves the channel headers numeric.
    """
    if header:
        units = {"axis": spectra.axis.unit, "values": spectra.unit}
        suffix = " / ".join(f"{key}: {unit}" for key, unit in units.items() if unit)
        channels = (repr(position).removesuffix(".0") for position in spectra.axis.values.tolist())
        write_csv(stream, [f"id ({suffix})" if suffix else "id", *spectra.columns, *channels], ())
    for values, *cells in zip(spectra.values, spectra.ids, *spectra.columns.values(), strict=True):
        # msgspec formats floats with round-trip precision several times faster than `repr`.
        numbers = msgspec.json.encode(values.tolist())[1:-1].decode().replace("null", "")
        stream.write(f"{_format_row(cells)},{numbers}\n")


def _format_row(row: Iterable[object]) -> str:
    return _FORMATTER.writerow(map(_convert_cell, row)).removesuffix("\r\n")


def _convert_cell(value: object) -> object:
    if isinstance(value, str):
        return escape_formula(value)
    if isinstance(value, bool | np.bool_):
        return "true" if value else "false"
    if isinstance(value, float | np.floating):
        return float(value) if math.isfinite(value) else None
    return value
