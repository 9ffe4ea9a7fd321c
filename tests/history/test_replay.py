import os
import tracemalloc
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pytest

import calibd
from calibd.messages.inbound import Command, Context
from calibd.messages.kinds import Action
from calibd.sim import faults
from calibd.sim.instrument import make_secondary
from calibd.sim.process import SimulatedProcess
from tests.support.transfer_fixture import write_spectra

NUMERIC_FIELDS = ("moisture", "moisture_low", "protein_high", "t2", "q", "material_confidence")
NO_DIFFERENCES = "0 in their status, 0 in their values"


def assert_results_equal(replayed, published):
    assert len(replayed) == len(published) > 0
    for row, result in zip(replayed, published, strict=True):
        for key in ("seq", "time", "received", "product", "model", "status", "reason"):
            assert row[key] == str(result[key])
        for key in result.keys() & NUMERIC_FIELDS:
            assert (float(row[key]) if row[key] else None) == pytest.approx(result[key])


def simulate_axis_shift(count=400):
    """Return scans whose axis shifts by half a channel from row 150."""
    instrument = make_secondary()
    table = instrument.scan_table(SimulatedProcess(seed=5, channels=120).collect_samples(count))
    table.values[150:] = faults.shift_axis(0.5)(table.values[150:])
    return table


@pytest.fixture
def history_with_refit(create_history, line):
    """Drift, its refit, a restart, a malformed message, a rollback and a service visit."""
    history, spectra = create_history(line.model), simulate_axis_shift(500).values
    history.send_spectra(spectra[:400])
    history.restart_monitor()
    history.send_spectra(spectra[400:450])
    history.send_messages([b"{oops"])
    assert history.send_input(Command(action=Action.ROLLBACK)).ok
    history.send_spectra(spectra[450:460])
    history.send_input(Command(action=Action.SERVICE_ON))
    history.send_spectra(spectra[460:470])
    assert len({result["model"] for result in history.published}) == 2
    assert len({result["status"] for result in history.published}) >= 4
    return history


def test_replay_matches_published_results_across_a_refit(history_with_refit, run_csv_command):
    assert_results_equal(
        run_csv_command("replay", history_with_refit.config), history_with_refit.published
    )
    assert (
        "drift_detected" in run_csv_command.err
        and run_csv_command.err.count("model_activated") == 2
    )
    assert f"471. Unlike what was published: {NO_DIFFERENCES}" in run_csv_command.err


def test_replay_matches_without_intermediate_snapshots(history_with_refit, run_csv_command):
    """Every snapshot but the first is damaged, so none can resynchronise the replay."""
    with history_with_refit.store.begin_transaction() as writer:
        first = "SELECT min(id) FROM entries WHERE kind = 'snapshot'"
        sql = f"UPDATE entries SET body = x'00' WHERE kind = 'snapshot' AND id > ({first})"
        assert writer.execute(sql).rowcount >= 3
    assert_results_equal(
        run_csv_command("replay", history_with_refit.config), history_with_refit.published
    )


def test_time_range_limits_the_replay(history_with_refit, run_csv_command):
    expected = history_with_refit.published[420:455]
    span = ["--since", expected[0]["time"], "--until", expected[-1]["time"]]
    assert_results_equal(run_csv_command("replay", history_with_refit.config, *span), expected)
    assert "drift_detected" not in run_csv_command.err.partition("model_activated")[0]
    assert run_csv_command("replay", history_with_refit.config, "--until", "2001-01-01") == []
    assert (
        run_csv_command(
            "replay", history_with_refit.config, "--until", "2001-01-01", "--policy", "auto"
        )
        == []
    )


def test_lab_alarm_is_replayed_after_retention_deleted_its_scans(
    create_history, line, run_csv_command
):
    history = create_history(line.model, "drift.policy = 'locked'")
    history.send_spectra(line.scans[:200])
    history.restart_monitor()
    history.send_spectra(line.scans[200:210])
    for result in history.published[:200:10]:
        history.send_lab(result["sample"], moisture=result["moisture"] + 0.5)
    history.send_spectra(line.scans[210:220])
    assert "lab" in history.published[-1]["reason"]
    history.truncate_journal(after_seq=200)
    assert_results_equal(run_csv_command("replay", history.config), history.published[200:])


