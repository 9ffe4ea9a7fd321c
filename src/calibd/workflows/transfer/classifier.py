"""Transfer of a classifier, by a map from the secondary's spectra to the primary's."""

import math
from copy import replace

import numpy as np
from sklearn.base import clone

from calibd.arrays import Floats, Ints
from calibd.calibration.channels import compute_saturation_limit
from calibd.errors import InputError
from calibd.model.classifiers import Classifier, Neighbourhood
from calibd.model.model import Model
from calibd.model.records import Primary, Provenance
from calibd.model.regression import Regression
from calibd.model.steps import Step, apply_steps, build_scaling_step
from calibd.spectra.table import Spectra
from calibd.thz.classifier import MAX_SPECTRA, SvmConfig
from calibd.thz.stages import fit_error_damping
from calibd.transfer.auto import Auto
from calibd.transfer.axes import build_alignment
from calibd.transfer.base import SpectralMap, TransferMethod
from calibd.transfer.data import TransferData
from calibd.transfer.registry import METHODS
from calibd.transfer.selection import make_evaluation_folds
from calibd.workflows.transfer.inputs import load_transfer_inputs

# The maps that `auto` tries besides resampling, simplest first. DS, PDS and CCA are excluded: they
# project every scan onto the standards, which makes an unknown material resemble a trained class.
_AUTO_METHODS = ("offset", "shenk", "sst")
# The novelty radii grow, in quadrature, by this multiple of the map's RMS residual.
_RADIUS_MARGIN = 2.0
# Along their own directions, the residuals are shrunk to this fraction of the median radius.
_DAMPED_RADIUS_FRACTION = 0.2
# The residuals of a few standards understate those of new samples, so they are scaled by this.
_RESIDUAL_INFLATION = 1.5


def transfer_classifier(
    model: Model, secondary: Spectra, primary: Spectra | None, method: TransferMethod
) -> Model:
    """Return the classifier `model` behind a spectral map, retrained for the map's residuals.

    Parameters
    ----------
    secondary, primary
        As in `transfer_model`.
    method : SpectralMap or Auto
        `Auto` chooses the map with the smallest residuals on held-out standards.
    """
    # The transfer data hold a regression, so pairing and screening get a placeholder of zeros.
    placeholder = Regression.from_steps((), np.zeros((len(model.primary.axis), 1)), np.zeros(1))
    proxy = replace(model, primary=replace(model.primary, predictor=placeholder))
    inputs = load_transfer_inputs(proxy, secondary, primary)
    data, predictor = inputs.data, model.primary.predictor

    maps = _list_candidate_maps(method)
    residuals = {
        name: held_out
        for name, spectral_map in maps.items()
        if (held_out := _cross_validate_map(spectral_map, data)) is not None
    }
    norms = {name: np.linalg.norm(rows / _compute_scale(data)) for name, rows in residuals.items()}
    best = min(norms, key=norms.__getitem__, default=next(iter(maps)))
    steps = _fit_map(maps[best], data, slice(None))
    notes = (*inputs.notes, f"spectra are mapped onto the primary's by {best}")
    if best in residuals:
        ratio = norms[best] / np.sqrt(residuals[best].size)
        notes += (f"the RMS residual of held-out standards is {ratio:.0%} of the calibration's SD",)
        if isinstance(predictor, Classifier) and len(data.primary) > 1:
            pair = [
                apply_steps(predictor.steps, data.primary + error) for error in (0, residuals[best])
            ]
            widened = tuple(_widen_neighbourhood(old, *pair) for old in predictor.neighbourhoods)
            predictor = _retrain_classifier(predictor, model.primary, residuals[best])
            predictor = replace(predictor, neighbourhoods=widened)

    to_secondary = build_alignment(data.primary_axis, data.secondary_axis, max_uncovered=1.0)
    saturation_limit = max(model.max_saturated_channels, compute_saturation_limit(data.secondary))
    return replace(
        inputs.apply_to(model),
        predictor=predictor.prepend_steps(steps),
        max_saturated_channels=saturation_limit,
        expected_spectra=apply_steps(to_secondary, data.spectra),
        provenance=Provenance("transfer", best, model.id, notes=notes),
    )


