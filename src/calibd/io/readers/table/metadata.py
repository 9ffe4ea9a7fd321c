"""The non-spectral part of a table in either layout: ids, lab values, summary rows and titles."""

import logging
import re
from collections.abc import Mapping, Sequence

from calibd.arrays import Floats
from calibd.errors import InputError
from calibd.io.cells import CellGrid, is_row_counter, make_unique_names
from calibd.io.csv_writer import unescape_formula
from calibd.io.readers.base import ReadOptions, StatedUnits, make_default_ids, parse_common_units
from calibd.spectra.axis import Axis
from calibd.spectra.names import find_name, is_id_name, is_units_row, is_unnamed
from calibd.spectra.numbers import is_number
from calibd.spectra.table import Spectra

_log = logging.getLogger(__name__)
_SUMMARY_LABEL = re.compile(
    r"(?:grand )?total|sum|summe|mean|average|mittelwert|median|sd|std|stdev|min|max", re.I
)
_UNITS_SETTING = re.compile(r"\W*(?:[xy][ _-]?(?:axis)?[ _-]?)?(?:units?|mode|axis)\W", re.I)
_DATE_NAME = re.compile(r"(?:date|datum|day|time|zeit)(?:[ _/]?(?:time|stamp))?", re.I)
_EXPLICIT_ID_NAME = re.compile(r"id|no\.?$|nr\.?$|number|code", re.I)
_COUNTER_NAME = re.compile(r"#|index|idx|row|pos(?:ition)?\.?|n[or]?\.?|level_0", re.I)

type Columns = Mapping[str, Sequence[str]]


def assemble_spectra(
    grid: CellGrid,
    axis: Axis,
    values: Floats,
    unit: str,
    names: Sequence[str],
    columns: Sequence[Sequence[str]],
    options: ReadOptions,
    layout_note: str,
    skipped_rows: Sequence[int] = (),
) -> Spectra:
    """Combine a table's values with its metadata, choosing the ids and dropping summary rows.

    Parameters
    ----------
    values : (spectra, channels) array
    names, columns : sequence
        The label of each metadata column, and its cells: one per spectrum.
    layout_note : str
        A description of the layout, which `inspect` shows.
    skipped_rows : sequence of int
        Grid rows without values. Those that may have been samples are logged.
    """
    omissions = []
    count = len(values)
    while count > 2 and is_summary_row([column[count - 1] for column in columns]):
        count -= 1
    # Rows named only "Min" or "Max" may be samples.
    if columns and all(cell.lower() in ("min", "max") for cell in columns[0][count:]):
        count = len(values)
    if count < len(values):
        omissions.append(f"left out the summary at the end: {', '.join(columns[0][count:])}")
    if dropped := [row for row in skipped_rows if not _is_decoration(grid.get_row(row))]:
        lines = ", ".join(str(grid.line_numbers[row]) for row in dropped[:8])
        omissions.append(f"left out {len(dropped)} line(s) with no values: {lines}")
    for omission in omissions:
        _log.warning("%s: %s", grid.source, omission)

    by_name = {n: cells[:count] for n, cells in zip(make_unique_names(names), columns, strict=True)}
    id_name = _select_id_column(by_name, options.id_column, grid.source)
    id_note = f"ids from {id_name!r}" if id_name else "no column of ids: named after the file"
    ids = make_default_ids(grid.source, count)
    if id_name:
        cells = by_name[id_name]
        ids = tuple(unescape_formula(cell) or ids[row] for row, cell in enumerate(cells))
        # A table without ids starts with a lab value, which `--target` must still find.
        if is_id_name(id_name) or is_unnamed(id_name) or not has_measurements(cells):
            del by_name[id_name]
    metadata = {
        name: grid.normalize_cells(cells)
        for name, cells in by_name.items()
        if not (is_unnamed(name) and (is_row_counter(cells) or not any(cells)))
    }
    notes = (*grid.notes, layout_note, *omissions, id_note)
    return Spectra(ids, axis, values[:count], unit, metadata, grid.source, notes)


def is_summary_row(metadata: Sequence[str]) -> bool:
    """Return whether the first `metadata` cell of a row is a label such as "Total" or "Mean"."""
    return bool(metadata and _SUMMARY_LABEL.fullmatch(metadata[0]))


def has_measurements(cells: Sequence[str]) -> bool:
    """Return whether any cell is a number other than an unsigned integer, as lab values are."""
    return any(is_number(cell) and not cell.isdigit() for cell in cells)


def parse_title_units(grid: CellGrid, row_count: int) -> StatedUnits:
    """Parse units from settings such as "YUNITS: absorbance" in the first `row_count` rows.

    Other titles are ignored: "Transmission cell, 4 cm-1 resolution" states no unit of the table.
    """
    lines = (" ".join(grid.get_row(row, 3)) for row in range(row_count))
    return parse_common_units(filter(_UNITS_SETTING.match, lines))


def _is_decoration(row: list[str]) -> bool:
    """Return whether `row` holds units, a label, a comment or a rule, and needs no warning."""
    is_annotation = is_units_row(row) or is_id_name(row[0]) or row[0][:1] in ("#", "")
    return is_annotation or not any(cell.strip("-=_*") for cell in row)


def _select_id_column(columns: Columns, requested: str | None, source: str) -> str | None:
    """Return the name of the id column, or None if the table has none.

    By default it is the first column, unless that is a row index or a shared date, or a later
    column is named like ids.
    """
    if requested is not None:
        if name := find_name(requested, columns) or find_name(f"column {requested}", columns):
            return name
        raise InputError(
            f"{source}: no column {requested!r} for --id-column; besides the channels it has "
            f"{', '.join(columns) or 'none'}"
        )
    names = [name for name, cells in columns.items() if any(cells)]
    first = next(iter(columns), "")
    if is_id_name(first) and first not in names:
        return None
    while names and _is_row_index(columns, *names[:2]):
        del names[0]
        if names and has_measurements(columns[names[0]]) and not any(map(is_id_name, names)):
            return None
    if not names:
        return None
    if len(names) > 1 and _is_shared_date(columns, *names[:2]):
        del names[0]
    # "Sample" beside a first column of distinct texts may be the sample type, unless it has over a
    # quarter as many distinct values. "Sample ID" beside timestamps is the id, whatever its count.
    min_distinct, is_timestamp = len(set(columns[names[0]])) / 4, _DATE_NAME.fullmatch(names[0])
    for name in filter(is_id_name, names):
        is_explicit = is_timestamp and _EXPLICIT_ID_NAME.search(name)
        if is_explicit or len(set(columns[name])) > min_distinct:
            return name
    return names[0]


def _is_shared_date(columns: Columns, name: str, next_name: str) -> bool:
    """Return whether column `name` is a date that different samples in `next_name` share."""
    next_cells = columns[next_name]
    is_coarser = len(set(columns[name])) < len(set(next_cells))
    return bool(is_coarser and _DATE_NAME.fullmatch(name)) and not has_measurements(next_cells)


def _is_row_index(columns: Columns, name: str, next_name: str = "") -> bool:
    """Return whether column `name` only numbers the rows."""
    cells, next_cells = columns[name], columns.get(next_name, ())
    if is_unnamed(name) and is_row_counter(cells):
        return True
    # The index of a filtered or shuffled data frame, if the next column holds distinct texts.
    if (is_unnamed(name) or _COUNTER_NAME.fullmatch(name)) and all(map(str.isdigit, cells)):
        return len(set(next_cells)) == len(cells) > 1 and not any(map(is_number, next_cells))
    return False
