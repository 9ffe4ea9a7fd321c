"""Joint subspace distribution alignment."""

import numpy as np

from calibd.arrays import Floats
from calibd.model.regression import Regression
from calibd.numerics.pca import compute_thin_svd
from calibd.transfer import unpaired
from calibd.transfer.algebra import center_columns
from calibd.transfer.data import TransferData
from calibd.transfer.selection import broadcast_param, find_best_index

# The eigenvalues of a covariance are floored at this fraction of the largest.
_MIN_EIGENVALUE_RATIO = 1e-12
# The prediction inverts Σs. With fewer scans than this per dimension, its smallest eigenvalues are
# strongly underestimated, which cross-validation on the calibration set cannot detect.
_MIN_SCANS_PER_COMPONENT = 3


class JSDA(unpaired.UnpairedMethod):
    """Give the calibration scores the secondary's mean and covariance, then regress on them.

    U holds the principal components of both instruments' spectra, each centred on its own mean.
    With Σp and Σs the covariances of the scores, A = Σp^(−1/2) Σs^(1/2), and β and b the least
    squares of y on Xp U A, the prediction for a scan x is (x − mean_s) U β + b.

    The method needs no standards, but the secondary's scans must come from the calibration set's
    population.

    Parameters
    ----------
    n_components : int or tuple of int, optional
        The dimension of U: one value, or one per target. By default it is cross-validated on the
        calibration set, up to a third of the number of secondary scans.

    Attributes
    ----------
    n_components_ : tuple of int
        The dimension in effect for each target, less than the number of secondary scans.

    References
    ----------
    Zhao, Liu, Zhang and Liu, on calibration transfer by joint feature subspace distribution
    alignment (in Chinese). The form of A is our reading of the paper.
    """

    def __init__(self, n_components: int | tuple[int, ...] | None = None) -> None:
        self.n_components = n_components

    def _adapt(self, data: TransferData) -> Regression:
        xp, xs = self._preprocess_spectra(data)
        centered = center_columns(xp), center_columns(xs)
        *_, basis = compute_thin_svd(np.vstack(centered), len(xs) - 1)
        zp, zs = (x @ basis for x in centered)
        if self.n_components is None:
            # A is invertible, so it changes no prediction of the calibration set.
            scan_limit = len(xs) // _MIN_SCANS_PER_COMPONENT
            max_count = min(unpaired.get_max_components(data.values), scan_limit)
            errors = (unpaired.cross_validate_nested(zp[:, :max_count], y) for y in data.values.T)
            counts = tuple(find_best_index(curve) + 1 for curve in errors)
        else:
            counts = broadcast_param(self.n_components, data.values.shape[1])
        self.n_components_ = tuple(min(count, basis.shape[1]) for count in counts)

        weights, intercepts = np.empty((len(basis), len(counts))), np.empty(len(counts))
        for target, (y, d) in enumerate(zip(data.values.T, self.n_components_, strict=True)):
            whitened = zp[:, :d] @ _compute_covariance_power(zp[:, :d], -0.5)
            aligned = whitened @ _compute_covariance_power(zs[:, :d], 0.5)
            beta = unpaired.fit_nested_models(aligned, y)[:, -1]
            weights[:, target] = b = basis[:, :d] @ beta
            intercepts[target] = np.nanmean(y - aligned @ beta) - xs.mean(axis=0) @ b
        return Regression.from_steps(data.preprocessing, weights, intercepts)


def _compute_covariance_power(scores: Floats, exponent: float) -> Floats:
    """Raise the covariance of centred (samples, components) `scores` to a matrix power."""
    variances, vectors = np.linalg.eigh(scores.T @ scores / (len(scores) - 1))
    floored = np.maximum(variances, _MIN_EIGENVALUE_RATIO * variances[-1])
    return vectors * floored**exponent @ vectors.T
