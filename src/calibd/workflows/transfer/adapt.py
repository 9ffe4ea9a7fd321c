"""Adaptation of a model to a secondary instrument, with its limits and its interval."""

from collections.abc import Iterator
from copy import replace

import numpy as np

from calibd.arrays import Floats
from calibd.calibration.channels import compute_saturation_limit
from calibd.calibration.domain_transfer import (
    TransferredCalibrationSet,
    estimate_scale_mismatch,
    is_different_material,
    transfer_offset_only,
    transfer_paired,
    transfer_unpaired,
)
from calibd.model.model import Model
from calibd.model.records import Provenance
from calibd.model.steps import apply_steps
from calibd.numerics.scale import compute_rms
from calibd.numerics.splits import assign_folds
from calibd.spectra.optics.recipes import adapt_recipe
from calibd.transfer.axes import build_alignment
from calibd.transfer.base import TransferMethod
from calibd.transfer.data import TransferData
from calibd.transfer.registry import METHODS, create_method
from calibd.workflows.inputs import SpectraLike, label_metrics, list_disabled_features, load_spectra
from calibd.workflows.transfer.inputs import TransferInputs, load_transfer_inputs
from calibd.workflows.transfer.interval import estimate_interval

_METHOD_NAMES = {method_class: name for name, method_class in METHODS.items()}


def transfer_model(
    model: Model,
    secondary: SpectraLike,
    primary: SpectraLike | None = None,
    *,
    method: str | TransferMethod = "auto",
    instrument: str = "",
) -> Model:
    """Transfer a model to the instrument that scanned `secondary`.

    Parameters
    ----------
    model : Model
        A regression or a classifier. A transferred model starts again from its primary calibration.
    secondary : Spectra, path or DataFrame
        The standards on the secondary, which may have its own axis and signal unit. Columns named
        after the targets are taken as lab values. For a method that needs no standards, scans of
        typical samples.
    primary : Spectra, path or DataFrame, optional
        The standards on the primary, paired by id. By default, the model's calibration set.
    method : str or TransferMethod, default "auto"
        A name from `calibd.transfer.METHODS`, or an estimator, which is fitted in place.
    instrument : str, optional
        The only instrument that may run the new model; by default any.

    Returns
    -------
    Model
        It takes the secondary's scans, and its limits and interval include the transfer's error.
        Its `provenance.notes` list the chosen settings and the standards that were left out.

    Raises
    ------
    InputError
        If no id pairs up, the axes do not overlap, the spectra are inverted or reversed, or the
        method does not apply to the data.
    """
    secondary, primary = load_spectra(secondary), None if primary is None else load_spectra(primary)
    estimator = create_method(method) if isinstance(method, str) else method
    if model.primary.predictor.predicts_numbers:
        paired = primary is not None or estimator.min_standards > 0
        inputs = load_transfer_inputs(model, secondary, primary, paired=paired)
        adapted = adapt_model(model, inputs, estimator, instrument=instrument)
    else:
        from calibd.workflows.transfer.classifier import transfer_classifier

        adapted = transfer_classifier(model, secondary, primary, estimator)
    return replace(adapted, instrument=instrument, pulse=adapt_recipe(model.pulse, secondary))


def adapt_model(
    model: Model,
    inputs: TransferInputs,
    method: str | TransferMethod = "auto",
    *,
    instrument: str = "",
    origin: str = "transfer",
) -> Model:
    """Fit a transfer method on `inputs`, and return the model with its limits and its interval.

    Parameters
    ----------
    method, instrument
        As in `transfer_model`.
    origin : str, default "transfer"
        The new model's `provenance.origin`.
    """
    estimator = create_method(method) if isinstance(method, str) else method
    data, primary = inputs.data, model.primary
    predictor = estimator.adapt(data)
    held_out = estimator.predict_held_out(data) if inputs.ids else data.standard_values

    expected = domain = interval = None
    if primary.calibration:
        transferred, ids = _transfer_calibration_set(data), primary.calibration.ids
        expected = transferred.expected_spectra
        domain = transferred.build_domain(assign_folds(ids, len(ids)))
        if primary.interval:
            rmsecv = getattr(estimator, "error_", None)
            interval = estimate_interval(
                data, predictor, held_out, transferred, domain, primary.interval, rmsecv
            )

    metrics = {"rmsep_expected": interval.error} if interval else {}
    if held_out.size and np.isfinite(held_out).all():
        residuals = held_out - data.regression(data.primary)
        metrics["rmsd_from_primary"] = compute_rms(residuals, axis=0)
    warnings = (*_generate_warnings(model, data, held_out), *list_disabled_features(primary))
    scans = np.vstack([data.secondary, data.unlabelled])
    return replace(
        inputs.apply_to(model),
        predictor=predictor,
        domain=domain,
        interval=interval,
        max_saturated_channels=compute_saturation_limit(scans),
        expected_spectra=expected,
        provenance=Provenance(
            origin=origin,
            method=_METHOD_NAMES.get(type(estimator), type(estimator).__name__),
            parent=model.id,
            provisional=not inputs.ids,
            metrics=label_metrics(model.targets, **metrics),
            notes=(*inputs.notes, *estimator.get_notes(), *warnings),
        ),
        instrument=instrument,
    )


def _transfer_calibration_set(data: TransferData) -> TransferredCalibrationSet:
    """Estimate the calibration spectra as the secondary would measure them."""
    to_secondary = build_alignment(data.primary_axis, data.secondary_axis, max_uncovered=1.0)
    spectra = apply_steps(to_secondary, data.spectra)
    if not len(data.primary):
        return transfer_unpaired(spectra, data.unlabelled)
    offset_only = is_different_material(data.spectra, data.primary)
    transfer = transfer_offset_only if offset_only else transfer_paired
    primary = apply_steps(to_secondary, data.primary)
    scale = estimate_scale_mismatch(primary, data.secondary)
    return transfer(scale * spectra, scale * primary, data.secondary)


def _generate_warnings(model: Model, data: TransferData, held_out: Floats) -> Iterator[str]:
    """Yield a note if the standards are missing, too few, or mostly outside the model's domain."""
    if not len(held_out):
        yield (
            "no standards: the transfer assumes that both instruments scanned the same population "
            "of samples, so its results are provisional; confirm them with lab values"
        )
        return
    if np.isnan(held_out).all():
        yield "too few standards to test the transfer: its interval is an estimate"
    has_primary_domain = model.standards is None and not model.correction and model.domain
    if has_primary_domain and np.isnan(model.scorer(data.primary).values[:, 0]).mean() > 0.5:
        yield (
            "the primary's scans of the standards are unlike its calibration samples: check that "
            "--primary is from that instrument. Samples of the product transfer far better than "
            "glass"
        )
