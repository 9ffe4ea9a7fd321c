"""Delimited text: detection of the delimiter, splitting into rows, and parsing of numeric rows."""

import csv
import re
from collections import Counter
from collections.abc import Sequence
from itertools import chain, compress, count, filterfalse, repeat

import numpy as np

from calibd.arrays import Floats
from calibd.errors import InputError
from calibd.spectra.numbers import is_number

# In order of preference: a file with semicolons may also have a decimal comma in every number.
_DELIMITERS = "\t;|,"
_SAMPLE_SIZE = 40
_QUOTED_TEXT = re.compile(r'"[^"]*"')
_QUOTED_CELL = re.compile(rf'(?<![^\n {_DELIMITERS}])(?:"[^"]*")+')
_SPACE_DELIMITED_NUMBERS = re.compile(r"\s*[-+.,\deE]*\d(\s+[-+.,\deE]*\d)+\s*")

# The leading cells of a row, and the unsplit remainder of its line (None if there is none). Most of
# a table of spectra is never split into strings: `parse_numeric_lines` reads the remainder.
type RawRow = tuple[list[str], str | None]


def split_rows(source: str, lines: list[str]) -> tuple[list[RawRow], list[int], str]:
    """Split the `lines` of the file `source` into its non-empty rows.

    Returns
    -------
    rows : list of RawRow
    line_numbers : list of int
        The line on which each row starts, from 1.
    delimiter : str
        Declared by Excel's `sep=` line, or detected. Runs of spaces are converted to tabs.
    """
    declaration = re.fullmatch(r'"?sep=(.)"?\s*', lines[0][:16] if lines else "", re.I)
    if declaration:
        lines[0] = "\n"
    delimiter = declaration[1] if declaration else _detect_delimiter(lines)
    if delimiter == " ":
        lines, delimiter = list(map(_replace_spaces_with_tabs, lines)), "\t"
    has_content = re.compile(rf'[^\s"\x1a{re.escape(delimiter)}]').search
    if not any('"' in line for line in lines):
        mask = list(map(has_content, lines))
        unsplit: list[RawRow] = list(zip(repeat([]), compress(lines, mask)))
        return unsplit, list(compress(count(1), mask)), delimiter
    rows: list[RawRow] = []
    line_numbers = []
    numbered_lines = enumerate(lines, 1)
    for line_number, line in numbered_lines:
        if not has_content(line):
            continue
        line_numbers.append(line_number)
        if '"' not in line:
            rows.append(([], line))
            continue
        # Only the cells up to the last quotation mark need the CSV parser.
        end = line.find(delimiter, line.rfind('"')) if line.count('"') % 2 == 0 else -1
        parts = [line[:end]] if end >= 0 else chain([line], (text for _, text in numbered_lines))
        try:
            cells = next(csv.reader(parts, delimiter=delimiter, skipinitialspace=True))
        except csv.Error as error:
            raise InputError(
                f"{source}, line {line_number}: a quotation is not closed ({error})"
            ) from None
        rows.append((cells, line[end + 1 :] if end >= 0 else None))
    return rows, line_numbers, delimiter


def parse_numeric_lines(
    lines: Sequence[str], width: int, delimiter: str = ",", decimal: str = "."
) -> Floats | None:
    """Parse lines of `width` numbers each with NumPy's C parser, correctly rounded.

    Returns
    -------
    (len(lines), width) array or None
        None unless every cell is a finite number with the separator `decimal` and no digit
        grouping. The caller then parses cell by cell.
    """
    # NumPy would skip a blank line.
    if not all(lines) or any(map(str.isspace, lines)):
        return None
    if decimal == ",":
        if any("." in line for line in lines):
            return None
        if delimiter != ",":
            lines = [line.replace(",", ".") for line in lines]
    try:
        # With `max_rows`, the result is allocated once.
        values = np.loadtxt(lines, delimiter=delimiter, comments=None, ndmin=2, max_rows=len(lines))
    except ValueError:
        return None
    return values if values.shape[1] == width and np.isfinite(values).all() else None


def sample_indices(length: int) -> list[int]:
    """Return up to `_SAMPLE_SIZE` evenly spaced indices, including 0 and `length - 1`."""
    if length <= _SAMPLE_SIZE:
        return list(range(length))
    return [step * (length - 1) // (_SAMPLE_SIZE - 1) for step in range(_SAMPLE_SIZE)]


def _detect_delimiter(lines: list[str]) -> str:
    """Return the character that splits the most lines into equally many cells; " " for spaces."""
    sample = _sample_lines(lines)
    if any('"' in line for line in sample):
        # An unmatched quotation mark: a quoted cell spans several lines.
        sample = _sample_lines(_QUOTED_CELL.sub("0", "".join(lines)).splitlines(keepends=True))

    def count_consistent_lines(delimiter: str) -> int:
        counts = Counter(line.count(delimiter) for line in sample if delimiter in line)
        return max(counts.values(), default=0)

    best = max(_DELIMITERS, key=count_consistent_lines)
    if 2 * sum(best in line for line in sample) <= len(sample):
        spaced = [line for line in sample if any(map(is_number, line.split()[1:]))]
    else:
        # The commas may be decimal commas of space-delimited numbers.
        prefixes = (line[:200].rstrip(",.-+eE") for line in sample if best == ",")
        spaced = list(filter(_SPACE_DELIMITED_NUMBERS.fullmatch, prefixes))
    return " " if 2 * len(spaced) > len(sample) else best


def _sample_lines(lines: list[str]) -> list[str]:
    """Sample the non-blank lines, with quoted text masked."""
    lines = list(filterfalse(str.isspace, lines))
    sample = (lines[index] for index in sample_indices(len(lines)))
    return [_QUOTED_TEXT.sub("0", line) if '"' in line else line for line in sample]


def _replace_spaces_with_tabs(line: str) -> str:
    return "\t".join(re.findall(r'"[^"]*"|\S+', line) if '"' in line else line.split())
