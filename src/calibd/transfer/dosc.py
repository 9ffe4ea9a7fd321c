"""Transfer by direct orthogonal signal correction."""

from copy import copy
from itertools import product
from typing import Any, ClassVar, Self

import numpy as np
from msgspec import Struct

from calibd.arrays import Floats, Ints
from calibd.calibration.pls import cross_validate, fit_pls
from calibd.errors import InputError
from calibd.model.regression import Regression
from calibd.model.steps import LowRank, apply_steps
from calibd.numerics.pca import compute_thin_svd
from calibd.transfer.algebra import center_columns, divide_or_zero, fit_lines
from calibd.transfer.base import Minimums, ModelMethod
from calibd.transfer.data import TransferData
from calibd.transfer.selection import broadcast_param, find_best_index

_COMPONENT_GRID = (1, 2, 3)
# Around the 1e-3 of Westerhuis et al., but relative to the largest singular value.
_TOLERANCE_GRID = (1e-2, 1e-3, 1e-4)


class _FilteredPls(Struct, frozen=True, eq=False):
    """One target's DOSC filter and PLS model on preprocessed `channels`, fitted on the primary."""

    channels: Ints
    filter: LowRank
    weights: Floats
    intercept: float
    # The estimator's n_components, tolerance and pls_components.
    params: tuple[int, float, int]

    def apply_filter(self, spectra: Floats) -> Floats:
        return self.filter(spectra[:, self.channels])

    def compute_loo_loss(self, secondary: Floats, primary: Floats, expected: Floats) -> float:
        """Sum the standards' squared leave-one-out errors against (standards,) `expected`."""
        xs, xp = center_columns(self.apply_filter(secondary)), self.apply_filter(primary)
        squared_norms = np.vecdot(xs.T, xs.T)
        residuals = center_columns(xp) - xs * divide_or_zero(np.vecdot(xs.T, xp.T), squared_norms)
        # The leave-one-out residual of a line is its residual divided by 1 − leverage.
        freedom = 1 - 1 / len(xs) - divide_or_zero(xs**2, squared_norms)
        mapped = xp - divide_or_zero(residuals, freedom)
        return float(np.sum((mapped @ self.weights + self.intercept - expected) ** 2))


class DOSC(ModelMethod):
    """Remove the variation orthogonal to the target, then match the instruments per channel.

    Each target has its own filter and PLS model, and each parameter may be one value or a tuple
    with one value per target. Each filtered primary channel is regressed on the same filtered
    channel of the secondary.

    Parameters
    ----------
    n_components : int or tuple of int, optional
        The number of orthogonal components removed. By default it is cross-validated on the
        standards.
    tolerance : float or tuple of float, optional
        The cutoff of the pseudo-inverse, as a fraction of the largest singular value. By default
        it is cross-validated on the standards.
    pls_components : int or tuple of int, optional
        By default it is cross-validated on the filtered calibration set.

    Attributes
    ----------
    n_components_, tolerance_, pls_components_ : tuple
        The values in effect for each target.
    lines_ : list of (slope, intercept)
        For each target, the (channels,) regression of the filtered primary on the secondary.

    References
    ----------
    The filter: Westerhuis, de Jong and Smilde, Chemometrics and Intelligent Laboratory Systems
    56, 2001. The transfer: Wang, Yang, Pan and Li, Laser & Infrared 50(9), 2020.
    """

    min_standards = 3
    needs_calibration_set = True
    _minimums: ClassVar[Minimums] = (("n_components", 1), ("tolerance", 0.0), ("pls_components", 1))

    def __init__(
        self,
        n_components: int | tuple[int, ...] | None = None,
        tolerance: float | tuple[float, ...] | None = None,
        pls_components: int | tuple[int, ...] | None = None,
    ) -> None:
        self.n_components = n_components
        self.tolerance = tolerance
        self.pls_components = pls_components

    def compute_differences(self, secondary: Floats, primary: Floats) -> tuple[Floats, Floats]:
        """Return secondary − primary on each target's preprocessed channels, concatenated."""
        xs = apply_steps((*self.alignment_, *self.preprocessing_), secondary)
        xp = apply_steps(self.preprocessing_, primary)
        before = [(xs - xp)[:, model.channels] for model in self.models_]
        after = [
            model.apply_filter(xs) * slope + intercept - model.apply_filter(xp)
            for model, (slope, intercept) in zip(self.models_, self.lines_, strict=True)
        ]
        return np.hstack(before), np.hstack(after)

    def refit_standards(self, data: TransferData) -> Self:
        """Return a copy fitted with other standards, reusing the candidate filters."""
        self._check_data(data)
        refitted = copy(self)
        _, aligned = data.align_secondary()
        refitted.regression_ = refitted._fit_standards(aligned).prepend_steps(self.alignment_)
        return refitted

    def _select_channels(self, x: Floats, values: Floats) -> list[Ints]:
        """Return the preprocessed channels that each target uses."""
        return [np.arange(x.shape[1])] * values.shape[1]

    def _adapt(self, data: TransferData) -> Regression:
        self.preprocessing_ = data.preprocessing
        x, values = apply_steps(data.preprocessing, data.spectra), data.values
        params = self.n_components, self.tolerance, self.pls_components
        by_target = zip(*(broadcast_param(p, values.shape[1]) for p in params), strict=True)
        targets = zip(values.T, self._select_channels(x, values), by_target, strict=True)
        self.candidates_ = [_fit_candidates(x, *target) for target in targets]
        return self._fit_standards(data)

    def _fit_standards(self, data: TransferData) -> Regression:
        """Select each target's candidate, and regress its filtered channels on the secondary's."""
        xs, xp = (apply_steps(data.preprocessing, x) for x in (data.secondary, data.primary))
        expected = data.regression(data.primary).T
        self.models_: list[_FilteredPls] = []
        self.lines_: list[tuple[Floats, Floats]] = []
        weights, intercepts = np.zeros((xp.shape[1], len(expected))), np.zeros(len(expected))
        for target, candidates in enumerate(self.candidates_):
            losses = [model.compute_loo_loss(xs, xp, expected[target]) for model in candidates]
            model = candidates[find_best_index(np.array(losses))]
            slope, intercept = fit_lines(model.apply_filter(xs), model.apply_filter(xp))
            self.models_.append(model)
            self.lines_.append((slope, intercept))
            weights[model.channels, target] = model.filter.pull_back(slope * model.weights)
            offset = slope * model.filter.offset + intercept
            intercepts[target] = offset @ model.weights + model.intercept
        params: tuple[Any, ...] = tuple(zip(*(model.params for model in self.models_), strict=True))
        self.n_components_, self.tolerance_, self.pls_components_ = params
        return Regression.from_steps(data.preprocessing, weights, intercepts)


