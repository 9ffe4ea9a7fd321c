"""Tables with the axis in one column and a spectrum in each of the others."""

import re
from collections.abc import Sequence
from itertools import takewhile

import numpy as np
from msgspec import Struct, structs

from calibd.arrays import Floats, Ints
from calibd.errors import InputError
from calibd.io.cells import CellGrid, count_used_cells
from calibd.io.readers.base import (
    ReadOptions,
    build_axis,
    concatenate_spectra,
    parse_common_units,
    parse_units,
)
from calibd.io.readers.table.channels import (
    MAX_CHANCE_RUN,
    Channels,
    find_channels,
    is_axis_label,
    is_index_sequence,
    is_monotonic,
    is_regular,
    trim_outliers,
)
from calibd.io.readers.table.metadata import assemble_spectra, has_measurements, parse_title_units
from calibd.io.readers.table.values import parse_block, reject_cell
from calibd.spectra.names import is_id_name, is_units_row, is_unnamed
from calibd.spectra.numbers import is_missing, is_number
from calibd.spectra.table import Spectra

# Labels of the raw signals that instruments write beside a processed spectrum.
_RAW_SIGNAL_LABEL = re.compile(
    r"signal|intensit|counts|dark|background|reference|^rad\b|^raw\b|^sample$", re.I
)
# Labels of columns that repeat the axis in another unit.
_SECONDARY_AXIS_LABEL = re.compile(
    r"(?:wave\s?(?:length|number)s?|pixel|raman shift|frequency|nm|cm-1|ev)\s*(?:[(\[].*[)\]])?",
    re.I,
)
# The largest difference between the axes of one instrument's spectra, as a fraction of the range.
_AXIS_TOLERANCE = 0.02
# How many columns are searched for the start of a table that has a left margin.
_MAX_MARGIN = 8
_UNIT_PREFERENCE = ("absorbance", "transmittance", "reflectance", "kubelka_munk")

type Rows = list[list[str]]


class AxisColumn(Struct, frozen=True, eq=False):
    """The grid `column` whose rows `channels.indices` hold axis positions."""

    column: int
    channels: Channels


