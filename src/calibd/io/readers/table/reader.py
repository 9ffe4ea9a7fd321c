"""The table reader: selection of the sheet, and detection of the row or column layout."""

import re
from pathlib import Path

import numpy as np

from calibd.arrays import Floats
from calibd.errors import InputError
from calibd.io.cells import CellGrid, check_single_sheet, read_sheets
from calibd.io.pulse_files import is_pulse_index, read_pulse_index
from calibd.io.readers.base import NoSpectraError, ReadOptions
from calibd.io.readers.table.channels import (
    MAX_CHANCE_RUN,
    is_axis_label,
    is_consecutive,
    is_monotonic,
    is_optical_range,
    is_regular,
)
from calibd.io.readers.table.column_layout import AxisColumn, find_axis_column, read_column_layout
from calibd.io.readers.table.row_layout import AxisHeader, find_axis_header, read_row_layout
from calibd.spectra.names import find_name, is_id_name
from calibd.spectra.table import Spectra

# Prefixes that R and others put before a channel number. "corn1", "corn2" and so on are samples.
_CHANNEL_PREFIX = re.compile(r"(?:[vxwf]|ch|channel|px|pixel|band|var|spc|nir)[ _.]*")
# Roughness is measured on this many rows and columns. It is about 2.4 for white noise, and a small
# fraction of that for a spectrum.
_ROUGHNESS_WINDOW = 60
_MAX_SPECTRUM_ROUGHNESS = 0.5
_MIN_ROUGHNESS_RATIO = 2.0


def read_table(path: Path, options: ReadOptions) -> Spectra:
    """Read a text table, the only sheet of a workbook that holds spectra, or an index of pulses."""
    grids = read_sheets(path, sheet=options.sheet, decimal=options.decimal)
    if any(map(_has_file_column, grids)) and is_pulse_index(path):
        return read_pulse_index(path)
    spectra_by_grid, errors = {}, []
    for grid in grids:
        try:
            spectra_by_grid[grid] = _read_grid(grid, options)
        except NoSpectraError as error:
            errors.append(error)
    if not spectra_by_grid:
        raise errors[0]
    check_single_sheet(list(spectra_by_grid))
    return spectra_by_grid.popitem()[1]


def _has_file_column(grid: CellGrid) -> bool:
    """Pre-check cheaply for an index of pulses, by a cell named `file` near the top left."""
    rows = (grid.get_row(row, 12) for row in range(min(len(grid), 8)))
    return any(find_name("file", row) for row in rows if "file" in "".join(row).lower())


def _read_grid(grid: CellGrid, options: ReadOptions) -> Spectra:
    if len(grid) == 1:
        raise NoSpectraError(f"{grid.source}: only one row; a table needs a header and spectra")
    header = find_axis_header(grid) if options.layout != "columns" else None
    if header and (options.layout or _is_clear_row_layout(grid, header)):
        return read_row_layout(grid, header, options)
    column = find_axis_column(grid) if options.layout != "rows" else None
    if column and (options.layout or _is_column_layout(grid, header, column)):
        return read_column_layout(grid, column, options)
    if header and _may_be_row_layout(header):
        return read_row_layout(grid, header, options)
    preview = ", ".join(grid.get_row(0, 4))[:80]
    raise NoSpectraError(
        f"{grid.source}: found no axis beside numbers; the table starts {preview!r}. Put the "
        "wavelengths in its first row or its first column. If they are there, but unevenly "
        "spaced, give --layout rows or --layout columns"
    )


def _is_clear_row_layout(grid: CellGrid, header: AxisHeader) -> bool:
    """Recognize the usual table: bare wavelengths in the header, and text in the first column."""
    cells = [grid.get_row(row, 1)[0] for row in grid.sampled_rows if row > header.row]
    text_count = sum(not cell[:1].isdigit() and cell[:1] not in "Xx-" for cell in cells)
    channels = header.channels
    is_bare = not channels.affix or len(channels.indices) > len(grid)
    return is_bare and 4 * text_count > 3 * len(cells) and _is_axis(channels.positions)


