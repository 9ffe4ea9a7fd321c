"""The range that two instruments share, and the resampling of the secondary onto it."""

from collections.abc import Sequence

import numpy as np
from msgspec import Struct

from calibd.arrays import Bools, Ints
from calibd.errors import InputError
from calibd.model.steps import Banded, LowRank, Msc, Step
from calibd.spectra.axis import Axis
from calibd.spectra.resample import build_resampler, convert_positions

# The fraction of the primary's channels that a secondary may lack. Two makes of one class of
# instrument differ by a few channels at each end. Beyond a tenth of the range, whole absorption
# bands are missing, and no standard can replace them.
MAX_UNCOVERED_FRACTION = 0.1
# The points that determine a cubic: fewer resolve neither the slope nor the curvature.
_MIN_SHARED_CHANNELS = 4
# A secondary is coarse from this multiple of the primary's channel spacing. Below it, the loss of
# detail is negligible.
_COARSE_SPACING_RATIO = 3.0


class Overlap(Struct, frozen=True, eq=False):
    """The part of the primary's axis that a secondary covers.

    Attributes
    ----------
    axis : Axis
    channels : slice
        The primary's channels that form `axis`.
    steps : tuple of Banded
        The resampling of a secondary spectrum onto `axis`; empty if the axes are equal.
    """

    axis: Axis
    channels: slice
    steps: tuple[Banded, ...]


def find_overlap(primary: Axis, secondary: Axis, *, binned: bool = False) -> Overlap:
    """Find the part of `primary` inside the range of `secondary`, to within half a channel.

    Parameters
    ----------
    primary, secondary : Axis
    binned : bool
        Average a finer secondary over each primary channel. This blurs it slightly, whereas
        interpolation alone uses a few channels and keeps all of their noise.

    Raises
    ------
    InputError
        If the axes share fewer than four channels.
    """
    if primary.is_close(secondary):
        return Overlap(primary, slice(0, len(primary)), ())
    margin = np.abs(np.gradient(primary.values)) / 2
    low, high = secondary.values.min() - margin, secondary.values.max() + margin
    covered = np.flatnonzero((primary.values > low) & (primary.values < high))
    if covered.size < _MIN_SHARED_CHANNELS:
        raise InputError(
            f"the secondary has {secondary} and the primary {primary}, but they must share at "
            f"least {_MIN_SHARED_CHANNELS} channels; check the axis unit, or calibrate the "
            "secondary separately"
        )
    start, stop = int(covered[0]), int(covered[-1]) + 1
    axis = primary.slice_channels(start, stop)
    bin_size = max(round(_compute_spacing(axis) / _compute_spacing(secondary)), 1) if binned else 1
    sub_axes = [_shift_axis(axis, (index + 0.5) / bin_size - 0.5) for index in range(bin_size)]
    resamplers = [build_resampler(secondary, sub_axis, extrapolate=True) for sub_axis in sub_axes]
    taps = np.hstack([step.taps for step in resamplers])
    weights = np.hstack([step.weights for step in resamplers]) / bin_size
    step = Banded(len(secondary), taps, weights, np.zeros(len(axis)))
    return Overlap(axis, slice(start, stop), (step,))


def build_alignment(
    secondary: Axis, primary: Axis, max_uncovered: float = MAX_UNCOVERED_FRACTION
) -> tuple[Step, ...]:
    """Build the step that resamples from `secondary` to `primary`; none if they are equal.

    A primary channel outside the secondary's range repeats the nearest one inside it, which the
    transfer then corrects. Polynomial extrapolation would diverge there.

    Raises
    ------
    InputError
        If the secondary lacks more than the fraction `max_uncovered` of the primary's channels.
    """
    if primary is secondary or primary.is_close(secondary):
        return ()
    overlap = find_overlap(primary, convert_axis_unit(secondary, primary))
    if len(overlap.axis) < (1 - max_uncovered) * len(primary):
        raise InputError(
            f"the secondary has {secondary}, but the model needs {primary.span}; use the method "
            "auto, or fit the model again, cropped to the range that both instruments cover"
        )
    (step,) = overlap.steps
    rows = np.clip(np.arange(len(primary)) - overlap.channels.start, 0, len(overlap.axis) - 1)
    return (Banded(len(secondary), step.taps[rows], step.weights[rows], step.offset[rows]),)


def build_coarsening(overlap: Overlap, secondary: Axis) -> tuple[Step, ...]:
    """Build the steps on `overlap.axis` that remove the detail that a coarse secondary lacks.

    They sample a spectrum at the secondary's channels and resample it back. A calibration that
    relied on finer detail would receive only interpolated values from the secondary.
    """
    if _compute_spacing(secondary) < _COARSE_SPACING_RATIO * _compute_spacing(overlap.axis):
        return ()
    channel_count, order = len(overlap.axis), overlap.axis.values.argsort()
    positions = np.interp(secondary.values, overlap.axis.values[order], order)[:, None]
    taps = np.minimum(positions.astype(np.intp), channel_count - 2) + np.arange(2)
    sampling = Banded(channel_count, taps, 1 - np.abs(positions - taps), np.zeros(len(secondary)))
    return sampling, *overlap.steps


def restrict_steps(steps: Sequence[Step], mask: Bools) -> tuple[Step, ...]:
    """Adapt preprocessing `steps` to spectra that have only the input channels in `mask`.

    A banded filter keeps the outputs whose whole window is available. The chain is truncated
    before a step that requires the missing channels.
    """
    restricted: list[Step] = []
    for step in steps:
        if mask.all():
            restricted.append(step)
        elif isinstance(step, Banded):
            rows = (mask[step.taps] | (step.weights == 0)).all(axis=1)
            if rows.sum() < _MIN_SHARED_CHANNELS:
                break
            taps = np.maximum(np.cumsum(mask) - 1, 0)[step.taps[rows]]
            restricted.append(Banded(int(mask.sum()), taps, step.weights[rows], step.offset[rows]))
            mask = rows
        elif isinstance(step, LowRank):
            break
        else:
            restricted.append(Msc(step.reference[mask]) if isinstance(step, Msc) else step)
    return tuple(restricted)


def convert_axis_unit(secondary: Axis, primary: Axis) -> Axis:
    """Express `secondary` in the unit of `primary`, even if one of them has no stated unit."""
    return Axis(convert_positions(secondary, primary), primary.unit, secondary.joins)


def get_detector_bounds(axis: Axis) -> tuple[Ints, Ints]:
    """Return the first and the last index of each channel's detector, each (channels,)."""
    edges = np.array([0, *axis.joins, len(axis)])
    return np.repeat(edges[:-1], np.diff(edges)), np.repeat(edges[1:] - 1, np.diff(edges))


def _compute_spacing(axis: Axis) -> float:
    return float(np.median(np.abs(np.diff(axis.values))))


def _shift_axis(axis: Axis, shift: float) -> Axis:
    """Shift `axis` by a fraction of a channel, clipped to the range of each detector."""
    segments = []
    for detector in axis.get_segments():
        indices = np.arange(detector.stop - detector.start)
        segments.append(np.interp(indices + shift, indices, axis.values[detector]))
    return Axis(np.concatenate(segments), axis.unit, axis.joins)
