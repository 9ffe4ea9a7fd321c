"""Storage of lab values, and matching them to scans."""

import math
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime, timedelta
from itertools import compress

import numpy as np
from msgspec import Struct

from calibd.arrays import Floats
from calibd.drift.projection import get_expected_rmsep
from calibd.errors import InputError
from calibd.messages.inbound import Lab, Scan
from calibd.model.model import Model
from calibd.monitor.archive import Archive
from calibd.monitor.scoring import predict_targets, select_valid_spectra
from calibd.monitor.settings import MonitorSettings
from calibd.status import Status

# A bound on the snapshot size: the lab values that are retained for later corrections.
_MAX_STORED_LABS = 300
# Scans with one sample id that lie further apart than this belong to different samples.
_MAX_SAMPLE_SPAN_S = 3600.0
# The nearest scan is used alone if the next is this many times further from the lab's time.
_NEAREST_SCAN_RATIO = 4.0
# Of a sample's scans, this many are tested for homogeneity and this many are averaged.
_MAX_TESTED_SCANS = 16
_MAX_AVERAGED_SCANS = 4
# Scans whose predictions have a larger SD, in units of RMSEP, are not of one material.
_MAX_SAMPLE_SD_RMSEP = 2.0


def get_lab_key(lab: Lab) -> str:
    """Return the stored identity of a lab value, which messages also display.

    Raises
    ------
    InputError
        If it has neither a sample id nor a time.
    """
    if lab.sample:
        return f"sample {lab.sample}"
    if lab.time is None:
        raise InputError("a lab value needs a `sample` or a `time`")
    time = datetime.fromtimestamp(0, UTC) + timedelta(seconds=min(max(lab.time, 0.0), 1e11))
    return f"the sample of {time.isoformat(timespec='milliseconds').replace('+00:00', 'Z')}"


def format_value_change(name: str, old: float, new: float | None) -> str:
    """Describe the correction of one lab value, for an event or an audit row."""
    return f"{name} from {old:g} to {'no value' if new is None else f'{new:g}'}"


def select_target_values(lab: Lab, targets: set[str]) -> dict[str, float | None]:
    """Return the values of `targets`, matched case-insensitively, with None if not finite."""
    spellings = {name.casefold(): name for name in sorted(targets)}
    values: dict[str, float | None] = {}
    for name, value in lab.values.items():
        if (target := name if name in targets else spellings.get(name.casefold())) is not None:
            values[target] = value if value is not None and math.isfinite(value) else None
    return values


class LabStore(Struct, forbid_unknown_fields=True):
    """The latest lab values of an instrument.

    Attributes
    ----------
    records
        By key, oldest first.
    pending_keys, pending_times
        The values whose scans have not arrived, and the expected scan time of those with a time.
    """

    records: dict[str, Lab] = {}
    pending_keys: set[str] = set()
    pending_times: dict[str, float] = {}

    def add_record(self, key: str, lab: Lab, keys_in_use: Iterable[str]) -> None:
        """Store `lab`. If the store is full, evict the oldest record that is not in use."""
        self.records[key] = lab
        if len(self.records) > _MAX_STORED_LABS:
            retained = set(keys_in_use)
            if oldest := next((k for k in list(self.records)[:-1] if k not in retained), None):
                del self.records[oldest]
                self.clear_pending(oldest)

    def set_pending(self, key: str, scan_time: float | None) -> None:
        """Wait for a scan with the value's sample id, or at `scan_time` or later."""
        self.pending_keys.add(key)
        if scan_time is not None:
            self.pending_times[key] = scan_time

    def clear_pending(self, key: str) -> None:
        """Stop waiting for the scans of `key`."""
        self.pending_keys.discard(key)
        self.pending_times.pop(key, None)

    def find_pending_keys(self, scan: Scan) -> list[str]:
        """Return the pending lab values that can be matched now that `scan` has arrived."""
        if scan.error or scan.standard:
            return []
        keys = [key for key, time in self.pending_times.items() if scan.time >= time]
        key = f"sample {scan.sample}"
        if key in self.pending_keys and key not in keys:
            keys.append(key)
        return keys


