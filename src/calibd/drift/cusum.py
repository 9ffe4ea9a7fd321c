"""CUSUM drift detection on the fault-basis coordinates of each scan."""

from enum import StrEnum
from math import log
from typing import Self

import numpy as np
from msgspec import Struct, field

from calibd.arrays import Floats
from calibd.drift.detector import DetectorOutput, DriftEvent, DriftEvidence, DriftGrade, DriftSignal
from calibd.drift.in_control import InControlStatistics, MahalanobisMetric
from calibd.drift.process_shift import ProcessShiftCusum
from calibd.drift.projection import SCORE_COUNT, DriftProjection, compute_sample_change
from calibd.messages.kinds import DriftCause
from calibd.model.model import Model
from calibd.model.steps import apply_steps

# Decision intervals (h), set by average run length on public NIR sets. An alarm needs this many
# saturated increments over this many effective samples, or a longer run on one sample.
_ALARM_SCANS = 10.0
_ALARM_SAMPLES = 1.1
_STEADY_SCANS = 100.0
# That longer run, for each `DriftStatistic`. No sample resembles a pure axis or baseline fault, so
# for `FAULT_T2` one sample is sufficient.
_DECISION_INTERVALS = (_ALARM_SCANS, _STEADY_SCANS, _STEADY_SCANS, _ALARM_SCANS / 2)
# During an alarm the sums are capped, so it clears this many in-control scans after its cause.
_CUSUM_CAP = 24.0
# The CUSUM increment saturates at +1 and -1 at these ratios of a statistic to its control limit.
_RATIO_CLIP_HIGH = 1.4
_RATIO_CLIP_LOW = 1 / _RATIO_CLIP_HIGH
# A scan at this ratio to a control limit is graded at once, before any alarm.
_SHEWHART_LIMIT_RATIO = 2.0
# Q exceeds the model's own limit for whole samples at a time, so its CUSUM uses a higher one.
_Q_LIMIT_RATIO = 1.5
# The half-width of the 95% prediction interval, in units of RMSEP.
_INTERVAL_RMSEP = 2.0
_EFFECT_EWMA_WEIGHT = 0.2
# An out-of-domain scan is ignored unless it extends a run of this length with a common direction.
_MIN_OUTLIER_RUN = 3
_MIN_OUTLIER_COSINE = 0.5
# The process is steady while the EWMA of the effective samples per scan is below this.
_STEADY_SAMPLE_CHANGE = 0.005
_SAMPLE_CHANGE_EWMA_WEIGHT = 0.02

# Phase I adds scans in batches, and only if a batch spans enough effective samples: replicates of
# one sample would add only the drift since. It ends at the first of the two maxima.
_PHASE1_BATCH_SCANS = 8
_PHASE1_BATCH_SAMPLES = 0.5
_MAX_PHASE1_SAMPLES = 30.0
_MAX_PHASE1_SCANS = 5000
# A transfer from fewer standards cannot predict the covariance on the secondary, so the detector
# estimates it from a longer burn-in.
_MIN_STANDARDS_FOR_COVARIANCE = 5
_LONG_BURN_IN_SAMPLES = 15.0

# The refit window is ready once it has both minima since the alarm, or is full.
_MAX_WINDOW_SCANS = 128
_MIN_WINDOW_SCANS = 32
_MIN_WINDOW_SAMPLES = 10.0
# Exponential backoff: the alarm's age must grow by this factor between two `WINDOW_READY` signals.
_BACKOFF_FACTOR = 4

# The running median spans this many scans, spaced by at least these effective samples and scans.
_MEDIAN_LENGTH = 9
_MEDIAN_SPACING_SAMPLES = 0.6
_MEDIAN_SPACING_SCANS = 2


class DriftStatistic(StrEnum):
    """The charted statistics, in the order of their CUSUMs. The values are metric labels."""

    FAULT_T2 = "fault"
    BASIS_T2 = "shape"
    Q = "q"
    MEDIAN_SHIFT = "level"


_STATISTICS = tuple(DriftStatistic)
_RATIO_NAMES = (*map(str, DriftStatistic), "process")
_ALARM_MESSAGES = {
    DriftStatistic.FAULT_T2: "the scans show a change of baseline, axis or bandwidth",
    DriftStatistic.BASIS_T2: "the scans have changed by more than the product's known variation",
    DriftStatistic.Q: "the Q residual of consecutive scans exceeds its control limit",
    DriftStatistic.MEDIAN_SHIFT: "the median of recent samples has shifted along the fault basis",
}


