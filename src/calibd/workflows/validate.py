"""Validation of a model's predictions against lab values or known labels."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from copy import replace
from itertools import compress

import numpy as np
from msgspec import Struct
from scipy.special import bdtr, stdtrit

from calibd.arrays import Floats
from calibd.calibration.intervals import COVERAGE
from calibd.errors import InputError
from calibd.model.classifiers import UNKNOWN_CLASS
from calibd.model.model import Model
from calibd.model.prediction import Prediction
from calibd.numerics.scale import compute_rms, find_hampel_outliers
from calibd.spectra.names import find_name
from calibd.spectra.numbers import is_missing
from calibd.spectra.optics.recipes import apply_recipe
from calibd.spectra.pairing import IdIndex, format_ids
from calibd.spectra.table import Spectra
from calibd.status import Status

# The probability in each tail of the tests of bias, slope and coverage, for 95% confidence.
_TAIL_PROBABILITY = 0.025
# The usual limit of the modified z-score (Iglewicz and Hoaglin, 1993).
_OUTLIER_Z = 3.5
# The MAD of fewer residuals is too variable for an outlier test.
_MIN_SCANS_FOR_OUTLIERS = 10


class RegressionMetrics(Struct, frozen=True):
    """The validation statistics of one target, as in ISO 12099; NaN if there are too few samples.

    Attributes
    ----------
    count : int
        The number of predictions that have a reference value.
    rmsep, bias, sep : float
        With e = predicted − reference: √mean(e²), mean(e), and the standard deviation of e.
    slope, intercept, r2 : float
        Of the least-squares line reference = slope · predicted + intercept.
    rpd : float
        The standard deviation of the reference values over `sep`.
    bias_limit, slope_limit : float
        The 95% confidence limits of |bias| and |slope − 1|, from Student's t.
    """

    count: int
    rmsep: float = math.nan
    bias: float = math.nan
    sep: float = math.nan
    slope: float = math.nan
    intercept: float = math.nan
    r2: float = math.nan
    rpd: float = math.nan
    bias_limit: float = math.nan
    slope_limit: float = math.nan

    @property
    def has_bias(self) -> bool:
        """Whether the bias differs significantly from 0."""
        return abs(self.bias) > self.bias_limit

    @property
    def has_slope_error(self) -> bool:
        """Whether the slope differs significantly from 1."""
        return abs(self.slope - 1) > self.slope_limit


@np.errstate(divide="ignore", invalid="ignore")
def compute_metrics(
    predicted: Floats, reference: Floats, sample_count: int | None = None
) -> RegressionMetrics:
    """Compute the validation statistics of the pairs in which both values are finite.

    Parameters
    ----------
    predicted, reference : (scans,)
    sample_count : int, optional
        The number of distinct samples, if some scans are replicates. Replicates share their
        sample's error, so they add no degrees of freedom to the confidence limits.
    """
    finite = np.isfinite(predicted) & np.isfinite(reference)
    x, y, count = predicted[finite], reference[finite], int(finite.sum())
    if not count:
        return RegressionMetrics(0)
    n = count if sample_count is None else sample_count
    errors, dx, dy = x - y, x - x.mean(), y - y.mean()
    sep = np.sqrt(np.sum((errors - errors.mean()) ** 2) / (count - 1))
    slope = dx @ dy / (dx @ dx)
    slope_error = np.sqrt(np.sum((dy - slope * dx) ** 2) / (dx @ dx) / (n - 2))
    return RegressionMetrics(
        count=count,
        rmsep=float(compute_rms(errors)),
        bias=float(errors.mean()),
        sep=float(sep),
        slope=float(slope),
        intercept=float(y.mean() - slope * x.mean()),
        r2=float(slope * (dx @ dy) / (dy @ dy)),
        rpd=float(np.sqrt(dy @ dy / (count - 1)) / sep),
        bias_limit=float(stdtrit(n - 1, 1 - _TAIL_PROBABILITY) * sep / np.sqrt(n)),
        slope_limit=float(stdtrit(n - 2, 1 - _TAIL_PROBABILITY) * slope_error),
    )


class TargetValidation(Struct, frozen=True, eq=False):
    """The scans that have both a prediction and a lab value of one target.

    Attributes
    ----------
    predicted, half_width, reference : (scans,)
        The predictions, the half-widths of their 95% intervals, and the lab values.
    outliers : tuple of str
        The ids with an outlying residual, largest first. They still count in `metrics`.
    """

    target: str
    ids: tuple[str, ...]
    predicted: Floats
    half_width: Floats
    reference: Floats
    metrics: RegressionMetrics
    outliers: tuple[str, ...]

    @property
    def coverage(self) -> float:
        """The fraction of lab values inside the 95% interval; NaN if the model has none."""
        if not self.ids or np.isnan(self.half_width).all():
            return np.nan
        return float(np.mean(np.abs(self.predicted - self.reference) <= self.half_width))

    @property
    def has_low_coverage(self) -> bool:
        """Whether a one-sided binomial test finds the coverage significantly below 95%."""
        count = len(set(self.ids))
        return bool(bdtr(np.rint(self.coverage * count), count, COVERAGE) < _TAIL_PROBABILITY)

    def iter_findings(self) -> Iterator[str]:
        """Yield a message for each significant deviation, and one for any outliers."""
        metrics = self.metrics
        if metrics.has_bias:
            yield (
                f"the bias of {metrics.bias:+.3g} exceeds its limit (±{metrics.bias_limit:.3g}); "
                "transfer the model with fresh standards like these samples"
            )
        if metrics.has_slope_error:
            limit = f"1 ± {metrics.slope_limit:.2g}"
            yield f"the slope of {metrics.slope:.3g} is outside its limits ({limit})"
        if self.has_low_coverage:
            yield f"the 95% interval covers only {self.coverage:.0%} of the lab values"
        if self.outliers:
            yield f"check the lab value and the scan of {format_ids(self.outliers)}"


class ConfusionMatrix(Struct, frozen=True):
    """A classifier's results: `counts[true_label, predicted_label]` is a number of scans."""

    target: str
    counts: Counter[tuple[str, str]]

    def compute_rates(self) -> dict[str, float]:
        """Return the fractions of scans that are classified right, as unknown, and wrong."""
        rates = dict.fromkeys(("right", UNKNOWN_CLASS, "wrong"), 0.0)
        for (label, predicted), count in self.counts.items():
            error = UNKNOWN_CLASS if predicted == UNKNOWN_CLASS else "wrong"
            rates["right" if predicted == label else error] += count / self.counts.total()
        return rates