def _may_be_row_layout(header: AxisHeader) -> bool:
    """Return whether `header` could be an axis: not "C16", "C18", nor a row of measurements."""
    positions, affix = header.channels.positions, header.channels.affix
    if affix:
        ordered = np.sort(positions)
        is_named = bool(_CHANNEL_PREFIX.fullmatch(affix)) or is_axis_label(affix)
        is_spectral = _is_axis(ordered) and not is_consecutive(ordered)
        return len(positions) > 2 and (is_named or is_spectral)
    if len(positions) > 3 and is_optical_range(positions):
        # Mostly ordered wavelengths are accepted here, so that the error names the misplaced one.
        return bool(abs(np.sign(np.diff(positions)).mean()) > 0.4)
    if len(positions) < len(header.labels) and (header.row == 0 or is_optical_range(positions)):
        return is_monotonic(positions)
    return len(positions) > 3 and is_regular(positions)


def _is_column_layout(grid: CellGrid, header: AxisHeader | None, axis: AxisColumn) -> bool:
    """Return whether the column `axis`, and not `header`, is the axis."""
    positions, start = axis.channels.positions, axis.channels.indices[0]
    label = "".join(grid.get_row(start - 1, axis.column + 1)[axis.column :]) if start else ""
    if header and (
        _may_be_row_layout(header)
        if header.row < start
        # In a file without a header, the first row is only the first channel.
        else len(header.channels.indices) > 2 and _is_axis(header.channels.positions)
    ):
        return _prefers_column_axis(grid, header, axis, label)
    if is_axis_label(label):
        return True
    if axis.channels.affix:
        return _is_axis(positions) and not is_consecutive(positions)
    if not label and is_optical_range(positions) and not is_consecutive(positions):
        return is_monotonic(positions)
    may_be_ids = is_consecutive(positions) and (is_id_name(label) or not _is_axis(positions))
    return is_regular(positions) and (
        not may_be_ids or _compute_roughness(grid, axis, 0) < _MAX_SPECTRUM_ROUGHNESS
    )


def _prefers_column_axis(grid: CellGrid, header: AxisHeader, axis: AxisColumn, label: str) -> bool:
    """Decide between two plausible axes, given the corner `label`; InputError if nothing does."""
    across, down = header.channels.positions, axis.channels.positions
    # A corner labelled as ids, or lab values between it and the channels, indicate the row layout.
    has_row_metadata = is_id_name(label) or header.channels.indices[0] > axis.column + 1
    if len(down) == 2 and len(across) > MAX_CHANCE_RUN and _is_axis(across):
        return False
    if not is_monotonic(down) or _is_axis(across) != _is_axis(down):
        return _is_axis(down) and not (is_consecutive(down) and has_row_metadata)
    if not _is_axis(down) and not is_optical_range(down) and not is_axis_label(label):
        return False
    # True is a vote for the column.
    votes = set()
    if has_row_metadata or is_axis_label(label):
        votes.add(not has_row_metadata)
    if is_consecutive(across) != is_consecutive(down):
        votes.add(is_consecutive(across))
    if len(votes) == 1:
        return votes.pop()
    vertical, horizontal = (_compute_roughness(grid, axis, dimension) for dimension in (0, 1))
    if horizontal > _MIN_ROUGHNESS_RATIO * vertical or vertical > _MIN_ROUGHNESS_RATIO * horizontal:
        return horizontal > vertical
    raise InputError(
        f"{grid.source}: both the header ({across[0]:g}, {across[1]:g}, …) and the first "
        f"column ({down[0]:g}, {down[1]:g}, …) could be the axis; say where each spectrum "
        "lies with --layout rows or --layout columns"
    )


def _is_axis(positions: Floats) -> bool:
    """Return whether `positions` could be an instrument's channels, and not sample numbers."""
    are_small_integers = (positions % 1 == 0).all() and not is_optical_range(positions)
    are_ids = are_small_integers and (is_consecutive(positions) or len(positions) < 30)
    return is_regular(positions) and not are_ids


def _compute_roughness(grid: CellGrid, axis: AxisColumn, dimension: int) -> float:
    """Compute the mean absolute second difference of the top-left values along `dimension`.

    It is relative to their mean absolute deviation, and NaN if there are too few values.
    `dimension` is 0 for down the columns and 1 for along the rows.
    """
    indices = axis.channels.indices[:_ROUGHNESS_WINDOW]
    rows = [grid.get_row(row, _ROUGHNESS_WINDOW)[axis.column + 1 :] for row in indices]
    width = min(map(len, rows))
    values = np.array([list(map(grid.parse_cell, row[:width])) for row in rows])
    values = values[:, np.isfinite(values).all(axis=0)]
    if values.shape[dimension] < 3 or not values.size:
        return np.nan
    deviation = np.abs(values - values.mean(axis=0)).mean()
    return float(np.abs(np.diff(values, 2, dimension)).mean() / deviation) if deviation else np.nan