class Cusum(Struct, forbid_unknown_fields=True):
    """A one-sided CUSUM of the clipped logarithm of a statistic's ratio to its control limit.

    Attributes
    ----------
    by_scan, by_sample
        The sum with unit weights, and with each scan's effective sample increment as its weight.
    onset_seq
        The last scan before the sum left zero.
    is_step
        Whether it began as a step in a steady process, which no change of sample will confirm.
    """

    by_scan: float = 0.0
    by_sample: float = 0.0
    onset_seq: int = 0
    is_step: bool = False

    def update(self, ratio: float, sample_increment: float, steady: bool, last_seq: int) -> None:
        """Add the scan that follows `last_seq`."""
        if ratio <= 1 and not self.by_scan:
            return
        saturated = ratio >= _RATIO_CLIP_HIGH
        step = 1.0 if saturated else log(max(ratio, _RATIO_CLIP_LOW), _RATIO_CLIP_HIGH)
        if self.by_scan:
            self.by_scan = max(0.0, self.by_scan + step)
            by_sample = self.by_sample + step * sample_increment
            self.by_sample = max(0.0, by_sample) if self.by_scan else 0.0
        else:
            self.by_scan, self.onset_seq, self.is_step = step, last_seq, steady and step == 1

    def get_alarm_ratio(self, decision_interval: float) -> float:
        """Return the ratio to the alarm limit; `decision_interval` is h for a constant sample."""
        if not self.by_scan:
            return 0.0
        varied = min(self.by_scan / _ALARM_SCANS, self.by_sample / _ALARM_SAMPLES)
        return max(varied, self.by_scan / (_ALARM_SCANS if self.is_step else decision_interval))


class CusumDetectorState(Struct, eq=False, forbid_unknown_fields=True):
    """The stored state of a `CusumDriftDetector`, which is its only writer.

    Attributes
    ----------
    in_control, pending_batch, pending_sample_count
        The Phase I estimate, and the scans and effective samples not yet added to it.
    burn_in_samples
        Until `in_control` has this weight, only Q is charted and every scan is learned.
    alarm
        The statistic that raised the current alarm, which began after `onset_seq`.
    alarm_scans, alarm_samples, backoff_scans
        The alarm's age in scans and effective samples, and in scans at the last `WINDOW_READY`.
    effect_ewma, median_effect
        The estimated prediction error due to drift, in units of RMSEP: smoothed over scans, and
        for the running median.
    in_control_scans
        The count since the last alarm or external warning began.
    median_window, median_seq, samples_since_median
        The coordinates in the running median, its latest scan, and the effective samples since.
    """

    in_control: InControlStatistics
    pending_batch: InControlStatistics
    process_shift: ProcessShiftCusum
    burn_in_samples: float = 0.0
    phase1_scans_remaining: int = _MAX_PHASE1_SCANS
    pending_sample_count: float = 0.0
    cusums: list[Cusum] = field(default_factory=lambda: [Cusum() for _ in _STATISTICS])
    has_nonzero_cusum: bool = False
    external_warning: bool = False
    alarm: DriftStatistic | None = None
    onset_seq: int = 0
    alarm_scans: int = 0
    alarm_samples: float = 0.0
    backoff_scans: int = 0
    window_seqs: list[int] = []
    effect_ewma: float = 0.0
    in_control_scans: int = 0
    sample_change_ewma: float = 0.0
    last_scores: list[float] = []
    median_window: list[Floats] = []
    median_seq: int = 0
    samples_since_median: float = 0.0
    median_shift: float = 0.0
    median_effect: float = 0.0
    last_outlier_direction: Floats | None = None
    outlier_run_length: int = 0

    @classmethod
    def create_initial(cls, projection: DriftProjection, model: Model, burn_in: bool) -> Self:
        """Create the state at the start of Phase I."""
        few_standards = model.standards and len(model.standards.ids) < _MIN_STANDARDS_FOR_COVARIANCE
        samples = _LONG_BURN_IN_SAMPLES if few_standards else float(burn_in)
        in_control, batch = (InControlStatistics.create_empty(projection) for _ in range(2))
        return cls(in_control, batch, ProcessShiftCusum.create_initial(projection), samples)


