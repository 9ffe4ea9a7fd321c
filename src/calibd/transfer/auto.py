"""The default transfer method, and its fallback for a model without a calibration set."""

import numpy as np
from msgspec import structs
from scipy.fft import idct

from calibd.arrays import Floats, Ints
from calibd.errors import InputError
from calibd.model.regression import Regression, average_regressions
from calibd.model.steps import build_offset_step
from calibd.transfer.algebra import center_columns
from calibd.transfer.axes import MAX_UNCOVERED_FRACTION, find_overlap
from calibd.transfer.data import MIN_CALIBRATION_SAMPLES, TransferData, count_lab_values
from calibd.transfer.priors import compute_dct, compute_prior_scales, find_outliers
from calibd.transfer.rebuild import SolverMethod, TransferSolver
from calibd.transfer.recalibration import DEFAULT_STRENGTH, LAB_OFFSET_WEIGHT, Recalibration
from calibd.transfer.response import DEFAULT_COSINE_COUNT, MIN_DERIVATIVE_CHANNELS, ResponseMap
from calibd.transfer.sst import SST

# The ridge of the coefficient correction, as a fraction of a standard's mean squared norm. It was
# tuned on the accuracy benchmark.
_CORRECTION_RIDGE = 0.05


class Auto(SolverMethod):
    """The default method: the most accurate transfer for the data, from one standard upward.

    With a calibration set it equals `Rebuild(response_map=True, smooth=True)`. A model imported
    without one keeps its coefficients, and the secondary's spectra are mapped to the primary; the
    secondary must then cover nine tenths of the model's range.

    Attributes
    ----------
    error_ : (targets,)
        The leave-one-out RMSE on the primary, without outlying lab values. It exists only with a
        calibration set.

    References
    ----------
    The method is calibd's own; docs/auto.md describes it.
    """

    def _build_solver(self, data: TransferData) -> TransferSolver:
        if count_lab_values(data.values) < MIN_CALIBRATION_SAMPLES:
            return _FixedModelSolver(data)
        return Recalibration(data, strength=DEFAULT_STRENGTH, response_map=True, smooth=True)


class _FixedModelSolver:
    """The response map from the secondary to the primary, then the mean of two corrections.

    SST is better with few standards. The other correction, a smooth update of the coefficients
    that makes the standards' predictions agree, is better with many.
    """

    def __init__(self, data: TransferData) -> None:
        primary, secondary = data.primary_axis, data.secondary_axis
        if len(find_overlap(primary, secondary).axis) < (1 - MAX_UNCOVERED_FRACTION) * len(primary):
            raise InputError(
                f"the secondary has {secondary}, but the model needs {primary.span} and has no "
                "calibration set for a refit; import it with one, or fit a model on that range"
            )
        self.data = data
        self._alignment, self._aligned = data.align_secondary()
        self._response = None
        if len(primary) >= MIN_DERIVATIVE_CHANNELS:
            scans = self._aligned.secondary
            self._response = ResponseMap(primary, scans, data.primary, DEFAULT_COSINE_COUNT)

    def fit_regression(self, rows: Ints) -> Regression:
        data = self._aligned.with_standards(rows)
        step = build_offset_step(np.zeros(len(data.primary_axis)))
        if self._response:
            step = self._response.build_step(self._response.fit_curves(rows, linear=True))
        step = structs.replace(step, offset=(data.primary - step(data.secondary)).mean(axis=0))
        mapped = step(data.secondary)
        members = [_correct_coefficients(data.regression, mapped, data.regression(data.primary))]
        if np.ptp(mapped, axis=0).any() and np.ptp(data.primary, axis=0).any():
            members.append(SST().adapt(structs.replace(data, secondary=mapped)))
        mean = average_regressions(members, [1 / len(members)] * len(members))
        errors = data.standard_values - mean(mapped)
        bias = np.nansum(np.where(find_outliers(errors), np.nan, errors), axis=0) / len(rows)
        corrected = Regression(mean.terms, mean.intercept + LAB_OFFSET_WEIGHT * bias)
        return corrected.prepend_steps((*self._alignment, step))

    def get_notes(self) -> tuple[str, ...]:
        return ("the model has no calibration set to refit on, so the spectra are mapped",)


def _correct_coefficients(model: Regression, spectra: Floats, expected: Floats) -> Regression:
    """Add to `model` a smooth ridge regression of its residuals on (standards, channels)."""
    residuals = expected - model(spectra)
    scales = compute_prior_scales(DEFAULT_COSINE_COUNT / 2, spectra.shape[1])
    x = compute_dct(center_columns(spectra))[:, : len(scales)] * scales
    gram = x @ x.T
    gram += _CORRECTION_RIDGE * gram.diagonal().mean() * np.eye(len(x))
    dct_weights = scales[:, None] * (x.T @ np.linalg.lstsq(gram, center_columns(residuals))[0])
    weights = idct(dct_weights, n=spectra.shape[1], axis=0, norm="ortho")
    intercept = residuals.mean(axis=0) - spectra.mean(axis=0) @ weights
    correction = Regression.from_steps((), weights, intercept)
    return average_regressions([model, correction], [1.0, 1.0])
