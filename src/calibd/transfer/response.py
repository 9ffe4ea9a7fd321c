"""The response map: how a secondary's optics and detector change the primary's spectrum.

    secondary ≈ x + gain·x + shift·x′ + bandwidth·x″ + nonlinearity·(x − level)² + offset

Each of the four coefficients is a smooth curve along the axis, and the offset is unconstrained.
"""

import numpy as np
from scipy.fft import dct, next_fast_len
from scipy.ndimage import gaussian_filter1d

from calibd.arrays import Floats, Ints
from calibd.calibration.preprocessing import SavitzkyGolay
from calibd.model.steps import Banded
from calibd.spectra.axis import Axis
from calibd.transfer.algebra import center_columns, divide_or_zero

# With fewer channels, as on a filter photometer, neighbouring channels give no derivative.
MIN_DERIVATIVE_CHANNELS = 16

# The constants below were tuned on the accuracy benchmark; halving or doubling one matters little.
# The map is fitted on this many low-frequency cosines of a spectrum. Noise dominates the rest.
DEFAULT_COSINE_COUNT = 64
# The cosines in each curve. Cosine k has the prior scale 1 / (k + 1), so few standards fit few.
_CURVE_BASIS_SIZE = 8
# The fraction of a detector that is tapered at each end, where derivatives are inaccurate.
_TAPER_FRACTION = 0.1
# Gaussian widths, in cosines, that smooth the residual power of the standards and of their mean.
_NOISE_SMOOTHING = 2.0
_OFFSET_SMOOTHING = 4.0
_REWEIGHTING_ITERATIONS = 2
_ARD_ITERATIONS = 6


