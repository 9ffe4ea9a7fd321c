"""Import of a transfer matrix that was fitted outside calibd."""

from pathlib import Path

import numpy as np

from calibd.arrays import Floats
from calibd.calibration.preprocessing import build_linear_step
from calibd.errors import InputError, prefix_errors
from calibd.model.model import Model
from calibd.model.records import Provenance
from calibd.model.regression import Regression
from calibd.model.steps import Step
from calibd.spectra.axis import Axis
from calibd.spectra.numbers import is_number
from calibd.spectra.resample import build_resampler
from calibd.spectra.table import Spectra
from calibd.transfer.base import TransferMethod
from calibd.transfer.data import TransferData
from calibd.workflows.importers import coefficients
from calibd.workflows.transfer.adapt import adapt_model
from calibd.workflows.transfer.inputs import load_transfer_inputs

_NO_STANDARDS_NOTE = (
    "no standards, so these are off: T² and Q (a wrong spectrum can get a number), intervals and "
    "drift detection; import again with --secondary to have them"
)


class Matrix(TransferMethod):
    """A transfer by a fixed `step`. The class name is stored as `provenance.method`."""

    needs_same_axis = False

    def __init__(self, step: Step) -> None:
        self.step = step

    def _adapt(self, data: TransferData) -> Regression:
        return data.regression.prepend_steps([self.step])

    def predict_held_out(self, data: TransferData) -> Floats:
        """Predict the standards without refitting, as the step was not fitted on them here."""
        return self.regression_(data.secondary)

    def get_notes(self) -> tuple[str, ...]:
        """Return the condition under which the interval is valid."""
        return ("the interval holds only if the matrix was not made from these same standards",)


def import_matrix(
    model: Model,
    path: str | Path,
    *,
    transpose: bool = False,
    axis: Axis | None = None,
    secondary: Spectra | None = None,
    primary: Spectra | None = None,
    instrument: str = "",
    decimal: str | None = None,
) -> Model:
    """Return `model` behind the map: primary spectrum = secondary spectrum · matrix + offset.

    Parameters
    ----------
    path
        A table with a row per secondary channel and a column per primary channel. If its first
        cell is not a number, the first row and column are the two axes, and a row labelled
        `offset` is added to the product.
    transpose : bool, default False
        Whether the rows are the primary's channels instead.
    axis : Axis, optional
        The secondary's axis, if the file has none; by default that of `secondary`, or the model's.
    secondary, primary, instrument : optional
        As in `transfer_model`. The standards give the limits and the interval.
    decimal : str, optional
        The file's decimal separator; by default detected.
    """
    predictor, model_axis = model.primary.predictor, model.primary.axis
    if not predictor.predicts_numbers:
        raise InputError("a matrix can be imported only for a model that predicts numbers")
    rows = coefficients.read_grid(path, decimal)
    rows = coefficients.transpose_grid(rows) if transpose else rows
    with prefix_errors(path):
        if is_number(rows[0][0]):
            matrix, offset = coefficients.parse_numbers(rows), None
            output_axis = model_axis if matrix.shape[1] == len(model_axis) else model.axis
            axis = axis or (secondary.axis if secondary else output_axis)
            if matrix.shape != (len(axis), len(output_axis)):
                raise InputError(
                    f"the matrix is {len(matrix)} × {matrix.shape[1]}, but the secondary has "
                    f"{axis} and the primary {output_axis}. Use --transpose or --axis-from, or "
                    "label the rows and columns with their positions, and any constant row with "
                    "`offset`"
                )
        else:
            output_axis = coefficients.parse_axis(rows[0][1:], model_axis.unit)
            axis, matrix, offset = coefficients.parse_labelled_rows(rows[1:], model_axis.unit)

    resample = build_resampler(output_axis, model_axis)
    offset = np.zeros(len(output_axis)) if offset is None else offset
    step, window = build_linear_step(resample(matrix), resample(offset[None])[0]), (0, len(axis))
    if secondary is not None:
        if not axis.is_close(secondary.axis):
            raise InputError(f"{secondary.source}: {secondary.axis}, but the matrix takes {axis}")
        inputs = load_transfer_inputs(model, secondary, primary, window=window)
        return adapt_model(model, inputs, Matrix(step), instrument=instrument, origin="import")
    return Model(
        targets=model.targets,
        axis=axis,
        unit=model.primary.unit,
        window=window,
        predictor=predictor.prepend_steps([step]),
        calibration_range=model.calibration_range,
        primary=model.primary,
        provenance=Provenance("import", Matrix.__name__, model.id, notes=(_NO_STANDARDS_NOTE,)),
        instrument=instrument,
    )
