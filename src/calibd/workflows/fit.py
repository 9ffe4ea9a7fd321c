"""Calibration of a PLS model from spectra and lab values."""

from collections.abc import Mapping, Sequence
from copy import replace
from typing import Any

import numpy as np

from calibd.calibration.channels import compute_saturation_limit, find_joins
from calibd.calibration.intervals import compute_calibration_range, fit_interval
from calibd.calibration.limits import CrossValidatedPca, cross_validate_pca
from calibd.calibration.model_selection import select_preprocessing, select_window
from calibd.calibration.outliers import (
    find_reference_outliers,
    find_spectral_outliers,
    flag_large_residuals,
)
from calibd.calibration.pls import MAX_COMPONENTS, cross_validate, fit_pls
from calibd.calibration.preprocessing import PreprocessingConfig
from calibd.errors import InputError
from calibd.model.domain import MAX_Q_RATIO
from calibd.model.model import Model
from calibd.model.records import CalibrationSet, Primary, Provenance
from calibd.model.regression import Regression
from calibd.model.steps import apply_steps
from calibd.numerics.splits import assign_folds
from calibd.spectra.numbers import is_missing
from calibd.spectra.optics.recipes import apply_calibration_recipe
from calibd.spectra.table import Spectra
from calibd.workflows.inputs import (
    SampleSet,
    SpectraLike,
    label_metrics,
    load_spectra,
    resolve_target_names,
)

# With fewer samples, outliers cannot be separated from the rest.
_MIN_SAMPLES_TO_SCREEN = 12
# A model that explains less than half of the variance is of no use for measurement.
_MIN_USEFUL_R2 = 0.5


def fit(
    spectra: SpectraLike,
    targets: str | Sequence[str],
    *,
    crop: tuple[float, float] | None = None,
    preprocessing: PreprocessingConfig | None = None,
    components: int | None = None,
    rename: Mapping[str, str] | None = None,
    keep_outliers: bool = False,
    resolution_thz: float | None = None,
    **classifier_options: Any,
) -> Model:
    """Fit a PLS model for each numeric target, or a classifier for one text target.

    Parameters
    ----------
    spectra : Spectra, path or DataFrame
        The calibration set. The numeric column labels of a DataFrame are the axis. Rows with the
        same id are replicates, and share a cross-validation fold.
    targets : str or sequence of str
        The columns of lab values, or one column of class labels.
    crop : (low, high), optional
        The range to use, in the axis's unit. By default, only end channels that are empty,
        saturated or very noisy are dropped.
    preprocessing : PreprocessingConfig, optional
        By default none, unless cross-validation clearly favours some.
        `PreprocessingConfig()` forces none.
    components : int, optional
        The number of PLS components. By default, chosen for each target by cross-validation.
    rename : mapping of str to str, optional
        From a column's name to the name that results give the target.
    keep_outliers : bool, default False
        Whether to keep the spectra and lab values that are gross outliers.
    resolution_thz : float, optional
        The frequency step of the spectra that are computed from THz pulses.
    **classifier_options
        For a text target: `features`, `kernel`, `group` and `publish_features`, as in
        `calibd.workflows.classify.fit_classifier`.

    Returns
    -------
    Model
        Its `provenance.notes` list the chosen settings, and the samples that were dropped or
        flagged. Its `provenance.metrics` hold `rmsecv` and `r2`, or `accuracy_cv`.

    Raises
    ------
    InputError
        If a target has fewer than five usable samples or does not vary, if its name collides
        with a field of a result, or if an option does not apply to its type.
    """
    spectra = load_spectra(spectra)
    columns = (targets,) if isinstance(targets, str) else tuple(targets)
    names = resolve_target_names(columns, rename)
    if any(is_text_column(spectra, column) for column in columns):
        from calibd.workflows.classify import fit_classifier

        check_classifier_options(columns, components, keep_outliers)
        classifier_options.update(
            crop=crop, preprocessing=preprocessing, resolution_thz=resolution_thz
        )
        return fit_classifier(spectra, columns[0], names[0], **classifier_options).model
    if classifier_options:
        raise InputError(f"{', '.join(classifier_options)}: only for a target that holds text")

    spectra = apply_calibration_recipe(spectra, columns, resolution_thz=resolution_thz)
    values = np.column_stack([spectra.get_numbers(column) for column in columns])
    samples = SampleSet.from_table(spectra, values).select_usable(crop)
    for column, lab_values in zip(columns, samples.values.T, strict=True):
        samples = samples.flag_rows(np.isnan(lab_values), f"no number for {column}")
    samples.check_sufficient(columns)

    pca, pca_input = cross_validate_pca(samples.spectra, samples.groups), samples.spectra
    if not keep_outliers and len(set(samples.ids)) >= _MIN_SAMPLES_TO_SCREEN:
        samples = _drop_outliers(samples, pca, columns)
        samples.check_sufficient(columns)
    if crop is None:
        window = select_window(samples.spectra, samples.values, assign_folds(samples.ids))
        samples = samples.crop_channels(*window, "noisy or saturated")
    if samples.spectra is not pca_input:
        pca = cross_validate_pca(samples.spectra, samples.groups)
    model = _fit_model(_detect_joins(samples), pca, names, preprocessing, components, spectra.unit)
    return replace(model, pulse=spectra.recipe)


