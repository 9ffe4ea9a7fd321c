"""The features and the class separation measures of Wang, Luo, Li and Cheng."""

from collections.abc import Sequence
from itertools import combinations
from numbers import Integral
from typing import Self

import numpy as np
from msgspec import Struct
from numpy.typing import ArrayLike
from scipy.spatial.distance import pdist
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from calibd.arrays import Floats
from calibd.errors import InputError
from calibd.model.kernels import Stage
from calibd.model.steps import apply_steps
from calibd.thz import stages


class RadialBasisKPCA(TransformerMixin, BaseEstimator):
    """A moving average, the element-wise map exp(−x²/2σ²), and Gaussian kernel PCA.

    The channels are standardised before the PCA, since n and α have different units.

    Parameters
    ----------
    n_components : int
    window : int
        The length of the moving average, in channels.
    radial : bool
        Whether to apply the radial map. Without it, this is the paper's KPCA baseline.
    kernel : bool
        Whether to use kernel PCA. Without it and the radial map, this is the PCA baseline.
    sigma : float, optional
        σ of the radial map; by default the RMS of the values between two joins.
    gamma : float, optional
        γ of the kernel exp(−γ‖x − y‖²). By default 1/γ is the mean squared distance.
    joins : sequence of int
        The first channel of each detector or quantity but the first. No average crosses a join.

    Attributes
    ----------
    stages_ : tuple of Stage
        The fitted transformation, as plain arrays.

    References
    ----------
    Wang, Luo, Li and Cheng, a terahertz feature extraction method for edible oils that combines a
    radial basis function and KPCA.
    """

    def __init__(
        self,
        n_components: int = 12,
        *,
        window: int = 3,
        radial: bool = True,
        kernel: bool = True,
        sigma: float | None = None,
        gamma: float | None = None,
        joins: Sequence[int] = (),
    ) -> None:
        self.n_components = n_components
        self.window = window
        self.radial = radial
        self.kernel = kernel
        self.sigma = sigma
        self.gamma = gamma
        self.joins = joins

    @classmethod
    def from_name(cls, name: str, joins: Sequence[int] = ()) -> Self:
        """Create the paper's method, "rbf-kpca", or one of its baselines, "kpca" and "pca"."""
        return cls(radial=name == "rbf-kpca", kernel=name != "pca", joins=joins)

    def fit(self, X: ArrayLike, y: object = None) -> Self:
        """Fit the transformation to (samples, channels) spectra. `y` is ignored."""
        for name, value in ("n_components", self.n_components), ("window", self.window):
            if not isinstance(value, Integral) or value < 1:
                raise InputError(f"{name} must be an integer of at least 1, not {value!r}")
        spectra = validate_data(self, X, dtype=np.float64, ensure_min_samples=2)
        chain: list[Stage] = [stages.make_moving_average(spectra.shape[1], self.window, self.joins)]
        spectra = chain[-1](spectra)
        if self.radial:
            chain.append(stages.fit_radial_map(spectra, self.joins, self.sigma))
            spectra = chain[-1](spectra)
        chain.append(stages.fit_standardization(spectra))
        spectra = chain[-1](spectra)
        if self.kernel:
            chain.append(stages.fit_kernel_pca(spectra, self.n_components, self.gamma))
        else:
            chain.append(stages.fit_linear_pca(spectra, self.n_components))
        self.stages_ = tuple(chain)
        return self

    def transform(self, X: ArrayLike) -> Floats:
        """Map (scans, channels) spectra to (scans, components) features."""
        check_is_fitted(self)
        return apply_steps(self.stages_, validate_data(self, X, dtype=np.float64, reset=False))


class ClassSeparation(Struct, frozen=True):
    """The result of `class_separation`.

    Attributes
    ----------
    within : dict of str to float
        The mean pairwise distance in each class that has at least two samples.
    between : dict of (str, str) to float
        The distance between the centroids of each pair of classes.
    """

    within: dict[str, float]
    between: dict[tuple[str, str], float]


def class_separation(features: ArrayLike, labels: ArrayLike) -> ClassSeparation:
    """Compute Euclidean distances within and between classes, with each feature scaled to [−1, 1].

    Parameters
    ----------
    features : (samples, features)
    labels : (samples,)

    References
    ----------
    Wang, Luo, Li and Cheng, as for `RadialBasisKPCA`.
    """
    values, names = np.asarray(features, dtype=np.float64), np.asarray(labels).astype(str)
    span = np.ptp(values, axis=0)
    scaled = 2 * (values - values.min(axis=0)) / np.where(span > 0, span, 1) - 1
    members = {str(name): scaled[names == name] for name in np.unique(names)}
    centroids = [rows.mean(axis=0) for rows in members.values()]
    within = {name: float(pdist(rows).mean()) for name, rows in members.items() if len(rows) > 1}
    between = dict(zip(combinations(members, 2), pdist(centroids).tolist(), strict=True))
    return ClassSeparation(within, between)
