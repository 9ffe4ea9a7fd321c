"""Join of a lab file to spectra by sample id."""

import logging
import math
import statistics
from collections.abc import Sequence
from pathlib import Path

from msgspec import structs

from calibd.errors import InputError
from calibd.io.cells import check_single_sheet, is_row_counter, read_sheets
from calibd.io.columns import ColumnTable, parse_columns
from calibd.spectra.names import find_name, is_id_name, is_unnamed
from calibd.spectra.numbers import is_missing, parse_number
from calibd.spectra.pairing import IdIndex, format_ids, group_rows_by_id
from calibd.spectra.table import Spectra

_log = logging.getLogger(__name__)


def join_lab(
    spectra: Spectra, path: str | Path, *, sheet: str | None = None, decimal: str | None = None
) -> Spectra:
    """Add the columns of a lab file to `spectra`, replacing any of the same name.

    A sample that is absent from the file gets empty cells. `NA` and `<0.1` are kept as text, so
    they parse as NaN. Replicate analyses of a sample are averaged.

    Parameters
    ----------
    sheet : str, optional
        The sheet of a workbook. By default, the one that contains the sample ids.
    decimal : {".", ","}, optional
        The decimal separator. Detected by default.

    Raises
    ------
    InputError
        If the file has none of the ids, or an id matches two samples.
    """
    table, id_column = _read_lab_table(spectra, path, sheet, decimal)
    lab_rows = group_rows_by_id(table.get_text(id_column))
    lab_ids = IdIndex(lab_rows, str(path)).match_ids(spectra.ids, spectra.source)
    # The reverse match rejects a second analysis under `007` beside `7`, which would be lost.
    IdIndex(spectra.ids, spectra.source).match_ids(lab_rows, str(path))

    if replicated := [lab_id for lab_id in lab_ids.values() if len(lab_rows[lab_id]) > 1]:
        _log.warning("%s: averaged the repeated rows of %s", path, format_ids(replicated))
    note = f"lab values from {path}"
    if unmatched := [sample for sample in dict.fromkeys(spectra.ids) if sample not in lab_ids]:
        note += f", which lacks {format_ids(unmatched)}"
        _log.warning("%s has no row for %s", path, format_ids(unmatched))

    columns = {
        name: cells
        for name, cells in spectra.columns.items()
        if not table.find_column(name) and not any(find_name(new, [name]) for new in table.names)
    }
    for name in table.names:
        if name != id_column and any(cells := table.get_normalized(name)):
            merged = {
                sample: _merge_replicates([cells[row] for row in lab_rows[lab_id]])
                for sample, lab_id in lab_ids.items()
            }
            columns[name] = tuple(merged.get(sample, "") for sample in spectra.ids)
    return structs.replace(spectra, columns=columns, notes=(*spectra.notes, note))


def _read_lab_table(
    spectra: Spectra, path: str | Path, sheet: str | None, decimal: str | None
) -> tuple[ColumnTable, str]:
    """Return the sheet that contains the ids of `spectra`, and the name of its id column."""
    sample_ids = IdIndex(spectra.ids)
    tables = list(map(parse_columns, read_sheets(path, sheet=sheet, decimal=decimal)))
    matches = [(table, name) for table in tables if (name := _find_id_column(table, sample_ids))]
    check_single_sheet([table.grid for table, _ in matches], "--lab-sheet")
    if not matches:
        preview = format_ids([row[0] for row in tables[0].rows]) or "no rows"
        raise InputError(
            f"{path} ({preview}) has none of the ids of {spectra.source} "
            f"({format_ids(spectra.ids)}). It needs a header, a column of sample ids, and a column "
            "for each lab value"
        )
    return matches[0]


def _find_id_column(table: ColumnTable, sample_ids: IdIndex) -> str | None:
    """Return the column that matches the most `sample_ids`; None if none matches any.

    Columns named like ids take precedence, since a row counter or a column of integer lab values
    may match by chance.
    """
    names = list(filter(is_id_name, table.names)) or [
        name
        for name in table.names
        if not (is_unnamed(name) and is_row_counter(table.get_text(name)))
    ]
    counts = {name: sum(cell in sample_ids for cell in set(table.get_text(name))) for name in names}
    return max(names, key=counts.__getitem__) if any(counts.values()) else None


def _merge_replicates(cells: Sequence[str]) -> str:
    """Reduce the cells of one sample to their mean, or to "" if they are conflicting texts."""
    present = [cell for cell in cells if not is_missing(cell)]
    if len(set(present)) <= 1:
        return (present or cells)[0]
    values = list(map(parse_number, present))
    return "" if any(map(math.isnan, values)) else repr(statistics.fmean(values))
