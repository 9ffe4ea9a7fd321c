"""The status of each scan, and the withholding of values that the model cannot support."""

import numpy as np
import pytest
from msgspec import structs
from scipy.interpolate import CubicSpline

import calibd
from calibd.messages.inbound import Lab, Scan
from calibd.messages.kinds import Action, EventType, RefitKind
from calibd.status import Status
from tests.support.monitor_harness import MonitorHarness, get_moisture, get_statuses
from tests.support.transfer_fixture import (
    get_transfer_fixture,
    get_transferred_model,
    replace_column,
)


@pytest.fixture
def harness():
    return MonitorHarness(initial_scans=60)


def score_values(harness, values, **fields):
    return harness.feed_spectra(np.asarray(values)[None], **fields)[0]


def test_valid_scan_gets_the_result_of_predict(harness):
    results = harness.run_process(50)
    expected = get_transferred_model().predict(harness.scans)
    assert [result.status for result in results] == expected.status_code.tolist()
    for name in ("moisture", "protein_high", "t2", "q"):
        assert [result.fields[name] for result in results] == pytest.approx(expected[name])
    assert {(result.model, result.provisional) for result in results} == {
        (get_transferred_model().id, False)
    }


FINE_AXIS = np.linspace(1100, 2498, 477)
CONVERSIONS = {
    "descending": lambda x, nm: (x[::-1], {"axis": nm[::-1]}),
    "wavenumbers": lambda x, nm: (x, {"axis": 1e7 / nm, "axis_unit": "cm-1"}),
    "a channel longer": lambda x, nm: (np.append(x, 0.5), {"axis": np.append(nm, 2510)}),
    "another grid": lambda x, nm: (CubicSpline(nm, x)(FINE_AXIS), {"axis": FINE_AXIS}),
    "transmittance": lambda x, nm: (10**-x, {"unit": "transmittance"}),
    "reflectance": lambda x, nm: (10**-x, {"unit": "reflectance"}),
}


@pytest.mark.parametrize("conversion", CONVERSIONS)
def test_prediction_is_invariant_to_axis_and_unit(harness, conversion):
    clean = harness.run_process(1)[0]
    values, fields = CONVERSIONS[conversion](harness.scans[0], get_transferred_model().axis.values)
    result = score_values(harness, values, **fields)
    assert result.status is Status.NORMAL
    assert result.fields["moisture"] == pytest.approx(clean.fields["moisture"], abs=1e-3)


def test_axis_or_length_mismatch_names_actual_and_expected(harness):
    short = score_values(
        harness,
        harness.scans[0, :60],
        axis=get_transferred_model().axis.values[:60],
        axis_unit="nm",
    )
    truncated = score_values(harness, harness.scans[0, :119])
    assert get_statuses([short, truncated]) == {"failure"}
    assert "1793" in short.reason and "2498" in short.reason
    assert "119" in truncated.reason and "120" in truncated.reason
    assert truncated.reason in harness.summary.advice


CORRUPTIONS = {
    "zeros": np.zeros_like,
    "constant": np.ones_like,
    "saturated": lambda x: np.minimum(x, np.quantile(x, 0.7)),
    "noise": lambda x: np.random.default_rng(0).normal(0.4, 0.1, x.size),
    "reversed": lambda x: x[::-1],
    "huge": lambda x: np.where(np.arange(x.size) == 7, 1e308, x),
    "large": lambda x: x * 1e100,
    "gap": lambda x: np.where(np.arange(x.size) == 7, np.nan, x),
    "transmittance": lambda x: 10**-x,
    "percent": lambda x: 100 * 10**-x,
}


@pytest.mark.parametrize("kind", CORRUPTIONS)
def test_isolated_corrupt_scan_gets_no_value_and_is_not_evidence(kind):
    clean, corrupted = MonitorHarness(initial_scans=60), MonitorHarness(initial_scans=60)
    for _ in range(20):
        result = score_values(corrupted, CORRUPTIONS[kind](corrupted.scans[0]))
        assert not result.status.has_number and result.reason
        assert {result.fields[f"moisture{end}"] for end in ("", "_low", "_high")} == {None}
        assert get_statuses(corrupted.run_process(3)) == get_statuses(clean.run_process(3))
    assert corrupted.summary.products[""].drift == clean.summary.products[""].drift
    assert corrupted.events == []


def test_consecutive_failures_are_not_evidence(harness):
    assert get_statuses(harness.feed_spectra(np.zeros((300, 120)))) == {"failure"}
    assert harness.events == [] and get_statuses(harness.run_process(5)) == {"normal"}


