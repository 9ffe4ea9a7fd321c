"""Construction of a model, its limits and its interval around an imported predictor."""

from collections.abc import Callable, Sequence
from copy import replace

import numpy as np

from calibd.arrays import Floats, Ints
from calibd.calibration.channels import compute_saturation_limit
from calibd.calibration.intervals import compute_calibration_range, fit_interval
from calibd.calibration.limits import cross_validate_pca
from calibd.calibration.pls import cross_validate
from calibd.errors import InputError, prefix_errors
from calibd.model.model import Model
from calibd.model.predictor import AnyPredictor
from calibd.model.records import CalibrationSet, Primary, Provenance
from calibd.model.steps import Step, apply_steps
from calibd.numerics.splits import assign_folds
from calibd.spectra.axis import Axis
from calibd.spectra.names import find_name
from calibd.spectra.table import Spectra
from calibd.workflows.inputs import (
    MIN_SAMPLES,
    SampleSet,
    label_metrics,
    list_disabled_features,
)

# Maps spectra, their lab values and their fold indices to (samples, targets) held-out predictions.
type CrossValidator = Callable[[Floats, Floats, Ints], Floats]


def build_imported_model(
    predictor: AnyPredictor,
    preprocessing: Sequence[Step],
    targets: tuple[str, ...],
    axis: Axis,
    unit: str,
    method: str,
    window: tuple[int, int] | None = None,
) -> Model:
    """Return a model without a calibration set, and so without limits or an interval.

    Parameters
    ----------
    predictor
        The whole chain from the channels inside `window`, `preprocessing` included.
    method : str
        The model's `provenance.method`.
    window : (start, stop), optional
        The channels of `axis` that are used; by default all.
    """
    window = window or (0, len(axis))
    primary = Primary(axis.slice_channels(*window), unit, tuple(preprocessing), predictor)
    return Model(
        targets=targets,
        axis=axis,
        unit=unit,
        window=window,
        predictor=predictor,
        primary=primary,
        provenance=Provenance("import", method, notes=list_disabled_features(primary)),
    )


def attach_calibration(
    model: Model, table: Spectra, columns: Sequence[str], validator: CrossValidator | None = None
) -> Model:
    """Return an imported `model` with limits from `table`, and an interval if it has lab values.

    Parameters
    ----------
    columns : sequence of str
        The column of lab values for each target.
    validator : callable, optional
        Cross-validates the imported estimator. By default, a PLS is cross-validated instead.
    """
    with prefix_errors(table.source):
        spectra = model.conform(table.values, table.axis, table.unit)
    has_lab_values = any(find_name(column, table.columns) for column in columns)
    values = np.full((len(table), len(columns)), np.nan)
    if has_lab_values:
        values = np.column_stack([table.get_numbers(column) for column in columns])
    samples = SampleSet(table.source, table.ids, model.axis, model.window, spectra, values)
    samples = samples.drop_invalid_rows()
    if (count := len(set(samples.ids))) < MIN_SAMPLES:
        raise InputError(f"{table.source}: {count} usable samples, but limits need {MIN_SAMPLES}")

    pca = cross_validate_pca(samples.spectra, samples.groups)
    domain, interval = pca.build_domain(), None
    if has_lab_values:
        samples.check_sufficient(columns)
        residuals, leverage = _estimate_residuals(model.primary, samples, validator)
        interval = fit_interval(residuals, leverage, *pca.compute_ratios(domain))
    calibration = CalibrationSet(samples.ids, samples.spectra, samples.values)
    error = interval.error if interval else None
    primary = replace(model.primary, calibration=calibration, interval=interval, error=error)
    metrics = label_metrics(model.targets, rmsep_expected=interval.error) if interval else {}
    notes = (*samples.notes, *list_disabled_features(primary))
    return replace(
        model,
        domain=domain,
        interval=interval,
        calibration_range=compute_calibration_range(samples.values) if has_lab_values else None,
        max_saturated_channels=compute_saturation_limit(samples.spectra),
        expected_spectra=samples.spectra,
        primary=primary,
        provenance=replace(model.provenance, metrics=metrics, notes=notes),
    )


def _estimate_residuals(
    primary: Primary, samples: SampleSet, validator: CrossValidator | None
) -> tuple[Floats, Floats]:
    """Return the (samples, targets) residuals to expect, and the (targets,) mean leverage.

    The model was probably trained on these samples, so its residuals on them are optimistic. They
    are used only for a target where they exceed the cross-validated ones.
    """
    spectra, values, folds = samples.spectra, samples.values, assign_folds(samples.ids)
    pls = cross_validate(apply_steps(primary.preprocessing, spectra), values, folds)
    components = pls.select_components()
    held_out = (
        validator(spectra, values, folds) - values if validator else pls.get_residuals(components)
    )
    in_sample = primary.predictor(spectra) - values
    is_larger = np.nanmean(in_sample**2, axis=0) > np.nanmean(held_out**2, axis=0)
    leverage = np.array(components) / np.isfinite(values).sum(axis=0)
    return np.where(is_larger, in_sample, held_out), leverage