def find_axis_column(grid: CellGrid) -> AxisColumn | None:
    """Find the first non-empty column, unless it is a row index or another is labelled as axis."""
    top = grid.get_row(0)
    labelled = [i for i in (1, len(top) - 1) if 0 < i < len(top) and is_axis_label(top[i])]
    if labelled and not is_axis_label(top[0]) and not top[labelled[0]][:1].isdigit():
        axis = _parse_axis_column(grid, labelled[0])
        if axis and axis.channels.indices[0] == 1 and is_regular(axis.channels.positions):
            return axis
    middle_row = grid.get_row(len(grid) // 2, _MAX_MARGIN)
    first = _parse_axis_column(grid, next((i for i, cell in enumerate(middle_row) if cell), 0))
    if first and is_index_sequence(first.channels.positions):
        rows = first.channels.indices
        second = count_used_cells(grid.get_row(rows[0])) > 2 and _parse_axis_column(grid, 1)
        if second and second.channels.indices == rows and is_regular(second.channels.positions):
            return second
    return first


def read_column_layout(grid: CellGrid, axis: AxisColumn, options: ReadOptions) -> Spectra:
    """Read the spectra in the columns beside `axis`."""
    rows, column = axis.channels.indices, axis.column
    sample = [grid.get_row(row) for row in rows[:: len(rows) // 8 + 1]]
    header = _read_header(grid, rows[0], column, max(map(count_used_cells, sample)))
    width = max(map(count_used_cells, sample + header))
    header, sample = ([row + [""] * width for row in part] for part in (header, sample))
    is_first_unnamed = not header or is_unnamed(header[0][0])
    has_row_index = column > 0 and is_first_unnamed and all(row[0].isdigit() for row in sample)
    numeric = [i for i in range(has_row_index, width) if any(is_number(row[i]) for row in sample)]
    # Some instruments repeat the axis beside each spectrum.
    axis_copies = _find_axis_copies(grid, sample, column, numeric)
    signal_labels = {
        index: " ".join(row[index] for row in header[-2:]).strip()
        for index in numeric
        if index not in axis_copies and not _is_secondary_axis(grid, header, sample, index)
    }
    columns, unit, selection_note = _select_processed_columns(signal_labels)
    if not columns:
        raise InputError(f"{grid.source}: an axis in column {column + 1}, but no values beside it")

    corner = [row[column] for row in header if not has_measurements([row[columns[0]]])]
    label_units = parse_common_units([axis.channels.affix, *corner])
    title_units = parse_title_units(grid, rows[0])
    _check_single_table(grid, axis, columns[0])
    _check_decimal_commas(grid, rows[0], sample, columns)
    footer = _read_footer(grid, rows[-1] + 1, column, width) if header else []
    has_own_axes = len(axis_copies) > 1
    location = f"{grid.source}, column {column + 1}"
    spectra = assemble_spectra(
        grid,
        build_axis(axis.channels.positions, label_units.axis or title_units.axis, location),
        _parse_values(grid, rows, columns, width),
        unit or label_units.signal or title_units.signal,
        *_read_metadata(header + footer, column, columns, has_own_axes),
        options,
        f"a spectrum in each column, from line {grid.line_numbers[rows[0]]}{selection_note}",
    )
    axis_columns = [index - 1 for index in columns]
    if has_own_axes and set(axis_columns) <= set(axis_copies):
        return _resample_to_first_axis(spectra, _parse_values(grid, rows, axis_columns, width))
    return spectra


def _parse_axis_column(grid: CellGrid, column: int) -> AxisColumn | None:
    """Parse the positions in `column`, ignoring isolated numbers in titles and footers."""
    if grid.matrix is not None and column < grid.matrix.shape[1]:
        positions = grid.matrix[:, column].copy()
        if is_monotonic(positions):
            rows = list(range(len(grid) - len(positions), len(grid)))
            return AxisColumn(column, trim_outliers(Channels(rows, positions)))
    prefixes = (grid.get_row(row, column + 2) for row in range(len(grid)))
    labels = [cells[column] if len(cells) > max(column, 1) else "" for cells in prefixes]
    channels = find_channels(labels, grid)
    rows, positions = channels.indices, channels.positions
    runs = np.split(np.arange(len(rows)), np.flatnonzero(np.diff(rows) > 1) + 1)
    longest = max(runs, key=len)
    if len(longest) < 2:
        return None
    step = np.median(np.diff(positions[longest]))

    def continues_axis(run: Ints) -> bool:
        end, nearest = (longest[-1], run[0]) if run[0] > longest[-1] else (longest[0], run[-1])
        expected = step * (rows[nearest] - rows[end])
        return bool(0 < (positions[nearest] - positions[end]) / (expected or np.inf) < 2)

    # Runs that continue the axis are kept, so that a corrupt line cannot truncate a spectrum.
    kept = np.concatenate([run for run in runs if run is longest or continues_axis(run)])
    return AxisColumn(column, Channels([rows[i] for i in kept], positions[kept], channels.affix))


def _read_header(grid: CellGrid, start: int, column: int, width: int) -> Rows:
    """Read the full-width rows above row `start`, up to a row of ids or a blank line."""
    rows: Rows = []
    line_numbers = grid.line_numbers
    for index in reversed(range(start)):
        row = grid.get_row(index)
        # R's write.table gives the axis column no header cell.
        if not rows and len(row) == width - 1 > 1 and all(row) and not is_axis_label(row[0]):
            row = ["", *row]
        if count_used_cells(row) < max(width - 1, 2) or row[0].endswith(":"):
            break
        is_detached = not rows and line_numbers[index + 1] - line_numbers[index] > 1
        if is_detached and width == 2 and not _is_id_row_label(row[column]):
            break
        rows.insert(0, row)
        if is_id_name(row[column]) or (index and line_numbers[index] - line_numbers[index - 1] > 1):
            break
    return rows


def _read_footer(grid: CellGrid, start: int, column: int, width: int) -> Rows:
    """Read the full-width labelled rows from row `start`: the lab values of a transposed table."""
    rows = map(grid.get_row, range(start, len(grid)))
    return list(takewhile(lambda row: count_used_cells(row) == width and row[column], rows))


def _find_axis_copies(grid: CellGrid, sample: Rows, column: int, numeric: list[int]) -> list[int]:
    """Return the `numeric` columns that nearly equal `column` in the `sample` rows."""
    positions = [grid.parse_cell(row[column]) for row in sample]
    tolerance = _AXIS_TOLERANCE * abs(positions[-1] - positions[0])
    return [
        index
        for index in numeric
        if all(
            row[index] == row[column] or abs(grid.parse_cell(row[index]) - position) <= tolerance
            for row, position in zip(sample, positions, strict=True)
        )
    ]


def _is_secondary_axis(grid: CellGrid, header: Rows, sample: Rows, column: int) -> bool:
    """Return whether `column` is monotonic and labelled like "Wavenumber" or "Pixel"."""
    is_labelled = any(_SECONDARY_AXIS_LABEL.fullmatch(row[column]) for row in header)
    return is_labelled and is_monotonic(np.array([grid.parse_cell(row[column]) for row in sample]))


def _select_processed_columns(labels: dict[int, str]) -> tuple[list[int], str, str]:
    """From `labels` by column, return the columns to read, their unit, and a note on the rest."""
    units = {column: parse_units(label).signal for column, label in labels.items()}
    distinct = set(units.values())
    if len(distinct) <= 1:
        return list(labels), "".join(distinct), ""
    if not all(units[column] or _RAW_SIGNAL_LABEL.search(labels[column]) for column in labels):
        return list(labels), "", ""
    unit = min(distinct - {""}, key=lambda u: _UNIT_PREFERENCE.index(u.removeprefix("percent_")))
    omitted = ", ".join(repr(label) for column, label in labels.items() if units[column] != unit)
    return [column for column in labels if units[column] == unit], unit, f"; left out {omitted}"


def _check_single_table(grid: CellGrid, axis: AxisColumn, value_column: int) -> None:
    """Reject a second table of numbers above or below the rows of `axis`."""
    rows, last_column = axis.channels.indices, max(axis.column, value_column)
    numeric_rows = [
        row
        for row in (*range(rows[0]), *range(rows[-1] + 1, len(grid)))
        if len(cells := grid.get_row(row, last_column + 1)) > last_column
        if is_number(cells[axis.column]) and is_number(cells[value_column])
    ]
    if len(numeric_rows) > MAX_CHANCE_RUN:
        raise InputError(
            f"{grid.format_location(numeric_rows[0])}: a second table of numbers; put the spectra "
            "side by side, or each in a file of its own"
        )


def _check_decimal_commas(grid: CellGrid, start: int, sample: Rows, columns: list[int]) -> None:
    """Reject one spectrum whose values were split at their decimal commas, as in `1100,0,445`."""
    if grid.delimiter == "," and len(columns) in (2, 3):
        unsigned = [[row[column].removeprefix("-") for column in columns] for row in sample]
        if all(all(map(str.isdigit, cells)) and len(cells[-2]) == 1 for cells in unsigned):
            raise InputError(
                f"{grid.format_location(start)}: commas seem to be both the separator and the "
                "decimal mark; export it with semicolons between the cells"
            )


def _parse_values(grid: CellGrid, rows: list[int], columns: list[int], width: int) -> Floats:
    """Parse the cells of `rows` and `columns` into a (len(columns), len(rows)) array."""
    if grid.matrix is not None and grid.matrix.shape == (len(rows), width):
        return np.ascontiguousarray(grid.matrix[:, columns].T)
    block = parse_block(grid, range(rows[0], rows[-1] + 1), columns, width)
    if unlabelled := set(block.rows) - set(rows):
        location = grid.format_location(min(unlabelled))
        raise InputError(f"{location}: values without a position on the axis")
    for row in sorted(set(block.skipped_rows) & set(rows)):
        text = "".join(grid.get_row(row)[columns[0] :][:1])
        if not is_missing(text):
            reject_cell(grid, row, columns[0], text)
    values = np.full((len(columns), len(rows)), np.nan)
    values[:, np.searchsorted(rows, block.rows)] = block.values.T
    return values


def _read_metadata(
    rows: Rows, label_column: int, columns: Sequence[int], has_own_axes: bool
) -> tuple[list[str], Rows]:
    """Convert header and footer `rows` to metadata: names, and for each a cell per spectrum.

    With `has_own_axes`, a cell may stand over the copy of the axis that precedes its spectrum.
    """
    names, metadata = [], []
    for row in rows:
        cells = [row[column] or row[column - has_own_axes] for column in columns]
        is_signal_unit = len(set(cells)) == 1 and parse_units(cells[0]).signal
        if not is_signal_unit and not is_units_row([row[label_column], *cells]):
            names.append(row[label_column])
            metadata.append(cells)
    if len(columns) == 1:
        # A single spectrum is named after its file: its label is seldom more than "y".
        return (names, metadata) if names and is_id_name(names[0]) else ([], [])
    if names and not any(map(is_id_name, names)):
        id_row = next((index for index, name in enumerate(names) if _is_id_row_label(name)), 0)
        # An unlabelled row that starts at 0 is a data frame's column index, not sample ids.
        if names[id_row] or metadata[id_row][0] != "0":
            names[id_row] = "id"
    return names, metadata


def _is_id_row_label(label: str) -> bool:
    """Return whether `label`, in the axis column, may start the row of sample ids."""
    return is_id_name(label) or is_unnamed(label) or is_axis_label(label)


def _resample_to_first_axis(spectra: Spectra, positions: Floats) -> Spectra:
    """Resample spectra measured at (spectra, channels) `positions` onto the first one's axis."""
    if (positions == spectra.axis.values).all():
        return spectra
    axes = [build_axis(row, spectra.axis.unit, spectra.source) for row in positions[: len(spectra)]]
    parts = [structs.replace(spectra.take([row]), axis=axis) for row, axis in enumerate(axes)]
    return concatenate_spectra(parts, spectra.source)
