"""Ranking of the transfer methods by cross-validation over the standards."""

import math
from collections.abc import Sequence
from copy import replace

import numpy as np
from msgspec import Struct

from calibd.arrays import Floats
from calibd.errors import InputError
from calibd.model.model import Model
from calibd.model.steps import apply_steps
from calibd.numerics.scale import compute_rms
from calibd.numerics.splits import select_kennard_stone, split_interleaved
from calibd.spectra.table import Spectra
from calibd.transfer.axes import build_alignment
from calibd.transfer.base import SpectralMap, TransferMethod
from calibd.transfer.data import TransferData
from calibd.transfer.progress import track_progress
from calibd.transfer.registry import METHODS, create_method
from calibd.transfer.selection import FAST_FOLD_COUNT, make_evaluation_folds
from calibd.workflows.transfer.inputs import TransferInputs, load_transfer_inputs
from calibd.workflows.validate import RegressionMetrics, compute_metrics

# The numbers of standards at which a learning curve is evaluated.
_CURVE_SIZES = (1, 2, 3, 5, 8, 12, 20, 40, 80)


class MethodResult(Struct, frozen=True, eq=False):
    """The cross-validation result of one transfer method.

    Attributes
    ----------
    method : str
        The method's name, as `transfer_model` takes it.
    predicted : (standards, targets)
        Each standard's prediction by a fit without it.
    metrics : tuple of RegressionMetrics
        One per target.
    estimator : TransferMethod or None
        Fitted on all the standards; None for the untransferred model.
    arms, correction_rate : float
        See `compute_arms` and `compute_correction_rate`. NaN if the method corrects no spectra.
    residuals : (standards, primary channels) or None
        For a spectral map, the mapped minus the primary spectra.
    ties_best : bool
        Whether the mean squared error is within one standard error of the best method's.
    """

    method: str
    predicted: Floats
    metrics: tuple[RegressionMetrics, ...]
    estimator: TransferMethod | None = None
    arms: float = math.nan
    correction_rate: float = math.nan
    residuals: Floats | None = None
    ties_best: bool = False

    @property
    def error(self) -> float:
        """The geometric mean of the targets' RMSEP, by which methods are ranked."""
        return math.prod(metrics.rmsep ** (1 / len(self.metrics)) for metrics in self.metrics)


class Comparison(Struct, frozen=True, eq=False):
    """The result of `compare`.

    Attributes
    ----------
    model, inputs
        The primary model, and the paired and screened standards.
    reference : (standards, targets)
        Lab values for a target with `from_lab`; otherwise the model's predictions on the primary.
    from_lab : tuple of bool
        For each target, whether at least two and at least half of the standards have a lab value.
    ranking : tuple of MethodResult
        By ascending `error`.
    untransferred : MethodResult or None
        The model without transfer; None if the secondary covers too little of its range.
    skipped : dict of str to str
        For each method that does not apply, the reason.
    """

    model: Model
    inputs: TransferInputs
    reference: Floats
    from_lab: tuple[bool, ...]
    ranking: tuple[MethodResult, ...]
    untransferred: MethodResult | None
    skipped: dict[str, str]

    @property
    def evaluation_scheme(self) -> str:
        """A description of the cross-validation and of its reference values."""
        count = len(self.reference)
        fold_count = len(make_evaluation_folds(count))
        scheme = "Leave-one-out" if fold_count == count else f"{fold_count}-fold cross-validation"
        targets = np.array(self.model.targets)
        sources = {"lab values": True, "the model's predictions on the primary": False}
        references = [
            source if mask.all() else f"{source} for {', '.join(targets[mask])}"
            for source, is_lab in sources.items()
            if (mask := np.equal(self.from_lab, is_lab)).any()
        ]
        return f"{scheme} on {count} standards, against {' and '.join(references)}"

    def compute_learning_curves(self, results: Sequence[MethodResult]) -> dict[str, Floats]:
        """Return, by method, (sizes, 2) rows of a number of standards and the `error` with it.

        Each test fold is predicted from the first training standards in Kennard–Stone order, so
        that every size is evaluated on the same samples.
        """
        data = self.inputs.data
        splits = [
            (train[select_kennard_stone(data.primary[train], len(train))], test)
            for train, test in split_interleaved(len(data.primary), FAST_FOLD_COUNT)
        ]
        max_size = min(len(train) for train, _ in splits)
        sizes = [size for size in _CURVE_SIZES if size < max_size] + [max_size]
        curves: dict[str, list[tuple[float, float]]] = {}
        jobs = [(r.method, r.estimator, size) for r in results if r.estimator for size in sizes]
        for name, estimator, size in track_progress(jobs, "learning curves", "fit"):
            predicted = np.empty_like(self.reference)
            try:
                for train, test in splits:
                    refit = estimator.refit_standards(data.with_standards(train[:size]))
                    predicted[test] = refit.regression_(data.secondary[test])
            except InputError:
                continue  # The method needs more standards, so its curve starts at a larger size.
            error = _build_result(name, predicted, self.reference).error
            curves.setdefault(name, []).append((size, error))
        return {name: np.array(curve) for name, curve in curves.items()}


