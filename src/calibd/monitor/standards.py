"""Rescanned standards: stored as evidence for a refit, and compared with their expected values."""

import math

import numpy as np
from msgspec import Struct, structs

from calibd.arrays import Floats
from calibd.drift.projection import get_expected_rmsep
from calibd.messages.inbound import Scan
from calibd.model.model import Model
from calibd.model.steps import apply_steps
from calibd.monitor.lineage import BaseModelCache
from calibd.monitor.scoring import select_valid_spectra

# A refit from fewer standards needs approval.
MIN_UNATTENDED_STANDARDS = 3
# A session with this many standards is meant for a refit, not for a routine check.
FULL_SET_STANDARDS = 5
# In units of RMSEP: the deviation above which a standard disagrees with the model, and that up to
# which it confirms a provisional correction.
DISAGREEMENT_RMSEP = 3.5
_CONFIRMATION_RMSEP = 2.0
# Bounds on the snapshot size.
_MAX_STANDARDS = 50
_MAX_CHECK_STANDARDS = 20
# Two scans are replicates if the SD of their difference is at most this fraction of a scan's SD.
_MAX_REPLICATE_SD_RATIO = 0.02


class StandardMeasurement(Struct, eq=False, forbid_unknown_fields=True):
    """A standard's latest scan, whose values are the mean of its replicates."""

    scan: Scan
    replicate_count: int = 1


class StandardStore(Struct, forbid_unknown_fields=True):
    """The standards scanned in the current epoch.

    Attributes
    ----------
    measurements
        By id, least recently scanned first.
    revision
        The number of scans of standards so far.
    in_session, session_start_seq
        A session is a series of standards with no process scan in between. The latest session
        began after the scan `session_start_seq`.
    """

    measurements: dict[str, StandardMeasurement] = {}
    revision: int = 0
    in_session: bool = False
    session_start_seq: int = 0

    @property
    def latest_id(self) -> str:
        """The most recently scanned standard."""
        return next(reversed(self.measurements))

    def get_scans(self, after_seq: float = -math.inf) -> list[Scan]:
        """Return one scan of each standard that was last scanned after `after_seq`."""
        return [entry.scan for entry in self.measurements.values() if entry.scan.seq > after_seq]

    def begin_session(self, seq: int) -> None:
        """Begin a session at the scan `seq`, unless one is in progress."""
        if not self.in_session:
            self.in_session, self.session_start_seq = True, seq - 1

    def end_session(self) -> None:
        """Record that a process scan has arrived."""
        self.in_session = False

    def add_scan(self, scan: Scan) -> bool:
        """Store `scan`, averaged with its replicates, and return whether its standard is new."""
        self.revision += 1
        previous, count = self.measurements.pop(scan.standard, None), 1
        in_session = previous and previous.scan.seq > self.session_start_seq
        if previous and in_session and _is_replicate(previous.scan, scan):
            count, mean = previous.replicate_count + 1, previous.scan.values
            scan = structs.replace(scan, values=mean + (scan.values - mean) / count)
        self.measurements[scan.standard] = StandardMeasurement(scan, count)
        if len(self.measurements) > _MAX_STANDARDS:
            del self.measurements[next(iter(self.measurements))]
        return previous is None

    def is_refit_point(self) -> bool:
        """Return whether the count has reached the minimum for a refit, or another full set."""
        count = len(self.measurements)
        return count == MIN_UNATTENDED_STANDARDS or count % FULL_SET_STANDARDS == 0

    def discard_until(self, seq: int) -> None:
        """Drop the standards that were last scanned at or before `seq`."""
        self.measurements = {k: v for k, v in self.measurements.items() if v.scan.seq > seq}


@np.errstate(all="ignore")
def _is_replicate(previous: Scan, scan: Scan) -> bool:
    if previous.values.shape != scan.values.shape or previous.unit != scan.unit:
        return False
    difference = scan.values - previous.values
    return bool(difference.std() <= _MAX_REPLICATE_SD_RATIO * scan.values.std())


class StandardCheck(Struct, eq=False, forbid_unknown_fields=True):
    """The agreement of the stored standards with one product's model.

    Attributes
    ----------
    references
        The first corrected spectrum of each check standard, which is one that the model lacks.
    deviations
        By standard: its (targets,) prediction minus the expected value, in units of RMSEP.
    alarm
        How the standards disagree with the model, or "".
    """

    references: dict[str, Floats] = {}
    deviations: dict[str, list[float]] = {}
    alarm: str = ""

    def get_max_deviation(self, standard: str) -> float:
        """Return the largest absolute deviation over the targets; NaN if there is none."""
        return max(map(abs, self.deviations.get(standard, [math.nan])))

    def confirms_model(self, standard: str) -> bool:
        """Return whether `standard` agrees closely enough to confirm a provisional correction."""
        return not self.alarm and self.get_max_deviation(standard) <= _CONFIRMATION_RMSEP

    def compare_scan(self, scan: Scan, model: Model, base: BaseModelCache, suspect: bool) -> None:
        """Record the deviation of a standard, or its first scan as a check standard's reference.

        No reference is recorded while the instrument is `suspect`, or during an alarm.
        """
        name, rmsep = scan.standard, get_expected_rmsep(model)
        valid_scans, spectra = select_valid_spectra(model, [scan])
        if not valid_scans or not model.predictor.predicts_numbers:
            return
        corrected = apply_steps(model.correction, spectra)[0]
        if name in base.known_ids and (known_id := base.known_ids.find_id(name)):
            expected = base.predict_standard(known_id)
        elif name in self.references:
            expected = base.predict(self.references[name])
        else:
            if not (suspect or self.alarm) and len(self.references) < _MAX_CHECK_STANDARDS:
                self.references[name] = corrected
            return
        if rmsep is not None:
            deviation = (base.predict(corrected) - expected) / rmsep
            self.deviations[name] = np.nan_to_num(deviation).tolist()

    def update_alarm(self) -> None:
        """Set `alarm` if half of the standards disagree, or if the others have a common bias."""
        inliers = [d for d in self.deviations.values() if max(map(abs, d)) <= DISAGREEMENT_RMSEP]
        count, outlier_count = len(inliers), len(self.deviations) - len(inliers)
        if outlier_count >= count:
            self.alarm = f"{outlier_count} of {len(self.deviations)} standards disagree"
        elif np.abs(np.mean(inliers, axis=0)).max() > max(1.0, DISAGREEMENT_RMSEP / np.sqrt(count)):
            self.alarm = f"{count} standards show a common bias"
        else:
            self.alarm = ""

    def prune_deviations(self, store: StandardStore, *, new_epoch: bool = False) -> None:
        """Drop the deviations that `store` lacks. A `new_epoch` without any clears the alarm."""
        self.deviations = {k: v for k, v in self.deviations.items() if k in store.measurements}
        if new_epoch and not self.deviations:
            self.alarm = ""

    def reset_deviations(self, *, keep_references: bool) -> None:
        """Drop the results of the previous model."""
        self.deviations, self.alarm = {}, ""
        if not keep_references:
            self.references = {}
