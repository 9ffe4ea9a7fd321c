"""Base classes of the transfer methods. A method is a `SpectralMap` or a `ModelMethod`.

A parameter left at None is tuned during the fit, and stored under its name with a trailing
underscore. `get_fitted_params` and the clone methods rely on this convention.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from numbers import Integral, Real
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn import base as skl
from sklearn.utils.validation import check_is_fitted

from calibd.arrays import Floats, Ints
from calibd.errors import InputError
from calibd.model.regression import Regression
from calibd.model.steps import Step, apply_steps
from calibd.transfer import data as transfer_data
from calibd.transfer import selection
from calibd.transfer.axes import build_alignment
from calibd.transfer.data import MIN_CALIBRATION_SAMPLES, AxisLike, TransferData, validate_secondary

# Pairs of a numeric parameter's name and its minimum, whose type is the parameter's type.
type Minimums = tuple[tuple[str, float], ...]

# Parameters tuned on a few standards bias the error on those standards, so each refit tunes them
# again. With more standards than this, the result hardly depends on any single one.
_MAX_STANDARDS_TO_RETUNE = 20


class TransferMethod(skl.BaseEstimator):
    """The interface through which `transfer`, `compare` and refits use every method.

    Attributes
    ----------
    min_standards : int
        The number of paired standards required; 0 for a method that uses none.
    min_unlabelled : int
        The number of secondary spectra required, paired or not.
    needs_calibration_set : bool
        Whether the method requires the primary's calibration spectra and lab values.
    needs_same_axis : bool
        Whether the secondary is resampled onto the primary's axis before the method is fitted.
    alignment_ : tuple of Step
        That resampling; empty if there is none.
    regression_ : Regression
        The result of `adapt`.
    """

    min_standards: ClassVar[int] = 1
    min_unlabelled: ClassVar[int] = 0
    needs_calibration_set: ClassVar[bool] = False
    needs_same_axis: ClassVar[bool] = True
    _minimums: ClassVar[Minimums] = ()
    # The parameters that are tuned on the calibration set alone, without the standards.
    _calibration_params: ClassVar[tuple[str, ...]] = ()

    def adapt(self, data: TransferData) -> Regression:
        """Fit the method, and return the regression for spectra on `data.secondary_axis`.

        Raises
        ------
        InputError
            If a parameter is invalid, or `data` is insufficient for this method.
        """
        self._check_data(data)
        self.alignment_: tuple[Step, ...] = ()
        self.n_features_in_ = len(data.secondary_axis)
        if self.needs_same_axis:
            self.alignment_, data = data.align_secondary()
        self.regression_ = self._adapt(data).prepend_steps(self.alignment_)
        return self.regression_

    def _adapt(self, data: TransferData) -> Regression:
        """Fit on validated `data`, which is already aligned if `needs_same_axis` is set."""
        raise NotImplementedError

    def get_fitted_params(self) -> dict[str, Any]:
        """Return the parameters in effect after the fit, whether tuned or given."""
        check_is_fitted(self)
        params = self.get_params(deep=False)
        return {name: getattr(self, f"{name}_", value) for name, value in params.items()}

    def clone_with_fitted_params(self) -> Self:
        """Return an unfitted copy that tunes nothing, and so is fast to fit on other standards."""
        return skl.clone(self).set_params(**self.get_fitted_params())

    def clone_for_retuning(self) -> Self:
        """Return an unfitted copy that keeps only what was tuned without the standards."""
        params = {name: self.get_fitted_params()[name] for name in self._calibration_params}
        return skl.clone(self).set_params(**params)

    def refit_standards(self, data: TransferData) -> Self:
        """After `adapt`, return a copy fitted to the same calibration with other standards."""
        retune = len(data.secondary) <= _MAX_STANDARDS_TO_RETUNE
        copy = self.clone_for_retuning() if retune else self.clone_with_fitted_params()
        copy.adapt(data)
        return copy

    def iter_fold_fits(self, data: TransferData) -> Iterator[tuple[Ints, Self]]:
        """After `adapt(data)`, yield each evaluation fold's test rows and a fit without them."""
        for train, test in selection.make_evaluation_folds(len(data.secondary)):
            yield test, self.refit_standards(data.with_standards(train))

    def predict_held_out(self, data: TransferData) -> Floats:
        """After `adapt(data)`, predict each secondary standard by a fit that excludes it.

        Returns
        -------
        predictions : (standards, targets)
            NaN if the remaining standards are insufficient for the method.
        """
        predictions = np.full(data.standard_values.shape, np.nan)
        with suppress(InputError):
            for test, estimator in self.iter_fold_fits(data):
                predictions[test] = estimator.regression_(data.secondary[test])
        return predictions

    def cross_val_predict(self, data: TransferData) -> Floats:
        """Predict as `predict_held_out` does, but always on the evaluation folds.

        A subclass may use fewer folds in `predict_held_out` to save time. A ranking of methods
        needs the same folds for all of them.
        """
        return self.predict_held_out(data)

    def compute_differences(
        self, secondary: Floats, primary: Floats
    ) -> tuple[Floats, Floats] | None:
        """Return secondary − primary before and after transfer; None if no spectra are mapped."""
        return None

    def get_notes(self) -> tuple[str, ...]:
        """Return the notes on the fit for the model's provenance."""
        tuned = self.format_tuned_params()
        return (f"{type(self).__name__}: {tuned}",) if tuned else ()

    def format_tuned_params(self) -> str:
        """Format the tuned parameters, as in "half_window = 4; n_components = 2"."""
        params, parts = self.get_params(deep=False), []
        for name, value in self.get_fitted_params().items():
            values = value if isinstance(value, tuple) else (value,)
            if params[name] is None and all(isinstance(v, int | float | str) for v in values):
                texts = (f"{v:.3g}" if isinstance(v, float) else str(v) for v in values)
                parts.append(f"{name} = {', '.join(texts)}")
        return "; ".join(parts)

    def _check_data(self, data: TransferData) -> None:
        self._check_inputs(data.secondary, data.primary, len(data.unlabelled))
        count = transfer_data.count_lab_values(data.values)
        if self.needs_calibration_set and count < MIN_CALIBRATION_SAMPLES:
            raise InputError(
                f"{type(self).__name__} needs the primary's calibration set, with at least "
                f"{MIN_CALIBRATION_SAMPLES} lab values per target, but the model holds {count}; "
                "use a method that maps spectra, such as sst"
            )

    def _check_inputs(self, secondary: Floats, primary: Floats, scan_count: int) -> None:
        """Check the parameters, the paired standards and the number of secondary scans."""
        for name, minimum in self._minimums:
            kind, noun = (Integral, "an integer") if type(minimum) is int else (Real, "a number")
            param = getattr(self, name)
            values = param if isinstance(param, tuple | list) else [param]
            if param is not None and not all(
                isinstance(v, kind) and float(v) >= minimum for v in values
            ):
                raise InputError(f"{name} must be {noun} of at least {minimum:g}, not {param!r}")
        if len(secondary) < self.min_standards:
            raise InputError(
                f"{type(self).__name__} needs {self.min_standards} or more standards scanned on "
                f"both instruments, but has {len(secondary)}; scan more, or choose another method"
            )
        for name, spectra in ("secondary", secondary), ("primary", primary):
            if self.min_standards > 1 and all((row == spectra[0]).all() for row in spectra[1:]):
                raise InputError(
                    f"{type(self).__name__} needs standards that differ, "
                    f"but the {len(spectra)} {name} spectra are all the same"
                )
        if scan_count < self.min_unlabelled:
            raise InputError(
                f"{type(self).__name__} needs {self.min_unlabelled} or more secondary spectra of "
                f"typical samples, but has {scan_count}; scan more, or choose another method"
            )


