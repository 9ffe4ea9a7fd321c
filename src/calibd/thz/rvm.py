"""The kernel-optimised relevance vector machine (KO-RVM) as a scikit-learn estimator."""

from typing import Self

import numpy as np
from msgspec import structs
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from calibd.arrays import Floats
from calibd.errors import InputError
from calibd.numerics.rvm.gaussians import compute_similarity
from calibd.numerics.rvm.solver import fit_rvm


class KernelOptimizedRVM(RegressorMixin, BaseEstimator):
    """Sparse Bayesian regression of one spectrum: t(x) = Σ weights · exp(−(x − centers)²/widths²).

    Parameters
    ----------
    width : float, optional
        The geometric mean of the widths, in the unit of x. By default it is fitted by marginal
        likelihood, which is faster and more accurate.
    max_vectors : int, optional
        The limit on Gaussians. By default 1.5% of the points, or up to 60 for a short spectrum.

    Attributes
    ----------
    centers_, widths_, weights_ : (vectors,)
        The features, sorted by centre. Each centre is one of the fitted positions.
    curve_ : Gaussians
        The same features, as a callable.
    band_ : (low, high)
        The range of the fitted positions.
    width_ : float
        The geometric mean of `widths_`, or NaN if there are no vectors.
    noise_ : float
        The estimated standard deviation of the noise.
    log_likelihood_ : float
        The log marginal likelihood.

    References
    ----------
    Zhong, Shen, Mao and Yu, Spectroscopy and Spectral Analysis 36, 3857 (2016).
    """

    def __init__(self, width: float | None = None, max_vectors: int | None = None) -> None:
        self.width = width
        self.max_vectors = max_vectors

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Fit the (points,) spectrum `y` at the (points, 1) positions `X`.

        Raises
        ------
        InputError
            If `X` has several columns or fewer than 8 rows, or a parameter is not positive.
        """
        positions, t = validate_data(self, X, y, dtype=np.float64, y_numeric=True)
        if positions.shape[1] != 1:
            raise InputError(f"X has {positions.shape[1]} columns; give the axis as x[:, None]")
        x = positions[:, 0]
        result = fit_rvm(x, t.astype(np.float64), width=self.width, max_vectors=self.max_vectors)
        self.curve_, self.band_ = result.curve, (float(x.min()), float(x.max()))
        self.centers_, self.widths_, self.weights_ = structs.astuple(result.curve)
        self.width_ = float(np.exp(np.log(self.widths_).mean())) if self.widths_.size else np.nan
        self.noise_, self.log_likelihood_ = result.noise, result.log_likelihood
        return self

    def predict(self, X: ArrayLike) -> Floats:
        """Evaluate the fitted curve at (points, 1) positions, which may be another axis."""
        check_is_fitted(self)
        return self.curve_(validate_data(self, X, dtype=np.float64, reset=False)[:, 0])

    def similarity(self, other: KernelOptimizedRVM) -> float:
        """Correlate two fitted curves over their common range, after removing their linear trends.

        Returns
        -------
        similarity : float
            From −1 to 1.

        Raises
        ------
        InputError
            If the ranges do not overlap.
        """
        check_is_fitted(self)
        check_is_fitted(other)
        low, high = max(self.band_[0], other.band_[0]), min(self.band_[1], other.band_[1])
        if low >= high:
            raise InputError(f"the ranges {self.band_} and {other.band_} do not overlap")
        return float(compute_similarity([self.curve_], [other.curve_], (low, high))[0, 0])