class CusumDriftDetector:
    """A `DriftDetector` that runs one CUSUM chart for each `DriftStatistic`.

    Each scan is projected on a basis of the spectral shapes that instrument faults produce. The
    charted statistics, each as a ratio to its control limit, are the Mahalanobis distance (T²) on
    the fault terms, the same on the whole basis, the model's Q residual, and the shift of a running
    median. Phase I refines the in-control mean and covariance from the first scans that exceed no
    limit, and then ends, so that slow drift is not absorbed.

    Consecutive scans are autocorrelated, since they mostly show the same sample. Each CUSUM is
    therefore summed both by scan and by effective sample, where an unrelated sample counts as 1. An
    atypical sample disappears with the next change of sample, whereas an instrument fault persists.
    A Shewhart limit grades large deviations before any alarm. The predictions of in-control scans
    feed a `ProcessShiftCusum`.

    Parameters
    ----------
    state
        Updated in place.
    projection, model
        The drift projection of the commissioned model, and the active model derived from that.
    """

    def __init__(
        self, state: CusumDetectorState, projection: DriftProjection, model: Model
    ) -> None:
        self.state, self._base_projection = state, projection
        self._set_model(model)

    def _set_model(self, model: Model) -> None:
        assert model.expected_spectra is not None
        self._model, self._projection = model, self._base_projection.compose_with_correction(model)
        mean = model.expected_spectra.mean(axis=0, keepdims=True)
        shift = self._projection(mean) - self._base_projection(mean)
        self._correction_shift = shift[0, SCORE_COUNT:]
        self._update_metric()

    def _update_metric(self) -> None:
        in_control = self.state.in_control
        self._metric = MahalanobisMetric(self._projection, in_control, self._correction_shift)

    @property
    def in_alarm(self) -> bool:
        return self.state.alarm is not None

    @property
    def grade(self) -> DriftGrade:
        state = self.state
        if state.alarm and state.effect_ewma > _INTERVAL_RMSEP:
            return DriftGrade.EXCEEDS_INTERVAL
        return DriftGrade.SUSPECTED if state.alarm or state.external_warning else DriftGrade.NONE

    @property
    def shifted_target(self) -> str:
        return self.state.process_shift.shifted_target

    def restart(self, model: Model) -> None:
        state, spectra = self.state, model.expected_spectra
        assert spectra is not None
        change = model.predictor(spectra) - self._model.predictor(spectra)
        state.process_shift.shift_mean(change.mean(axis=0))
        batch = InControlStatistics.create_empty(self._projection)
        phase1 = state.burn_in_samples, state.phase1_scans_remaining
        self.state = CusumDetectorState(state.in_control, batch, state.process_shift, *phase1)
        self._set_model(model)

    def set_external_warning(self) -> None:
        self.state.external_warning, self.state.in_control_scans = True, 0

    def reset_backoff(self) -> None:
        self.state.backoff_scans = 0

    def get_alarm_ratios(self) -> dict[str, float]:
        ratios = (*self._get_cusum_ratios(), self.state.process_shift.alarm_ratio)
        return dict(zip(_RATIO_NAMES, ratios, strict=True))

    def get_evidence(self) -> DriftEvidence:
        state, weight = self.state, self.state.in_control.weight
        spectrum = state.in_control.spectrum_sum / weight if weight else None
        return DriftEvidence(state.window_seqs, state.onset_seq if state.alarm else 0, spectrum)

    def update(
        self, seqs: list[int], spectra: Floats, predictions: Floats, q: Floats, refused: list[bool]
    ) -> DetectorOutput:
        state, output = self.state, DetectorOutput()
        projected, q_ratios, values = self._projection(spectra), q.tolist(), predictions.tolist()
        coordinates, scores = projected[:, SCORE_COUNT:], projected[:, :SCORE_COUNT].tolist()
        all_squares, first_row = self._metric.compute_squares(coordinates), 0
        directions = self._metric.compute_directions(coordinates) if any(refused) else coordinates
        for row, seq in enumerate(seqs):
            if not refused[row]:
                state.outlier_run_length = 0
            elif not self._extend_outlier_run(directions[row]):
                continue
            increment = compute_sample_change(state.last_scores or scores[row], scores[row])
            state.samples_since_median += increment
            is_new_sample = state.samples_since_median >= _MEDIAN_SPACING_SAMPLES
            if is_new_sample and seq - state.median_seq >= _MEDIAN_SPACING_SCANS:
                self._update_median(seq, coordinates[row])
            squares = all_squares[row - first_row]
            fault_t2, basis_t2, effect = self._metric.compute_ratios(squares, q_ratios[row])
            if in_burn_in := state.in_control.weight < state.burn_in_samples:
                fault_t2 = basis_t2 = state.median_shift = 0.0
            q_ratio = (q_ratios[row] / _Q_LIMIT_RATIO) ** 0.5
            ratios = (fault_t2, basis_t2, q_ratio, state.median_shift)
            if state.has_nonzero_cusum or max(ratios) > 1:
                self._update_cusums(ratios, increment)
                if not state.alarm and max(self._get_cusum_ratios()) >= 1:
                    output.signals.append(self._raise_alarm(row, coordinates[row]))
                if state.alarm:
                    self._update_alarm(row, increment, output)
                if grade := self._grade_scan(ratios, effect):
                    output.grades[row] = grade
            else:
                state.effect_ewma = effect
                state.in_control_scans += 1
                if state.external_warning:
                    state.external_warning = state.in_control_scans < _CUSUM_CAP
                    output.grades[row] = DriftGrade.SUSPECTED
                if state.process_shift.add_scan(values[row], increment):
                    min_sd, targets = self._projection.prediction_sd, self._model.targets
                    output.signals += state.process_shift.update(row, min_sd, targets)
                in_phase1 = in_burn_in or (
                    state.phase1_scans_remaining and not self._metric.is_shifted(squares)
                )
                if in_phase1 and self._update_phase1(coordinates[row], spectra[row], increment):
                    all_squares, first_row = self._metric.compute_squares(coordinates[row:]), row
                    directions = self._metric.compute_directions(coordinates)
            state.last_scores = scores[row]
            deviation = increment - state.sample_change_ewma
            state.sample_change_ewma += _SAMPLE_CHANGE_EWMA_WEIGHT * deviation
            state.window_seqs.append(seq)
        del state.window_seqs[:-_MAX_WINDOW_SCANS]
        if (direction := state.last_outlier_direction) is not None:
            # A view would keep the whole batch in memory.
            state.last_outlier_direction = direction.copy() if state.outlier_run_length else None
        return output

    def _update_median(self, seq: int, coordinates: Floats) -> None:
        state = self.state
        state.median_seq, state.samples_since_median = seq, 0.0
        state.median_window = [*state.median_window[1 - _MEDIAN_LENGTH :], coordinates.copy()]
        if len(state.median_window) == _MEDIAN_LENGTH and state.in_control.weight:
            window = np.array(state.median_window)
            state.median_shift, state.median_effect = self._metric.compute_median_shift(window)

    def _extend_outlier_run(self, direction: Floats) -> bool:
        """Add an out-of-domain scan, and return whether its run is long enough to be evidence."""
        state, previous = self.state, self.state.last_outlier_direction
        aligned = previous is not None and direction.dot(previous) > _MIN_OUTLIER_COSINE
        state.last_outlier_direction = direction
        state.outlier_run_length = state.outlier_run_length + 1 if aligned else 1
        return state.outlier_run_length >= _MIN_OUTLIER_RUN

    def _get_cusum_ratios(self) -> list[float]:
        return list(map(Cusum.get_alarm_ratio, self.state.cusums, _DECISION_INTERVALS, strict=True))

    def _update_cusums(self, ratios: tuple[float, ...], increment: float) -> None:
        """Chart a scan that exceeds a limit, or arrives while a CUSUM is above zero."""
        state = self.state
        last_seq = state.window_seqs[-1] if state.window_seqs else 0
        was_in_control = state.in_control_scans > _CUSUM_CAP
        steady = was_in_control and state.sample_change_ewma < _STEADY_SAMPLE_CHANGE
        for cusum, ratio in zip(state.cusums, ratios, strict=True):
            cusum.update(ratio, increment, steady, last_seq)
        state.has_nonzero_cusum = any(cusum.by_scan for cusum in state.cusums)

    def _grade_scan(self, ratios: tuple[float, ...], effect: float) -> DriftGrade:
        """Add the `effect` of a charted scan to `effect_ewma`, and return the scan's grade."""
        state, t2_ratio = self.state, max(ratios[:2])
        # A single scan is too noisy to estimate the effect of a shift that only the median shows.
        effect = state.median_effect if t2_ratio < 1 < state.median_shift else effect
        clipped_effect = min(effect, 4 * _INTERVAL_RMSEP)
        state.effect_ewma += _EFFECT_EWMA_WEIGHT * (clipped_effect - state.effect_ewma)
        if t2_ratio > _SHEWHART_LIMIT_RATIO and effect > _INTERVAL_RMSEP:
            return DriftGrade.EXCEEDS_INTERVAL
        if state.alarm or state.external_warning or state.cusums[0].by_scan >= _ALARM_SCANS / 2:
            exceeds = state.effect_ewma > _INTERVAL_RMSEP and max(ratios) > _RATIO_CLIP_LOW
            return DriftGrade.EXCEEDS_INTERVAL if exceeds else DriftGrade.SUSPECTED
        return DriftGrade.SUSPECTED if t2_ratio > _SHEWHART_LIMIT_RATIO else DriftGrade.NONE

    def _raise_alarm(self, row: int, coordinates: Floats) -> DriftSignal:
        """Start an alarm on the CUSUM with the highest ratio, at a scan with `coordinates`."""
        state, metric, projection = self.state, self._metric, self._projection
        charts = zip(self._get_cusum_ratios(), state.cusums, _STATISTICS, strict=True)
        _, cusum, statistic = max(charts, key=lambda chart: chart[0])
        # If Q is rising too, it is reported instead, as the more specific finding.
        if statistic is DriftStatistic.BASIS_T2 and state.cusums[2].by_scan >= _ALARM_SCANS / 2:
            statistic = DriftStatistic.Q
        state.alarm, state.onset_seq = statistic, cusum.onset_seq
        state.alarm_scans = state.backoff_scans = state.in_control_scans = 0
        state.alarm_samples, cusum.by_scan = 0.0, _CUSUM_CAP
        # Without a change of sample, a high Q may be due to the material.
        is_varied_q = statistic is DriftStatistic.Q and cusum.by_sample >= _ALARM_SAMPLES
        is_instrument = is_varied_q or statistic is DriftStatistic.FAULT_T2
        cause = DriftCause.INSTRUMENT if is_instrument else DriftCause.UNDETERMINED

        def has_same_shift(spectra: Floats) -> bool:
            return metric.has_same_shift(coordinates, projection(spectra)[:, SCORE_COUNT:])

        message = _ALARM_MESSAGES[statistic]
        return DriftSignal(row, DriftEvent.ALARM, message, cause, state.onset_seq, has_same_shift)

    def _update_alarm(self, row: int, increment: float, output: DetectorOutput) -> None:
        """Clear the alarm if every CUSUM is back at zero; otherwise extend its refit window."""
        state = self.state
        for cusum in state.cusums:
            cusum.by_scan = min(cusum.by_scan, _CUSUM_CAP)
            cusum.by_sample = min(cusum.by_sample, _CUSUM_CAP)
        if not state.has_nonzero_cusum:
            state.alarm, state.external_warning = None, False
            message = "the scans are in control again"
            output.signals.append(DriftSignal(row, DriftEvent.ALARM_CLEARED, message))
            return
        state.alarm_scans += 1
        state.alarm_samples += increment
        # More samples improve a fault correction, but none will fit if the fault terms are normal.
        is_other_change = state.alarm in (DriftStatistic.BASIS_T2, DriftStatistic.Q)
        is_unfittable = is_other_change and not state.cusums[0].by_scan
        has_samples = is_unfittable or state.alarm_samples >= _MIN_WINDOW_SAMPLES
        required_scans = _MIN_WINDOW_SCANS if has_samples else _MAX_WINDOW_SCANS
        if state.alarm_scans >= max(required_scans, _BACKOFF_FACTOR * state.backoff_scans):
            state.backoff_scans = state.alarm_scans
            output.signals.append(DriftSignal(row, DriftEvent.WINDOW_READY))

    def _update_phase1(self, coordinates: Floats, spectrum: Floats, increment: float) -> bool:
        """Add an in-control scan to the pending batch, and return whether the metric changed."""
        state, batch = self.state, self.state.pending_batch
        state.phase1_scans_remaining = max(state.phase1_scans_remaining - 1, 0)
        batch.add_scan(coordinates, spectrum)
        state.pending_sample_count += increment
        if batch.weight < _PHASE1_BATCH_SCANS:
            return False
        state.pending_batch = InControlStatistics.create_empty(self._projection)
        if state.in_control.weight and state.pending_sample_count < _PHASE1_BATCH_SAMPLES:
            return False
        corrected = apply_steps(self._model.correction, batch.spectrum_sum[None] / batch.weight)
        state.in_control.add_batch(batch, corrected[0], state.pending_sample_count)
        state.pending_sample_count = 0.0
        if state.in_control.weight >= _MAX_PHASE1_SAMPLES:
            state.phase1_scans_remaining = 0
        self._update_metric()
        return True
