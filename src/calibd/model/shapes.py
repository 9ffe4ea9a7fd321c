"""Shape checks for a model's arrays. A file's hash is no proof of validity: anyone can compute it.

Every check raises ValueError with a message that names the part.
"""

from collections.abc import Sequence

import numpy as np

from calibd.arrays import Floats
from calibd.model.steps import Banded, LowRank, Msc, Normalise, Step
from calibd.spectra.axis import Axis

# Far more than any fit produces. Steps may share arrays, so a small file could hold hours of work.
MAX_STEPS = 256
# The scorer's table grows with the square of terms times targets.
MAX_TARGETS = 100
MAX_WEIGHT_COLUMNS = 1024


def check_condition(condition: object, message: str) -> None:
    """Raise ValueError with `message` unless `condition` is true."""
    if not condition:
        raise ValueError(message)


def check_array(name: str, array: Floats | None, *shape: int | None, finite: bool = True) -> None:
    """Check that `array`, if present, holds floats in `shape`, where None matches any length."""
    if array is None:
        return
    matches = array.ndim == len(shape) and all(
        expected in (None, actual) for expected, actual in zip(shape, array.shape, strict=True)
    )
    expected = tuple("any" if length is None else length for length in shape)
    check_condition(matches, f"the shape of the {name} is {array.shape}, not {expected}")
    check_condition(array.dtype.kind == "f", f"the {name} must hold floating-point numbers")
    check_condition(not finite or np.isfinite(array).all(), f"NaN or infinity in the {name}")


def check_axis(axis: Axis) -> int:
    """Check the positions and joins of `axis`, and return its channel count."""
    channel_count = len(Axis.from_values(axis.values, axis.unit))
    ordered = all(segment.start < segment.stop for segment in axis.get_segments())
    check_condition(ordered, "a detector join is out of order or outside the axis")
    return channel_count


def check_steps(steps: Sequence[Step], channel_count: int) -> int:
    """Check a chain with `channel_count` inputs, and return its number of output channels."""
    check_condition(len(steps) <= MAX_STEPS, "too many steps")
    for step in steps:
        match step:
            case Msc():
                check_array("MSC reference", step.reference, channel_count)
            case Normalise():
                check_array("normalising weights", step.weights, channel_count)
            case Banded(taps=taps):
                check_array("band's offset", step.offset, None)
                check_array("band's weights", step.weights, len(step.offset), None)
                matches = taps.dtype.kind == "i" and taps.shape == step.weights.shape
                check_condition(matches and taps.size, "a band's taps do not match its weights")
                in_range = 0 <= taps.min() <= taps.max() < step.channels_in == channel_count
                check_condition(in_range, "a band's taps are outside its input channels")
                channel_count = len(step.offset)
            case LowRank():
                check_array("map's offset", step.offset, channel_count if step.identity else None)
                check_array("map's left factor", step.left, channel_count, None)
                check_array("map's right factor", step.right, step.left.shape[1], len(step.offset))
                channel_count = len(step.offset)
    return channel_count