class Validation(Struct, frozen=True, eq=False):
    """The result of `validate`. `validation[target]` is the target's `RegressionMetrics`.

    Attributes
    ----------
    model, spectra, prediction
        The model, the validation set, and the model's results for it.
    published : tuple of TargetValidation
        For each target that has a column, the validation of the values that the model published.
    withheld : tuple of TargetValidation
        The same for the values that it withheld, as their scans are `out_of_spec`.
    confusion : ConfusionMatrix or None
        Set for a classifier, whose `published` and `withheld` are empty.
    notes : tuple of str
        Unchecked targets, scans without a prediction or a lab value, and calibration samples.
    """

    model: Model
    spectra: Spectra
    prediction: Prediction
    published: tuple[TargetValidation, ...]
    withheld: tuple[TargetValidation, ...]
    confusion: ConfusionMatrix | None
    notes: tuple[str, ...]

    def __getitem__(self, target: str) -> RegressionMetrics:
        return {result.target: result.metrics for result in self.published}[target]

    def list_findings(self) -> list[str]:
        """Return a message for each significant deviation of each target."""
        return [f"{r.target}: {finding}" for r in self.published for finding in r.iter_findings()]


def validate(
    model: Model, spectra: Spectra, *, rename: Mapping[str, str] | None = None
) -> Validation:
    """Predict a validation set, and compare the results with its lab values or labels.

    Parameters
    ----------
    model : Model
    spectra : Spectra
        The scans, with a column named after each target to check.
    rename : mapping of str to str, optional
        From a column's name to a target's, as in `fit`.

    Returns
    -------
    Validation
        Index it by a target for `rmsep`, `bias`, `sep`, `slope`, `intercept`, `r2` and `rpd`.

    Raises
    ------
    InputError
        If no target has a column, or if no scan has both a prediction and a reference.
    """
    renamed = {target: spectra.get_text(column) for column, target in (rename or {}).items()}
    spectra = replace(spectra, columns={**spectra.columns, **renamed})
    targets = [name for name in model.targets if find_name(name, spectra.columns) is not None]
    if not targets:
        raise InputError(
            f"{spectra.source}: no column for {format_ids(model.targets)}; besides the channels "
            f"it has {format_ids(list(spectra.columns)) or 'none'}. Give the lab values with "
            "--lab, or name their column with --rename COLUMN=TARGET"
        )
    prediction = model.predict(spectra)
    notes = tuple(_generate_notes(model, spectra, prediction, targets))
    if not model.predictor.predicts_numbers:
        pairs = zip(spectra.get_text(targets[0]), prediction[targets[0]], strict=True)
        counts = Counter(
            (label, name or UNKNOWN_CLASS) for label, name in pairs if not is_missing(label)
        )
        if not counts:
            raise InputError(f"{spectra.source}: the column {targets[0]!r} holds no label")
        confusion = ConfusionMatrix(targets[0], counts)
        return Validation(model, spectra, prediction, (), (), confusion, notes)

    published, withheld = (
        tuple(_validate_target(name, spectra, results) for name in targets)
        for results in (prediction, _predict_withheld(model, spectra, prediction))
    )
    withheld = tuple(result for result in withheld if result.ids)
    for name in targets:
        if missing := list(compress(spectra.ids, np.isnan(spectra.get_numbers(name)))):
            notes += (f"no lab value of {name} for {format_ids(missing)}",)
    if not any(result.ids for result in published + withheld):
        raise InputError(
            f"{spectra.source}: no scan has both a prediction and a lab value: {'; '.join(notes)}"
        )
    return Validation(model, spectra, prediction, published, withheld, None, notes)


