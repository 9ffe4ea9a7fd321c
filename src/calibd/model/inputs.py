"""Conversion of a caller's arrays, lists and data frames to spectra."""

from typing import Any

import numpy as np

from calibd.arrays import Floats
from calibd.errors import InputError
from calibd.spectra.axis import Axis


def to_matrix(spectra: Any) -> Floats:
    """Convert one spectrum or several to (scans, channels). None and masked values become NaN."""
    try:
        values = np.asarray(spectra, np.float64)
        if values is not spectra and (mask := getattr(spectra, "mask", None)) is not None:
            values = values if callable(mask) else np.where(mask, np.nan, values)
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"spectra must be rows of numbers, all of one length: {error}") from None
    if values.ndim == 1:
        return values[None]
    if values.ndim != 2:
        raise InputError(f"spectra must be (channels,) or (scans, channels), not {values.shape}")
    return values


def extract_channels(table: Any) -> tuple[Any, list[float] | None]:
    """Return the channel columns of a pandas DataFrame or Series, and their positions.

    As in a plain table, a column with a non-numeric label is an id or a lab value. The positions
    are None if `table` has another type, or if its labels are pandas' default 0, 1, 2, ….
    """
    if not hasattr(table, "iloc"):
        return table, None
    frame = table.to_frame().T if table.ndim == 1 else table
    labels = enumerate(map(parse_position, frame.columns))
    positions = {column: position for column, position in labels if position is not None}
    if not positions:
        return frame.to_numpy(na_value=np.nan), None
    axis = list(positions.values())
    values = frame.iloc[:, list(positions)].to_numpy(na_value=np.nan)
    return values, None if axis == list(range(len(axis))) else axis


def to_axis(axis: Any, unit: str) -> Axis:
    """Convert channel positions, given as numbers or as column labels, to an `Axis` in `unit`."""
    if isinstance(axis, Axis):
        return axis
    try:
        positions = np.asarray(axis, np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"the axis must be a number for each channel: {error}") from None
    return Axis.from_values(positions, unit)


def parse_position(label: Any) -> float | None:
    """Return the channel position that a column label states, or None if it is not a number."""
    try:
        return float(label)
    except TypeError, ValueError:
        return None
