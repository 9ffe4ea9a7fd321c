"""Recognition of channel positions among the labels of a table's header or first column."""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np
from msgspec import Struct

from calibd.arrays import Floats
from calibd.io.cells import CellGrid
from calibd.io.delimited import parse_numeric_lines
from calibd.io.readers.base import parse_units
from calibd.spectra.numbers import is_number, parse_number

# Up to this many numbers may be monotonic by chance; more of them are an axis.
MAX_CHANCE_RUN = 8
_AXIS_NAME = re.compile(r"wave\s?l|wellenl|longueur|lambda|λ|freq|^\W*(?:wl|wn|x|axis)\W*$", re.I)
# Groups: prefix, number, suffix.
_CHANNEL = re.compile(r"((?:[^\W\d]|[ .:])*)(-?\d(?:[\d.,]|\s(?=\d{3}))*(?:[eE][+-]?\d+)?)(\D.*|)")
# Adjacent steps of an axis differ by at most this fraction, except for a few where detectors join
# or a band was removed.
_MAX_STEP_CHANGE = 0.4
_MIN_REGULAR_FRACTION = 0.75
# Below this many nm or cm⁻¹, a few integers or consecutive ones are sample numbers.
_MIN_OPTICAL_POSITION = 150
# No filter instrument has one gap this many times as wide as all its others.
_OUTLIER_STEP_RATIO = 10


class Channels(Struct, frozen=True, eq=False):
    """The labels of a row or column that are axis positions.

    Attributes
    ----------
    indices : list of int
        The index of each such label.
    positions : (channels,) array
    affix : str
        The text around each number, in lower case: "x" for `X1100`, "nm" for `1100 nm`.
    """

    indices: list[int]
    positions: Floats
    affix: str = ""


def find_channels(labels: Sequence[str], grid: CellGrid) -> Channels:
    """Find the largest set of `labels` that are numbers with a common affix."""
    start = next((index for index, label in enumerate(labels) if label[:1].isdigit()), 0)
    # Fast path for the usual header: a few names, then bare numbers.
    if len(labels) > 2 * start and not any(map(is_number, labels[:start])):
        line = ",".join(labels[start:])
        values = parse_numeric_lines([line], len(labels) - start)
        if values is not None and ("." not in line or grid.resolve_decimal(labels[start:]) == "."):
            return trim_outliers(Channels(list(range(start, len(labels))), values[0]))
    parsed = {index: parts for index, label in enumerate(labels) if (parts := _split_label(label))}
    counts = Counter(affix for _, affix in parsed.values())
    affix = max(counts, key=lambda candidate: (counts[candidate], not candidate), default="")
    numbers = {index: number for index, (number, other) in parsed.items() if other == affix}
    decimal = grid.resolve_decimal(list(numbers.values()))
    positions = np.array([parse_number(number, decimal) for number in numbers.values()])
    return trim_outliers(Channels(list(numbers), positions, affix))


def trim_outliers(channels: Channels) -> Channels:
    """Drop a first or last position far from the others, such as the 0 in a matrix's corner."""
    positions = channels.positions
    if len(positions) <= MAX_CHANCE_RUN:
        return channels
    steps = np.abs(np.diff(positions))
    max_step = _OUTLIER_STEP_RATIO * steps[1:-1].max()
    if not max_step or (positions[0] and not is_optical_range(positions[1:-1])):
        return channels
    inliers = slice(int(steps[0] > max_step), len(positions) - int(steps[-1] > max_step))
    return Channels(channels.indices[inliers], positions[inliers], channels.affix)


def is_axis_label(label: str) -> bool:
    """Return whether `label` names an axis or its unit, like "Wavelength" or "cm-1"."""
    return bool(_AXIS_NAME.search(label) or parse_units(label).axis)


def is_monotonic(positions: Floats) -> bool:
    """Return whether there are at least two `positions`, strictly ascending or descending."""
    steps = np.diff(positions)
    return bool(steps.size and ((steps > 0).all() or (steps < 0).all()))


def is_regular(positions: Floats) -> bool:
    """Return whether `positions` are monotonic with slowly varying steps, as channels are."""
    if not is_monotonic(positions):
        return False
    steps = np.abs(np.diff(positions))
    regular = np.abs(np.diff(steps)) <= _MAX_STEP_CHANGE * np.maximum(steps[1:], steps[:-1])
    return bool(regular.sum() >= _MIN_REGULAR_FRACTION * regular.size)


def is_optical_range(positions: Floats) -> bool:
    """Return whether all `positions` are large enough to be in nm or cm⁻¹."""
    return bool(positions.min() >= _MIN_OPTICAL_POSITION)


def is_consecutive(positions: Floats) -> bool:
    """Return whether `positions` are consecutive integers, as sample and pixel numbers are."""
    return bool((positions % 1 == 0).all() and (np.diff(positions) == 1).all())


def is_index_sequence(positions: Floats) -> bool:
    """Return whether `positions` are consecutive integers from 0 or from 1."""
    return positions[0] in (0, 1) and is_consecutive(positions)


def _split_label(label: str) -> tuple[str, str] | None:
    """Split a label into its number and its affix; None if it cannot be a channel's."""
    if is_number(label):
        return label, ""
    match = _CHANNEL.fullmatch(label) if len(label) < 64 else None
    if not match or not is_number(match[2].rstrip(".")):
        return None
    return match[2].rstrip("."), f"{match[1]} {match[3]}".strip().lower()
