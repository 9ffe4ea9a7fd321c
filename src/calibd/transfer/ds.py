"""Direct standardisation."""

from collections.abc import Iterator

import numpy as np

from calibd.arrays import Floats
from calibd.model.steps import LowRank, Step
from calibd.numerics.pca import decompose_gram
from calibd.transfer.base import SpectralMap
from calibd.transfer.selection import Loss, cross_validate_maps, find_best_index, make_count_grid

# Users expect DS to mean the full pseudo-inverse, so a truncation must reduce the squared error
# to this fraction. It does when there are about as many standards as channels.
_MAX_TRUNCATED_LOSS_RATIO = 0.5


class DS(SpectralMap):
    """Direct standardisation, x Xs⁺ Xp: each primary channel from all secondary channels.

    The two axes may differ arbitrarily. The result lies in the span of the standards, so they
    must outnumber the samples' independent sources of variation.

    Parameters
    ----------
    n_components : int, optional
        The rank of the pseudo-inverse. By default it is full, unless a truncation halves the
        cross-validated loss.
    center : bool
        Whether to centre each instrument's standards first: the additive background correction.

    Attributes
    ----------
    n_components_ : int
        The rank in effect, at most that of the secondary's standards.

    References
    ----------
    Wang, Veltkamp and Kowalski, Analytical Chemistry 63, 1991.
    """

    min_standards = 2
    needs_same_axis = False
    _minimums = (("n_components", 1),)

    def __init__(self, n_components: int | None = None, center: bool = False) -> None:
        self.n_components = n_components
        self.center = center

    def _fit(self, secondary: Floats, primary: Floats, loss: Loss) -> tuple[Step, ...]:
        rank = self.n_components or self._tune_rank(secondary, primary, loss)
        (xs, mean_s), (xp, mean_p) = self._remove_mean(secondary), self._remove_mean(primary)
        whitening = _compute_whitening(xs)[:, :rank]
        self.n_components_ = whitening.shape[1]
        left, right = xs.T @ whitening, whitening.T @ xp
        return (LowRank(left, right, mean_p - mean_s @ left @ right),)

    def _remove_mean(self, spectra: Floats) -> tuple[Floats, Floats]:
        """Return the spectra and the mean that was removed, which is zero without `center`."""
        if not self.center:
            return spectra, np.zeros(spectra.shape[1])
        return spectra - spectra.mean(axis=0), spectra.mean(axis=0)

    def _tune_rank(self, secondary: Floats, primary: Floats, loss: Loss) -> int:
        ranks = make_count_grid(min(secondary.shape))

        def map_candidates(xs: Floats, xp: Floats, scans: Floats) -> Iterator[Floats]:
            (xs, mean_s), (xp, mean_p) = self._remove_mean(xs), self._remove_mean(xp)
            whitening = _compute_whitening(xs)
            scores = (scans - mean_s) @ xs.T @ whitening
            return (mean_p + scores[:, :k] @ whitening[:, :k].T @ xp for k in ranks)

        losses = cross_validate_maps(map_candidates, secondary, primary, loss)
        losses[-1] *= _MAX_TRUNCATED_LOSS_RATIO
        return ranks[find_best_index(losses)]


def _compute_whitening(x: Floats) -> Floats:
    """Return W = U S⁻¹ (standards, rank) for X = U S Vᵀ, so that X⁺ = Xᵀ W Wᵀ."""
    u, singular_values = decompose_gram(x @ x.T)
    return u / singular_values
