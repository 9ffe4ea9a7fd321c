"""The monitor's complete state, its serialization, and the migration of older snapshots."""

from typing import Any

import msgspec
import numpy as np
from msgspec import Struct, field

from calibd.arrays import Floats
from calibd.drift import DetectorState
from calibd.errors import InputError
from calibd.monitor.classification import CounterTracker, ScanClassifier
from calibd.monitor.lab_validation import LabValidator
from calibd.monitor.lab_values import LabStore
from calibd.monitor.lineage import ModelLineage
from calibd.monitor.references import ReferenceTracker
from calibd.monitor.refits import RefitQueue
from calibd.monitor.settings import MonitorSettings
from calibd.monitor.standards import StandardCheck, StandardStore
from calibd.status import Status

# Increment it and add a migration when a field is renamed, moved, removed or changes its meaning.
# Every stored struct forbids unknown fields, so a missed rename fails on load.
SNAPSHOT_VERSION = 2


class ProductState(Struct, eq=False, forbid_unknown_fields=True):
    """One product's components, followed by the fields that `Product` writes.

    Attributes
    ----------
    recent_seqs
        The latest valid process scans.
    needs_standards
        Whether the operator has been asked for standards.
    tried_revision
        The `StandardStore.revision` of the last refit from standards.
    """

    lineage: ModelLineage
    labs: LabValidator = field(default_factory=LabValidator)
    standards: StandardCheck = field(default_factory=StandardCheck)
    detector: DetectorState | None = None
    recent_seqs: list[int] = []
    needs_standards: bool = False
    tried_revision: int = 0


class MonitorState(Struct, eq=False, forbid_unknown_fields=True):
    """One instrument's components, followed by the fields that its coordinators write.

    Attributes
    ----------
    settings, products
        From the latest `Configured`. Written by `Lifecycle`.
    epoch, epoch_start_seq
        The number of the epoch, and the last scan before it. Written by `Lifecycle`.
    seq, received, scan_time, status, reason
        Of the latest scan and its result. Written by `Monitor`.
    last_check_time
        When the latest standard or lab sample was scanned. Written by `record_check`.
    """

    classifier: ScanClassifier = field(default_factory=ScanClassifier)
    counter: CounterTracker = field(default_factory=CounterTracker)
    references: ReferenceTracker = field(default_factory=ReferenceTracker)
    standards: StandardStore = field(default_factory=StandardStore)
    labs: LabStore = field(default_factory=LabStore)
    refits: RefitQueue = field(default_factory=RefitQueue)
    settings: MonitorSettings = field(default_factory=MonitorSettings)
    products: dict[str, ProductState] = {}
    epoch: int = 0
    epoch_start_seq: int = 0
    seq: int = 0
    received: float = 0.0
    scan_time: float = 0.0
    status: Status = Status.NORMAL
    reason: str = ""
    last_check_time: float = 0.0

    def record_check(self, time: float) -> None:
        """Start the `check_hours` interval at `time`."""
        self.last_check_time = time

    def is_check_overdue(self, now: float) -> bool:
        """Return whether `check_hours` have passed without a standard or a lab value."""
        return 0 < self.settings.check_hours * 3600 < now - self.last_check_time


def encode_snapshot(state: MonitorState) -> bytes:
    """Serialize `state` as MessagePack. Dicts keep their order, which records age."""
    return msgspec.msgpack.encode((SNAPSHOT_VERSION, state), enc_hook=_encode_array)


def decode_snapshot(snapshot: bytes) -> MonitorState:
    """Deserialize a snapshot of the current version or of version 1.

    Raises
    ------
    InputError
        If it is corrupt, or has a later version.
    """
    try:
        version, body = msgspec.msgpack.decode(snapshot, type=tuple[int, msgspec.Raw])
        if version == 1:
            migrated = _migrate_v1("state", msgspec.msgpack.decode(body))
            body = msgspec.Raw(msgspec.msgpack.encode(migrated))
        if version in (1, SNAPSHOT_VERSION):
            return msgspec.msgpack.decode(body, type=MonitorState, dec_hook=_decode_array)
    except ValueError as error:
        raise InputError(f"the monitor's saved state is damaged: {error}") from None
    raise InputError(
        f"the monitor's saved state has version {version}, but this calibd reads up to version "
        f"{SNAPSHOT_VERSION}; run the calibd that wrote it, or a later one"
    )


def _encode_array(value: Floats | np.generic) -> object:
    if isinstance(value, np.generic):
        return value.item()
    return value.shape, value.astype("<f8", copy=False).tobytes()


def _decode_array(_: type, value: object) -> Floats:
    shape, data = msgspec.convert(value, tuple[tuple[int, ...], bytes])
    return np.frombuffer(data, "<f8").reshape(shape)