def compute_orthogonal_scores(x: Floats, y: Floats) -> Floats:
    """Compute T, the principal scores of the variation in X that is orthogonal to y.

    Parameters
    ----------
    x : (samples, rank)
        Principal component scores in descending order of variance, so X⁺ is a scaled transpose.
    y : (samples,)
        Centred.

    Returns
    -------
    t : (samples, components)
    """
    y_hat = x @ (x.T @ y / np.vecdot(x.T, x.T))
    return compute_thin_svd(x - np.outer(y_hat, np.linalg.lstsq(y_hat[:, None], x)[0]))[0]


def fit_orthogonal_filter(x: Floats, t: Floats, tolerance: float) -> tuple[Floats, Floats]:
    """Fit the filter X − X W Pᵀ that removes the scores `t` of `compute_orthogonal_scores`.

    Returns
    -------
    w, p : (rank, components)
        W = X⁺ T, with singular values below `tolerance` times the largest omitted from X⁺.
    """
    eigenvalues = np.vecdot(x.T, x.T)
    w = x.T @ t * ((eigenvalues >= tolerance**2 * eigenvalues[0]) / eigenvalues)[:, None]
    return w, np.linalg.lstsq(x @ w, x)[0].T


def _fit_candidates(
    x: Floats, y: Floats, channels: Ints, given: tuple[Any, ...]
) -> list[_FilteredPls]:
    """Fit one target's model for each grid point of the `given` parameters that are None."""
    count, tolerance, pls_count = given
    x, y = x[np.isfinite(y)][:, channels], y[np.isfinite(y)]
    u, s, loadings = compute_thin_svd(center_columns(x))
    if len(s) < 2:
        raise InputError(f"DOSC needs centred calibration spectra of rank 2 or more, not {len(s)}")
    scores, mean, candidates = u * s, x.mean(axis=0), []
    t = compute_orthogonal_scores(scores, y - y.mean())[:, : len(s) - 1]
    tolerances = _TOLERANCE_GRID if tolerance is None else [tolerance]
    for k, cutoff in product([count] if count else _COMPONENT_GRID, tolerances):
        w, p = fit_orthogonal_filter(scores, t[:, :k], cutoff)
        filtered = scores - scores @ w @ p.T
        components = pls_count or cross_validate(filtered, y[:, None]).select_components()[0]
        weights, (intercept,) = fit_pls(filtered, y[:, None], components)
        left, right = loadings @ w, -(loadings @ p).T
        step = LowRank(left, right, -mean - mean @ left @ right, identity=True)
        params = (k, cutoff, components)
        candidates.append(_FilteredPls(channels, step, loadings @ weights[:, 0], intercept, params))
    return candidates