def _predict_withheld(model: Model, spectra: Spectra, prediction: Prediction) -> Prediction:
    """Predict only the `out_of_spec` scans, which show the error on an unfamiliar instrument."""
    rows = np.flatnonzero(prediction.status_code == Status.OUT_OF_SPEC)
    values, half_width = np.full((2, *prediction.values.shape), np.nan)
    if rows.size:
        scans = apply_recipe(model.pulse, spectra.take(rows))
        conformed = model.conform(scans.values, scans.axis, scans.unit)
        *_, values[rows] = model.scorer.compute_statistics(conformed)
    return replace(prediction, values=values, half_width=half_width)


def _validate_target(target: str, spectra: Spectra, prediction: Prediction) -> TargetValidation:
    column, reference = prediction.targets.index(target), spectra.get_numbers(target)
    mask = np.isfinite(reference) & np.isfinite(prediction.values[:, column])
    ids = tuple(compress(spectra.ids, mask))
    predicted, reference = prediction.values[mask, column], reference[mask]
    outliers: tuple[str, ...] = ()
    if len(ids) >= _MIN_SCANS_FOR_OUTLIERS:
        errors = predicted - reference
        deviations = np.abs(errors - np.median(errors))
        rows = np.flatnonzero(find_hampel_outliers(errors, _OUTLIER_Z))
        outliers = tuple(dict.fromkeys(ids[row] for row in rows[np.argsort(-deviations[rows])]))
    metrics = compute_metrics(predicted, reference, len(set(ids)))
    half_width = prediction.half_width[mask, column]
    return TargetValidation(target, ids, predicted, half_width, reference, metrics, outliers)


def _generate_notes(
    model: Model, spectra: Spectra, prediction: Prediction, targets: list[str]
) -> Iterator[str]:
    for name in model.targets:
        if name not in targets:
            yield f"{name} has no column, so it was not checked"
    mask = np.isnan(prediction.values).any(axis=1)
    if ids := list(compress(spectra.ids, mask)):
        yield (
            f"{len(ids)} of {len(spectra)} scans have no prediction: {format_ids(ids)} "
            f"(the first: {prediction.reason[mask.argmax()]})"
        )
    records = (model.primary.calibration, model.standards)
    training_ids = IdIndex(name for record in records if record for name in record.ids)
    if ids := [name for name in dict.fromkeys(spectra.ids) if name in training_ids]:
        yield (
            f"the model was built with {len(ids)} of these samples ({format_ids(ids)}), so the "
            "metrics are optimistic; validate on independent samples"
        )