def _nest_keys(parent: str, unchanged: str = "", /, **renamed: str) -> dict[str, str]:
    """Map the space-separated `unchanged` keys and the `renamed` ones to paths under `parent`."""
    names = {key: key for key in unchanged.split()} | renamed
    return {old: f"{parent}.{new}" for old, new in names.items()}


_V1_VERSION = {"labs": "lab_keys"}
_V1_JOB = {"number": "refit_id", "who": "actor", "why": "reason"}
_V1_BASELINE = {"first": "weighted_sum", "second": "weighted_outer_sum", "spectrum": "spectrum_sum"}
# For each version-1 field that holds records: the version-2 path of each of the record's keys that
# has changed, relative to the record.
_V1_PATHS = {
    "state": {
        "tracks": "products",
        **_nest_keys("classifier", "context in_service next_standard label label_scans"),
        **_nest_keys("classifier", warm_until="warm_up_end", settling="settling_scans"),
        **_nest_keys("references", stale_reference="stale_reason"),
        **_nest_keys("standards", standards="measurements", standards_revision="revision"),
        **_nest_keys("standards", in_sitting="in_session", sitting_after="session_start_seq"),
        **_nest_keys("labs", labs="records", waiting="pending_keys", waiting_times="pending_times"),
        **_nest_keys("refits", "jobs", refits="last_id"),
        "epoch_after": "epoch_start_seq",
        "latest_time": "scan_time",
        "checked_at": "last_check_time",
    },
    "tracks": {
        **_nest_keys("lineage", "configured active history candidate rolled_back"),
        **_nest_keys("lineage", deploy="pending_deploy", refit_times="activation_times"),
        **_nest_keys("lineage", disturbed="changed_since_commissioning"),
        **_nest_keys("labs", "matches", labs_after="start_seq", lab_reopened="reopened"),
        **_nest_keys("labs", lab_alarm="alarm", lab_exceeds_interval="exceeds_interval"),
        **_nest_keys("labs", lab_bias="bias", lab_residual="residual"),
        **_nest_keys("standards", "deviations", first_scans="references", standards_alarm="alarm"),
        **_nest_keys("detector", upsets="process_shift"),
        "recent": "recent_seqs",
        "standards_tried": "tried_revision",
    },
    "detector": {
        "baseline": "in_control",
        "lesson": "pending_batch",
        "lesson_novelty": "pending_sample_count",
        "trusted": "burn_in_samples",
        "to_learn": "phase1_scans_remaining",
        "runs": "cusums",
        "stirred": "has_nonzero_cusum",
        "wary": "external_warning",
        "onset": "onset_seq",
        "tried_at": "backoff_scans",
        "window": "window_seqs",
        "effect": "effect_ewma",
        "clean_scans": "in_control_scans",
        "pace": "sample_change_ewma",
        "scores": "last_scores",
        "samples": "median_window",
        "sampled_at": "median_seq",
        "change": "samples_since_median",
        "level": "median_shift",
        "level_effect": "median_effect",
        "garbage": "last_outlier_direction",
        "garbage_run": "outlier_run_length",
    },
    "candidate": {
        "scans": "scan_count",
        "numbered": "valid_prediction_count",
        "compared": "compared_count",
        "differences": "difference_sums",
    },
    "runs": {"scans": "by_scan", "samples": "by_sample", "onset": "onset_seq", "sudden": "is_step"},
    "upsets": {"moved": "shifted_target", "novelty": "block_samples"},
    "references": {"doubted": "unconfirmed", "life_s": "validity_s"},
    "counter": {"reported_at": "event_times"},
    "standards": {"repeats": "replicate_count"},
    **dict.fromkeys(["active", "history", "version"], _V1_VERSION),
    **dict.fromkeys(["jobs", "deploy"], _V1_JOB),
    **dict.fromkeys(["baseline", "lesson"], _V1_BASELINE),
}
# The version-1 fields that map user-defined names to records.
_V1_MAPPINGS = ("tracks", "standards")
# The version-1 values that became None, which is their default.
_V1_SENTINELS = (("kind", "configured"), ("alarm", ""))


def _migrate_v1(name: str, value: Any) -> Any:
    """Convert the value of the version-1 field `name`."""
    if name not in _V1_PATHS:
        return value
    if isinstance(value, list):
        return [_migrate_v1_record(name, record) for record in value]
    if name in _V1_MAPPINGS and isinstance(value, dict):
        return {key: _migrate_v1_record(name, record) for key, record in value.items()}
    return _migrate_v1_record(name, value)


def _migrate_v1_record(name: str, record: Any) -> dict[str, Any]:
    migrated: dict[str, Any] = {}
    for key, value in msgspec.convert(record, dict[str, Any]).items():
        if value is not None and (key, value) not in _V1_SENTINELS:
            parent, _, new_key = _V1_PATHS[name].get(key, key).rpartition(".")
            target = migrated.setdefault(parent, {}) if parent else migrated
            target[new_key] = _migrate_v1(key, value)
    return migrated
