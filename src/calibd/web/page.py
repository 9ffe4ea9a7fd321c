"""The JSON that the status page polls: current values, trend, spectrum, models and events.

The metrics report the same current values.
"""

import math
import time
from functools import lru_cache
from itertools import zip_longest
from typing import Any

import numpy as np
from msgspec import Raw, Struct, structs

from calibd.arrays import Floats
from calibd.daemon.instrument import InstrumentService
from calibd.daemon.supervisor import Supervisor
from calibd.errors import CalibdError, InputError
from calibd.messages.codec import encode_json
from calibd.messages.outbound import Result
from calibd.model.model import Model
from calibd.model.records import Provenance
from calibd.model.steps import apply_steps
from calibd.monitor.summary import Summary
from calibd.status import Status
from calibd.store.journal import Journal
from calibd.store.store import ModelRepository

# By the `span` query parameter. 0 selects the latest results, whatever their age.
SPAN_HOURS = {"latest": 0, "1h": 1, "8h": 8, "24h": 24, "7d": 168}
# About one point for every three pixels of a chart.
TREND_POINTS = 300
# More than the width of a chart in pixels.
_MAX_SPECTRUM_POINTS = 800
_EVENT_COUNT = 8
# `calibd audit` lists earlier activations.
_ACTIVATION_COUNT = 12

# `time` is None for a candidate, and `provenance` is None if the model file is unreadable.
_HISTORY_KEYS = ("model", "product", "state", "time", "who", "why", "provenance")
# `low`, `mean` and `high` describe the calibration set, and are empty if it is not stored.
_PANEL_KEYS = ("quantity", "axis_unit", "axis", "values", "low", "mean", "high")
_PULSE_QUANTITY_LABELS = {
    "optics": ("refractive index", "absorption, cm⁻¹"),
    "transmission": ("delay, ps", "absorbance"),
    "absorption": ("absorption, cm⁻¹",),
    "absorbance": ("absorbance",),
}

_LATEST_RESULTS = "SELECT result FROM scans WHERE instrument = ? ORDER BY seq DESC LIMIT ?"
_LATEST_EVENTS = "SELECT message FROM events WHERE instrument = ? ORDER BY number DESC LIMIT ?"
# One index lookup for each time bucket, so that the cost does not depend on the span.
_FIRST_RESULT_PER_BUCKET = """
    WITH RECURSIVE buckets(n) AS (SELECT ?2 UNION ALL SELECT n + 1 FROM buckets WHERE n < ?3)
    SELECT (SELECT result FROM scans INDEXED BY scans_by_time
            WHERE instrument = ?1 AND time >= n * ?4 AND time < (n + 1) * ?4
            ORDER BY time LIMIT 1)
    FROM buckets ORDER BY n"""
_LATEST_ACTIVATIONS = """
    SELECT model, product, time, who, why FROM audit
    WHERE instrument = ? AND action IN ('model_loaded', 'model_activated')
    ORDER BY id DESC LIMIT ?"""


class TargetValue(Struct, frozen=True):
    """One target's prediction: a number with its interval, or a class with its confidence."""

    target: str
    value: float | str | None
    low: float | None
    high: float | None
    confidence: float | None


def get_current_result(service: InstrumentService) -> Result | None:
    """Return the latest result, or None while the instrument is silent, offline or in service."""
    is_stale = service.status.status_code in (Status.FAILURE, Status.CHECK)
    return None if is_stale else service.latest_result


def list_target_values(result: Result) -> list[TargetValue]:
    """Group the flat fields of `result` by target."""
    fields: dict[str, Any] = result.fields
    suffixes = ("_low", "_high", "_confidence")
    return [
        TargetValue(name, value, *(fields.get(name + suffix) for suffix in suffixes))
        for name, value in fields.items()
        if f"{name}_low" in fields or f"{name}_confidence" in fields
    ]


@lru_cache(8)
def encode_page_state(supervisor: Supervisor, instrument: str, hours: int, period: float) -> bytes:
    """Return /state.json: every status, and the details of `instrument` over the last `hours`.

    It queries the store, so it must not be called on an event loop. `period` is only a cache key:
    calls with equal arguments share one response.
    """
    statuses = []
    for status in supervisor.list_statuses():
        service = supervisor.get_service(status.instrument)
        result = service and get_current_result(service)
        values = list_target_values(result) if result else []
        statuses.append(structs.asdict(status) | {"readings": values})
    service, now = supervisor.get_service(instrument), time.time()
    state = {"now": now, "responsive": supervisor.is_responsive, "instruments": statuses}
    try:
        state |= {"detail": service and _build_detail(service, hours, now), "problem": ""}
    except CalibdError as error:
        # The statuses must still be shown when a model file or the store is unreadable.
        state |= {"detail": None, "problem": str(error)}
    return encode_json(state)


