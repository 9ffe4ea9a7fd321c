"""Prometheus metrics: the daemon's counters, and gauges read from its state at each scrape."""

import time
from collections.abc import Iterable, Iterator
from functools import partial

from prometheus_client import ProcessCollector
from prometheus_client.core import Metric, Sample
from prometheus_client.registry import Collector

from calibd.connectors.mqtt.sink import MQTT_SINK
from calibd.daemon.instrument import InstrumentService
from calibd.daemon.supervisor import Supervisor
from calibd.web.page import get_current_result, list_target_values

# The type and help text of each metric, by its name without the prefix `calibd_`.
FAMILIES = {
    "online": ("gauge", "1 while the instrument's scans are being received"),
    "status_code": ("gauge", "0 normal, 1 failure, 2 check, 3 out_of_spec, 4 maintenance"),
    "scans": ("counter", "Scans stored, by status"),
    "repeated_scans": ("counter", "Redelivered scans, answered with their stored result"),
    "missed_scans": ("counter", "Scans missing from the publisher's counter"),
    "last_scan_timestamp_seconds": ("gauge", "When the latest scan arrived"),
    "prediction": ("gauge", "The latest scan's value; absent if it has none"),
    "prediction_low": ("gauge", "The lower end of its 95% interval"),
    "prediction_high": ("gauge", "The upper end of its 95% interval"),
    "class_confidence": ("gauge", "A classifier's confidence in the latest scan's class"),
    "t2_ratio": ("gauge", "The latest scan's T2 over its limit"),
    "q_ratio": ("gauge", "The latest scan's Q over its limit"),
    "drift_ratio": ("gauge", "A drift statistic over its alarm limit"),
    "lab_bias": ("gauge", "The mean of predicted minus lab value"),
    "lab_residual": ("gauge", "Predicted minus lab value, for the latest sample"),
    "model_info": ("gauge", "The active model of each product"),
    "model_provisional": ("gauge", "1 while the model has an unconfirmed correction"),
    "stage": ("gauge", "1 for the current stage of the refit life cycle"),
    "epoch": ("gauge", "Counts service visits and detected steps"),
    "events": ("counter", "Events, by type"),
    "refit_duration_seconds": ("gauge", "How long the latest refit took"),
    "scan_latency_seconds": ("histogram", "From a scan's arrival to its stored result"),
    "unpublished_results": ("gauge", "Stored results that the broker has not acknowledged"),
    "connections": ("counter", "Connections that the broker accepted"),
    "store_writable": ("gauge", "0 while commits fail, as on a full disk"),
    "store_bytes": ("gauge", "The size of the journal"),
    "commit_seconds": ("histogram", "How long a commit takes"),
}

# A scrape of 100 instruments is CPU-bound for tens of milliseconds, during which the event loop
# would wait for the GIL after each system call. So the scrape sleeps after each slice of work.
_YIELD_S = 0.001
_SAMPLES_PER_SLICE = 40


def _iter_yielding_gil[T](items: Iterable[T], slice_size: int) -> Iterator[T]:
    for count, item in enumerate(items, 1):
        yield item
        if count % slice_size == 0:
            time.sleep(_YIELD_S)


class _SampleList(list[Sample]):
    """A family's samples, which release the GIL periodically while an encoder iterates."""

    def __iter__(self) -> Iterator[Sample]:
        return _iter_yielding_gil(super().__iter__(), _SAMPLES_PER_SLICE)


class _Scrape:
    """The samples of one scrape, grouped by metric family."""

    def __init__(self) -> None:
        self.families = {
            name: Metric(f"calibd_{name}", text, kind) for name, (kind, text) in FAMILIES.items()
        }
        for family in self.families.values():
            family.samples = _SampleList()

    def add_sample(self, name: str, value: object, **labels: str) -> None:
        """Add a sample to the family `name`, unless `value` is not a number."""
        if isinstance(value, int | float):
            family = self.families[name]
            suffix = "_total" if family.type == "counter" else ""
            family.add_sample(family.name + suffix, labels, float(value))

    def add_collector(self, collector: Collector, **labels: str) -> None:
        """Add the samples of `collector` with extra labels, except for their creation times."""
        for family in collector.collect():
            merged = self.families[family.name]
            for name, sample_labels, value, *_ in family.samples:
                if not name.endswith("_created"):
                    merged.add_sample(f"calibd_{name}", labels | sample_labels, value)


class DaemonCollector(Collector):
    """Collects the metrics of the daemon and of its process."""

    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor, self._process = supervisor, ProcessCollector(registry=None)

    def collect(self) -> Iterable[Metric]:
        """Return every metric family. This queries the store, and so blocks."""
        scrape, supervisor = _Scrape(), self._supervisor
        scrape.add_sample("store_writable", not supervisor.committer.error)
        scrape.add_sample("store_bytes", supervisor.store.get_used_bytes())
        scrape.add_collector(supervisor.committer.durations)
        for status in _iter_yielding_gil(supervisor.list_statuses(), 1):
            add = partial(scrape.add_sample, instrument=status.instrument)
            add("online", status.online)
            add("status_code", status.status_code)
            add("last_scan_timestamp_seconds", status.last_scan and status.last_scan.timestamp())
            if service := supervisor.get_service(status.instrument):
                scrape.add_collector(service.counters.registry, instrument=status.instrument)
                _add_service_state(add, service)
                _add_current_result(add, service)
        return [*scrape.families.values(), *self._process.collect()]


def _add_service_state(add: partial[None], service: InstrumentService) -> None:
    (offset,) = (sink.offset for sink in service.sinks if sink.offset.sink == MQTT_SINK)
    add("unpublished_results", service.last_seq - offset.result_seq)
    add("connections", service.source.connection_count)
    add("refit_duration_seconds", service.refits.last_duration_s)
    summary = service.summary
    add("stage", 1, stage=summary.stage)
    add("epoch", summary.epoch)
    add("missed_scans", summary.missed_scans)
    for product, state in summary.products.items():
        add("model_info", 1, product=product, model=state.model)
        add("model_provisional", state.provisional, product=product)
        for statistic, ratio in state.drift.items():
            add("drift_ratio", ratio, product=product, statistic=statistic)
        for family, values in (("lab_bias", state.lab_bias), ("lab_residual", state.lab_residual)):
            for target, value in values.items():
                add(family, value, product=product, target=target)


def _add_current_result(add: partial[None], service: InstrumentService) -> None:
    if (result := get_current_result(service)) is None:
        return
    add("t2_ratio", result.fields.get("t2"))
    add("q_ratio", result.fields.get("q"))
    for prediction in list_target_values(result):
        labels = {"product": result.product, "target": prediction.target}
        if isinstance(prediction.value, str):
            add("class_confidence", prediction.confidence, **labels, **{"class": prediction.value})
        else:
            add("prediction", prediction.value, **labels)
            add("prediction_low", prediction.low, **labels)
            add("prediction_high", prediction.high, **labels)
