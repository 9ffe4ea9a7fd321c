"""Fitting of feature maps. Each takes (samples, channels) spectra and returns a model stage."""

from collections.abc import Sequence

import numpy as np
from scipy.linalg import eigh

from calibd.arrays import Floats, Ints
from calibd.model.kernels import Compression, Kernel, KernelSum, RadialMap
from calibd.model.steps import Banded, LowRank, build_scaling_step
from calibd.numerics.pca import decompose_symmetric
from calibd.numerics.scale import compute_rms

# Kernel PCA is fitted on at most this many spectra, since its cost is cubic in their number.
_MAX_LANDMARKS = 1000
# A variance below this fraction of the largest is rounding error.
_RELATIVE_TOLERANCE = 1e-12
# Two standard deviations of a normal distribution, in median absolute deviations.
_COMPRESSION_SCALE_MADS = 3.0


def make_moving_average(channel_count: int, window: int, joins: Sequence[int] = ()) -> Banded:
    """Average `window` adjacent channels, or fewer next to an end or one of `joins`."""
    channels = np.arange(channel_count)
    taps = channels[:, None] + np.arange(window) - window // 2
    clipped = taps.clip(0, channel_count - 1)
    segments = np.searchsorted(joins, channels, side="right")
    used = (taps == clipped) & (segments[clipped] == segments[:, None])
    return Banded(channel_count, clipped, used / used.sum(axis=1)[:, None], np.zeros(channel_count))


def fit_radial_map(spectra: Floats, joins: Sequence[int], sigma: float | None) -> RadialMap:
    """Fit exp(−x²/2σ²). Without `sigma`, σ is each segment's RMS: the map is steepest there."""
    segments = np.split(spectra, list(joins), axis=1)
    sigmas = [sigma or float(compute_rms(segment)) or 1.0 for segment in segments]
    return RadialMap(np.repeat(sigmas, [segment.shape[1] for segment in segments]))


def fit_compression(spectra: Floats) -> Compression:
    """Compress values beyond two robust standard deviations, such as a thin film's n and α."""
    median = np.median(spectra, axis=0)
    deviations = np.abs(spectra - median)
    mad = np.maximum(np.median(deviations, axis=0), deviations.mean(axis=0) / 10)
    return Compression(median, np.where(mad > 0, _COMPRESSION_SCALE_MADS * mad, 1))


def fit_standardization(spectra: Floats) -> Banded:
    """Scale each channel to mean 0 and variance 1. A constant channel is mapped to 0."""
    mean, sd = spectra.mean(axis=0), spectra.std(axis=0)
    scale = np.divide(1, sd, out=np.zeros_like(mean), where=sd > _RELATIVE_TOLERANCE * np.abs(mean))
    return build_scaling_step(scale, -mean * scale)


def fit_unit_variance(features: Floats) -> Banded:
    """Scale to mean 0 and a total variance of 1, so that kernel parameters are dimensionless."""
    scale = np.full(features.shape[1], 1 / (float(np.sqrt(features.var(axis=0).sum())) or 1.0))
    return build_scaling_step(scale, -features.mean(axis=0) * scale)


def fit_linear_pca(spectra: Floats, component_count: int) -> LowRank:
    """Map spectra to their leading principal component scores."""
    mean = spectra.mean(axis=0)
    loadings = _decompose_scatter(spectra - mean)[1][:, :component_count]
    return LowRank(loadings, np.eye(loadings.shape[1]), -mean @ loadings)


def fit_kernel_pca(spectra: Floats, component_count: int, gamma: float | None) -> KernelSum:
    """Fit PCA with the kernel exp(−γ‖x − y‖²), folding the centring into the weights.

    Without `gamma`, 1/γ is the mean squared distance between two spectra.

    References
    ----------
    Schölkopf, Smola and Müller (1998).
    """
    count = min(len(spectra), _MAX_LANDMARKS)
    landmarks = spectra[np.linspace(0, len(spectra) - 1, count, dtype=int)]
    kernel = Kernel("gaussian", gamma or 1 / (2 * float(landmarks.var(axis=0).sum()) or 1.0))
    gram = kernel(landmarks, landmarks)
    means = gram.mean(axis=0)
    leading = max(count - component_count, 0), count - 1
    values, vectors = eigh(gram - means - means[:, None] + means.mean(), subset_by_index=leading)
    is_nonzero = values > _RELATIVE_TOLERANCE * count
    weights = (vectors * is_nonzero / np.sqrt(np.where(is_nonzero, values, 1)))[:, ::-1]
    weights = weights - weights.mean(axis=0)
    return KernelSum(kernel, landmarks, weights, -means @ weights)


def fit_whitening(spectra: Floats, labels: Ints, shrinkage: float) -> LowRank:
    """Attenuate the directions that vary within the classes, given (samples,) class indices.

    The map is proportional to (W + shrinkage·w̄·I)^(−1/2), where w̄ is the mean eigenvalue of the
    within-class scatter W. W is the spatial sign covariance, which gives every sample the same
    weight: a few thin films would otherwise dominate it.
    """
    counts = np.bincount(labels)
    means = (labels == np.arange(counts.size)[:, None]) @ spectra / counts.clip(1)[:, None]
    residuals = spectra - means[labels]
    norms = np.linalg.norm(residuals, axis=1, keepdims=True)
    variances, directions = _decompose_scatter(residuals / np.where(norms > 0, norms, 1))
    ridge = shrinkage * variances.sum() / spectra.shape[1] or 1.0
    return _make_damping(variances, directions, ridge)


def fit_error_damping(errors: Floats, max_rms: float) -> LowRank:
    """Attenuate each principal direction of (rows, channels) `errors` to an RMS below `max_rms`."""
    return _make_damping(*_decompose_scatter(errors / np.sqrt(len(errors))), max_rms**2)


def _make_damping(variances: Floats, directions: Floats, ridge: float) -> LowRank:
    """Scale each column of `directions` by √(ridge / (variance + ridge)), and the rest by 1."""
    gains = np.sqrt(ridge / (variances + ridge))
    return LowRank(directions * (gains - 1), directions.T, np.zeros(len(directions)), identity=True)


def _decompose_scatter(rows: Floats) -> tuple[Floats, Floats]:
    """Return the non-zero eigenvalues of rowsᵀ·rows, descending, and (channels, rank) vectors.

    Unlike `compute_thin_svd`, this gives a zero matrix a non-empty result, as a stage requires.
    """
    is_wide = rows.shape[1] > len(rows)
    values, vectors = decompose_symmetric(rows @ rows.T if is_wide else rows.T @ rows)
    kept = values >= _RELATIVE_TOLERANCE * values[0]
    values, vectors = values[kept], vectors[:, kept]
    if is_wide:
        vectors = rows.T @ vectors / np.sqrt(np.where(values > 0, values, 1))
    return values, vectors
