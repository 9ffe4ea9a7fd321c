"""The role of each scan in the stream, the service state, and gaps in the publisher's counter."""

from enum import StrEnum, auto

from msgspec import Struct, field, structs

from calibd.messages.inbound import Context, Scan

# A rate limit, so that a publisher that counts in twos does not flood the events.
_MAX_GAP_EVENTS = 10
_GAP_EVENT_WINDOW_S = 60.0


class ScanRole(StrEnum):
    """How a scan is treated. The last four values are the `reason` of a `check` result."""

    EVIDENCE = auto()
    # A process scan just after a changeover or a stop: predicted, but not evidence of drift.
    SETTLING = auto()
    STANDARD = auto()
    REFERENCE = "a reference was measured"
    IN_SERVICE = "the instrument is in service"
    WARMING_UP = "the instrument is warming up"
    LINE_STOPPED = "the line is not running"


PROCESS_ROLES = (ScanRole.EVIDENCE, ScanRole.SETTLING)


class ServiceState(StrEnum):
    """Whether the instrument's scans can be trusted as measurements."""

    OPERATING = auto()
    IN_SERVICE = auto()
    WARMING_UP = auto()


class ScanClassifier(Struct, forbid_unknown_fields=True):
    """Assigns a `ScanRole` to each scan.

    Attributes
    ----------
    warm_up_end
        The time at which the warm-up ends; 0 if there is none.
    next_standard
        The standard that a `measure` command announced for the next readable scan.
    label, label_scans
        The product of the latest process scan, and the length of its run.
    settling_scans
        How many more process scans have the role `SETTLING`.
    """

    context: Context = field(default_factory=Context)
    in_service: bool = False
    warm_up_end: float = 0.0
    next_standard: str = ""
    label: str = ""
    label_scans: int = 0
    settling_scans: int = 0

    @property
    def service_state(self) -> ServiceState:
        """The state as of the latest scan or command."""
        if self.in_service:
            return ServiceState.IN_SERVICE
        return ServiceState.WARMING_UP if self.warm_up_end else ServiceState.OPERATING

    def set_service_state(self, state: ServiceState, warm_up_end: float = 0.0) -> None:
        """Enter `state`. `WARMING_UP` lasts until a scan arrives at `warm_up_end` or later."""
        self.in_service, self.warm_up_end = state is ServiceState.IN_SERVICE, warm_up_end

    def set_context(self, context: Context) -> None:
        """Set the line's product and running state."""
        self.context = context

    def announce_standard(self, standard: str) -> None:
        """Treat the next readable scan that is not a reference as this standard."""
        self.next_standard = standard

    def apply_announced_standard(self, scan: Scan) -> Scan:
        """Return `scan` marked as `next_standard`, if it is eligible."""
        if scan.error or scan.reference:
            return scan
        standard, self.next_standard = scan.standard or self.next_standard, ""
        return structs.replace(scan, standard=standard)

    def classify_scan(self, scan: Scan, label: str, changeover_scans: int) -> ScanRole:
        """Return the role of the next scan, whose product is `label`."""
        if self.warm_up_end and scan.received >= self.warm_up_end:
            self.warm_up_end = 0.0
        if scan.reference:
            return ScanRole.REFERENCE
        if self.in_service or self.warm_up_end:
            return ScanRole.IN_SERVICE if self.in_service else ScanRole.WARMING_UP
        if scan.standard:
            return ScanRole.STANDARD
        if not self.context.running:
            self.settling_scans = changeover_scans
            return ScanRole.LINE_STOPPED
        if label != self.label:
            # Products that alternate quickly, as on a benchtop instrument, leave no carry-over.
            self.settling_scans = changeover_scans if self.label_scans > 2 * changeover_scans else 0
            self.label, self.label_scans = label, 0
        self.label_scans += 1
        if self.settling_scans:
            self.settling_scans -= 1
            return ScanRole.SETTLING
        return ScanRole.EVIDENCE


class CounterTracker(Struct, forbid_unknown_fields=True):
    """Counts the scans that the publisher's `counter` shows to be missing.

    Attributes
    ----------
    last
        The latest counter value.
    unreadable
        The messages since then that arrived, but whose counter could not be read.
    missed
        The total of all gaps, including those that the rate limit left unreported.
    """

    last: int | None = None
    unreadable: int = 0
    missed: int = 0
    event_times: list[float] = []

    def update(self, scan: Scan) -> str:
        """Return a message if a gap precedes `scan`. A decrease is a restart, not a gap."""
        if scan.counter is None:
            self.unreadable += bool(scan.error)
            return ""
        last, self.last = self.last, scan.counter
        unreadable, self.unreadable = self.unreadable, 0
        if last is None or (missed := scan.counter - last - 1 - unreadable) <= 0:
            return ""
        self.missed += missed
        now = scan.received
        self.event_times = [t for t in self.event_times if abs(now - t) < _GAP_EVENT_WINDOW_S]
        if len(self.event_times) >= _MAX_GAP_EVENTS:
            return ""
        self.event_times.append(now)
        return f"the counter went from {last} to {scan.counter}; scans missed: {missed}"