def _list_candidate_maps(method: TransferMethod) -> dict[str, SpectralMap | None]:
    """Return the maps to evaluate by name; None stands for resampling alone."""
    supported = {
        name: method_class
        for name, method_class in METHODS.items()
        if issubclass(method_class, SpectralMap) and method_class.min_standards
    }
    if isinstance(method, Auto):
        return {"resampling": None} | {name: supported[name]() for name in _AUTO_METHODS}
    for name, method_class in supported.items():
        if type(method) is method_class:
            return {name: method}
    raise InputError(
        f"{type(method).__name__} cannot transfer a classifier; "
        f"choose from auto, {', '.join(supported)}"
    )


def _fit_map(
    method: SpectralMap | None, data: TransferData, rows: slice | Ints
) -> tuple[Step, ...]:
    """Fit the map on the standards in `rows`, scaled so that α does not dominate n."""
    axis = data.primary_axis
    steps = build_alignment(data.secondary_axis, axis)
    if method is None:
        return steps
    scale, zeros = _compute_scale(data), np.zeros(len(axis))
    steps += (build_scaling_step(1 / scale, zeros),)
    secondary, primary = apply_steps(steps, data.secondary[rows]), data.primary[rows] / scale
    fitted = clone(method).fit(secondary, primary, secondary_axis=axis, primary_axis=axis)
    return (*steps, *fitted.steps_, build_scaling_step(scale, zeros))


def _cross_validate_map(method: SpectralMap | None, data: TransferData) -> Floats | None:
    """Return (standards, channels) held-out residuals, or None if a fold cannot be fitted."""
    if method is None:
        return apply_steps(_fit_map(None, data, slice(None)), data.secondary) - data.primary
    if len(data.primary) <= method.min_standards:
        return None
    mapped = np.empty_like(data.primary)
    try:
        for train, test in make_evaluation_folds(len(mapped)):
            mapped[test] = apply_steps(_fit_map(method, data, train), data.secondary[test])
    except InputError:
        return None
    return mapped - data.primary


def _compute_scale(data: TransferData) -> Floats:
    """Return the (channels,) pooled standard deviation of each detector or optical quantity."""
    segments = [data.spectra[:, segment] for segment in data.primary_axis.get_segments()]
    scales = [float(np.sqrt(segment.var(axis=0).mean())) or 1.0 for segment in segments]
    return np.repeat(scales, [segment.shape[1] for segment in segments])


def _retrain_classifier(classifier: Classifier, primary: Primary, residuals: Floats) -> Classifier:
    """Retrain on the calibration set, augmented with ± the map's `residuals`, to ignore them."""
    assert primary.calibration
    spectra = primary.calibration.spectra
    classes = np.array([classifier.classes.index(label) for label in primary.calibration.labels])
    draws = np.random.default_rng(0).integers(len(residuals), size=len(spectra))
    noise = residuals[draws] * _RESIDUAL_INFLATION
    subset = slice(None, None, math.ceil(2 * len(spectra) / MAX_SPECTRA))
    augmented = np.vstack([spectra, (spectra + noise)[subset], (spectra - noise)[subset]])
    classes = np.concatenate([classes, classes[subset], classes[subset]])
    preprocessed = apply_steps(classifier.steps, augmented)
    config = SvmConfig(*classifier.hyperparameters)
    return replace(classifier, stages=config.fit_stages(preprocessed, classes, primary.axis.joins))


def _widen_neighbourhood(region: Neighbourhood, primary: Floats, mapped: Floats) -> Neighbourhood:
    """Widen a novelty region, so that the map's residuals do not read as an unknown material.

    It grows mainly along the residuals' directions: isotropic growth would admit new lines too.
    """
    errors = apply_steps(region.stages, mapped) - apply_steps(region.stages, primary)
    size = _DAMPED_RADIUS_FRACTION * float(np.median(region.radii))
    splits = make_evaluation_folds(len(errors))
    remainders = [fit_error_damping(errors[train], size)(errors[test]) for train, test in splits]
    margin = _RADIUS_MARGIN * np.sqrt(np.mean(np.sum(np.vstack(remainders) ** 2, axis=1)))
    stage, radii = fit_error_damping(errors, size), np.hypot(region.radii, margin)
    return Neighbourhood((*region.stages, stage), stage(region.points), region.labels, radii)