def test_policy_option_runs_new_refits_without_storing_them(create_history, line, run_csv_command):
    history, table = create_history(line.model, "drift.policy = 'locked'"), simulate_axis_shift()
    history.send_spectra(table.values)
    assert {result["moisture"] for result in history.published[-50:]} == {None}
    before = history.store.fetch_rows("SELECT count(*) FROM entries")

    assert_results_equal(
        run_csv_command("replay", history.config, "--policy", "locked"), history.published
    )
    corrected = run_csv_command("replay", history.config, "--policy", "auto")[-50:]
    assert "model_activated" in run_csv_command.err and NO_DIFFERENCES not in run_csv_command.err
    residuals = [float(row["moisture"]) for row in corrected] - table.get_numbers("moisture")[-50:]
    assert np.sqrt(np.mean(residuals**2)) < 0.1
    assert history.store.fetch_rows("SELECT count(*) FROM entries") == before
    assert len(list((history.store.path.parent / "models").iterdir())) == 1


def test_model_option_replaces_one_products_model(
    create_history, line, run_csv_command, cli, tmp_path
):
    other = calibd.transfer_model(
        line.primary, make_secondary().scan_table(line.standards), method="sst"
    )
    calibd.save(other, path := tmp_path / "other.calib")
    history = create_history({"a": line.model, "b": line.model})
    history.send_input(Context("b"))
    history.truncate_journal()
    history.send_spectra(line.scans[:20])
    history.send_spectra(line.scans[20:25], product="a")

    assert "--product: a, b" in cli("replay", history.config, "--model", path).err
    replayed = run_csv_command("replay", history.config, "--model", path, "--product", "b")
    expected = other.predict(line.scans[:20])["moisture"]
    assert [float(row["moisture"]) for row in replayed] == pytest.approx(expected.tolist())
    assert "20 in their values" in run_csv_command.err


@pytest.mark.parametrize("options", [[], ["--policy", "locked"]])
def test_pulses_use_a_reference_that_retention_deleted(
    create_history, terahertz, run_csv_command, options
):
    history = create_history(terahertz.model)
    history.send_messages([terahertz.make_reference()])
    history.truncate_journal()
    history.send_messages([terahertz.make_sample(slab) for slab in terahertz.slabs[:4]])
    replayed = run_csv_command("replay", history.config, *options)
    assert_results_equal(replayed, history.published[1:])
    assert "failure" not in {row["status"] for row in replayed}


def test_file_replay_needs_no_store(line, run_csv_command, tmp_path):
    table, config = simulate_axis_shift(), tmp_path / "calibd.toml"
    config.write_text(f"[[instrument]]\nname = 'line1'\nmodel = '{line.path}'")
    replayed = run_csv_command("replay", config, write_spectra(table, tmp_path / "scans.csv"))
    assert tuple(row["id"] for row in replayed) == table.ids
    expected = line.model.predict(table.values[:150])["moisture"].tolist()
    assert [float(row["moisture"]) for row in replayed[:150]] == pytest.approx(expected)
    assert replayed[-1]["model"] != line.model.id and replayed[-1]["moisture"]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["calibd.toml", "scans.csv"]


def test_lab_column_of_a_file_reaches_the_monitor(line, run_csv_command, cli, tmp_path):
    table, config = simulate_axis_shift(150), tmp_path / "calibd.toml"
    table.columns["moisture"] = tuple(map(str, table.get_numbers("moisture") + 0.5))
    config.write_text(f"[[instrument]]\nname = 'line1'\nmodel = '{line.path}'")
    argv = ["replay", config, write_spectra(table, tmp_path / "scans.csv"), "--policy", "locked"]
    assert "lab" not in run_csv_command(*argv)[-1]["reason"]
    assert "lab" in run_csv_command(*argv, "--lab-column", "moisture")[-1]["reason"]
    for invalid_options in (["--lab-column", "fat"], ["--since", datetime.now(UTC).isoformat()]):
        assert cli(*argv, *invalid_options)[:2] == (2, "")


@pytest.mark.parametrize("argv", [["export"], ["replay"], ["replay", "--policy", "locked"]])
def test_memory_does_not_grow_with_the_history(create_history, line, cli, argv):
    history, peaks = create_history(line.model), []
    for repeats in (1, 0, 3):
        for _ in range(repeats):
            history.send_spectra(line.scans)
        tracemalloc.start()
        with pytest.MonkeyPatch.context() as patch, Path(os.devnull).open("w") as null_file:
            patch.setattr("sys.stdout", null_file)
            assert cli(argv[0], history.config, *argv[1:]).status == 0
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    # The first run loads modules. A result takes 400 bytes, and a scan twice that.
    assert peaks[2] - peaks[1] < 200 * 3 * len(line.scans)
