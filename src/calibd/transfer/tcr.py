"""Transfer component regression."""

import numpy as np

from calibd.arrays import Floats
from calibd.model.regression import Regression
from calibd.numerics.pca import compute_thin_svd
from calibd.transfer import unpaired
from calibd.transfer.algebra import center_columns, divide_or_zero
from calibd.transfer.data import TransferData
from calibd.transfer.selection import broadcast_param, find_best_index

_REGULARISATION_GRID = (1e-2, 1e-4, 1e-6, 1e-8)


class TCR(unpaired.UnpairedMethod):
    """Least squares on the components of maximum variance on which the instruments' means agree.

    The components are those of transfer component analysis with a linear kernel K: the leading
    eigenvectors of (K L K + μ I)⁻¹ K H K, where L measures the distance between the two means and
    H is the centring matrix.

    The method needs no standards, but the secondary's scans must come from the calibration set's
    population. A parameter left at None minimises the calibration set's cross-validated error
    plus the squared differences in mean and standard deviation of the instruments' predictions.

    Parameters
    ----------
    n_components : int or tuple of int, optional
        The number of transfer components: one value, or one per target.
    regularisation : float, optional
        μ, as a fraction of the trace of K L K.

    Attributes
    ----------
    n_components_ : tuple of int
        The number in effect for each target.
    regularisation_ : float
        The value in effect.

    References
    ----------
    Pan et al., IEEE Transactions on Neural Networks 22, 2011.
    """

    _minimums = (("n_components", 1), ("regularisation", 0.0))

    def __init__(
        self, n_components: int | tuple[int, ...] | None = None, regularisation: float | None = None
    ) -> None:
        self.n_components = n_components
        self.regularisation = regularisation

    def _adapt(self, data: TransferData) -> Regression:
        xp, xs = self._preprocess_spectra(data)
        values, mean_difference = data.values, xs.mean(axis=0) - xp.mean(axis=0)
        requested = self.n_components and broadcast_param(self.n_components, values.shape[1])
        max_count = max(requested) if requested else unpaired.get_max_components(values)
        # Later principal components contribute nothing to the leading transfer components.
        max_rank = max(max_count + 1, 2 * unpaired.MAX_COMPONENTS)
        _, s, v = compute_thin_svd(center_columns(np.vstack([xp, xs])), max_rank)
        grid = _REGULARISATION_GRID if self.regularisation is None else [self.regularisation]
        bases = [_compute_components(s, v, mean_difference, mu) for mu in grid]

        # The component counts, (grid, targets).
        best, counts = 0, np.tile(np.minimum(requested or 0, len(s)), (len(grid), 1))
        if not requested or len(grid) > 1:
            errors = np.array([_estimate_errors(xp, xs, values, b[:, :max_count]) for b in bases])
            if not requested:
                counts = np.apply_along_axis(find_best_index, 2, errors) + 1
            best = find_best_index(np.take_along_axis(errors, counts[..., None] - 1, 2).sum((1, 2)))
        self.regularisation_, self.n_components_ = grid[best], tuple(counts[best].tolist())

        weights = np.empty((xp.shape[1], values.shape[1]))
        for target, count in enumerate(self.n_components_):
            basis = bases[best][:, :count]
            slopes = unpaired.fit_nested_models(xp @ basis, values[:, target])
            weights[:, target] = basis @ slopes[:, -1]
        intercepts = np.nanmean(values - xp @ weights, axis=0)
        return Regression.from_steps(data.preprocessing, weights, intercepts)


def _compute_components(s: Floats, v: Floats, mean_difference: Floats, mu: float) -> Floats:
    """Return the (channels, components) transfer components, whose scores have unit norm.

    With X = U S Vᵀ, in the basis U, K H K is S⁴ and K L K is m mᵀ for m = S Vᵀ `mean_difference`.
    The inverse square root of K L K + μ I therefore only shrinks the direction of m.
    """
    m = s * (mean_difference @ v)
    direction = divide_or_zero(m, np.linalg.norm(m, axis=0, keepdims=True))
    inverse_root = np.eye(len(m)) - (1 - np.sqrt(mu / (1 + mu))) * np.outer(direction, direction)
    return v / s @ np.linalg.svd(s[:, None] ** 2 * inverse_root).U


def _estimate_errors(xp: Floats, xs: Floats, values: Floats, basis: Floats) -> Floats:
    """Estimate the (targets, components) squared error on the secondary, relative to var(y).

    A component that varies only on the secondary is harmless in cross-validation, but inflates
    the variance of the secondary's predictions.
    """
    zp, zs, errors = xp @ basis, xs @ basis, []
    for y in values.T:
        slopes = unpaired.fit_nested_models(zp, y)
        yp, ys = zp @ slopes, zs @ slopes
        shift = (ys.mean(axis=0) - yp.mean(axis=0)) ** 2 + (ys.std(axis=0) - yp.std(axis=0)) ** 2
        errors.append(unpaired.cross_validate_nested(zp, y) + shift)
    return divide_or_zero(np.array(errors), np.nanvar(values, axis=0)[:, None])
