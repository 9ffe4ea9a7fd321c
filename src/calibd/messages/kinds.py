"""The enumerations in commands and events. Their values are published and stored."""

from enum import StrEnum, auto


class Action(StrEnum):
    """The operation that a `Command` requests."""

    REFIT = auto()
    APPROVE = auto()
    ROLLBACK = auto()
    DEPLOY = auto()
    SERVICE_ON = auto()
    SERVICE_OFF = auto()
    MEASURE = auto()


class RefitKind(StrEnum):
    """The evidence from which a candidate model is fitted."""

    # In a command only: the monitor selects the strongest evidence available, never JSDA.
    AUTO = ""
    # A physical fault fitted to process scans.
    FAULT_CORRECTION = "explained"
    # The fault correction of another product on the same instrument.
    SHARED_CORRECTION = "shared"
    STANDARDS = auto()
    LAB = auto()
    JSDA = auto()
    DEPLOY = auto()


class EventType(StrEnum):
    """The `type` of an event; docs/drift.md and docs/reference.md describe each."""

    DRIFT_DETECTED = auto()
    DRIFT_CLEARED = auto()
    GATHERING_EVIDENCE = auto()
    STANDARDS_NEEDED = auto()
    REFIT_STARTED = auto()
    REFIT_SUPERSEDED = auto()
    REFIT_VALIDATED = auto()
    REFIT_REJECTED = auto()
    APPROVAL_NEEDED = auto()
    MODEL_ACTIVATED = auto()
    MODEL_LOADED = auto()
    UNTRANSFERRED_MODEL = auto()
    CORRECTION_CONFIRMED = auto()
    LAB_CORRECTED = auto()
    LAB_OUTLIER = auto()
    LAB_AMBIGUOUS = auto()
    LAB_UNUSED = auto()
    SERVICE_STARTED = auto()
    SERVICE_ENDED = auto()
    REFERENCE_ACCEPTED = auto()
    REFERENCE_REFUSED = auto()
    COUNTER_GAP = auto()
    INSTRUMENT_SILENT = auto()
    LAB_UNREADABLE = auto()
    CONTEXT_UNREADABLE = auto()
    MODEL_FILE_UNUSABLE = auto()
    SESSION_LOST = auto()
    CONNECTION_CONTESTED = auto()
    COMMAND_REFUSED = auto()
    INTERNAL_ERROR = auto()


class DriftCause(StrEnum):
    """The `cause` of a drift event."""

    NONE = ""
    INSTRUMENT = auto()
    PROCESS = auto()
    UNDETERMINED = auto()