def is_text_column(spectra: Spectra, column: str) -> bool:
    """Return whether `column` has more labels than numbers. A cell such as `<0.1` is neither."""
    numbers = spectra.get_numbers(column)
    label_count = sum(
        np.isnan(value) and not is_missing(cell) and not cell.lstrip().startswith(("<", ">"))
        for cell, value in zip(spectra.get_text(column), numbers, strict=True)
    )
    return bool(label_count > np.isfinite(numbers).sum())


def check_classifier_options(
    columns: Sequence[str], components: int | None, keep_outliers: bool
) -> None:
    """Raise InputError if a text target comes with other targets or with regression options."""
    if len(columns) > 1:
        raise InputError("a target that holds text needs a model of its own; give one --target")
    if components is not None or keep_outliers:
        raise InputError("--components and --keep-outliers are for a target that holds numbers")


def _drop_outliers(samples: SampleSet, pca: CrossValidatedPca, columns: Sequence[str]) -> SampleSet:
    """Drop the rows of gross spectral outliers, and set gross lab outliers to NaN."""
    samples = samples.drop_rows(find_spectral_outliers(pca), "the spectrum is a gross outlier")
    samples.check_sufficient(columns)
    outliers = find_reference_outliers(samples.spectra, samples.values, assign_folds(samples.ids))
    for column, mask in zip(columns, outliers.T, strict=True):
        samples = samples.flag_rows(mask, f"left out, as the lab's {column} is a gross outlier")
    return replace(samples, values=np.where(outliers, np.nan, samples.values))


def _detect_joins(samples: SampleSet) -> SampleSet:
    """Add the detector joins that the spectra show to the axis."""
    axis, detected = samples.axis, find_joins(samples.spectra, samples.used_axis.values)
    joins = {samples.window[0] + join for join in detected} - set(axis.joins)
    if not joins:
        return samples
    positions = ", ".join(f"{axis.values[join]:g}" for join in sorted(joins))
    samples = samples.add_note(f"detectors join at {positions} {axis.unit}".rstrip())
    return replace(samples, axis=replace(axis, joins=tuple(sorted({*joins, *axis.joins}))))


def _fit_model(
    samples: SampleSet,
    pca: CrossValidatedPca,
    targets: tuple[str, ...],
    preprocessing: PreprocessingConfig | None,
    components: int | None,
    unit: str,
) -> Model:
    """Choose the preprocessing and components, then fit the PLS, its limits and its interval."""
    axis, spectra, values = samples.used_axis, samples.spectra, samples.values
    folds = assign_folds(samples.ids)
    is_prescribed, validation = preprocessing is not None, None
    if preprocessing is None:
        preprocessing, validation = select_preprocessing(axis, spectra, values, folds)
    steps = preprocessing.build_steps(axis, spectra)
    preprocessed = apply_steps(steps, spectra)
    lab_counts = np.isfinite(values).sum(axis=0)
    limit = min(lab_counts.min() - 1, len(axis))
    if components is not None and not 0 < components <= limit:
        raise InputError(f"{components} components were asked for, but 1 to {limit} are possible")

    if components or not validation:
        validation = cross_validate(preprocessed, values, folds, components or MAX_COMPONENTS)
    n_components = (components,) * len(targets) if components else validation.select_components()
    residuals = validation.get_residuals(n_components)
    regression = Regression.from_steps(steps, *fit_pls(preprocessed, values, n_components))
    domain = pca.build_domain()
    t2, q = pca.compute_ratios(domain)
    interval = fit_interval(residuals, np.array(n_components) / lab_counts, t2, q)
    rmsecv = interval.error

    samples = samples.flag_rows(q > MAX_Q_RATIO, "outlier, kept: an unusual spectrum")
    for name, mask in zip(targets, flag_large_residuals(residuals).T, strict=True):
        samples = samples.flag_rows(mask, f"outlier, kept: check the lab's {name}")
    metrics = label_metrics(targets, rmsecv=rmsecv, r2=1 - rmsecv**2 / np.nanvar(values, axis=0))
    for name, r2 in metrics["r2"].items():
        if r2 < _MIN_USEFUL_R2:
            samples = samples.add_note(f"poor fit for {name}: R² is {r2:.2f} in cross-validation")
    notes = (f"preprocessing: {preprocessing}", *samples.notes)
    calibration = CalibrationSet(samples.ids, spectra, values)
    primary = Primary(
        axis, unit, steps, regression, n_components, rmsecv, calibration, interval, is_prescribed
    )
    return Model(
        targets=targets,
        axis=samples.axis,
        unit=unit,
        window=samples.window,
        predictor=regression,
        domain=domain,
        interval=interval,
        calibration_range=compute_calibration_range(values),
        max_saturated_channels=compute_saturation_limit(spectra),
        expected_spectra=spectra,
        primary=primary,
        provenance=Provenance("fit", "pls", metrics=metrics, notes=notes),
    )
