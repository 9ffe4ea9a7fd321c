"""Spectral preprocessing, expressed as the steps of a model."""

from math import perm
from typing import Literal

import numpy as np
from msgspec import Struct

from calibd.arrays import Floats
from calibd.errors import InputError
from calibd.model.steps import Banded, LowRank, Msc, Snv, Step
from calibd.spectra.axis import Axis

# Matrix entries below this fraction of the largest are rounding error.
_ENTRY_TOLERANCE = 1e-15
# Wider than any filter window, and a higher rank than any baseline model or projection has.
_MAX_BANDWIDTH = 256
_MAX_RANK = 32


class SavitzkyGolay(Struct, frozen=True):
    """The settings of a Savitzky–Golay filter.

    Attributes
    ----------
    window : int
        An odd number of channels.
    order : int
        The degree of the local polynomial.
    derivative : int
        Taken with respect to the channel index, not the axis unit.
    """

    window: int
    order: int = 2
    derivative: int = 0

    def __post_init__(self) -> None:
        if self.window % 2 == 0 or not 0 <= self.derivative <= self.order < self.window:
            raise InputError(f"{self} needs an odd window, and derivative ≤ order < window")

    def __str__(self) -> str:
        settings = f"window {self.window}, order {self.order}, derivative {self.derivative}"
        return f"Savitzky–Golay ({settings})"

    def build_step(self, axis: Axis) -> Banded:
        """Build the filter on `axis`. No window extends past either end of a detector."""
        if self.window > len(axis):
            raise InputError(f"{self} needs a window no longer than the {axis}")
        taps = np.zeros((len(axis), self.window), dtype=np.intp)
        weights = np.zeros(taps.shape)
        for detector in axis.get_segments():
            channels = np.arange(detector.start, detector.stop)
            width = min(self.window, len(channels))
            starts = np.clip(channels - width // 2, detector.start, detector.stop - width)
            taps[detector] = np.minimum(starts[:, None] + np.arange(self.window), channels[-1])
            weights[detector, :width] = self._compute_coefficients(width)[channels - starts]
        return Banded(len(axis), taps, weights, np.zeros(len(axis)))

    def _compute_coefficients(self, width: int) -> Floats:
        """Return (width, width) weights; row i evaluates the fit's derivative at position i."""
        u = (np.arange(width) - (width - 1) / 2) / width
        fit = np.linalg.pinv(u[:, None] ** np.arange(min(self.order, width - 1) + 1))
        rows = np.zeros((width, width))
        for power in range(self.derivative, len(fit)):
            term = np.outer(u ** (power - self.derivative), fit[power])
            rows += perm(power, self.derivative) * term
        return rows / float(width**self.derivative)


class PreprocessingConfig(Struct, frozen=True):
    """A scatter correction followed by a filter, an order that fuses the filter with the weights.

    Attributes
    ----------
    scatter : {"", "snv", "msc"}
        None, standard normal variate, or multiplicative scatter correction.
    savgol : SavitzkyGolay, optional
    """

    scatter: Literal["", "snv", "msc"] = ""
    savgol: SavitzkyGolay | None = None

    def __post_init__(self) -> None:
        if self.scatter not in ("", "snv", "msc"):
            raise InputError(f"unknown scatter correction {self.scatter!r}; use snv or msc")

    def __str__(self) -> str:
        return ", then ".join(map(str, filter(None, [self.scatter.upper(), self.savgol]))) or "none"

    def build_steps(self, axis: Axis, spectra: Floats) -> tuple[Step, ...]:
        """Build the steps for a (samples, channels) calibration set on `axis`."""
        steps: list[Step] = []
        if self.scatter:
            steps.append(Snv() if self.scatter == "snv" else Msc(spectra.mean(axis=0)))
        if self.savgol:
            steps.append(self.savgol.build_step(axis))
        return tuple(steps)


def find_crop_window(axis: Axis, low: float, high: float) -> tuple[int, int]:
    """Return the (start, stop) channels from `low` to `high`, in the unit of `axis`.

    Raises
    ------
    InputError
        If fewer than two channels lie in the range.
    """
    low, high = sorted((low, high))
    inside = np.flatnonzero((axis.values >= low) & (axis.values <= high)).tolist()
    if len(inside) < 2:
        raise InputError(f"the range {low:g}–{high:g} keeps {len(inside)} of {axis}; widen it")
    return inside[0], inside[-1] + 1


def build_linear_step(matrix: Floats, offset: Floats) -> Banded | LowRank:
    """Express x·matrix + offset in its most compact form: banded, identity plus low rank, or dense.

    Parameters
    ----------
    matrix : (input channels, output channels)
    offset : (output channels,)
    """
    input_count, output_count = matrix.shape
    magnitudes = np.abs(matrix)
    is_nonzero = magnitudes > _ENTRY_TOLERANCE * magnitudes.max(axis=0)
    bandwidth = max(1, int(is_nonzero.sum(axis=0).max()))
    if bandwidth <= min(_MAX_BANDWIDTH, input_count // 2):
        taps = np.argsort(~is_nonzero, axis=0, kind="stable")[:bandwidth]
        is_used = np.take_along_axis(is_nonzero, taps, axis=0)
        weights = np.take_along_axis(matrix, taps, axis=0) * is_used
        return Banded(input_count, np.where(is_used, taps, taps[0]).T, weights.T, offset)
    if input_count == output_count > _MAX_RANK:
        # A randomised range finder, accepted only if it reproduces the matrix to rounding error.
        update = matrix - np.eye(input_count)
        probes = np.random.default_rng(0).normal(size=(input_count, _MAX_RANK))
        left = np.linalg.qr(update @ probes)[0]
        right = left.T @ update
        if np.abs(update - left @ right).max() < 10 * _ENTRY_TOLERANCE * magnitudes.max():
            return LowRank(left, right, offset, identity=True)
    return LowRank(matrix, np.eye(output_count), offset)