class LabScans(Struct, frozen=True):
    """The `scans` of a lab value in order; none and an `ambiguity` if they span several samples."""

    scans: list[Scan]
    ambiguity: str = ""

    def get_subsample(self) -> list[Scan]:
        """Return the evenly spaced scans that `select_sample_scans` is to test."""
        rows = np.linspace(0, len(self.scans) - 1, min(len(self.scans), _MAX_TESTED_SCANS))
        return [self.scans[round(row)] for row in rows]


def find_lab_scans(
    lab: Lab, archive: Archive, settings: MonitorSettings, unstored: Sequence[Scan] = ()
) -> LabScans:
    """Find the process scans of a lab value: by sample id, or else by time.

    Parameters
    ----------
    unstored
        Scored scans that follow those in `archive`.
    """
    if lab.sample:
        stored = archive.find_scans_by_sample(lab.sample)
        scans = _select_process_scans(stored, (s for s in unstored if s.sample == lab.sample))
        if scans and lab.time is not None and np.ptp([s.time for s in scans]) > _MAX_SAMPLE_SPAN_S:
            scans = [s for s in scans if abs(s.time - lab.time) <= _MAX_SAMPLE_SPAN_S] or scans
        if scans and (span_s := np.ptp([s.time for s in scans])) > _MAX_SAMPLE_SPAN_S:
            return LabScans([], f"its id is on scans {span_s / 3600:.1f} hours apart")
        if scans:
            return _check_single_sample(scans)
    if lab.time is None:
        return LabScans([])

    time, window_s = lab.time - settings.lab_delay_s, settings.lab_window_s
    stored = archive.find_scans_between(time - window_s, time + window_s)
    scans = _select_process_scans(stored, (s for s in unstored if abs(s.time - time) <= window_s))
    if lab.sample:
        scans = [scan for scan in scans if not scan.sample]
    if len(scans) > 1:
        nearest, second, *_ = sorted(scans, key=lambda scan: abs(scan.time - time))
        if _NEAREST_SCAN_RATIO * abs(nearest.time - time) < abs(second.time - time):
            scans = [nearest]
    return _check_single_sample(scans)


def _select_process_scans(stored: list[Scan], unstored: Iterable[Scan]) -> list[Scan]:
    return [s for s in (*stored, *unstored) if not (s.error or s.standard or s.reference)]


def _check_single_sample(scans: list[Scan]) -> LabScans:
    if len({scan.product for scan in scans}) > 1:
        return LabScans([], "its scans are of several products")
    if len({scan.sample for scan in scans} - {""}) > 1:
        return LabScans([], "scans of several samples lie near its time")
    return LabScans(scans)


def select_sample_scans(model: Model, scans: Sequence[Scan]) -> tuple[list[Scan], Floats]:
    """Return the valid scans and their spectra; only those in the model's domain, if any are."""
    scans, spectra = select_valid_spectra(model, scans)
    if scans and (in_domain := model.scorer(spectra).status_code != Status.OUT_OF_SPEC).any():
        return list(compress(scans, in_domain)), spectra[in_domain]
    return scans, spectra


def is_homogeneous(model: Model, spectra: Floats) -> bool:
    """Return whether the predictions of (scans, channels) agree as those of one material do."""
    rmsep, sd = get_expected_rmsep(model), predict_targets(model, spectra).std(axis=0)
    return rmsep is None or not (sd > _MAX_SAMPLE_SD_RMSEP * rmsep).any()


def average_sample_scans(scans: list[Scan], spectra: Floats) -> tuple[list[int], Floats]:
    """Return the sequence numbers of a few evenly spaced `scans`, and their mean spectrum."""
    step = -(-len(scans) // _MAX_AVERAGED_SCANS)
    return [scan.seq for scan in scans[::step]], spectra[::step].mean(axis=0)
