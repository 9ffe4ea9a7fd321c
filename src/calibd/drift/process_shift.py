"""Detection of a sustained shift of the predictions while the instrument is in control."""

from math import isnan

import numpy as np
from msgspec import Struct

from calibd.arrays import Floats
from calibd.drift.detector import DriftEvent, DriftSignal
from calibd.drift.projection import DriftProjection
from calibd.messages.kinds import DriftCause

_BLOCK_SCANS = 32
# The allowance (k), decision interval (h) and clipping, in standard deviations. They are tuned for
# a shift of 2, and for no false alarm in 100,000 scans of an autocorrelated process.
_ALLOWANCE = 1.0
_DECISION_INTERVAL = 14.0
_MAX_Z_SCORE = 3.0
# From this sum on, a shift may be in progress.
_WARNING_LIMIT = _DECISION_INTERVAL / 4
# The cap on a block's effective samples, so that no single block raises an alarm.
_MAX_BLOCK_SAMPLES = 6.0
# The mean and variance start from the calibration set with the initial weight, in effective
# samples. Once the weight reaches its maximum, they are EWMAs.
_INITIAL_WEIGHT = 5.0
_MAX_WEIGHT = 300.0


class ProcessShiftCusum(Struct, eq=False, forbid_unknown_fields=True):
    """A two-sided CUSUM of block means of the predictions, weighted by effective samples.

    A process shift is reported, and never corrected.

    Attributes
    ----------
    mean, variance : (targets,)
        Of the in-control predictions.
    sums : (2, targets)
        The upper and the lower CUSUM.
    shifted_target
        The target that is in alarm, or "".
    block, block_samples
        The predictions since the last full block, and their effective samples.
    """

    mean: Floats
    variance: Floats
    sums: Floats
    weight: float = _INITIAL_WEIGHT
    shifted_target: str = ""
    block: list[list[float]] = []
    block_samples: float = 0.0

    @classmethod
    def create_initial(cls, projection: DriftProjection) -> ProcessShiftCusum:
        """Create a chart centred on the calibration set."""
        mean = projection.prediction_mean
        return cls(mean, projection.prediction_sd**2, np.zeros((2, len(mean))))

    @property
    def alarm_ratio(self) -> float:
        """The largest sum, as a ratio to the decision interval."""
        return float(self.sums.max()) / _DECISION_INTERVAL

    def shift_mean(self, change: Floats) -> None:
        """Move the mean by the (targets,) `change` that a lab refit makes to the predictions.

        A change that reverses a shift in the sums is skipped: the instrument caused that shift.
        """
        reverses_shift = np.where(change < 0, self.sums[0], self.sums[1]) >= _WARNING_LIMIT
        self.mean = self.mean + np.where(reverses_shift, 0.0, change)

    def add_scan(self, predictions: list[float], sample_increment: float) -> bool:
        """Add one scan's predictions unless they are NaN, and return whether the block is full."""
        if not isnan(predictions[0]):
            self.block.append(predictions)
            self.block_samples += sample_increment
        return len(self.block) == _BLOCK_SCANS

    def update(self, row: int, min_sd: Floats, targets: tuple[str, ...]) -> list[DriftSignal]:
        """Chart the full block, and return a signal at `row` if a shift has begun or ended.

        `min_sd` (targets,) is the lower bound on the standard deviation that scales the block mean.
        """
        values, samples = np.array(self.block), min(self.block_samples, _MAX_BLOCK_SAMPLES)
        self.block, self.block_samples = [], 0.0
        block_mean = np.add.reduce(values) / len(values)
        z = (block_mean - self.mean) / np.maximum(np.sqrt(self.variance), min_sd)
        z_scores = np.array([z, -z])
        # A constant sample has no weight, but a deviation this large needs no change of sample.
        if self.shifted_target or z_scores.max() > _MAX_Z_SCORE + 1:
            samples = max(samples, 1.0)
        step = samples * (np.minimum(z_scores, _MAX_Z_SCORE) - _ALLOWANCE)
        self.sums = np.minimum(np.maximum(self.sums + step, 0), _DECISION_INTERVAL)
        max_sum = self.sums.max()
        if self.shifted_target:
            if max_sum > 0:
                return []
            message, self.shifted_target = f"{self.shifted_target} is in control again", ""
            return [DriftSignal(row, DriftEvent.PROCESS_SHIFT_CLEARED, message, DriftCause.PROCESS)]
        if max_sum >= _DECISION_INTERVAL:
            index = int(self.sums.max(axis=0).argmax())
            self.shifted_target = targets[index]
            message = (
                f"the process has shifted: {targets[index]} is about {block_mean[index]:.4g}, with "
                f"an in-control mean of {self.mean[index]:.4g}. The instrument shows no fault, so "
                "nothing is corrected"
            )
            return [DriftSignal(row, DriftEvent.PROCESS_SHIFT, message, DriftCause.PROCESS)]
        if max_sum < _WARNING_LIMIT:
            self.weight = min(self.weight + samples, _MAX_WEIGHT)
            fraction = samples / self.weight
            mean_square = np.add.reduce((values - self.mean) ** 2) / len(values)
            self.mean = self.mean + fraction * (block_mean - self.mean)
            self.variance = self.variance + fraction * (mean_square - self.variance)
        return []
