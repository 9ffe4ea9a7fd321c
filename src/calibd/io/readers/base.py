"""What the format readers share: options, unit labels, and construction of `Spectra`."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from msgspec import Struct
from numpy.typing import ArrayLike

from calibd.arrays import Floats
from calibd.errors import InputError, prefix_errors
from calibd.spectra.axis import Axis
from calibd.spectra.resample import build_resampler, convert_positions
from calibd.spectra.table import Spectra
from calibd.spectra.units import convert_signal

_AXIS_UNIT_SPELLINGS = {
    "nm": r"nm|nanomet(?:er|re)s?",
    "um": r"[uμ]m|microns?|micromet(?:er|re)s?",
    "cm-1": r"cm\^?[({]?[-−–.]\s?1|1/cm|wave\s?numbers?|wellenzahl",
    "THz": r"thz",
    "ps": r"ps",
}
_SIGNAL_UNIT_SPELLINGS = {
    "absorbance": r"absorbances?|absorbanz|abs(?=\W*$)|log\s?(?:10)?\s?\(?1/[rt]\)?",
    "transmittance": r"transmittances?|transmission|%\s?t|t\s?[(\[]?%",
    "reflectance": r"reflect(?:ances?|\.)|%\s?r|r\s?[(\[]?%",
    "kubelka_munk": r"kubelka[-_ ]?m[uo]nk",
}
_UNIT_PATTERNS = [
    {unit: re.compile(rf"(?<![a-z])(?:{pattern})(?![a-z])") for unit, pattern in spellings.items()}
    for spellings in (_AXIS_UNIT_SPELLINGS, _SIGNAL_UNIT_SPELLINGS)
]
# Axes of one instrument differ by a few end channels; less overlap means another kind of spectrum.
_MIN_AXIS_OVERLAP = 0.9


class ReadOptions(Struct, frozen=True, kw_only=True):
    """Options that resolve an ambiguous file.

    Attributes
    ----------
    axis_unit, unit : str
        The units of the axis and of the values, for a file that states none.
    layout : {"rows", "columns"}, optional
        Whether each spectrum of a table is a row or a column.
    id_column : str, optional
        The name of the id column, or the position (from 1) of an unnamed one.
    sheet, block : str, optional
        The sheet of a workbook; the data block of an OPUS file.
    decimal : {".", ","}, optional
        The decimal separator.
    """

    axis_unit: str = ""
    unit: str = ""
    layout: Literal["rows", "columns"] | None = None
    id_column: str | None = None
    sheet: str | None = None
    block: str | None = None
    decimal: Literal[".", ","] | None = None


class NoSpectraError(InputError):
    """A readable table that holds something other than spectra, such as lab values."""


class StatedUnits(NamedTuple):
    """The units of the axis and of the values, each "" if the file does not state it."""

    axis: str
    signal: str


def parse_units(label: str) -> StatedUnits:
    """Return the units that `label` names; "" where it names none, or several."""
    text = unicodedata.normalize("NFKC", label).lower()
    axis, signal = (
        _get_unique(unit for unit, pattern in patterns.items() if pattern.search(text))
        for patterns in _UNIT_PATTERNS
    )
    if signal in ("transmittance", "reflectance") and re.search("%|percent", text):
        signal = f"percent_{signal}"
    return StatedUnits(axis, signal)


def parse_common_units(labels: Iterable[str]) -> StatedUnits:
    """Return the units that `labels` name; "" where none does, or they disagree."""
    units = [parse_units(label) for label in labels if label]
    return StatedUnits(_get_unique(u.axis for u in units), _get_unique(u.signal for u in units))


def build_axis(positions: ArrayLike, unit: str, location: object) -> Axis:
    """Build a validated axis, prefixing an error message with `location`."""
    with prefix_errors(location):
        return Axis.from_values(positions, unit)


def build_spectra(
    path: Path, positions: ArrayLike, values: ArrayLike, units: StatedUnits, note: str
) -> Spectra:
    """Build spectra named after their file: `wheat`, or `wheat#1`, `wheat#2`… for several.

    Parameters
    ----------
    positions : (channels,) array
    values : (channels,) or (spectra, channels) array
    note : str
        A description of what was read, which `inspect` shows.
    """
    axis = build_axis(positions, units.axis, path)
    with np.errstate(invalid="ignore"):
        rows = np.atleast_2d(np.asarray(values, dtype=np.float64))
    if rows.ndim != 2 or rows.shape[1] != len(axis):
        raise InputError(
            f"{path}: {rows.shape[-1]} values for {len(axis)} channels; the file is damaged or "
            "incomplete. Export it again"
        )
    ids = make_default_ids(path, len(rows))
    return Spectra(ids, axis, rows, units.signal, source=str(path), notes=(note,))


def make_default_ids(path: str | Path, count: int) -> tuple[str, ...]:
    """Return the ids of `count` unnamed spectra: the file's stem, numbered if there are several."""
    stem = Path(path).stem
    return (stem,) if count == 1 else tuple(f"{stem}#{row}" for row in range(1, count + 1))


