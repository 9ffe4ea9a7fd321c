"""Transfer by canonical correlation analysis."""

from collections.abc import Iterator
from itertools import product

import numpy as np

from calibd.arrays import Floats
from calibd.model.steps import LowRank, Step
from calibd.numerics.pca import decompose_gram
from calibd.transfer.algebra import center_columns
from calibd.transfer.base import SpectralMap
from calibd.transfer.selection import Loss, cross_validate_maps, find_best_index, make_count_grid

_CORRELATION_GRID = (0.9, 0.5, 0.0)
# Later principal components of real spectra are noise that the instruments do not share.
_MAX_COMPONENTS = 40


class CCA(SpectralMap):
    """Reconstruct the primary's spectrum from the canonical variables of both instruments.

    With fewer standards than channels every canonical correlation is 1, so each instrument is
    first reduced to its principal components. The two axes may differ arbitrarily.

    Parameters
    ----------
    n_components : int, optional
        The number of principal components of each instrument. By default it is cross-validated.
    min_correlation : float, optional
        Canonical pairs with a lower correlation are dropped, except the first. By default it is
        cross-validated.

    Attributes
    ----------
    n_components_ : int
    min_correlation_ : float
        The values in effect.

    References
    ----------
    Fan et al., Analytica Chimica Acta 623, 2008.
    """

    min_standards = 3
    needs_same_axis = False
    _minimums = (("n_components", 1), ("min_correlation", 0.0))

    def __init__(
        self, n_components: int | None = None, min_correlation: float | None = None
    ) -> None:
        self.n_components = n_components
        self.min_correlation = min_correlation

    def _fit(self, secondary: Floats, primary: Floats, loss: Loss) -> tuple[Step, ...]:
        count, threshold = self.n_components, self.min_correlation
        if count is None or threshold is None:
            count, threshold = self._tune_params(secondary, primary, loss)
        self.n_components_, self.min_correlation_ = count, threshold
        analysis = _CanonicalAnalysis(secondary, primary)
        a, b = analysis.compute_factors(count, threshold)
        left, right = analysis.xs.T @ a, b @ analysis.xp
        offset = primary.mean(axis=0) - secondary.mean(axis=0) @ left @ right
        return (LowRank(left, right, offset),)

    def _tune_params(self, secondary: Floats, primary: Floats, loss: Loss) -> tuple[int, float]:
        max_count = min(len(secondary) - 1, _MAX_COMPONENTS)
        counts = [self.n_components] if self.n_components else make_count_grid(max_count)
        thresholds = _CORRELATION_GRID if self.min_correlation is None else [self.min_correlation]
        candidates = list(product(counts, thresholds))

        def map_candidates(xs: Floats, xp: Floats, scans: Floats) -> Iterator[Floats]:
            analysis = _CanonicalAnalysis(xs, xp)
            kernel, mean = (scans - xs.mean(axis=0)) @ analysis.xs.T, xp.mean(axis=0)
            for candidate in candidates:
                a, b = analysis.compute_factors(*candidate)
                yield mean + kernel @ a @ b @ analysis.xp

        losses = cross_validate_maps(map_candidates, secondary, primary, loss)
        return candidates[find_best_index(losses)]


class _CanonicalAnalysis:
    """The centred standards Xs and Xp, and their left singular vectors Us and Up."""

    def __init__(self, secondary: Floats, primary: Floats) -> None:
        self.xs, self.xp = center_columns(secondary), center_columns(primary)
        self.us, self.singular_values = decompose_gram(self.xs @ self.xs.T)
        self.up, _ = decompose_gram(self.xp @ self.xp.T)

    def compute_factors(self, count: int, min_correlation: float) -> tuple[Floats, Floats]:
        """Return A (standards, pairs) and B (pairs, standards) of the map x ↦ x Xsᵀ A B Xp."""
        us, up = self.us[:, :count], self.up[:, :count]
        left, correlations, right = np.linalg.svd(us.T @ up, full_matrices=False)
        pair_count = max(1, int(np.sum(correlations >= min_correlation)))
        a = us / self.singular_values[:count] ** 2 @ (left * correlations)[:, :pair_count]
        return a, right[:pair_count] @ up.T