class ResponseMap:
    """The design of the response map, precomputed so that any subset of standards fits quickly.

    Parameters
    ----------
    axis : Axis
    primary, secondary : (standards, channels)
        Both on `axis`.
    cosine_count : int
        The number of low-frequency cosines of a spectrum that hold its absorption bands.
    """

    def __init__(self, axis: Axis, primary: Floats, secondary: Floats, cosine_count: int) -> None:
        size = len(axis)
        window = max(size * 5 // (4 * cosine_count) // 2 * 2 + 1, 5)
        self._slope = SavitzkyGolay(window, 2, 1).build_step(axis)
        self._curvature = SavitzkyGolay(window, 2, 2).build_step(axis)
        self._level = primary.mean()
        self._cosine_count = cosine_count
        self._taper = compute_taper(axis)
        k = np.arange(min(_CURVE_BASIS_SIZE, size // 4))[:, None]
        self._basis = np.cos(np.pi * k * (np.arange(size) + 0.5) / size) / (k + 1)
        terms = self.compute_terms(primary)
        design = [[self._extract_features(x * cosine) for cosine in self._basis] for x in terms]
        self._design = np.array(design)
        self._differences = self._extract_features(secondary - primary)
        self._secondary = self._extract_features(secondary)

    def compute_terms(self, spectra: Floats) -> list[Floats]:
        """Return x, x′, x″ and (x − level)², each (scans, channels)."""
        squared = (spectra - self._level) ** 2
        return [spectra, self._slope(spectra), self._curvature(spectra), squared]

    def fit_curves(self, rows: Ints, *, linear: bool = False) -> Floats:
        """Fit the coefficient curves by iteratively reweighted generalised least squares.

        The observations are each standard's deviation from the mean difference, and that mean
        itself. Each cosine is weighted by the inverse of its residual power, so an offset of any
        shape does not bias the fit.

        Parameters
        ----------
        rows : (selected standards,)
        linear : bool
            Whether to fix the nonlinearity at zero.

        Returns
        -------
        curves : (4, channels)
            Gain, shift, bandwidth and nonlinearity: the coefficients of `compute_terms`.
        """
        design = self._design[: 3 if linear else 4, :, rows]
        term_count, basis_size, count, _ = design.shape
        design = design.reshape(term_count * basis_size, count, -1)
        mean_design, mean = design.mean(axis=1), self._differences[rows].mean(axis=0)
        design, deviations = design - mean_design[:, None], center_columns(self._differences[rows])
        # Repacking a sample scales its spectrum, which must not count as the instrument's gain.
        scatter = self._secondary[rows].mean(axis=0)
        beta, weights = np.zeros(len(design)), np.ones_like(mean)
        for _ in range(_REWEIGHTING_ITERATIONS):
            residuals = _project_out(deviations - np.tensordot(beta, design, 1), scatter, weights)
            noise = smooth_power(np.sum(residuals**2, axis=0) / max(count - 1, 1), _NOISE_SMOOTHING)
            offset = smooth_power((mean - beta @ mean_design) ** 2, _OFFSET_SMOOTHING)
            weights, mean_weights = divide_or_zero(1.0, np.sqrt([noise, offset + noise / count]))
            weighted = (_project_out(design, scatter, weights) * weights).reshape(len(design), -1)
            y = np.concatenate([(deviations * weights).ravel(), mean * mean_weights])
            beta = _fit_ard(np.hstack([weighted, mean_design * mean_weights]), y, term_count)
        curves = np.zeros((4, self._basis.shape[1]))
        curves[:term_count] = beta.reshape(term_count, basis_size) @ self._basis
        return curves

    def build_step(self, curves: Floats) -> Banded:
        """Express the linear terms of the map with (4, channels) `curves` as one step."""
        gain, shift, bandwidth, _ = curves[:, :, None]
        taps = self._slope.taps
        identity = np.arange(taps.shape[1]) == np.arange(len(taps))[:, None] - taps[:, :1]
        weights = (1 + gain) * identity + shift * self._slope.weights
        weights += bandwidth * self._curvature.weights
        return Banded(len(taps), taps, weights, np.zeros(len(taps)))

    def _extract_features(self, spectra: Floats) -> Floats:
        """Return the low cosines of the tapered second difference, which suppresses baselines."""
        curvature = np.diff(spectra, 2)
        curvature -= np.average(curvature, axis=1, weights=self._taper)[:, None]
        length = next_fast_len(curvature.shape[1], real=True)
        return dct(curvature * self._taper, n=length)[:, : self._cosine_count].copy()


def apply_response(terms: list[Floats], curves: Floats) -> Floats:
    """Map the (scans, channels) spectra with these `terms` by `curves`, without the offset."""
    mapped = terms[0].copy()
    for term, curve in zip(terms, curves, strict=True):
        mapped += term * curve
    return mapped


def compute_taper(axis: Axis) -> Floats:
    """Compute the (channels − 2,) weights of a second difference: a Tukey window per detector."""
    windows = []
    for detector in axis.get_segments():
        position = np.linspace(0, 1, detector.stop - detector.start)
        ramp = np.minimum(np.minimum(position, 1 - position) / _TAPER_FRACTION, 1)
        windows.append(np.sin(np.pi / 2 * ramp) ** 2)
    return np.concatenate(windows)[1:-1]


def smooth_power(power: Floats, sigma: float) -> Floats:
    """Smooth a (cosines,) power spectrum with a Gaussian of `sigma` cosines."""
    return gaussian_filter1d(power, sigma, mode="nearest")


def _project_out(rows: Floats, direction: Floats, weights: Floats) -> Floats:
    """Subtract from each row its weighted least-squares fit by `direction`."""
    dual = direction * weights**2
    squared_norm = dual @ direction
    return rows - (rows @ dual / squared_norm)[..., None] * direction if squared_norm > 0 else rows


def _fit_ard(design: Floats, y: Floats, group_count: int) -> Floats:
    """Fit a Bayesian regression of `y`, with unit noise variance, on the rows of `design`.

    The rows form `group_count` groups of equal size, each with its own prior variance. MacKay's
    automatic relevance determination re-estimates these, and shrinks an irrelevant group to zero.
    """
    norms = np.linalg.norm(design, axis=1).reshape(group_count, -1)
    group_size = norms.shape[1]
    scale = np.repeat(divide_or_zero(1.0, norms.max(axis=1)), group_size)
    x = design * scale[:, None]
    gram, xy = x @ x.T, x @ y
    variance = np.full(len(design), 100.0)
    for _ in range(_ARD_ITERATIONS):
        covariance = np.linalg.inv(gram + np.diag(1 / variance))
        beta = covariance @ xy
        effective_dof = (1 - np.diag(covariance) / variance).reshape(norms.shape).sum(axis=1)
        group_variance = divide_or_zero((beta**2).reshape(norms.shape).sum(axis=1), effective_dof)
        # The bounds keep the matrix invertible after an exact fit or with an irrelevant group.
        variance = np.repeat(np.clip(group_variance, 1e-6, 1e12), group_size)
    return beta * scale