def concatenate_spectra(
    parts: Sequence[Spectra], source: str, *, number_ids: bool = False
) -> Spectra:
    """Stack the rows of `parts`, in the first part's units and on its channels that all cover.

    Parameters
    ----------
    source : str
        The name of the result, for messages.
    number_ids : bool
        Append the row number to each id, for parts that come from one file.

    Raises
    ------
    InputError
        If the axes overlap too little, or only some parts state a unit.
    """
    first = parts[0]
    if len(parts) == 1:
        return first
    mismatched = [part for part in parts if not part.axis.is_close(first.axis)]
    axis = _intersect_axes(first, mismatched)
    ids = tuple(sample_id for part in parts for sample_id in part.ids)
    notes = first.notes[:1]
    if mismatched:
        notes += (f"{len(mismatched)} of {len(parts)} have another axis; all are put on {axis}",)
    keeps_pulses = not mismatched and all(part.pulses for part in parts)
    return Spectra(
        tuple(f"{name}#{row}" for row, name in enumerate(ids, 1)) if number_ids else ids,
        axis,
        np.concatenate([_conform_values(part, first, axis) for part in parts]),
        first.unit,
        {
            name: tuple(cell for part in parts for cell in part.columns.get(name, [""] * len(part)))
            for name in dict.fromkeys(name for part in parts for name in part.columns)
        },
        source,
        notes,
        pulses=tuple(pulse for part in parts for pulse in part.pulses) if keeps_pulses else (),
        recipe=first.recipe if keeps_pulses else None,
    )


def _get_unique(units: Iterable[str]) -> str:
    distinct = set(units) - {""}
    return distinct.pop() if len(distinct) == 1 else ""


def _intersect_axes(first: Spectra, others: Sequence[Spectra]) -> Axis:
    covered = np.ones(len(first.axis), dtype=bool)
    tolerance = 1e-3 * np.abs(np.diff(first.axis.values)).min()
    for part in others:
        positions = convert_positions(part.axis, first.axis)
        covered &= first.axis.values >= positions.min() - tolerance
        covered &= first.axis.values <= positions.max() + tolerance
        if covered.sum() < max(2, _MIN_AXIS_OVERLAP * covered.size):
            raise InputError(
                f"{part.source} has {part.axis}, but {first.source} has {first.axis}; they cannot "
                "share a table. Read them separately"
            )
    channels = np.flatnonzero(covered)
    return first.axis.slice_channels(int(channels[0]), int(channels[-1]) + 1)


def _conform_values(part: Spectra, first: Spectra, axis: Axis) -> Floats:
    """Convert the values of `part` to the unit of `first`, and resample them onto `axis`."""
    if bool(part.unit) != bool(first.unit):
        with_unit, without_unit = (part, first) if part.unit else (first, part)
        raise InputError(
            f"{with_unit.source} is in {with_unit.unit}, but {without_unit.source} states no unit; "
            "give its unit with --unit"
        )
    values = convert_signal(part.values, part.unit, first.unit)
    return values if part.axis.is_close(axis) else build_resampler(part.axis, axis)(values)
