"""Validation of one product's predictions against its matched lab values.

The monitor uses only `LabValidator`. Its tests of bias, slope and SEP follow the approach of
ISO 12099 with stricter limits, because they are repeated at every new value and a failure changes
the model unattended.
"""

import math
from collections.abc import Callable, Container
from enum import StrEnum, auto
from itertools import pairwise

import numpy as np
from msgspec import Struct

from calibd.arrays import Bools, Floats, Ints
from calibd.drift.projection import (
    SCORE_COUNT,
    DriftProjection,
    compute_sample_change,
    get_expected_rmsep,
)
from calibd.messages.inbound import Lab, Scan
from calibd.model.model import Model
from calibd.monitor.refits import LabEvidence
from calibd.monitor.scoring import predict_targets
from calibd.numerics.scale import estimate_robust_sd, find_hampel_outliers
from calibd.status import Status

MIN_LABS_FOR_BIAS = 5
MIN_LABS_FOR_SLOPE = 12
# With this many values of every target, a lab refit may accept scans outside the model's domain.
MIN_LABS_TO_EXTEND_DOMAIN = 8
# A bound on the snapshot size.
_MAX_MATCHES = 60
# A bias may have begun at any value, so it is tested in trailing windows of these lengths.
_WINDOW_LENGTHS = (5, 6, 8, 11, 15, 20, 28, 40)
# In standard errors; about one false positive in 10,000 tests.
_MIN_Z_SCORE = 4.0
# A smaller bias adds less than 12% to the RMSEP.
_MIN_EFFECT_RMSEP = 0.5
_HAMPEL_THRESHOLD = 3.5
# The SEP limit is RMSEP × (ratio + allowance / √samples).
_MAX_SEP_RATIO, _SEP_ALLOWANCE = 1.5, 3.0
# The half-width of the 95% prediction interval.
_INTERVAL_RMSEP = 2.0
# A value this many SDs from the mean of the calibration set is a data entry error.
_MAX_PLAUSIBLE_SD = 10.0
# A sample has full weight from this change since the previous one; it is also the minimum weight.
_FULL_WEIGHT_CHANGE = 0.25


class LabTest(StrEnum):
    """The tests of `check_bias_slope_sep`. The values appear in the `reason` of results."""

    BIAS = auto()
    SLOPE = auto()
    SEP = "SEP"


class LabFinding(Struct, frozen=True, eq=False):
    """A failed `test`, the estimated `size` of its statistic, and the `rows` that it used."""

    test: LabTest
    size: float
    rows: Ints


def find_inliers(residuals: Floats, rmsep: float) -> Bools:
    """Apply the Hampel test to (values,) residuals, with `rmsep` as the minimum scale."""
    return ~find_hampel_outliers(residuals, _HAMPEL_THRESHOLD, min_sd=rmsep)


def check_bias_slope_sep(
    predicted: Floats, values: Floats, weights: Floats, rmsep: float
) -> LabFinding | None:
    """Test one target's predictions against lab values, and return the first test that fails.

    Parameters
    ----------
    predicted, values : (values,)
        Oldest first, with NaN where missing.
    weights : (values,)
        Effective sample weights: a sample's own error does not average out over its replicates.
    rmsep
        The expected prediction error, or 0 if it is unknown.
    """
    residuals = predicted - values
    rows = np.flatnonzero(np.isfinite(residuals))
    if len(rows) < (MIN_LABS_FOR_BIAS if rmsep else MIN_LABS_FOR_SLOPE):
        return None
    # Successive differences estimate the scatter, and are insensitive to a bias or a step.
    scatter = estimate_robust_sd(np.diff(residuals[rows]), center=0) / np.sqrt(2)
    if not (rmsep := rmsep or scatter):
        return None

    max_z_score, finding = _MIN_Z_SCORE, None
    for length in [*(length for length in _WINDOW_LENGTHS if length < len(rows)), len(rows)]:
        inliers = rows[-length:][find_inliers(residuals[rows[-length:]], rmsep)]
        if len(inliers) < MIN_LABS_FOR_BIAS:
            continue
        bias = float(residuals[inliers].mean())
        scale = max(rmsep, scatter, float(residuals[inliers].std(ddof=1)))
        z_score = abs(bias) * np.sqrt(weights[inliers].sum()) / scale
        if z_score >= max_z_score and abs(bias) >= _MIN_EFFECT_RMSEP * rmsep:
            max_z_score, finding = z_score, LabFinding(LabTest.BIAS, bias, inliers)
    if finding or len(inliers) < MIN_LABS_FOR_SLOPE:
        return finding

    x, y = (column[inliers] - column[inliers].mean() for column in (predicted, residuals))
    root_samples = np.sqrt(weights[inliers].sum())
    if x.any():
        slope = float(x @ y / (x @ x))
        effect, scale = abs(slope) * x.std(), max(rmsep, float((y - slope * x).std(ddof=2)))
        if effect >= _MIN_EFFECT_RMSEP * rmsep and effect * root_samples >= _MIN_Z_SCORE * scale:
            return LabFinding(LabTest.SLOPE, 1 - slope, inliers)
    if (sep := float(y.std(ddof=1))) > rmsep * (_MAX_SEP_RATIO + _SEP_ALLOWANCE / root_samples):
        return LabFinding(LabTest.SEP, sep, inliers)
    return None