def compare(
    model: Model,
    secondary: Spectra,
    primary: Spectra | None = None,
    *,
    methods: Sequence[str] | None = None,
) -> Comparison:
    """Rank transfer methods by their prediction error on held-out standards.

    Parameters
    ----------
    model : Model
        A model with numeric targets.
    secondary : Spectra
        The standards on the secondary instrument.
    primary : Spectra, optional
        The standards on the primary, paired by id. By default, the model's calibration set.
    methods : sequence of str, optional
        Names from `calibd.transfer.METHODS`; by default all.

    Returns
    -------
    Comparison
        `ranking[0].method` names the best method, and `skipped` those that do not apply.

    Raises
    ------
    InputError
        If the model is a classifier, fewer than two standards pair up, or no method applies.
    """
    if not model.primary.predictor.predicts_numbers:
        raise InputError("compare ranks methods by RMSEP, but this model has no numeric target")
    estimators = {name: create_method(name) for name in methods or METHODS}
    inputs = load_transfer_inputs(model, secondary, primary)
    data, count = inputs.data, len(inputs.ids)
    if count < 2:
        raise InputError(
            f"{secondary.source}: compare needs 2 or more standards with the same ids on both "
            f"instruments, so that one can be left out, but has {count}"
        )
    from_lab = np.isfinite(data.standard_values).sum(axis=0) >= max(2, count / 2)
    reference = np.where(from_lab, data.standard_values, data.regression(data.primary))

    results, skipped = [], {}
    for name, estimator in track_progress(estimators.items(), "comparing", "method"):
        try:
            results.append(_evaluate_method(name, estimator, data, reference))
        except InputError as error:
            skipped[name] = str(error)
    if not results:
        raise InputError(f"no method applies: {'; '.join(skipped.values())}")
    ranking, baseline = _rank_results(results, reference), _evaluate_untransferred(data, reference)
    return Comparison(model, inputs, reference, (*from_lab.tolist(),), ranking, baseline, skipped)


def compute_arms(differences: Floats) -> float:
    """Return the ARMS of (scans, channels) spectral differences: the mean of each scan's RMS."""
    return float(compute_rms(differences, axis=1).mean())


def compute_correction_rate(arms_before: float, arms_after: float) -> float:
    """Return the fraction of the squared ARMS that a transfer removed."""
    return 1 - (arms_after / arms_before) ** 2 if arms_before > 0 else math.nan


def _build_result(name: str, predicted: Floats, reference: Floats) -> MethodResult:
    metrics = tuple(map(compute_metrics, predicted.T, reference.T, strict=True))
    return MethodResult(name, predicted, metrics)


def _evaluate_method(
    name: str, estimator: TransferMethod, data: TransferData, reference: Floats
) -> MethodResult:
    if len(reference) <= estimator.min_standards:
        raise InputError(
            f"needs {estimator.min_standards + 1} standards to leave one out, not {len(reference)}"
        )
    estimator.adapt(data)
    in_sample = estimator.compute_differences(data.secondary, data.primary)
    if in_sample is None:
        predicted = estimator.cross_val_predict(data)
        if np.isnan(predicted).any():
            raise InputError("cannot be fitted with a standard left out; scan more samples")
        return replace(_build_result(name, predicted, reference), estimator=estimator)

    predicted, after = np.empty_like(reference), np.empty_like(in_sample[1])
    for test, refit in estimator.iter_fold_fits(data):
        predicted[test] = refit.regression_(data.secondary[test])
        differences = refit.compute_differences(data.secondary[test], data.primary[test])
        _, after[test] = differences or in_sample
    return replace(
        _build_result(name, predicted, reference),
        estimator=estimator,
        arms=compute_arms(after),
        correction_rate=compute_correction_rate(compute_arms(in_sample[0]), compute_arms(after)),
        residuals=after if isinstance(estimator, SpectralMap) else None,
    )


def _evaluate_untransferred(data: TransferData, reference: Floats) -> MethodResult | None:
    try:
        alignment = build_alignment(data.secondary_axis, data.primary_axis)
    except InputError:
        return None
    resampled = apply_steps(alignment, data.secondary)
    residuals = resampled - data.primary
    result = _build_result("none", data.regression(resampled), reference)
    return replace(result, arms=compute_arms(residuals), correction_rate=0.0, residuals=residuals)


@np.errstate(divide="ignore", invalid="ignore")
def _rank_results(results: list[MethodResult], reference: Floats) -> tuple[MethodResult, ...]:
    """Sort by error, and set `ties_best` by the one-standard-error rule."""
    results = sorted(results, key=lambda result: result.error)
    best = results[0]
    scales = np.array([metrics.rmsep for metrics in best.metrics])
    squares = np.ma.masked_invalid(((best.predicted - reference) / scales) ** 2).mean(axis=1)
    standard_error = squares.std(ddof=1) / np.sqrt(squares.count()) if squares.count() > 1 else 0.0
    limit = best.error * math.sqrt(1 + standard_error)
    return tuple(replace(result, ties_best=result.error <= limit) for result in results)
