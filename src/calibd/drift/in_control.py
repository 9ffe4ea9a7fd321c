"""The in-control mean and covariance of the fault-basis coordinates, and distances from them.

The calibration set gives a prior covariance, but it was measured on another instrument or long ago.
Phase I refines it from the first varied scans that exceed no control limit.
"""

import numpy as np
from msgspec import Struct

from calibd.arrays import Floats
from calibd.drift.covariance import compute_covariance_envelope
from calibd.drift.fault_basis import FAULT_TERMS, RESIDUAL_FAULT_FRACTION
from calibd.drift.projection import DriftProjection

# Control limits, in standard deviations of one sample: for the norm of the fault terms, and for the
# RMS of all coordinates. Samples have heavy tails, so these come from public NIR sets, not from χ².
_FAULT_LIMIT = 5.5
_BASIS_LIMIT = 2.4
# For the norm of the median of several samples, in which their individual deviations cancel. A
# process shift of k standard deviations moves that norm by at most k.
_MEDIAN_LIMIT = 4.0
# A median within this fraction of its limit from the calibration mean is always in control.
_CALIBRATION_LIMIT_FRACTION = 0.7
# A shift that changes no prediction by this fraction of its RMSEP raises no alarm, unless it
# exceeds its limit by the override ratio: the basis may then underestimate its effect.
_MIN_EFFECT_RMSEP = 0.75
_EFFECT_OVERRIDE_RATIO = 1.6
# From this many effective samples on, the estimate is used to screen further Phase I scans.
_MIN_PHASE1_SAMPLES = 6.0


class InControlStatistics(Struct, eq=False, forbid_unknown_fields=True):
    """Weighted sums over in-control scans.

    Attributes
    ----------
    weight
        The number of effective samples; of scans, in a batch that is built with `add_scan`.
    weighted_sum, weighted_outer_sum : (coordinates,), (coordinates, coordinates)
        Of the fault-basis coordinates, and of their outer products.
    spectrum_sum : (channels,)
        Of the corrected spectra; of the uncorrected ones, in a batch.
    """

    weight: float
    weighted_sum: Floats
    weighted_outer_sum: Floats
    spectrum_sum: Floats

    @classmethod
    def create_empty(cls, projection: DriftProjection) -> InControlStatistics:
        """Create zero sums of the sizes that `projection` needs."""
        size = len(projection.covariance)
        return cls(0.0, np.zeros(size), np.zeros((size, size)), np.zeros(len(projection.weights)))

    def add_scan(self, coordinates: Floats, spectrum: Floats) -> None:
        """Add one scan with unit weight."""
        # Not in place: arrays that were decoded from a snapshot are read-only.
        self.weight += 1
        self.weighted_sum = self.weighted_sum + coordinates
        self.weighted_outer_sum = self.weighted_outer_sum + coordinates[:, None] * coordinates
        self.spectrum_sum = self.spectrum_sum + spectrum

    def add_batch(self, batch: InControlStatistics, mean_spectrum: Floats, samples: float) -> None:
        """Add `batch` with a total weight of `samples`, and its corrected `mean_spectrum`."""
        # `samples` counts changes of sample, so the very first sample adds 1.
        scale = (samples if self.weight else 1 + samples) / batch.weight
        self.weight += scale * batch.weight
        self.weighted_sum = self.weighted_sum + scale * batch.weighted_sum
        self.weighted_outer_sum = self.weighted_outer_sum + scale * batch.weighted_outer_sum
        self.spectrum_sum = self.spectrum_sum + scale * (mean_spectrum * batch.weight)