class SpectralMap(skl.ClassNamePrefixFeaturesOutMixin, skl.TransformerMixin, TransferMethod):
    """A transformer from a secondary spectrum to the one that the primary would have measured.

    A subclass implements `_fit(secondary, primary, loss)`.

    Attributes
    ----------
    steps_ : tuple of Step
        The whole map from the secondary's channels to the primary's, resampling included.
    axes_ : tuple of Axis
        The axes of the secondary's and the primary's spectra that `_fit` receives.
    """

    def fit(
        self,
        X: ArrayLike,
        y: ArrayLike | None = None,
        *,
        primary: ArrayLike | None = None,
        secondary_axis: AxisLike = None,
        primary_axis: AxisLike = None,
    ) -> Self:
        """Fit the map on the same standards scanned on both instruments.

        Parameters left at None are tuned on the squared error of the spectra.

        Parameters
        ----------
        X : (standards, secondary channels)
        y : (standards, primary channels)
        primary : (standards, primary channels), optional
            Replaces `y` in a Pipeline whose `y` holds lab values.
        secondary_axis, primary_axis : Axis or (channels,), optional
            Arrays must share a unit. Required only if the instruments' channels differ.

        Raises
        ------
        InputError
            If a parameter is invalid, or the standards are too few, unpaired or all the same.
        """
        xs = validate_secondary(self, X, reset=True)
        primary = y if primary is None else primary
        if primary is None or np.asarray(primary).ndim != 2:
            raise InputError(
                f"{type(self).__name__} needs the primary's spectra, one per row: "
                "call fit(secondary, primary), or pass primary= in a Pipeline"
            )
        xp = transfer_data.validate_primary(primary, len(xs) if self.min_standards else None)
        self._check_inputs(xs, xp, len(xs))
        if self.needs_same_axis or secondary_axis is not None or primary_axis is not None:
            source, target = transfer_data.validate_axes(xs, xp, secondary_axis, primary_axis)
        else:
            # A method that needs no common axis assumes that both span the same range.
            source, target = (transfer_data.make_default_axis(x.shape[1]) for x in (xs, xp))
        self.alignment_ = build_alignment(source, target) if self.needs_same_axis else ()
        self.axes_ = (target if self.needs_same_axis else source, target)
        steps = self._fit(apply_steps(self.alignment_, xs), xp, selection.compute_spectral_loss)
        self.steps_ = (*self.alignment_, *steps)
        return self

    def transform(self, X: ArrayLike) -> Floats:
        """Map (scans, secondary channels) spectra to (scans, primary channels)."""
        check_is_fitted(self, "steps_")
        return apply_steps(self.steps_, validate_secondary(self, X, reset=False))

    def compute_differences(self, secondary: Floats, primary: Floats) -> tuple[Floats, Floats]:
        """Return secondary − primary before and after transfer, each (scans, primary channels).

        The first is NaN if the secondary lacks too much of the primary's range to be resampled.
        """
        after = apply_steps(self.steps_, secondary) - primary
        try:
            alignment = self.alignment_ or build_alignment(*self.axes_)
        except InputError:
            return np.full_like(after, np.nan), after
        return apply_steps(alignment, secondary) - primary, after

    @property
    def _n_features_out(self) -> int:
        return len(self.axes_[1])

    def _fit(self, secondary: Floats, primary: Floats, loss: selection.Loss) -> Sequence[Step]:
        """Fit the map between standards on `axes_`, and tune parameters left at None by `loss`."""
        raise NotImplementedError

    def _adapt(self, data: TransferData) -> Regression:
        self.axes_ = (data.secondary_axis, data.primary_axis)
        steps = self._fit(data.secondary, data.primary, selection.make_prediction_loss(data))
        self.steps_ = (*self.alignment_, *steps)
        return data.regression.prepend_steps(steps)