def _build_detail(service: InstrumentService, hours: int, now: float) -> dict[str, object]:
    summary, journal = service.summary, service.journal
    product = summary.products.get(summary.product) or next(iter(summary.products.values()))
    model = journal.get_model(product.model)
    events = journal.fetch_rows(_LATEST_EVENTS, _EVENT_COUNT)
    return {
        "targets": model.targets,
        "classifier": not model.predictor.predicts_numbers,
        "lab_bias": product.lab_bias,
        "hours": hours,
        "results": _read_trend(journal, hours, now),
        "spectrum": _build_spectrum_panels(summary, journal),
        "history": _list_model_history(summary, journal),
        "events": [Raw(event) for (event,) in events],
    }


def _read_trend(journal: Journal, hours: int, now: float) -> list[Raw]:
    """Return up to `TREND_POINTS` stored result payloads, unparsed and oldest first."""
    if hours:
        # Buckets are aligned to the epoch, so that successive polls select the same results.
        bucket_s = hours * 3600 / TREND_POINTS
        last = int(now // bucket_s)
        rows = journal.fetch_rows(_FIRST_RESULT_PER_BUCKET, last - TREND_POINTS + 1, last, bucket_s)
    else:
        rows = journal.fetch_rows(_LATEST_RESULTS, TREND_POINTS)[::-1]
    return [Raw(result) for (result,) in rows if result]


def _list_model_history(summary: Summary, journal: Journal) -> list[Any]:
    """Return the candidates, then the activated models, newest first."""
    rows: list[tuple[Any, ...]] = [
        (state.candidate, product, "candidate", None, "", "")
        for product, state in summary.products.items()
        if state.candidate
    ]
    active_ids = {product: state.model for product, state in summary.products.items()}
    for model_id, product, *audit in journal.fetch_rows(_LATEST_ACTIVATIONS, _ACTIVATION_COUNT):
        # After a rollback a model has two rows, and only the newer one is active.
        is_active = active_ids.pop(product, "") == model_id
        rows.append((model_id, product, "active" if is_active else "replaced", *audit))
    return [
        dict(zip(_HISTORY_KEYS, (*row, _get_provenance(journal.store.models, row[0])), strict=True))
        for row in rows
    ]


@lru_cache(4096)
def _get_provenance(models: ModelRepository, model_id: str) -> Provenance | None:
    try:
        return models.load_model(model_id).provenance
    except InputError:
        return None


@np.errstate(all="ignore")
def _build_spectrum_panels(summary: Summary, journal: Journal) -> list[Any]:
    """Return the latest corrected spectrum with the calibration envelope, by quantity."""
    if summary.spectrum is None:
        return []
    model = journal.get_model(summary.spectrum_model)
    (spectrum,) = apply_steps(model.correction, summary.spectrum[None])
    envelope = _compute_envelope(journal.store.models, summary.spectrum_model)
    deviation = spectrum - envelope[1] if envelope else spectrum
    panels = []
    for quantity, axis, mask in _split_quantities(model):
        indices = _downsample_peaks(deviation[mask])
        curves = (curve[mask][indices].tolist() for curve in (axis, spectrum, *envelope))
        values = quantity, model.axis.unit, *curves
        panels.append(dict(zip_longest(_PANEL_KEYS, values, fillvalue=())))
    return panels


def _split_quantities(model: Model) -> list[tuple[str, Floats, Any]]:
    """Return (label, axis, channel selector) of each quantity: two for a THz model with phase."""
    axis = model.used_axis.values
    if model.pulse is None:
        return [((model.primary.unit or "signal").replace("_", " "), axis, slice(None))]
    masks: Any = (axis < 0, axis > 0) if model.pulse.has_phase else (slice(None),)
    pairs = zip(_PULSE_QUANTITY_LABELS[model.pulse.quantity], masks, strict=True)
    return [(label, abs(axis), mask) for label, mask in pairs if axis[mask].size]


def _downsample_peaks(deviation: Floats) -> list[int]:
    """Return the index of the largest |deviation| in each bucket, so that no spike is hidden."""
    size = math.ceil(deviation.size / _MAX_SPECTRUM_POINTS)
    buckets = np.pad(abs(deviation), (0, -deviation.size % size)).reshape(-1, size)
    return list(np.arange(0, deviation.size, size) + buckets.argmax(axis=1))


@lru_cache(16)
def _compute_envelope(models: ModelRepository, model_id: str) -> tuple[Floats, ...]:
    """Return the per-channel (min, mean, max) of the calibration spectra; () if not stored."""
    spectra = models.load_model(model_id).expected_spectra
    return () if spectra is None else (spectra.min(0), spectra.mean(0), spectra.max(0))
