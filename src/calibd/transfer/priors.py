"""Selection of preprocessing, smoothness prior and ridge penalty by marginal likelihood.

Spectra are expressed in the discrete cosine (DCT) basis along the axis. A prior gives the standard
deviation of the regression weight of each cosine. It is small at the lowest frequencies, which
hold baselines, and at the highest, which hold noise.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from msgspec import Struct
from scipy.fft import dct
from scipy.special import softmax

from calibd.arrays import Bools, Floats
from calibd.numerics.pca import compute_thin_svd
from calibd.numerics.scale import find_hampel_outliers
from calibd.transfer.algebra import center_columns

# In robust standard deviations. A normal error exceeds it once in 1.7 million samples.
OUTLIER_THRESHOLD = 5.0
# The prior rises as k^2.5 up to its cutoff and then falls as k^−3: between a smoothed second and
# third derivative. Rises from 2 to 3 and falls from 1 to 3 do as well on the accuracy benchmark.
_RISE_EXPONENT = 2.5
_FALL_EXPONENT = 3.0
_MIN_CUTOFF = 8
# From this cutoff on, fits are expensive, so the search ends as soon as the likelihood falls.
_EARLY_STOP_CUTOFF = 128
# Beyond this multiple of the cutoff the prior is under 2% of its peak, and is truncated.
_TRUNCATION_RATIO = 6
# The ridge penalties searched, as fractions of the largest squared singular value.
_RIDGE_GRID = np.logspace(-11, 1, 61)
# The log likelihood is divided by this before averaging, because the best prior on the primary is
# only approximately the best on the secondary. Any value from 10 to 30 does as well.
_TEMPERATURE = 15.0
_MAX_PRIORS = 4
# A prior with less than this fraction of the best one's weight does not repay its fitting time.
_MIN_RELATIVE_WEIGHT = 0.15
# The calibration set's directions that count as signal when the standards' noise is estimated.
_MAX_SIGNAL_RANK = 20


class Prior(Struct, frozen=True, eq=False):
    """A generalised ridge regression of one target, with its fit to the calibration set.

    Attributes
    ----------
    chain_index : int
        The index of the candidate preprocessing that precedes it.
    cutoff : float
        The cosine near which `scales` peak; infinite for ordinary ridge regression.
    scales : (cosines,)
        The prior standard deviation of each cosine's weight, up to a constant factor.
    ridge : float
        The penalty on weights / `scales`.
    signal_basis : (cosines, directions)
        The orthonormal leading directions of the calibration set, multiplied by `scales`.
    residuals : (samples,)
        The leave-one-out errors; NaN for a missing lab value.
    studentized : (samples,)
        The residuals rescaled to equal variance regardless of leverage.
    log_likelihood : float
        The log marginal likelihood, up to a constant.
    """

    chain_index: int
    cutoff: float
    scales: Floats
    ridge: float
    signal_basis: Floats
    residuals: Floats
    studentized: Floats
    log_likelihood: float


# The priors of one target with their weights, which sum to 1, in descending order of weight.
type PriorMixture = list[tuple[float, Prior]]


def find_outliers(errors: Floats) -> Bools:
    """Apply the Hampel test to each column of (samples, targets) `errors`; NaN is not flagged."""
    return np.apply_along_axis(find_hampel_outliers, 0, errors, OUTLIER_THRESHOLD)


def compute_dct(spectra: Floats) -> Floats:
    """Transform (scans, channels) spectra to the orthonormal cosine basis."""
    return dct(spectra, norm="ortho")


def compute_prior_scales(cutoff: float, cosine_count: int) -> Floats:
    """Compute `Prior.scales` for up to `cosine_count` cosines, omitting the negligible tail."""
    if math.isinf(cutoff):
        return np.ones(cosine_count)
    k = np.arange(min(cosine_count, _TRUNCATION_RATIO * int(cutoff)))
    roll_off = (1 + (k / cutoff) ** 2) ** ((_RISE_EXPONENT + _FALL_EXPONENT) / 2)
    return (k + 1) ** _RISE_EXPONENT / roll_off


def select_priors(chains: Sequence[Floats], values: Floats, *, smooth: bool) -> list[PriorMixture]:
    """Select the priors to average for each target, weighted by tempered marginal likelihood.

    Parameters
    ----------
    chains : sequence of (samples, cosines)
        The calibration set after each candidate preprocessing.
    values : (samples, targets)
        The lab values, with NaN for a missing one.
    smooth : bool
        Whether to try smoothness priors in addition to ordinary ridge regression.
    """
    candidates: list[list[Prior]] = [[] for _ in values.T]
    # Targets with the same missing values share their decompositions.
    _, groups = np.unique(np.isfinite(values), axis=1, return_inverse=True)
    for group in np.unique(groups):
        targets = np.flatnonzero(groups == group)
        for index, spectra in enumerate(chains):
            for priors in _search_cutoffs(index, spectra, values[:, targets], smooth):
                for target, prior in zip(targets, priors, strict=True):
                    candidates[target].append(prior)
    return [_build_mixture(priors) for priors in candidates]


def _search_cutoffs(
    chain_index: int, spectra: Floats, values: Floats, smooth: bool
) -> Iterator[list[Prior]]:
    """Double the cutoff, ending with ordinary ridge, until every target is past its optimum."""
    cutoff: float = _MIN_CUTOFF
    best = np.full(values.shape[1], -np.inf)
    while smooth and cutoff <= spectra.shape[1] / 2:
        priors = _fit_priors(chain_index, cutoff, spectra, values)
        yield priors
        likelihoods = np.array([prior.log_likelihood for prior in priors])
        if (likelihoods < best - (_TEMPERATURE if cutoff < _EARLY_STOP_CUTOFF else 0)).all():
            return
        best = np.maximum(best, likelihoods)
        cutoff *= 2
    yield _fit_priors(chain_index, math.inf, spectra, values)


def _fit_priors(chain_index: int, cutoff: float, spectra: Floats, values: Floats) -> list[Prior]:
    """Maximise the marginal likelihood over λ, for targets with the same missing values.

    With X = U S Vᵀ and the noise variance profiled out, −2 log L = (N − 1) log yᵀ(I + XXᵀ/λ)⁻¹y +
    Σ log(1 + s²/λ) (MacKay, Neural Computation 4, 1992).
    """
    labelled = np.isfinite(values[:, 0])
    scales = compute_prior_scales(cutoff, spectra.shape[1])
    u, s, v = compute_thin_svd(center_columns(spectra[labelled, : len(scales)]) * scales)
    y = center_columns(values[labelled])
    scores = u.T @ y
    ridges = _RIDGE_GRID * (s[0] ** 2 if len(s) else 1.0)
    shrinkage = ridges[:, None] / (s**2 + ridges[:, None])
    quadratic_form = shrinkage @ scores**2 + np.sum((y - u @ scores) ** 2, axis=0)
    deviance = (len(y) - 1) * np.log(np.maximum(quadratic_form, np.finfo(float).tiny))
    deviance -= np.log(shrinkage).sum(axis=1, keepdims=True)
    signal_basis = v[:, : min(_MAX_SIGNAL_RANK, len(y) // 2, len(scales) // 2)].copy()
    priors = []
    for target, best in enumerate(deviance.argmin(axis=0)):
        filter_factors = 1 - shrinkage[best]
        # 1 − leverage, the intercept included.
        freedom = np.maximum(1 - u**2 @ filter_factors - 1 / len(y), np.finfo(float).eps)
        errors = y[:, target] - u @ (filter_factors * scores[:, target])
        loo, studentized = np.full((2, len(labelled)), np.nan)
        loo[labelled], studentized[labelled] = errors / freedom, errors / freedom**0.5
        fit = (ridges[best], signal_basis, loo, studentized, -deviance[best, target] / 2)
        priors.append(Prior(chain_index, cutoff, scales, *fit))
    return priors


def _build_mixture(priors: list[Prior]) -> PriorMixture:
    ranked = sorted(priors, key=lambda prior: -prior.log_likelihood)[:_MAX_PRIORS]
    weights = softmax([prior.log_likelihood / _TEMPERATURE for prior in ranked])
    weights = weights[weights >= _MIN_RELATIVE_WEIGHT * weights[0]]
    return list(zip(weights / weights.sum(), ranked, strict=False))
