"""The linear projection of a scan onto the few coordinates that drift detection monitors."""

import numpy as np
from msgspec import Struct, structs

from calibd.arrays import Floats
from calibd.drift.covariance import fit_calibration_covariance
from calibd.drift.fault_basis import build_fault_basis, build_gain_basis, get_normalized_axis
from calibd.model.model import Model
from calibd.model.steps import LinearStep

# The number of leading principal component scores, which distinguish successive samples.
SCORE_COUNT = 3
# Low-order cosines, which with the gain describe a new lamp, a dirty window or another instrument.
_MAX_COSINES = 16
_CHANNELS_PER_COSINE = 6
_CACHE_SIZE = 8
_projection_cache: dict[str, DriftProjection | None] = {}


class DriftProjection(Struct, frozen=True, eq=False):
    """Maps a scan to its leading scores, followed by its coordinates on the drift basis.

    The basis is `FAULT_TERMS`, the gain and low-order cosines, orthonormalised in that order after
    whitening. A fault in `FAULT_TERMS` therefore moves only the first coordinates, and the
    product's own variation barely moves any.

    Attributes
    ----------
    weights : (channels, SCORE_COUNT + coordinates)
    origin : (SCORE_COUNT + coordinates,)
        The projection of the mean calibration spectrum, which is subtracted.
    covariance : (coordinates, coordinates)
        Of held-out calibration samples, about zero.
    effects : (coordinates, targets)
        The change in the predictions per unit of each coordinate, in units of the model's RMSEP.
    prediction_mean, prediction_sd : (targets,)
        Of the calibration set. The standard deviation is at least the RMSEP.
    """

    weights: Floats
    origin: Floats
    covariance: Floats
    effects: Floats
    prediction_mean: Floats
    prediction_sd: Floats

    def __call__(self, spectra: Floats) -> Floats:
        """Project (scans, channels) spectra to (scans, SCORE_COUNT + coordinates)."""
        return spectra.dot(self.weights) - self.origin

    def compose_with_correction(self, model: Model) -> DriftProjection:
        """Return the equivalent projection of scans to which `model.correction` is not applied."""
        weights, origin = self.weights, self.origin
        for step in reversed(model.correction):
            assert isinstance(step, LinearStep)
            weights, origin = step.pull_back(weights), origin - step.offset @ weights
        return structs.replace(self, weights=np.asfortranarray(weights), origin=origin)


def get_expected_rmsep(model: Model) -> Floats | None:
    """Return the (targets,) positive RMSEP that `model` states, or None if it has no interval."""
    if model.interval is None:
        return None
    return np.maximum(model.interval.error, np.finfo(np.float64).tiny)


def get_drift_projection(model: Model) -> DriftProjection | None:
    """Return the projection of corrected scans, or None if `model` lacks the data to build one.

    Building takes up to 0.1 s, so recent projections are cached by model id: instruments may share
    a model, and a latency-sensitive caller can fill the cache from another thread.
    """
    if (projection := _projection_cache.get(model.id)) is None:
        projection = _projection_cache[model.id] = _build_projection(model)
        for model_id in list(_projection_cache)[:-_CACHE_SIZE]:
            _projection_cache.pop(model_id, None)
    return projection


def compute_sample_change(previous: list[float], current: list[float]) -> float:
    """Compare two scans' leading scores: 0 for the same sample, up to 1 for unrelated samples."""
    # Unrolled for SCORE_COUNT = 3, because it runs for every scan.
    a, b, c = current[0] - previous[0], current[1] - previous[1], current[2] - previous[2]
    return min(1.0, (a * a + b * b + c * c) / (2 * SCORE_COUNT))


def _build_projection(model: Model) -> DriftProjection | None:
    rmsep, spectra, predictor = get_expected_rmsep(model), model.expected_spectra, model.predictor
    if rmsep is None or spectra is None or model.domain is None or not predictor.predicts_numbers:
        return None
    if (calibration := fit_calibration_covariance(model)) is None:
        return None

    def build_basis(mean: Floats) -> Floats:
        orders = 3 + np.arange(min(_MAX_COSINES, len(mean) // _CHANNELS_PER_COSINE))[:, None]
        cosines = np.cos(np.pi * orders * (get_normalized_axis(len(mean)) + 1) / 2)
        faults = build_fault_basis(mean, model.used_axis)
        return np.vstack([faults, build_gain_basis(mean), cosines])

    covariance, mean = calibration.covariance, calibration.mean
    basis = build_basis(covariance.mean)
    whitened = covariance.whiten_rows(basis)
    norms = np.linalg.norm(whitened, axis=1, keepdims=True)
    orthonormal, triangular = np.linalg.qr((whitened / norms).T)
    # basis = mixing·directions, where the directions are orthonormal after whitening.
    mixing = norms * triangular.T
    directions = np.linalg.lstsq(mixing, basis)[0]

    score_weights = np.zeros((len(mean), SCORE_COUNT))
    score_weights[:, : covariance.components.shape[1]] = covariance.components[:, :SCORE_COUNT]
    weights = np.hstack([score_weights, covariance.pull_back(orthonormal.T).T])
    predictions = predictor(spectra)
    return DriftProjection(
        weights=weights,
        origin=mean @ weights,
        covariance=calibration.estimate_coefficient_covariance(build_basis, mixing),
        effects=(predictor(mean + directions) - predictor(mean - directions)) / (2 * rmsep),
        prediction_mean=predictions.mean(axis=0),
        prediction_sd=np.maximum(predictions.std(axis=0), rmsep),
    )