class ModelMethod(skl.MultiOutputMixin, skl.RegressorMixin, TransferMethod):
    """A regressor that fits a separate regression for the secondary.

    A subclass implements `_adapt(data)`.
    """

    def fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        *,
        secondary: ArrayLike | None = None,
        primary: ArrayLike | None = None,
        standard_values: ArrayLike | None = None,
        secondary_axis: AxisLike = None,
        primary_axis: AxisLike = None,
    ) -> Self:
        """Calibrate a PLS model on the primary, and adapt it to the secondary.

        Parameters
        ----------
        X, y : (samples, primary channels), (samples,) or (samples, targets)
            The primary's calibration set, with NaN for a missing lab value.
        secondary : (scans, secondary channels)
            The standards, or unpaired scans for a method that needs no standards.
        primary : (scans, primary channels), optional
            The same standards on the primary, in the same order.
        standard_values : (scans,) or (scans, targets), optional
            The standards' lab values.
        secondary_axis, primary_axis : Axis or (channels,), optional
            Arrays must share a unit. Required only if the instruments' channels differ.

        Raises
        ------
        InputError
            If a parameter is invalid, or the arrays are inconsistent or insufficient.
        """
        if secondary is None:
            raise InputError(
                f"{type(self).__name__} needs the secondary's spectra: "
                "call fit(X, y, secondary=…, primary=…)"
            )
        scans = validate_secondary(self, secondary, reset=True)
        axes = (secondary_axis, primary_axis)
        self.adapt(transfer_data.build_transfer_data(X, y, scans, primary, standard_values, *axes))
        self.is_y_1d_ = np.asarray(y).ndim == 1
        return self

    def predict(self, X: ArrayLike) -> Floats:
        """Map (scans, secondary channels) to (scans, targets), or to (scans,) if `y` was 1-D."""
        check_is_fitted(self, "regression_")
        predictions = self.regression_(validate_secondary(self, X, reset=False))
        return predictions[:, 0] if getattr(self, "is_y_1d_", False) else predictions