class LabInputs(Struct, frozen=True):
    """What a `LabValidator` reads of the rest of the monitor.

    Attributes
    ----------
    model, projection
        The active model, and the drift projection of its base model.
    records
        The lab values by key.
    load_spectra
        Returns the valid stored scans among these sequence numbers, and their spectra.
    drift_alarm, needs_standards
        Whether process scans show drift, and whether a refit has failed to correct it.
    """

    model: Model
    projection: DriftProjection | None
    records: dict[str, Lab]
    load_spectra: Callable[[list[int]], tuple[list[Scan], Floats]]
    drift_alarm: bool
    needs_standards: bool


class LabMatch(Struct, eq=False, forbid_unknown_fields=True):
    """A lab value's scans, with the active model's output for their mean spectrum."""

    key: str
    seqs: list[int]
    predicted: list[float] = []
    scores: list[float] = []
    refused: bool = False


class LabValidator(Struct, forbid_unknown_fields=True):
    """Tests one product's model against lab values, and decides when they call for a refit.

    Attributes
    ----------
    matches
        The lab values of scans after `start_seq`, in scan order.
    alarm, exceeds_interval
        The failed tests, or ""; and whether a bias exceeds the 95% prediction interval.
    reopened
        Whether a lab value that the active model was fitted to has since been corrected.
    bias, residual
        By target: the prediction minus the lab value, as a robust mean and for the latest sample.
    """

    matches: list[LabMatch] = []
    start_seq: int = 0
    alarm: str = ""
    exceeds_interval: bool = False
    reopened: bool = False
    bias: dict[str, float] = {}
    residual: dict[str, float] = {}

    def set_start(self, seq: int) -> None:
        """Refuse later lab values for the scans up to `seq`."""
        self.start_seq = seq

    def set_reopened(self, reopened: bool) -> None:
        """Request that the active model's lab refit be repeated, or end that request."""
        self.reopened = reopened

    def discard_until(self, seq: int) -> None:
        """Drop the alarm, and the matches of the scans up to `seq`."""
        self.start_seq = max(self.start_seq, seq)
        self.matches = [match for match in self.matches if match.seqs[0] > seq]
        self.alarm, self.exceeds_interval = "", False

    def discard_before(self, keys: Container[str]) -> None:
        """Drop the matches before the first of a refit's `keys`: they predate the bias."""
        for index, match in enumerate(self.matches):
            if match.key in keys:
                self.start_seq = max(self.start_seq, match.seqs[0] - 1)
                self.matches = self.matches[index:]
                return

    def add_match(self, inputs: LabInputs, match: LabMatch, spectrum: Floats) -> list[str]:
        """Score and add `match`, given its mean `spectrum`; return a message for each outlier."""
        _score_matches(inputs, [match], {match.key: spectrum})
        self.matches = sorted([*self.matches, match], key=lambda m: m.seqs[0])[-_MAX_MATCHES:]
        matches, predicted, values, _ = self._build_table(inputs)
        if match not in matches:
            return []
        row, rmsep, messages = matches.index(match), get_expected_rmsep(inputs.model), []
        for column, target in enumerate(inputs.model.targets):
            if (value := inputs.records[match.key].values.get(target)) is None:
                continue
            residuals = (predicted - values)[: row + 1, column]
            latest = residuals[np.isfinite(residuals)][-MIN_LABS_FOR_BIAS:]
            is_outlier = math.isnan(residuals[row])
            if not is_outlier and rmsep is not None and len(latest) == MIN_LABS_FOR_BIAS:
                is_outlier = not find_inliers(latest, rmsep[column])[-1]
            if is_outlier:
                messages.append(
                    f"{match.key}: the lab's {target} of {value:g} is far from the predicted "
                    f"{predicted[row, column]:.4g}. A single outlier changes no model; check it"
                )
        return messages

    def rescore_matches(self, inputs: LabInputs) -> None:
        """Clear the alarm, and predict the stored scans again with a newly activated model."""
        spectra = self._load_spectra(inputs) if inputs.model.predictor.predicts_numbers else {}
        self.alarm, self.matches = "", [match for match in self.matches if match.key in spectra]
        _score_matches(inputs, self.matches, spectra)

    def update_alarm(self, inputs: LabInputs) -> tuple[str, bool]:
        """Run the tests, and update `alarm` and the statistics.

        Returns
        -------
        confirming_key
            The latest lab value, if it confirms the active model; otherwise "".
        needs_refit
            Whether the lab values call for a refit.
        """
        matches, predicted, values, weights = self._build_table(inputs)
        rmsep, findings = get_expected_rmsep(inputs.model), []
        self.bias, self.residual, self.exceeds_interval = {}, {}, False
        for column, target in enumerate(inputs.model.targets):
            error = 0.0 if rmsep is None else float(rmsep[column])
            residuals = (predicted - values)[:, column]
            if (residuals := residuals[np.isfinite(residuals)]).size:
                self.bias[target] = float(residuals[find_inliers(residuals, error)].mean())
                self.residual[target] = float(residuals[-1])
            finding = check_bias_slope_sep(predicted[:, column], values[:, column], weights, error)
            if finding:
                findings.append(f"{target} has a {finding.test} of {finding.size:.3g}")
                if finding.test is LabTest.BIAS and 0 < _INTERVAL_RMSEP * error < abs(finding.size):
                    self.exceeds_interval = True
        self.alarm = f"against the lab, {' and '.join(findings)}" if findings else ""

        confirming_key = ""
        if matches and rmsep is not None and not findings:
            deviation = np.abs(predicted[-1] - values[-1]) / rmsep
            if np.isfinite(deviation).any() and np.nanmax(deviation) <= _INTERVAL_RMSEP:
                confirming_key = matches[-1].key
        if not inputs.drift_alarm:
            return confirming_key, bool(findings)
        # While the spectra show drift, a lab refit waits until the fault correction has failed.
        extends_domain = np.isfinite(values).sum(axis=0).min() >= MIN_LABS_TO_EXTEND_DOMAIN
        in_domain = 2 * sum(match.refused for match in matches) <= len(matches)
        needs_refit = inputs.needs_standards and (extends_domain or (findings and in_domain))
        return confirming_key, bool(needs_refit)

    def build_evidence(self, inputs: LabInputs) -> LabEvidence:
        """Collect the lab values whose scans are still stored, for a refit."""
        matches, _, values, weights = self._build_table(inputs)
        spectra = self._load_spectra(inputs)
        rows = [row for row, match in enumerate(matches) if match.key in spectra]
        keys = tuple(matches[row].key for row in rows)
        stacked = np.array([spectra[key] for key in keys]).reshape(-1, len(inputs.model.used_axis))
        return LabEvidence(keys, stacked, values[rows], weights[rows], self.reopened)

    def _build_table(self, inputs: LabInputs) -> tuple[list[LabMatch], Floats, Floats, Floats]:
        """Return the usable matches, (matches, targets) predictions and values, and weights."""
        targets = inputs.model.targets
        matches = [match for match in self.matches if inputs.drift_alarm or not match.refused]
        shape = (len(matches), len(targets))
        predicted = np.array([match.predicted for match in matches]).reshape(shape)
        cells = [list(map(inputs.records[match.key].values.get, targets)) for match in matches]
        values = np.array(cells, dtype=np.float64).reshape(shape)
        if projection := inputs.projection:
            distances = np.abs(values - projection.prediction_mean)
            values[distances > _MAX_PLAUSIBLE_SD * projection.prediction_sd] = np.nan
        changes = [
            compute_sample_change(first.scores, second.scores) if second.scores else 1.0
            for first, second in pairwise(matches)
        ]
        weights = np.array([1.0, *changes][: len(matches)]) / _FULL_WEIGHT_CHANGE
        return matches, predicted, values, np.clip(weights, _FULL_WEIGHT_CHANGE, 1.0)

    def _load_spectra(self, inputs: LabInputs) -> dict[str, Floats]:
        """Return the mean spectrum of each match whose scans are still stored, by key."""
        scans, spectra = inputs.load_spectra(sorted({seq for m in self.matches for seq in m.seqs}))
        row_by_seq = {scan.seq: row for row, scan in enumerate(scans)}
        return {
            match.key: spectra[rows].mean(axis=0)
            for match in self.matches
            if (rows := [row_by_seq[seq] for seq in match.seqs if seq in row_by_seq])
        }


def _score_matches(inputs: LabInputs, matches: list[LabMatch], spectra: dict[str, Floats]) -> None:
    model = inputs.model
    projection = inputs.projection and inputs.projection.compose_with_correction(model)
    for match in matches:
        spectrum = spectra[match.key][None]
        match.predicted = predict_targets(model, spectrum)[0].tolist()
        match.refused = not Status(model.scorer(spectrum).status_code[0]).has_number
        match.scores = projection(spectrum)[0, :SCORE_COUNT].tolist() if projection else []
