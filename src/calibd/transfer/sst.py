"""Spectral space transformation."""

from collections.abc import Iterator

from calibd.arrays import Floats
from calibd.model.steps import LowRank, Step
from calibd.numerics.pca import decompose_gram
from calibd.transfer.algebra import center_columns
from calibd.transfer.base import SpectralMap
from calibd.transfer.selection import Loss, cross_validate_maps, find_best_index

# The sample-dependent differences between two instruments have a far lower rank than this.
_MAX_COMPONENTS = 20


class SST(SpectralMap):
    """Spectral space transformation: x + (x − mean_s) Ps⁺ (Pp − Ps) + mean_p − mean_s.

    [Pp, Ps] are the leading loadings of both instruments' centred standards, concatenated along
    the channels. The part of a scan outside the span of Ps is unchanged.

    Parameters
    ----------
    n_components : int, optional
        The number of loadings. By default it is cross-validated.

    Attributes
    ----------
    n_components_ : int
        The number in effect, at most the rank of the centred standards.

    References
    ----------
    Du et al., Analytica Chimica Acta 690, 2011.
    """

    min_standards = 2
    _minimums = (("n_components", 1),)

    def __init__(self, n_components: int | None = None) -> None:
        self.n_components = n_components

    def _fit(self, secondary: Floats, primary: Floats, loss: Loss) -> tuple[Step, ...]:
        count = self.n_components or _tune_components(secondary, primary, loss)
        loadings, difference = _compute_loadings(secondary, primary, count)
        self.n_components_ = len(loadings)
        left = loadings.T @ _invert_gram(loadings @ loadings.T)
        mean_s = secondary.mean(axis=0)
        offset = primary.mean(axis=0) - mean_s - mean_s @ left @ difference
        return (LowRank(left, difference, offset, identity=True),)


def _compute_loadings(secondary: Floats, primary: Floats, count: int) -> tuple[Floats, Floats]:
    """Return Ps and Pp − Ps, each (components, channels)."""
    xs, xp = center_columns(secondary), center_columns(primary)
    u, singular_values = decompose_gram(xs @ xs.T + xp @ xp.T)
    whitening = (u / singular_values)[:, :count].T
    loadings = whitening @ xs
    return loadings, whitening @ xp - loadings


def _invert_gram(gram: Floats) -> Floats:
    """Return the pseudo-inverse of a Gram matrix."""
    u, singular_values = decompose_gram(gram)
    return u / singular_values**2 @ u.T


def _tune_components(secondary: Floats, primary: Floats, loss: Loss) -> int:
    max_count = max(1, min(len(secondary) - 2, _MAX_COMPONENTS))

    def map_candidates(xs: Floats, xp: Floats, scans: Floats) -> Iterator[Floats]:
        loadings, difference = _compute_loadings(xs, xp, max_count)
        x = scans - xs.mean(axis=0)
        gram, products, shifted = loadings @ loadings.T, x @ loadings.T, x + xp.mean(axis=0)
        for k in range(1, max_count + 1):
            yield shifted + products[:, :k] @ _invert_gram(gram[:k, :k]) @ difference[:k]

    return find_best_index(cross_validate_maps(map_candidates, secondary, primary, loss)) + 1