def test_consecutive_noisy_scans_activate_no_model(harness):
    harness.feed_spectra(harness.scans[0] + np.random.default_rng(0).normal(0, 0.05, (300, 120)))
    assert EventType.MODEL_ACTIVATED not in harness.event_types and get_statuses(
        harness.run_process(30)[-5:]
    ) == {"normal"}


def test_invalid_scan_does_not_affect_its_batch(harness):
    scans = harness.scans[:5].copy()
    scans[2] = np.nan
    values = get_moisture(harness.feed_spectra(scans))
    assert np.isnan(values).tolist() == [False, False, True, False, False]
    assert values[3] == pytest.approx(get_transferred_model().predict(scans[3])["moisture"][0])


def test_scan_error_and_warning_appear_in_the_reason(harness):
    timestamps = {"received": harness.now, "time": 0.0}
    unreadable, warned = harness.score_scans(
        [
            Scan(seq=harness.seq + 1, values=np.empty(0), error="not JSON", **timestamps),
            Scan(
                seq=harness.seq + 2,
                values=harness.scans[0],
                warning="its time was replaced",
                **timestamps,
            ),
        ]
    )
    assert (unreadable.status, unreadable.reason) == (Status.FAILURE, "not JSON")
    assert (warned.status, warned.reason) == (Status.NORMAL, "its time was replaced")
    assert unreadable.fields.keys() == warned.fields.keys()


def test_extrapolation_keeps_its_value_with_a_wider_interval(harness):
    typical = harness.run_process(1)[0].fields
    harness.process.shift_sd = 7.0
    result = harness.run_process(1)[0]
    fields = result.fields
    assert result.status is Status.MAINTENANCE and fields["t2"] > 1 > fields["q"]
    assert fields["moisture"] == pytest.approx(harness.samples.values[0, 0], abs=0.2)
    assert (
        fields["moisture_high"] - fields["moisture"]
        > typical["moisture_high"] - typical["moisture"]
    )


def test_counter_gap_is_reported_and_a_counter_restart_is_not(harness):
    for counter in (7, 8, 12, 13, 0, 1):
        harness.run_process(1, counter=counter)
    (gap,) = harness.get_events(EventType.COUNTER_GAP)
    assert "from 8 to 12" in gap.message and harness.summary.missed_scans == 3


def test_counter_gap_events_are_rate_limited(harness):
    for counter in range(0, 80, 2):
        harness.run_process(1, counter=counter)
    assert (
        len(harness.get_events(EventType.COUNTER_GAP)) == 10 and harness.summary.missed_scans == 39
    )


def test_overdue_check_is_cleared_by_a_standard():
    harness = MonitorHarness(initial_scans=20, check_hours=1)
    harness.now += 3600
    result = harness.run_process(1)[0]
    assert (result.status, result.reason) == (Status.MAINTENANCE, "a check is overdue")
    assert "overdue" in harness.summary.advice
    harness.scan_standard(0)
    assert get_statuses(harness.run_process(1)) == {"normal"}


def test_model_without_a_calibration_set_is_validated_by_lab_values():
    model = get_transferred_model()
    minimal = structs.replace(
        model,
        domain=None,
        interval=None,
        expected_spectra=None,
        standards=None,
        primary=structs.replace(model.primary, calibration=None),
    )
    harness = MonitorHarness(minimal)
    assert (
        harness.summary.products[""].drift == {}
        and "new to the model" in harness.scan_standard(0).reason
    )
    harness.send_command(Action.REFIT, kind=RefitKind.FAULT_CORRECTION)
    assert "lacks a calibration set" in harness.get_events(EventType.REFIT_REJECTED)[0].message
    harness.send_lab_values(15, 0.3)
    assert harness.get_residuals().mean() == pytest.approx(0.3, abs=0.03)


def test_classifier_is_scored_and_never_refitted():
    table = get_transfer_fixture().secondary_calibration
    kinds = np.where(table.get_numbers("moisture") > 10, "wet", "dry")
    harness = MonitorHarness(calibd.fit(replace_column(table, "kind", kinds), "kind"))
    assert {result.fields["kind"] for result in harness.run_process(100)} >= {"wet", "dry"}
    assert get_statuses(harness.scan_standards()) == {"check"}
    assert not harness.handle_input(
        Lab(sample=harness.draw_lab_sample()[0], values={"kind": 1.0})
    ).ok
    assert (
        "classifier" in harness.send_command(Action.REFIT).message
        and EventType.REFIT_STARTED not in harness.event_types
    )
