"""The basis of spectral changes that instrument faults cause, and the step that corrects them."""

import numpy as np
from numpy.polynomial.polynomial import polyder, polyval

from calibd.arrays import Floats, Ints
from calibd.model.steps import Banded, build_offset_step
from calibd.spectra.axis import Axis

# The faults that process scans alone can identify, in the order of their coefficients. Baseline
# terms are in the unit of the spectra, shift and stretch in channels, and bandwidth in channels².
FAULT_TERMS = ("offset", "slope", "curve", "shift", "stretch", "bandwidth")
BASELINE = slice(0, 3)
CURVE, SHIFT, STRETCH, BANDWIDTH = 2, 3, 4, 5

# Resampling is inexact, so a correction may leave this fraction of its fault.
RESIDUAL_FAULT_FRACTION = 0.02

_STENCIL_WIDTH = 5
# Further past a detector's end, polynomial extrapolation only amplifies noise.
_MAX_EXTRAPOLATION_CHANNELS = 0.5


def get_normalized_axis(channel_count: int) -> Floats:
    """Return the coordinate u, from −1 at the first channel to 1 at the last."""
    return np.linspace(-1.0, 1.0, channel_count)


def build_fault_basis(mean: Floats, axis: Axis) -> Floats:
    """Return (terms, channels): the first-order effect of each of `FAULT_TERMS` on `mean`."""
    u, channels = get_normalized_axis(len(mean)), np.arange(len(mean), dtype=np.float64)
    stencils = (_build_stencil(channels, axis, order) for order in (1, 2))
    slope, curvature = ((mean[taps] * weights).sum(axis=1) for taps, weights in stencils)
    return np.array([np.ones_like(u), u, u**2, -slope, -slope * u, curvature])


def build_gain_basis(mean: Floats) -> Floats:
    """Return (2, channels): a gain and a gain tilt, which path length and scatter also cause."""
    return np.array([mean, mean * get_normalized_axis(len(mean))])


def build_correction_step(coefficients: Floats, mean: Floats, axis: Axis) -> Banded:
    """Build the step that removes a fault.

    Output channel j is p − bandwidth·p″ at the position j + shift + stretch·u, where p is the
    polynomial through the nearest channels after subtraction of the baseline.

    Parameters
    ----------
    coefficients : (terms,)
        Of `FAULT_TERMS`.
    mean : (channels,)
        The mean spectrum, whose shape continues a scan past the end of a detector.
    axis : Axis
    """
    u, channels = get_normalized_axis(len(mean)), np.arange(len(mean))
    baseline = coefficients[BASELINE] @ [np.ones_like(u), u, u**2]
    if not coefficients[SHIFT:].any():
        return build_offset_step(-baseline)
    positions = channels + coefficients[SHIFT] + coefficients[STRETCH] * u
    clipped, margin = positions.copy(), _MAX_EXTRAPOLATION_CHANNELS
    for segment in axis.get_segments():
        clipped[segment] = clipped[segment].clip(segment.start - margin, segment.stop - 1 + margin)
    taps, weights = _build_stencil(clipped, axis, 0)
    weights -= coefficients[BANDWIDTH] * _build_stencil(clipped, axis, 2)[1]
    continuation = mean - np.interp(channels + clipped - positions, channels, mean)
    return Banded(len(mean), taps, weights, continuation - (baseline[taps] * weights).sum(axis=1))


def _build_stencil(positions: Floats, axis: Axis, order: int) -> tuple[Ints, Floats]:
    """Return (channels, 5) taps and weights of the local polynomial's derivative at `positions`."""
    taps = np.zeros((len(positions), _STENCIL_WIDTH), dtype=np.intp)
    weights = np.zeros(taps.shape)
    for segment in axis.get_segments():
        width = min(_STENCIL_WIDTH, segment.stop - segment.start)
        starts = np.rint(positions[segment]) - width // 2
        starts = starts.clip(segment.start, segment.stop - width)
        # Column k holds the coefficients of the polynomial that is 1 at node k and 0 at the rest.
        lagrange = np.linalg.inv(np.vander(np.arange(width), increasing=True))
        taps[segment] = starts[:, None] + np.minimum(np.arange(_STENCIL_WIDTH), width - 1)
        weights[segment, :width] = polyval(positions[segment] - starts, polyder(lagrange, order)).T
    return taps, weights
