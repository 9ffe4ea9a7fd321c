"""The scorer, through which `predict`, the daemon and `replay` all turn spectra into results."""

from collections.abc import Callable, Iterable, Sequence
from sys import float_info
from typing import Any

import numpy as np

from calibd.arrays import Floats, Ints
from calibd.model.classifiers import UNKNOWN_CLASS
from calibd.model.domain import (
    NORMAL,
    Domain,
    Interval,
    check_applicability_domain,
    check_signal_validity,
)
from calibd.model.fusion import Q_LIMIT, SATURATED_COUNT, SIGNAL_SCALE, T2, Q, compile_kernel
from calibd.model.prediction import Prediction
from calibd.model.predictor import Predictor
from calibd.model.regression import Regression
from calibd.model.steps import Step, apply_steps
from calibd.status import Status

# A large batch is processed in blocks of this many values, which stay in the processor's cache.
_BLOCK_VALUES = 131_072
# Up to this many scans, checking each is faster than a vectorised search for the abnormal ones.
_MAX_SCALAR_SCANS = 8
# NumPy copies rows that are shorter than its buffer before it broadcasts over them.
_BUFFER_VALUES = 256
_UNKNOWN_MATERIAL = Status.OUT_OF_SPEC, "the material is not one that the model was taught"


class Scorer:
    """Computes a model's predictions, intervals and statuses.

    The parameters are the `Model` attributes of the same names. The cost of one scan is the number
    of NumPy calls, so a single scan takes the same arithmetic as a vector, with no batch axis.
    """

    def __init__(
        self,
        targets: tuple[str, ...],
        channel_count: int,
        correction: Sequence[Step],
        predictor: Predictor,
        domain: Domain | None,
        interval: Interval | None,
        calibration_range: Floats | None,
        max_saturated_channels: int,
    ) -> None:
        self._targets, self._correction, self._predictor = targets, correction, predictor
        self._channel_count, self._max_saturated = channel_count, max_saturated_channels
        self._block_size = max(_MAX_SCALAR_SCANS, _BLOCK_VALUES // channel_count)
        self._has_limits = domain is not None
        self._domain = domain = domain or Domain(
            np.zeros(channel_count), np.empty((channel_count, 0)), np.empty(0), 1.0, float_info.max
        )

        zeros = np.zeros(len(targets) if predictor.predicts_numbers else 0)
        regression = predictor.linear_form or Regression((), zeros)
        self._kernel = kernel = compile_kernel(regression, domain, interval)
        self._unfused: Sequence[Callable[[Floats], Floats]] = kernel.unfused_terms
        if predictor.predicts_numbers and not predictor.linear_form:
            self._unfused = [predictor]
        self._per_q = interval.per_q if interval else zeros

        # A scan is `normal` if each of its table rows is within these bounds.
        bounds = np.tile([-float_info.max, float_info.max], (kernel.values.stop, 1))
        bounds[[T2, Q, SATURATED_COUNT], 1] = 1, 1, min(max_saturated_channels, channel_count - 1)
        bounds[SIGNAL_SCALE, 0] = domain.min_signal_scale
        if calibration_range is not None:
            bounds[kernel.values] = calibration_range[: len(zeros)]
        self._low, self._high = bounds[:, :1], bounds[:, 1:]
        self._ranges = bounds[kernel.values].tolist()

    def __call__(self, spectra: Floats) -> Prediction:
        """Score (scans, channels) spectra that `Model.conform` has prepared."""
        table, t2, q, half_width, values = self.compute_statistics(spectra)
        features = self._classify_spectra(spectra) if self._predictor.classes else {}
        codes, reasons = np.zeros(len(table), np.intp), [""] * len(table)

        rows: Iterable[int] = range(len(table))
        if len(table) > _MAX_SCALAR_SCANS and not features:
            bounded = table.T[: len(self._low)]
            abnormal = np.flatnonzero(~((bounded >= self._low) & (bounded <= self._high)).all(0))
            rows, table = abnormal.tolist(), table[abnormal]
        for row, scan in zip(rows, table.tolist(), strict=True):
            outcome = check_signal_validity(
                scan[Q], scan[SATURATED_COUNT], self._channel_count, self._max_saturated
            )
            if outcome is NORMAL:
                is_empty = scan[SIGNAL_SCALE] < self._domain.min_signal_scale
                outcome = check_applicability_domain(
                    scan[T2], scan[Q], is_empty, scan[self._kernel.values], self._ranges
                )
                if features and features[self._targets[0]][row] == UNKNOWN_CLASS:
                    outcome = _UNKNOWN_MATERIAL
            if outcome is not NORMAL:
                codes[row], reasons[row] = outcome
                if not outcome[0].has_number:
                    values[row] = half_width[row] = np.nan
                if outcome[0] is Status.FAILURE:
                    t2[row] = q[row] = np.nan
                    for column in features.values():
                        column[row] = None if isinstance(column, list) else np.nan
        if not self._has_limits:
            t2[:] = q[:] = np.nan
        return Prediction(self._targets, codes, reasons, t2, q, values, half_width, features)

    # An invalid scan may overflow; its status reports that.
    @np.errstate(all="ignore")
    def compute_statistics(self, spectra: Floats) -> tuple[Floats, Floats, Floats, Floats, Floats]:
        """Compute the numbers of (scans, channels) spectra, whatever their status.

        Returns
        -------
        table : ndarray of shape (scans, rows of the `FusedKernel` table)
        t2, q : ndarray of shape (scans,)
        half_width, values : ndarray of shape (scans, numeric targets)
            These four are views of `table`.
        """
        kernel = self._kernel
        table = self._score_vector(spectra) if len(spectra) == 1 else self._score_batch(spectra)
        # Rounding can make Q slightly negative.
        table[Q] = q = abs(table[Q]) / table[Q_LIMIT]
        values, half_width = table[kernel.values], table[kernel.half_widths]
        for numerator, variance in kernel.snv_ratios:
            values += table[numerator] / np.sqrt(table[variance])
        half_width += self._per_q * q if table.ndim == 1 else self._per_q[:, None] * q
        np.sqrt(half_width, half_width)
        table = table[None] if table.ndim == 1 else table.T
        half_width, values = table[:, kernel.half_widths], table[:, kernel.values]
        return table, table[:, T2], table[:, Q], half_width, values

    def _score_vector(self, spectra: Floats) -> Floats:
        """Return the table of (1, channels) spectra as a vector."""
        kernel, scan = self._kernel, spectra[0]
        corrected = apply_steps(self._correction, spectra) if self._correction else spectra
        centred = corrected[0] - self._domain.mean
        p = np.empty(len(kernel.projections) + 2)
        kernel.projections.dot(centred, p[:-2])
        p[-2] = centred.dot(centred)
        table = kernel.compute_table(p)
        table[SATURATED_COUNT] = np.count_nonzero(scan == scan[scan.argmax()])
        for term in self._unfused:
            table[kernel.values] += term(corrected)[0]
        return table

    def _score_batch(self, spectra: Floats) -> Floats:
        """Return the table of any number of scans."""
        if len(spectra) <= self._block_size:
            return self._score_block(spectra, np.empty(spectra.shape))
        # The `errstate` of `compute_statistics` restores the buffer size.
        np.setbufsize(_BUFFER_VALUES)
        table = np.empty((len(self._kernel.coefficients), len(spectra)))
        buffer = np.empty((self._block_size, self._channel_count))
        for start in range(0, len(spectra), self._block_size):
            block = spectra[start : start + self._block_size]
            table[:, start : start + len(block)] = self._score_block(block, buffer[: len(block)])
        return table

    def _score_block(self, spectra: Floats, buffer: Floats) -> Floats:
        """Return the table of one block, using `buffer` for the centred spectra."""
        kernel = self._kernel
        corrected = apply_steps(self._correction, spectra)
        centred = np.subtract(corrected, self._domain.mean, buffer)
        p = np.empty((len(kernel.projections) + 2, len(spectra)))
        kernel.projections.dot(centred.T, p[:-2])
        np.vecdot(centred, centred, p[-2])
        table = kernel.compute_table(p)
        table[SATURATED_COUNT] = _count_maxima(spectra)
        for term in self._unfused:
            table[kernel.values] += term(corrected).T
        return table

    @np.errstate(all="ignore")
    def _classify_spectra(self, spectra: Floats) -> dict[str, Any]:
        fields = self._predictor.classify(apply_steps(self._correction, spectra))
        return {self._targets[0] + suffix: column for suffix, column in fields.items()}


def _count_maxima(spectra: Floats) -> Ints | int:
    """Count the channels of each scan that equal its maximum; 1 if that is the count for all."""
    maxima = spectra[np.arange(len(spectra)), spectra.argmax(axis=1), None]
    tied = spectra == maxima
    # A scan with a NaN has no channel at its maximum, which would cancel a tie in another scan.
    if np.count_nonzero(tied) == len(spectra) == np.count_nonzero(maxima == maxima):
        return 1
    return np.bitwise_count(np.packbits(tied, axis=1)).sum(axis=1)