class MahalanobisMetric:
    """Converts fault-basis coordinates to whitened statistics, as ratios to their control limits.

    Parameters
    ----------
    projection
        Gives the prior covariance, and the effect of each coordinate on the predictions.
    in_control
        The Phase I estimate.
    correction_shift : (coordinates,)
        The displacement of the coordinates by the active model's correction.
    """

    def __init__(
        self, projection: DriftProjection, in_control: InControlStatistics, correction_shift: Floats
    ) -> None:
        size, term_count, weight = len(projection.covariance), len(FAULT_TERMS), in_control.weight
        self._size, self._weight = size, weight
        self._mean = in_control.weighted_sum / (weight or 1)
        scatter = in_control.weighted_outer_sum - weight * np.outer(self._mean, self._mean)
        # Never below the prior: a line may run a narrower range for months, and then leave it.
        covariance = compute_covariance_envelope(projection.covariance, scatter / max(weight, 1.0))
        covariance *= 1 + 1 / weight if weight else 1
        # With the fault terms last in the Cholesky order, a fault moves no other whitened column.
        order = np.roll(np.arange(size), -term_count)
        whitening = np.zeros((size, size))
        whitening[order] = np.linalg.inv(np.linalg.cholesky(covariance[np.ix_(order, order)])).T
        effects = projection.effects
        fault_effects = np.where(np.arange(size)[:, None] < term_count, effects, 0)
        # Four column blocks: other coordinates, fault terms, their effects, and all effects.
        self._matrix = np.hstack([whitening, fault_effects, effects])
        self._block_starts = np.array([0, size - term_count, size, size + effects.shape[1]])
        self._whitening = self._matrix[:, :size]
        # The squared norm of the residual fault that an imperfect correction may leave.
        correction_norm = np.linalg.norm(correction_shift @ whitening)
        self._tolerance = float(RESIDUAL_FAULT_FRACTION * correction_norm) ** 2

    # Values near overflow give NaN directions, which are aligned with no other.
    @np.errstate(all="ignore")
    def compute_directions(self, coordinates: Floats) -> Floats:
        """Whiten (scans, coordinates), and scale each row to unit length."""
        whitened = (coordinates - self._mean).dot(self._whitening)
        return whitened / np.sqrt(np.vecdot(whitened, whitened))[:, None]

    def has_same_shift(self, drifted_scan: Floats, samples: Floats) -> bool:
        """Test whether (samples, coordinates) show the shift of one (coordinates,) scan."""
        scan = (drifted_scan - self._mean).dot(self._whitening)
        median = np.median((samples - self._mean).dot(self._whitening), axis=0)
        # The scan must be nearer to their median than to the in-control mean. The second bound is
        # looser because the scan's own sample adds to its norm.
        return bool(scan @ median > max(median @ median / 2, scan @ scan / 4))

    def compute_squares(self, coordinates: Floats) -> list[list[float]]:
        """Return the squared norm of each of the four column blocks, for each scan."""
        squares = (coordinates - self._mean).dot(self._matrix)
        squares *= squares
        return np.add.reduceat(squares, self._block_starts, axis=1).tolist()

    def is_shifted(self, squares: list[float]) -> bool:
        """Test whether one row of `compute_squares` is too close to a fault for Phase I."""
        return self._weight >= _MIN_PHASE1_SAMPLES and squares[1] > _MEDIAN_LIMIT**2

    def compute_ratios(self, squares: list[float], q_ratio: float) -> tuple[float, float, float]:
        """Evaluate one row of `compute_squares`.

        Returns
        -------
        fault_ratio, basis_ratio
            The distance on the fault terms, and on the whole basis, over their control limits.
        effect
            The resulting prediction error, in units of RMSEP.
        """
        others, faults, fault_effect, effect = squares
        others, faults = max(others - self._tolerance, 0.0), max(faults - self._tolerance, 0.0)
        # An atypical sample inflates every coordinate, and a fault only the fault terms.
        inflation = max(1.0, others / (self._size - len(FAULT_TERMS)))
        fault = (faults / inflation) ** 0.5 / _FAULT_LIMIT
        basis = ((others + faults) / self._size) ** 0.5 / _BASIS_LIMIT if self._weight else 0.0
        fault_effect, effect = fault_effect**0.5, effect**0.5
        fault_cap = max(fault_effect / _MIN_EFFECT_RMSEP, q_ratio, fault / _EFFECT_OVERRIDE_RATIO)
        basis_cap = max(effect / _MIN_EFFECT_RMSEP, basis / _EFFECT_OVERRIDE_RATIO)
        effect = fault_effect if fault > basis else effect
        return min(fault, fault_cap), min(basis, basis_cap), effect

    def compute_median_shift(self, coordinates: Floats) -> tuple[float, float]:
        """Return the limit ratio and the effect in RMSEP of the median of an odd number of rows."""
        count = len(coordinates)
        columns = coordinates.dot(self._matrix)
        columns.sort(axis=0)
        median = columns[count // 2]
        # The variance of a median is π/2 times that of a mean.
        variance = np.pi / 2 / count
        shift = median - self._mean.dot(self._matrix)
        ratio, effect = self._evaluate_shift(shift, variance + 1 / self._weight)
        # Phase I may have seen one atypical lot, while these samples match the calibration set.
        ratio = min(ratio, self._evaluate_shift(median, variance)[0] / _CALIBRATION_LIMIT_FRACTION)
        return min(ratio, max(effect / _MIN_EFFECT_RMSEP, ratio / _EFFECT_OVERRIDE_RATIO)), effect

    def _evaluate_shift(self, shift: Floats, variance: float) -> tuple[float, float]:
        """Return the limit ratio and effect of `shift`, net of its sampling `variance`."""
        squares = np.add.reduceat(shift**2, self._block_starts).tolist()
        others, faults, fault_effect, effect = squares
        excess = max(faults - len(FAULT_TERMS) * variance, faults + others - self._size * variance)
        ratio = max(excess - self._tolerance, 0.0) ** 0.5 / _MEDIAN_LIMIT
        return ratio, max(fault_effect, effect) ** 0.5
