"""The interface between the monitor and a drift detector."""

from collections.abc import Callable
from enum import IntEnum, StrEnum, auto
from typing import Protocol

from msgspec import Struct

from calibd.arrays import Floats
from calibd.messages.kinds import DriftCause
from calibd.model.model import Model


class DriftGrade(IntEnum):
    """The estimated effect of instrument drift on one scan's prediction."""

    NONE = 0
    SUSPECTED = 1
    EXCEEDS_INTERVAL = 2


class DriftEvent(StrEnum):
    """A state transition of a detector."""

    ALARM = auto()
    # Enough scans have arrived since the alarm to fit a fault correction.
    WINDOW_READY = auto()
    ALARM_CLEARED = auto()
    # The predictions have shifted while the instrument is in control.
    PROCESS_SHIFT = auto()
    PROCESS_SHIFT_CLEARED = auto()


class DriftSignal(Struct, frozen=True):
    """A `DriftEvent` at one `row` of a batch.

    Attributes
    ----------
    message, cause
        For the event that the monitor publishes.
    onset_seq
        For an alarm: the estimated change point, as the last scan before the drift.
    has_same_shift
        For an alarm: tests whether other (samples, channels) spectra show the same shift.
    """

    row: int
    event: DriftEvent
    message: str = ""
    cause: DriftCause = DriftCause.NONE
    onset_seq: int = 0
    has_same_shift: Callable[[Floats], bool] | None = None


class DetectorOutput(Struct):
    """The result for one batch: grades by row, omitting `NONE`, and signals in row order."""

    grades: dict[int, DriftGrade] = {}
    signals: list[DriftSignal] = []


class DriftEvidence(Struct, frozen=True):
    """What a detector contributes to a refit request.

    Attributes
    ----------
    window_seqs
        The latest scans that counted as evidence.
    onset_seq
        The last scan before the drift that raised the current alarm; 0 if there is no alarm.
    in_control_spectrum : (channels,) or None
        The mean corrected spectrum of the in-control process, once it has been estimated.
    """

    window_seqs: list[int]
    onset_seq: int = 0
    in_control_spectrum: Floats | None = None


class DriftDetector[State](Protocol):
    """Monitors the process scans of one product. Its state must not depend on their batching."""

    @property
    def state(self) -> State:
        """The state to store in a snapshot. Only `restart` replaces this object."""

    @property
    def in_alarm(self) -> bool:
        """Whether the scans show instrument drift."""

    @property
    def grade(self) -> DriftGrade:
        """The grade of a scan that is not itself evidence, as after a changeover."""

    @property
    def shifted_target(self) -> str:
        """The target whose predictions show a process shift, or ""."""

    def update(
        self, seqs: list[int], spectra: Floats, predictions: Floats, q: Floats, refused: list[bool]
    ) -> DetectorOutput:
        """Process consecutive scans, none of which is a `failure`.

        Parameters
        ----------
        seqs
            The sequence number of each scan.
        spectra : (scans, channels)
            On the model's used axis, before its correction.
        predictions : (scans, targets)
            NaN where the model withheld them.
        q : (scans,)
            The Q residual as a ratio to its limit.
        refused
            Whether each scan lies outside the model's applicability domain.
        """

    def restart(self, model: Model) -> None:
        """Clear any alarm and continue with `model`, keeping the in-control statistics."""

    def set_external_warning(self) -> None:
        """Grade scans as suspected, on outside evidence, until enough have been in control."""

    def reset_backoff(self) -> None:
        """Signal `WINDOW_READY` again as soon as the current alarm has enough scans."""

    def get_alarm_ratios(self) -> dict[str, float]:
        """Return each statistic by name, as a ratio that reaches 1 at an alarm."""

    def get_evidence(self) -> DriftEvidence:
        """Return the scans and the in-control spectrum for a refit."""
