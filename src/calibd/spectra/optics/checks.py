"""Validity checks on THz measurements.

Each check returns an error message, or "" if it passes, so that one invalid pulse does not abort
its batch. The messages become the `reason` of stored results, which `calibd replay` compares.
"""

import numpy as np

from calibd.arrays import Floats

# The ratio of the peak to the median magnitude. For 100,000 points of Gaussian noise it is about 7.
_MIN_CREST_FACTOR = 9.0
# A smooth peak has at most two equal points, one on each side of its maximum.
_MIN_CLIPPED_POINTS = 3
# The squares of larger values would overflow.
_MAX_FIELD = 1e100
# The trace required before and after the peak, in periods of the pulse's mean frequency. With
# these margins, n of a simulated slab is accurate to 0.5%.
_MIN_PERIODS_BEFORE, _MIN_PERIODS_AFTER = 1.5, 4.0
# The ringing allowed at the end of a short window, as a fraction of the peak.
_MAX_RINGING = 0.01
# From a coating to a block of foam. A value outside this range is probably in another unit.
_MIN_THICKNESS_MM, _MAX_THICKNESS_MM = 1e-4, 500.0


@np.errstate(all="ignore")
def check_traces(signals: Floats, name: str) -> list[str]:
    """Check that each of the (traces, points) `signals` is finite, unclipped and has a peak.

    The messages refer to a trace as `name`.
    """
    high, low, mean = signals.max(axis=1), signals.min(axis=1), signals.mean(axis=1)
    peak = np.maximum(high - mean, mean - low)
    is_baseline = np.abs(signals - mean[:, None]) < peak[:, None] / _MIN_CREST_FACTOR
    has_peak = 2 * np.count_nonzero(is_baseline, axis=1) >= signals.shape[1]
    is_clipped = np.zeros(len(signals), dtype=bool)
    for extreme in high, low:
        counts = np.count_nonzero(signals == extreme[:, None], axis=1)
        is_clipped |= (counts >= _MIN_CLIPPED_POINTS) & (abs(extreme - mean) > peak / 4)
    errors = [""] * len(signals)
    for failed, message in (
        (~(peak < _MAX_FIELD), "holds values that are missing or not finite"),
        (high == low, "is flat"),
        (is_clipped, "is clipped at its peak; lower the detector's gain"),
        (~has_peak, "shows no peak above the noise; check the delay range"),
    ):
        for row in np.flatnonzero(failed):
            errors[row] = errors[row] or f"the {name} {message}"
    return errors


def check_window_margins(name: str, periods_before: float, periods_after: float) -> str:
    """Check the length of a trace on each side of its peak, in periods of its mean frequency."""
    if periods_before < _MIN_PERIODS_BEFORE:
        return f"the {name} is cut off by the start of its time window; start the scan earlier"
    if periods_after < _MIN_PERIODS_AFTER:
        return f"the {name} is cut off by the end of its time window; scan for longer"
    return ""


def check_ringing(sample: Floats, reference: Floats, peak: int, end: slice) -> str:
    """Check that `sample` has decayed over `end`, allowing for the ringing of `reference`.

    Both traces are (points,), and have their peak at the index `peak`.
    """
    ringing, baseline = (np.std(trace[end]) / abs(trace[peak]) for trace in (sample, reference))
    if ringing > _MAX_RINGING + 2 * baseline:
        return "the pulse is still ringing at the end of its time window; scan for longer"
    return ""


def check_delay(delay_ps: float, tolerance_ps: float) -> str:
    """Check that a pulse does not precede its reference by more than `tolerance_ps`."""
    if delay_ps < -tolerance_ps:
        return (
            f"the pulse arrives {-delay_ps:.4g} ps before its reference; check that the two are "
            "not swapped, and that their times count from the same zero"
        )
    return ""


def check_thickness(thickness_mm: float | None) -> str:
    """Check that a thickness is present and plausible."""
    if thickness_mm is None:
        return "the pulse has no thickness_mm, which the model needs"
    low, high = _MIN_THICKNESS_MM, _MAX_THICKNESS_MM
    if not low <= thickness_mm <= high:
        return f"thickness_mm is {thickness_mm:g}; expected {low:g} to {high:g}"
    return ""
