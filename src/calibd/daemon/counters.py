"""The Prometheus counters and histograms that the daemon updates. `calibd.web.metrics` labels,
documents and exports them."""

import time
from collections.abc import Sequence

from prometheus_client import CollectorRegistry, Counter, Histogram

from calibd.connectors.base import OutputBatch, RawMessage
from calibd.messages.kinds import EventType
from calibd.status import Status

# Histogram bounds, from a fast commit to a scan that waited for the end of an outage.
BUCKETS_S = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.25, 1.0, 5.0, 30.0)
# Exported from zero, so that PromQL's `increase` sees the first event of each type.
_PREINITIALIZED_EVENTS = (
    EventType.DRIFT_DETECTED,
    EventType.STANDARDS_NEEDED,
    EventType.REFIT_STARTED,
    EventType.REFIT_REJECTED,
    EventType.MODEL_ACTIVATED,
    EventType.COMMAND_REFUSED,
    EventType.SESSION_LOST,
)


class InstrumentCounters:
    """What one instrument has committed since it started, in a `registry` of its own."""

    def __init__(self) -> None:
        registry = self.registry = CollectorRegistry()
        scans = Counter("scans", "", ["status"], registry=registry)
        self._scans = [scans.labels(status.label) for status in Status]
        self._duplicates = Counter("repeated_scans", "", registry=registry)
        self._events = Counter("events", "", ["type"], registry=registry)
        for event_type in _PREINITIALIZED_EVENTS:
            self._events.labels(event_type)
        self._latency = Histogram("scan_latency_seconds", "", buckets=BUCKETS_S, registry=registry)

    def count_output(self, output: OutputBatch) -> None:
        """Count a committed batch, with one increment for each status that occurs in it."""
        statuses = [result.status for result in output.results]
        for status in set(statuses):
            self._scans[status].inc(statuses.count(status))
        for event in output.events:
            self._events.labels(event.type).inc()
        if output.duplicate_results:
            self._duplicates.inc(len(output.duplicate_results))

    def observe_latency(self, messages: Sequence[RawMessage]) -> None:
        """Record the time from the arrival of each of `messages` until now."""
        now = time.perf_counter()
        for message in messages:
            self._latency.observe(now - message.received_counter)
