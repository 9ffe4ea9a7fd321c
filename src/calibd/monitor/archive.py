"""The monitor's read-only access to stored models and scans."""

from collections.abc import Iterable, Sequence
from typing import Protocol

from calibd.errors import InputError
from calibd.messages.inbound import Scan
from calibd.model.model import Model

_MAX_SCANS = 100_000


class Archive(Protocol):
    """One instrument's models, and the scans that the monitor has scored.

    Scans are returned in `seq` order, with the `product` of their results. Retention may have
    deleted old ones. A batch becomes visible once `Monitor.score_scans` has returned.
    """

    def get_model(self, model_id: str) -> Model:
        """Return a configured, deployed or refitted model, or raise InputError."""

    def get_scans(self, seqs: Sequence[int]) -> list[Scan]:
        """Return the stored scans with these sequence numbers."""

    def find_scans_by_sample(self, sample: str) -> list[Scan]:
        """Return the scans with this `sample` id."""

    def find_scans_between(self, start: float, stop: float) -> list[Scan]:
        """Return the scans whose `time` lies in the closed interval."""


class MemoryArchive:
    """An in-memory `Archive` for replays, simulations and tests.

    It holds every model in `models`, and at least the latest 100,000 scans.
    """

    def __init__(self) -> None:
        self.models: dict[str, Model] = {}
        self._scans: dict[int, Scan] = {}

    def add(self, scans: Iterable[Scan]) -> None:
        """Store scored scans, which must have the `product` of their results."""
        self._scans.update((scan.seq, scan) for scan in scans)
        # Evicting a tenth at a time keeps the amortized cost per scan constant.
        if len(self._scans) > 1.1 * _MAX_SCANS:
            self._scans = dict(list(self._scans.items())[-_MAX_SCANS:])

    def get_model(self, model_id: str) -> Model:
        if model_id not in self.models:
            raise InputError(f"there is no model {model_id!r}")
        return self.models[model_id]

    def get_scans(self, seqs: Sequence[int]) -> list[Scan]:
        return [self._scans[seq] for seq in sorted(seqs) if seq in self._scans]

    def find_scans_by_sample(self, sample: str) -> list[Scan]:
        return [scan for scan in self._scans.values() if scan.sample == sample]

    def find_scans_between(self, start: float, stop: float) -> list[Scan]:
        return [scan for scan in self._scans.values() if start <= scan.time <= stop]
