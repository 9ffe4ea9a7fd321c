"""Tables with a spectrum in each row, under a header of channel positions."""

import re

import numpy as np
from msgspec import Struct

from calibd.arrays import Floats, Ints
from calibd.errors import InputError
from calibd.io.cells import MAX_TITLE_ROWS, CellGrid, count_used_cells
from calibd.io.readers.base import ReadOptions, build_axis, parse_common_units, parse_units
from calibd.io.readers.table.channels import (
    MAX_CHANCE_RUN,
    Channels,
    find_channels,
    is_axis_label,
    is_index_sequence,
    is_monotonic,
    is_regular,
)
from calibd.io.readers.table.metadata import (
    assemble_spectra,
    has_measurements,
    is_summary_row,
    parse_title_units,
)
from calibd.io.readers.table.values import ValueBlock, parse_block
from calibd.spectra.axis import Axis
from calibd.spectra.names import is_id_name
from calibd.spectra.numbers import is_missing, is_number
from calibd.spectra.table import Spectra


class AxisHeader(Struct, frozen=True, eq=False):
    """The grid `row` that holds the column `labels`, some of which are `channels`."""

    row: int
    labels: list[str]
    channels: Channels


def find_axis_header(grid: CellGrid) -> AxisHeader | None:
    """Find the first row that is about as wide as the data rows and has numeric labels."""
    # Of three rows in the lower half, the one of median width is neither a title nor a footer.
    lower = [row for row in grid.sampled_rows if 2 * row >= len(grid) - 1]
    typical = sorted([lower[0], lower[len(lower) // 2], lower[-1]], key=grid.get_width)[1]
    data_row = grid.get_row(typical)
    for row in range(min(len(grid), MAX_TITLE_ROWS)):
        labels = grid.get_row(row)
        del labels[count_used_cells(labels) :]
        if len(labels) < max(2, 0.6 * count_used_cells(data_row)) or labels[0].endswith(":"):
            continue
        # NumPy's savetxt writes its header as a comment.
        labels[0] = labels[0].removeprefix("# ")
        channels = find_channels(labels, grid)
        if len(channels.indices) < 2 or not _has_values_under(channels, data_row):
            continue
        if row + 1 < len(grid) and _is_data_row(grid, row, channels):
            return None
        # Some exports number the pixels in a row above the wavelengths.
        if is_index_sequence(channels.positions) and row + 2 < len(grid):
            next_labels = grid.get_row(row + 1)
            wavelengths = find_channels(next_labels, grid)
            is_aligned = len(wavelengths.indices) == len(channels.indices) > MAX_CHANCE_RUN
            if is_aligned and is_regular(wavelengths.positions):
                labels += [""] * len(next_labels)
                labels = [label or labels[index] for index, label in enumerate(next_labels)]
                return AxisHeader(row + 1, labels[: count_used_cells(labels)], wavelengths)
        return AxisHeader(row, labels, channels)
    return None


def read_row_layout(grid: CellGrid, header: AxisHeader, options: ReadOptions) -> Spectra:
    """Read the spectra in the rows below `header`."""
    labels, indices, positions = header.labels, header.channels.indices, header.channels.positions
    if _has_row_names(grid, header):
        labels, indices = ["", *labels], [index + 1 for index in indices]
    order = _get_channel_order(positions)
    axis = build_axis(positions[order], "", grid.format_location(header.row))
    block = parse_block(grid, range(header.row + 1, len(grid)), indices, len(labels))
    block = _drop_repeated_headers(grid, positions, block)
    if not block.rows:
        raise InputError(f"{grid.source}: a header of {axis}, but no spectra under it")

    names = _get_metadata_names(grid, header.row, labels, set(indices))
    axis_unit, unit = _detect_units(grid, header, block, names)
    columns = list(zip(*block.metadata, strict=True))
    # A transposed two-column file has "Wavelength" above "Absorbance", which is not a sample id.
    is_labelled_pair = len(block.rows) == len(names) == 1 and is_axis_label(names[0])
    if is_labelled_pair and (row_unit := parse_units(columns[0][0]).signal):
        names, columns, unit = [], [], row_unit
    return assemble_spectra(
        grid,
        Axis(axis.values, axis_unit),
        block.values[:, order],
        unit,
        [re.sub(r"\s*\((?:axis|values): .*\)$", "", name) for name in names],
        columns,
        options,
        f"a spectrum in each row, under the header on line {grid.line_numbers[header.row]}",
        block.skipped_rows,
    )


def _has_values_under(channels: Channels, data_row: list[str]) -> bool:
    """Return whether at least half of a sample of the cells under `channels` could be values."""
    indices = channels.indices[:: max(1, len(channels.indices) // 8)]
    cells = [data_row[index] for index in indices if index < len(data_row)]
    return 2 * sum(is_number(cell) or is_missing(cell) for cell in cells) >= len(cells) > 0


def _is_data_row(grid: CellGrid, row: int, channels: Channels) -> bool:
    """Return whether the next row has nearly the same numbers, so that `row` is not a header."""
    indices, positions = channels.indices, channels.positions
    is_axis = len(indices) > MAX_CHANCE_RUN and is_regular(positions)
    if is_axis or is_id_name(grid.get_row(row, 1)[0]):
        return False
    probes = [0, len(indices) // 2, -1]
    next_row = grid.get_row(row + 1) + [""] * (indices[-1] + 1)
    distances = np.abs(positions[probes] - [grid.parse_cell(next_row[indices[i]]) for i in probes])
    return bool(distances.any() and (distances < 0.02 * np.abs(positions).max()).all())


def _has_row_names(grid: CellGrid, header: AxisHeader) -> bool:
    """Return whether the header has no cell for the first column, as R's write.table writes it."""
    widths = {grid.get_width(row) for row in grid.sampled_rows if row > header.row}
    return widths == {len(grid.get_row(header.row)) + 1}


def _get_channel_order(positions: Floats) -> Ints | slice:
    """Return the permutation that sorts channels which were moved or sorted as text (1000 … 998).

    They are sorted only if the result is evenly spaced.
    """
    if is_monotonic(positions) or len(positions) <= 3:
        return slice(None)
    order = np.argsort(positions)
    steps = np.diff(positions[order])
    return order if steps.max() < 1.5 * steps.min() else slice(None)


def _drop_repeated_headers(grid: CellGrid, positions: Floats, block: ValueBlock) -> ValueBlock:
    """Drop the headers of concatenated exports; InputError if one has other `positions`."""
    near_ends = np.abs(block.values[:, [0, -1]] - positions[[0, -1]]) <= 0.1 * np.ptp(positions)
    candidates = {
        block.rows[index]: block.values[index]
        for index in np.flatnonzero(near_ends.all(axis=1))
        # A spreadsheet's column total includes the numbers of the header.
        if not is_summary_row(block.metadata[index])
    }
    for row in block.skipped_rows:
        candidates[row] = find_channels(grid.get_row(row), grid).positions
    header_rows = set()
    for row, numbers in candidates.items():
        if np.array_equal(numbers, positions):
            header_rows.add(row)
        # A spectrum may start and end near the axis by chance, but does not have its steps.
        elif len(numbers) == len(positions) > MAX_CHANCE_RUN and np.allclose(
            np.diff(numbers), np.diff(positions), rtol=0.2, atol=0
        ):
            raise InputError(
                f"{grid.format_location(row)}: a second header, with other channels "
                f"({numbers[0]:g}, {numbers[1]:g}, …); save each table in a file of its own"
            )
    if not header_rows:
        return block
    indices = [index for index, row in enumerate(block.rows) if row not in header_rows]
    return ValueBlock(
        block.values[indices],
        [block.rows[index] for index in indices],
        [block.metadata[index] for index in indices],
        [row for row in block.skipped_rows if row not in header_rows],
    )


def _get_metadata_names(
    grid: CellGrid, row: int, labels: list[str], channel_indices: set[int]
) -> list[str]:
    """Return the non-channel `labels`. In a two-row header, the upper row fills in empty ones."""
    upper_row = grid.get_row(row - 1) if row else []
    names, upper_names = (
        [label for index, label in enumerate(cells) if index not in channel_indices]
        for cells in (labels, upper_row)
    )
    if count_used_cells(upper_row) <= min(channel_indices) or len(upper_names) < len(names):
        return names
    return [name or upper_name for name, upper_name in zip(names, upper_names, strict=False)]


def _detect_units(
    grid: CellGrid, header: AxisHeader, block: ValueBlock, names: list[str]
) -> tuple[str, str]:
    """Return the units of the axis and of the values.

    Each comes from the channel labels, a row of units, the corner cell or the titles, in that
    order of precedence.
    """
    start = header.channels.indices[0]
    adjacent = [r for r in (header.row - 1, *block.skipped_rows[:1]) if 0 <= r <= header.row + 1]
    corner = names[0] if start else ""
    sources = (
        parse_units(header.channels.affix),
        parse_common_units(cell for r in adjacent for cell in grid.get_row(r, start + 1)[start:]),
        parse_units(corner if corner and _is_table_label(corner, header, block) else ""),
        parse_title_units(grid, header.row),
    )
    axis_unit, unit = (next(filter(None, units), "") for units in zip(*sources, strict=True))
    return axis_unit, unit


def _is_table_label(corner: str, header: AxisHeader, block: ValueBlock) -> bool:
    """Return whether the corner cell describes the table; "coating (µm)" describes its column."""
    if "axis:" in corner or "values:" in corner:
        return True
    possible_units = ["", "ps", *Axis(header.channels.positions).infer_units()]
    first_column = [cells[0] for cells in block.metadata[:20]]
    return parse_units(corner).axis in possible_units and not has_measurements(first_column)
