"""Import of a regression that a vendor's software exported as a table of coefficients."""

import re
from collections.abc import Mapping, Sequence
from itertools import compress, zip_longest
from pathlib import Path

import numpy as np

from calibd.arrays import Floats
from calibd.calibration.preprocessing import PreprocessingConfig
from calibd.errors import InputError, prefix_errors
from calibd.io.cells import count_used_cells, read_cells
from calibd.model.model import Model
from calibd.model.regression import Regression
from calibd.spectra.axis import Axis
from calibd.spectra.numbers import is_number, parse_number
from calibd.spectra.resample import build_resampler
from calibd.spectra.table import Spectra
from calibd.spectra.units import convert_signal, parse_signal_unit
from calibd.workflows.importers.base import attach_calibration, build_imported_model
from calibd.workflows.inputs import resolve_target_names

# Text cells in rows of equal length. Numbers have decimal points.
type Grid = Sequence[Sequence[str]]

_INTERCEPT_LABEL = re.compile(r"\s*\(?(intercept|b_?0|offset|bias|const|constant)\)?\s*", re.I)


def import_coefficients(
    path: str | Path,
    *,
    targets: Sequence[str] = (),
    intercepts: Sequence[float] = (),
    preprocessing: PreprocessingConfig | None = None,
    calibration: Spectra | None = None,
    axis: Axis | None = None,
    axis_unit: str = "",
    unit: str = "",
    rename: Mapping[str, str] | None = None,
    decimal: str | None = None,
) -> Model:
    """Import the model y = preprocessed spectrum · coefficients + intercept.

    Parameters
    ----------
    path
        A table with a row per channel: its position, then a coefficient per target. A header
        names the targets, and a row labelled `intercept` gives their intercepts. The table may
        be transposed.
    targets, intercepts, axis : optional
        What the file lacks. `axis` defaults to that of `calibration`.
    preprocessing : PreprocessingConfig, optional
        What the vendor's software applies before the coefficients.
    calibration : Spectra, optional
        The calibration set, which gives the limits and, with lab values, the interval.
    axis_unit, unit : str, optional
        The units of the file's positions and of the signal.
    rename : mapping of str to str, optional
        As in `calibd.fit`.
    decimal : str, optional
        The file's decimal separator; by default detected.
    """
    rows = read_grid(path, decimal)
    if len(rows) < len(rows[0]):
        rows = transpose_grid(rows)
    with prefix_errors(path):
        start = next((index for index, row in enumerate(rows) if is_number(row[-1])), None)
        if start is None:
            raise InputError("no row of numbers")
        header, rows = rows[start - 1] if start else (), rows[start:]
        if len(rows[0]) > 1:
            axis, weights, intercept = parse_labelled_rows(rows, axis_unit)
            header = header[1:]
        elif axis := axis or (calibration.axis if calibration else None):
            weights, intercept = parse_numbers(rows), None
        else:
            raise InputError(
                "coefficients, but no column of positions before them; add one, or take the axis "
                "from a file of spectra with --axis-from"
            )
        if len(weights) != len(axis):
            raise InputError(f"{len(weights)} coefficients, but the axis has {axis}")
        columns, count = tuple(targets or header), weights.shape[1]
        if len(columns) != count or not all(columns) or any(map(_is_intercept, columns)):
            raise InputError(
                f"{count} set(s) of coefficients, but the names are "
                f"{', '.join(map(repr, columns)) or 'missing'}; name each with --target"
            )
        if intercept is None:
            intercept = np.array(intercepts, np.float64)
            if len(intercept) != count or not np.isfinite(intercept).all():
                raise InputError(
                    "no row labelled `intercept`; add one, or give --intercept for each of the "
                    f"{count} target(s), even if it is 0"
                )
        elif len(intercepts):
            raise InputError("the file has its own intercept; leave out --intercept")

    unit = parse_signal_unit(unit) or (calibration.unit if calibration else "")
    preprocessing, spectra = preprocessing or PreprocessingConfig(), np.empty((0, len(axis)))
    if preprocessing.scatter == "msc":
        if calibration is None:
            raise InputError("MSC needs the mean calibration spectrum; give --calibration")
        resample = build_resampler(calibration.axis, axis)
        spectra = resample(convert_signal(calibration.values, calibration.unit, unit))
        spectra = spectra[np.isfinite(spectra).all(axis=1)]
    steps = preprocessing.build_steps(axis, spectra)
    regression = Regression.from_steps(steps, weights, intercept)
    names = resolve_target_names(columns, rename)
    model = build_imported_model(regression, steps, names, axis, unit, "coefficients")
    return attach_calibration(model, calibration, columns) if calibration else model


def read_grid(path: str | Path, decimal: str | None = None) -> Grid:
    """Read the cells of a table file, without its empty rows and columns."""
    cells = read_cells(Path(path), decimal=decimal)
    rows = [cells.normalize_cells(row[: count_used_cells(row)]) for row in cells if any(row)]
    if not rows:
        raise InputError(f"{path}: the file is empty")
    return transpose_grid([column for column in transpose_grid(rows) if any(column)])


def transpose_grid(rows: Grid) -> Grid:
    """Return the columns of `rows`, padding short rows with empty cells."""
    return list(zip_longest(*rows, fillvalue=""))


def parse_labelled_rows(rows: Grid, axis_unit: str) -> tuple[Axis, Floats, Floats | None]:
    """Parse rows that start with an axis position, or with a label such as `intercept`.

    Returns
    -------
    axis : Axis
    weights : (channels, outputs)
    intercept : (outputs,) or None
    """
    labels = [row[0] for row in rows]
    values = parse_numbers([row[1:] for row in rows], labels)
    mask = np.array([_is_intercept(label) for label in labels])
    if mask.sum() > 1:
        names = " and ".join(map(repr, compress(labels, mask)))
        raise InputError(f"{names} are each a constant term; keep their sum")
    axis = parse_axis(list(compress(labels, ~mask)), axis_unit)
    return axis, values[~mask], values[mask][0] if mask.any() else None


def parse_numbers(rows: Grid, labels: Sequence[str] = ()) -> Floats:
    """Parse every cell. InputError names the first that is not a number, by its row's label."""
    values = np.array([[parse_number(cell) for cell in row] for row in rows])
    if np.isnan(values).any():
        row, column = np.argwhere(np.isnan(values))[0].tolist()
        location = f"at {labels[row]}" if labels else f"in row {row + 1} of the numbers"
        raise InputError(
            f"{rows[row][column]!r} {location} is not a number; "
            "write 0 for a channel that is not used"
        )
    return values


def parse_axis(labels: Sequence[str], unit: str) -> Axis:
    """Parse row or column labels as the positions of an axis."""
    positions = [parse_number(label) for label in labels]
    if invalid := list(compress(labels, np.isnan(positions))):
        raise InputError(f"{invalid[0]!r} is neither a position on the axis nor `intercept`")
    try:
        return Axis.from_values(positions, unit)
    except InputError as error:
        raise InputError(f"{error}; the labels must be the axis") from None


def _is_intercept(label: str) -> bool:
    return bool(_INTERCEPT_LABEL.fullmatch(label))
