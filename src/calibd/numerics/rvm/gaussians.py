"""Sums of Gaussians: evaluation, Gram matrices and closed-form correlation."""

from collections.abc import Iterator, Sequence

import numpy as np
from msgspec import Struct, structs

from calibd.arrays import Floats, Ints

# Beyond this many widths from its centre, a Gaussian is below 1e-13 of its peak.
_SUPPORT_WIDTHS = 5.5
# Points per block of Φ: few Gaussians overlap one block, and it fits in the processor's cache.
_BLOCK_SIZE = 512
# A detrended curve with less than this fraction of its squared norm left is a straight line.
_LINEARITY_TOLERANCE = 1e-10


class Gaussians(Struct, frozen=True, eq=False):
    """The curve t(x) = Σ weights · exp(−(x − centers)² / widths²).

    The field names are keys of the model file, and are hashed into the model id.

    Attributes
    ----------
    centers, widths : (vectors,)
        In the unit of x.
    weights : (vectors,)
    """

    centers: Floats
    widths: Floats
    weights: Floats

    def __len__(self) -> int:
        return self.centers.size

    def __call__(self, x: Floats) -> Floats:
        """Evaluate the curve at (points,) `x`."""
        curve = np.zeros(x.size)
        for block, active, _, phi in _iter_blocks(x, self.centers, self.widths):
            curve[block] = self.weights[active] @ phi
        return curve


def _iter_blocks(
    x: Floats, centers: Floats, widths: Floats
) -> Iterator[tuple[slice, Ints, Floats, Floats]]:
    """Evaluate the banded matrix Φᵀ block by block.

    Yields a slice of `x`, the indices of the Gaussians whose support overlaps it, and their
    (Gaussians, points) values of u = (x − c)/b and φ = exp(−u²).
    """
    low, high = centers - _SUPPORT_WIDTHS * widths, centers + _SUPPORT_WIDTHS * widths
    for start in range(0, x.size, _BLOCK_SIZE):
        block = slice(start, start + _BLOCK_SIZE)
        active = np.flatnonzero((low < x[block].max()) & (high > x[block].min()))
        u = x[block] - centers[active, None]
        u *= 1 / widths[active, None]
        phi = u * u
        # Without this bound, subnormal numbers make the matrix products many times slower.
        np.minimum(phi, 100.0, out=phi)
        np.negative(phi, out=phi)
        yield block, active, u, np.exp(phi, out=phi)


def compute_gram(
    x: Floats, t: Floats, centers: Floats, widths: Floats, derivatives: bool = False
) -> Floats:
    """Compute the Gram matrix of the basis functions and the spectrum.

    Parameters
    ----------
    x, t : (points,)
    centers, widths : (vectors,)
    derivatives : bool
        Whether to include the derivatives of Φ.

    Returns
    -------
    gram : (vectors + 1, vectors + 1) or (3·vectors + 1, 3·vectors + 1)
        MᵀM for M = [Φ, t] or, with `derivatives`, M = [Φ, ∂Φ/∂log b, b·∂Φ/∂c, t].
    """
    count = centers.size
    size = (3 if derivatives else 1) * count + 1
    gram = np.zeros((size, size))
    for block, active, u, phi in _iter_blocks(x, centers, widths):
        if derivatives:
            d_center = 2 * u * phi
            rows = np.vstack([phi, d_center * u, d_center, t[block]])
            indices = np.concatenate([active, active + count, active + 2 * count, [-1]])
        else:
            rows, indices = np.vstack([phi, t[block]]), np.append(active, -1)
        gram[indices[:, None], indices] += rows @ rows.T
    return gram


def compute_similarity(
    first: Sequence[Gaussians], second: Sequence[Gaussians], band: tuple[float, float]
) -> Floats:
    """Correlate two sets of curves after removing each curve's linear trend.

    The inner products are closed-form integrals, so the curves need no common axis. The result
    does not depend on gain, offset or slope, in which instruments and pellets differ most.

    Parameters
    ----------
    first, second : sequence of Gaussians
    band : (low, high)
        The range of integration.

    Returns
    -------
    similarity : (first, second)
        From −1 to 1, and 0 for a curve that is a straight line.
    """
    return CurveIndex(second, band).compute_similarity(first)


class CurveIndex:
    """Curves with their trends and norms over `band` precomputed, for repeated comparisons."""

    def __init__(self, curves: Sequence[Gaussians], band: tuple[float, float]) -> None:
        self._band = band
        self._terms = Gaussians(*np.hstack([structs.astuple(curve) for curve in curves]))
        self._curve_indices = np.repeat(np.arange(len(curves)), [len(curve) for curve in curves])
        self._trends, self._norms = map(np.array, zip(*map(self._fit_trend, curves), strict=True))

    def compute_similarity(self, curves: Sequence[Gaussians]) -> Floats:
        """Return (curves, indexed curves) correlations, as the function of this name does."""
        similarity = np.zeros((len(curves), self._norms.size))
        for row, curve in zip(similarity, curves, strict=True):
            trend, norm = self._fit_trend(curve)
            overlaps = _integrate_products(curve, self._terms, self._band)
            terms = curve.weights @ overlaps * self._terms.weights
            inner = np.bincount(self._curve_indices, terms, row.size) - self._trends @ trend
            np.divide(inner, norm * self._norms, out=row, where=norm * self._norms > 0)
        return np.clip(similarity, -1, 1)

    def _fit_trend(self, curve: Gaussians) -> tuple[Floats, float]:
        """Return the coefficients of an orthonormal constant and slope, and the residual norm."""
        (low, high), c, b, w = self._band, curve.centers, curve.widths, curve.weights
        areas = _integrate_gaussians(c, b, self._band)
        boundary_terms = np.exp(-(((low - c) / b) ** 2)) - np.exp(-(((high - c) / b) ** 2))
        moments = (c - (low + high) / 2) * areas + b**2 / 2 * boundary_terms
        span = high - low
        trend = np.array([areas / span**0.5, moments / (span**3 / 12) ** 0.5]) @ w
        total = float(w @ _integrate_products(curve, curve, self._band) @ w)
        residual = total - float(trend @ trend)
        return trend, residual**0.5 if residual > _LINEARITY_TOLERANCE * total else 0.0


def _integrate_products(first: Gaussians, second: Gaussians, band: tuple[float, float]) -> Floats:
    """Compute the (first, second) integrals ∫ φᵢ φⱼ. A product of two Gaussians is a Gaussian."""
    c, b2 = first.centers[:, None], first.widths[:, None] ** 2
    total = b2 + second.widths**2
    centers = (c * second.widths**2 + second.centers * b2) / total
    areas = _integrate_gaussians(centers, np.sqrt(b2 * second.widths**2 / total), band)
    return np.exp(-((c - second.centers) ** 2) / total) * areas


def _integrate_gaussians(centers: Floats, widths: Floats, band: tuple[float, float]) -> Floats:
    # Deferred: SciPy is slow to import, and among models only a spectral library needs it.
    from scipy.special import erf

    erf_difference = erf((band[1] - centers) / widths) - erf((band[0] - centers) / widths)
    return np.sqrt(np.pi) / 2 * widths * erf_difference
