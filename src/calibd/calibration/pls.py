"""Partial least squares with one model per target, and all cross-validation folds in one batch."""

from collections.abc import Callable, Sequence

import numpy as np
from msgspec import Struct

from calibd.arrays import Bools, Floats, Ints
from calibd.numerics.scale import compute_rms
from calibd.numerics.splits import assign_folds

MAX_COMPONENTS = 20
# The fewest components within this fraction of the lowest RMSECV are selected: the curve is flat
# there, and each further component makes a model more sensitive to its instrument.
_RMSECV_TOLERANCE = 0.01
# A score whose norm shrinks by this factor in orthogonalisation is rounding error.
_DEFLATION_TOLERANCE = 1e-10


class CrossValidation(Struct, frozen=True, eq=False):
    """The result of `cross_validate`. Index 0 of a components axis is the one-component model.

    Attributes
    ----------
    residuals : (components, samples, targets)
        The held-out prediction minus the lab value; NaN where there is no lab value.
    """

    residuals: Floats

    @property
    def rmsecv(self) -> Floats:
        """The (components, targets) root mean square error of cross-validation."""
        return compute_rms(self.residuals, 1, skip_nan=True)

    def select_components(self) -> tuple[int, ...]:
        """Return for each target the fewest components whose RMSECV is near the minimum."""
        rmsecv = self.rmsecv
        is_near_minimum = rmsecv <= rmsecv.min(axis=0) * (1 + _RMSECV_TOLERANCE)
        return tuple((is_near_minimum.argmax(axis=0) + 1).tolist())

    def get_residuals(self, components: Sequence[int] = ()) -> Floats:
        """Return (samples, targets) residuals at these component counts, or at the selected."""
        rows = np.minimum(components or self.select_components(), len(self.residuals)) - 1
        return self.residuals[rows, :, np.arange(len(rows))].T


def cross_validate(
    spectra: Floats, values: Floats, folds: Ints | None = None, max_components: int = MAX_COMPONENTS
) -> CrossValidation:
    """Cross-validate PLS for every target and every number of components.

    Parameters
    ----------
    spectra : (samples, channels)
    values : (samples, targets)
        Lab values; NaN where missing.
    folds : (samples,), optional
        The fold of each row. By default, row i is in fold i mod 10.
    max_components : int
        Further limited by the number of channels and of training rows.
    """
    folds = assign_folds(range(len(spectra))) if folds is None else folds
    labels, folds = np.unique(folds, return_inverse=True)
    sample_count, target_count = values.shape
    is_outside_fold = folds != np.arange(len(labels))[:, None]
    train = (is_outside_fold[:, None] & np.isfinite(values.T)).reshape(-1, sample_count)
    count = max(1, min(max_components, spectra.shape[1], int(train.sum(axis=1).max()) - 1))

    multiply_gram = _build_gram_operator(spectra - spectra.mean(axis=0), count * len(train))
    fitted, _ = _fit_kernel_pls1(multiply_gram, np.tile(values.T, (len(labels), 1)), train, count)
    by_fold = fitted.reshape(len(labels), target_count, count, sample_count)
    held_out = by_fold[folds, :, :, np.arange(sample_count)]
    return CrossValidation(held_out.transpose(2, 0, 1) - values)


def fit_pls(
    spectra: Floats, values: Floats, components: int | Sequence[int]
) -> tuple[Floats, Floats]:
    """Fit a mean-centred, unscaled PLS1 model for each target.

    Parameters
    ----------
    spectra : (samples, channels)
    values : (samples, targets)
        Lab values; NaN where missing.
    components : int or sequence of int
        One count for all targets, or one for each.

    Returns
    -------
    weights : (channels, targets)
    intercept : (targets,)
    """
    counts = np.broadcast_to(components, values.shape[1])
    centered = spectra - spectra.mean(axis=0)
    train, max_count = np.isfinite(values.T), int(counts.max())
    _, duals = _fit_kernel_pls1(lambda v: v @ centered @ centered.T, values.T, train, max_count)
    weights = (duals[np.arange(len(counts)), counts - 1] @ centered).T
    return weights, np.nanmean(values - spectra @ weights, axis=0)


def _build_gram_operator(centered: Floats, vector_count: int) -> Callable[[Floats], Floats]:
    """Return v ↦ v·X·Xᵀ, in the order of products that is cheapest for this many vectors."""
    sample_count, channel_count = centered.shape
    if sample_count * (channel_count / 2 + vector_count) > 2 * channel_count * vector_count:
        return lambda v: v @ centered @ centered.T
    gram = centered @ centered.T
    return lambda v: v @ gram


def _fit_kernel_pls1(
    multiply_gram: Callable[[Floats], Floats], values: Floats, train: Bools, component_count: int
) -> tuple[Floats, Floats]:
    """Fit many PLS1 models on one X, in sample space.

    A score is t = X·Xᵀ·r for the residual r, centred and orthogonalised against the earlier scores
    over the training samples. The same linear combination gives the scores of the held-out
    samples, so X is never copied or deflated.

    Parameters
    ----------
    values, train : (models, samples)
        The response and the training mask of each model.

    Returns
    -------
    fitted : (models, components, samples)
        Predictions for all samples.
    duals : (models, components, samples)
        The vectors a for which the regression weights are Xᵀ·a.

    References
    ----------
    After Rännar et al. (1994).
    """
    mean_weights = train / np.maximum(train.sum(axis=1, keepdims=True), 1)
    mean = np.vecdot(np.where(train, values, 0), mean_weights)[:, None]
    residual = np.where(train, values - mean, 0)
    scores = np.zeros((len(train), component_count, train.shape[1]))
    duals = np.zeros_like(scores)
    slopes = np.zeros((len(train), component_count, 1))
    for k in range(component_count):
        residual -= train * np.vecdot(residual, mean_weights)[:, None]
        score, dual = multiply_gram(residual), residual
        score -= np.vecdot(score, mean_weights)[:, None]
        min_squared_norm = np.vecdot(score * train, score) * _DEFLATION_TOLERANCE**2
        # One Gram–Schmidt pass loses orthogonality on collinear spectra; two do not.
        for _ in range(2):
            overlap = (score * train)[:, None] @ scores[:, :k].mT
            score = score - (overlap @ scores[:, :k])[:, 0]
            dual = dual - (overlap @ duals[:, :k])[:, 0]
        squared_norm = np.vecdot(score * train, score)
        is_nonzero = squared_norm > min_squared_norm
        scale = (is_nonzero / np.sqrt(np.where(is_nonzero, squared_norm, 1)))[:, None]
        scores[:, k], duals[:, k] = score * scale, dual * scale
        slopes[:, k, 0] = np.vecdot(scores[:, k], residual)
        residual = residual - slopes[:, k] * scores[:, k] * train
    return mean[:, None] + np.cumsum(scores * slopes, axis=1), np.cumsum(duals * slopes, axis=1)
