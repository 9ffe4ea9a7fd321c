"""Recalibration with a penalty on the directions in which two instruments differ."""

from typing import ClassVar, Protocol

import numpy as np

from calibd.arrays import Floats, Ints
from calibd.model.regression import Regression
from calibd.numerics.splits import DEFAULT_FOLD_COUNT, Split, split_interleaved
from calibd.transfer.base import ModelMethod
from calibd.transfer.data import TransferData
from calibd.transfer.recalibration import DEFAULT_STRENGTH, Recalibration
from calibd.transfer.selection import FAST_FOLD_COUNT, make_evaluation_folds

# With more elements than this in the calibration spectra, a fold takes over 0.1 s.
_LARGE_CALIBRATION_SIZE = 1_000_000


class TransferSolver(Protocol):
    """The part of a fit that is computed once, and shared by every subset of the standards."""

    data: TransferData

    def fit_regression(self, rows: Ints) -> Regression:
        """Fit the regression on the secondary's own axis, using only the standards in `rows`."""

    def get_notes(self) -> tuple[str, ...]:
        """Return the notes on the fit for the model's provenance."""


class SolverMethod(ModelMethod):
    """A method that reuses a `TransferSolver` to cross-validate quickly.

    A subclass implements `_build_solver(data)`.
    """

    needs_same_axis: ClassVar[bool] = False

    @property
    def error_(self) -> Floats:
        """The (targets,) RMSECV on the primary without outliers, if the model was recalibrated."""
        if not isinstance(self.solver_, Recalibration):
            raise AttributeError("a model with no calibration set has no cross-validated error")
        return self.solver_.compute_rmsecv()

    def predict_held_out(self, data: TransferData) -> Floats:
        """Predict each secondary standard by a fit that excludes it.

        Many standards or a large calibration set use five folds in place of leave-one-out. The
        calibration set stays complete, as it does for a method that keeps the primary's model.

        Returns
        -------
        predictions : (standards, targets)
            NaN if there is only one standard.
        """
        count = len(data.secondary)
        is_slow = count > DEFAULT_FOLD_COUNT or data.spectra.size > _LARGE_CALIBRATION_SIZE
        splits = split_interleaved(count, FAST_FOLD_COUNT if is_slow else DEFAULT_FOLD_COUNT)
        return self._predict_splits(data, splits)

    def cross_val_predict(self, data: TransferData) -> Floats:
        """Predict as `predict_held_out` does, but on the evaluation folds of all other methods."""
        return self._predict_splits(data, make_evaluation_folds(len(data.secondary)))

    def get_notes(self) -> tuple[str, ...]:
        """Return the solver's notes for the model's provenance."""
        return tuple(f"{type(self).__name__}: {note}" for note in self.solver_.get_notes())

    def _build_solver(self, data: TransferData) -> TransferSolver:
        raise NotImplementedError

    def _adapt(self, data: TransferData) -> Regression:
        self.solver_ = self._build_solver(data)
        return self.solver_.fit_regression(np.arange(len(data.secondary)))

    def _predict_splits(self, data: TransferData, splits: list[Split]) -> Floats:
        if not hasattr(self, "solver_") or self.solver_.data is not data:
            self.adapt(data)
        predictions = np.full(data.standard_values.shape, np.nan)
        for train, test in splits if len(splits) > 1 else ():
            predictions[test] = self.solver_.fit_regression(train)(data.secondary[test])
        return predictions


class Rebuild(SolverMethod):
    """Refit the calibration so that it is insensitive to the differences between the instruments.

    The weights are b = (XᵀX + g·N·C + λI)⁻¹ Xᵀy on the centred calibration set of N samples. C is
    the covariance of the standards' differences, with their noise distributed over all channels.
    λ is derived from the marginal likelihood, and the mean difference enters the intercept. The
    fit uses the range that both axes cover.

    Parameters
    ----------
    strength : float
        g, the weight of the penalty on the differences.
    response_map : bool
        Whether to map the calibration set to the secondary first; see `calibd.transfer.response`.
    smooth : bool
        Whether to average over smoothness priors in place of λI; see `calibd.transfer.priors`.

    Attributes
    ----------
    error_ : (targets,)
        The leave-one-out RMSE on the primary, without outlying lab values.

    References
    ----------
    The method is calibd's own; docs/auto.md describes it. The marginal likelihood follows MacKay,
    Neural Computation 4, 1992.
    """

    needs_calibration_set = True
    _minimums = (("strength", 0.0),)

    def __init__(
        self, strength: float = DEFAULT_STRENGTH, response_map: bool = False, smooth: bool = False
    ) -> None:
        self.strength = strength
        self.response_map = response_map
        self.smooth = smooth

    def _build_solver(self, data: TransferData) -> TransferSolver:
        return Recalibration(data, self.strength, self.response_map, self.smooth)
