"""JCAMP-DX files, read with jcamp.

That library misreads some compressed (ASDF) forms: a repeat count after an absolute value, and an
absolute value after a difference. The data lines are therefore decompressed here first.

References
----------
McDonald and Wilks, Applied Spectroscopy 42 (1988) 151.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from calibd.errors import InputError
from calibd.io.files import guard_extra, read_text_lines
from calibd.io.readers.base import (
    ReadOptions,
    StatedUnits,
    build_spectra,
    concatenate_spectra,
    parse_units,
)
from calibd.spectra.axis import MAX_CHANNELS
from calibd.spectra.table import Spectra

SIGNATURE = rb"(?i)(?:\xef\xbb\xbf)?\s*(?:\$\$.*\s+)*##\s*(?:TITLE|JCAMP-?DX)\s*="
_TOKEN = re.compile(r"[+-]?[\d.]+(?:[eE][+-]\d+)?|[@%A-Za-s][\d.]*|[^\s,;]")
# The characters that encode the leading digit of an absolute value (-9 to 9), of a difference
# (-9 to 9) and of a repeat count (1 to 9).
_SQZ, _DIF, _DUP = "ihgfedcba@ABCDEFGHI", "rqponmlkj%JKLMNOPQR", " STUVWXYZs"


def read_jcamp(path: Path, options: ReadOptions) -> Spectra:
    """Read the spectrum of every block that has an XYDATA or XYPOINTS table."""
    text = "".join(read_text_lines(path))
    with guard_extra("jcamp", path, "a JCAMP-DX file"):
        import jcamp

        blocks = list(map(jcamp.read, _normalize_blocks(text)))
        parts = [_convert_block(path, block) for block in blocks if len(block["y"])]
    if not parts:
        raise InputError(f"{path}: no XYDATA or XYPOINTS table; export the spectrum as one")
    return concatenate_spectra(parts, str(path), number_ids=True)


def _convert_block(path: Path, block: dict[str, Any]) -> Spectra:
    x_units, y_units = str(block.get("xunits", "?")), str(block.get("yunits", "?"))
    note = f"JCAMP-DX {str(block.get('title'))!r}: {y_units} against {x_units}"
    units = StatedUnits(parse_units(x_units).axis, parse_units(y_units).signal)
    return build_spectra(path, block["x"], block["y"], units, note)


def _normalize_blocks(text: str) -> Iterator[list[str]]:
    """Yield the lines of each block with a data table, in a form that jcamp reads correctly."""
    text = re.sub(r"\$\$[^\r\n]*", "", text)
    for block in re.split(r"(?im)^\s*(?=##\s*TITLE\s*=)", text):
        records = [record.partition("\n") for record in re.split(r"(?m)^\s*##", block)[1:]]
        labels = [re.sub(r"[\s_/-]", "", head.partition("=")[0]).upper() for head, *_ in records]
        if not {"XYDATA", "XYPOINTS"} & set(labels):
            continue
        if "END" not in labels:
            raise EOFError("a block has no ##END")
        lines = []
        for label, (head, _, body) in zip(labels, records, strict=True):
            value = head.partition("=")[2].strip()
            if label == "NPOINTS" and float(value) > MAX_CHANNELS:
                raise ValueError(f"{value} points, and the limit is {MAX_CHANNELS:,}")
            if label == "XYDATA" and "++" in value:
                numbers = (np.format_float_positional(y, trim="-") for y in _decode_table(body))
                lines += ["##XYDATA=(X++(Y..Y))", f"0 {' '.join(numbers)}"]
            elif label in ("XYDATA", "XYPOINTS"):
                lines += [f"##{label}=(XY..XY)", " ".join(re.split(r"[\s,;]+", body.strip()))]
            elif label != "END":
                lines.append(f"##{label}={value.removesuffix('.0') or '?'}")
        yield lines


def _decode_table(table: str) -> list[float]:
    """Decode the Y values of an (X++(Y..Y)) table."""
    values: list[float] = []
    expects_check_value = False
    for line in filter(str.strip, table.splitlines()):
        row, ends_in_difference = _decode_tokens(_TOKEN.findall(line)[1:])
        # After a difference, the next line starts with a copy of the last value (the Y check).
        if expects_check_value and row:
            check_value = row.pop(0)
            if row and not np.isclose(check_value, values[-1]):
                raise ValueError(f"the check value of the line {line[:20]!r} is wrong")
        values += row
        expects_check_value = ends_in_difference
        if len(values) > MAX_CHANNELS:
            raise ValueError(f"more than {MAX_CHANNELS:,} points")
    return values


def _decode_tokens(tokens: list[str]) -> tuple[list[float], bool]:
    """Return the Y values of one line, and whether the last was encoded as a difference."""
    row: list[float] = []
    difference: float | None = None
    for token in tokens:
        code, digits = token[0], token[1:]
        if code in _DUP:
            count = min(int(f"{_DUP.index(code)}{digits}"), MAX_CHANNELS + 1 - len(row))
            row += [row[-1] + (difference or 0) * repeat for repeat in range(1, count)]
        elif code in _DIF:
            difference = float(f"{_DIF.index(code) - 9}{digits}")
            row.append(row[-1] + difference)
        else:
            difference = None
            row.append(float(f"{_SQZ.index(code) - 9}{digits}" if code in _SQZ else token))
    return row, difference is not None
