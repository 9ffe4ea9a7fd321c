"""The demo as a user runs it: its own process, outside the checkout."""

import re
import subprocess
import sys


def run_demo(directory, *options):
    arguments = [sys.executable, "-m", "calibd", "demo", "--seconds", "1", *map(str, options)]
    completed = subprocess.run(arguments, cwd=directory, capture_output=True, encoding="utf-8")
    assert (completed.returncode, completed.stderr) == (0, "")
    assert not list(directory.iterdir())
    return completed.stdout


def check_nir_output(output):
    _, _, upset, shift, lamp = re.split(r"^\d\. ", output, flags=re.M)
    assert "drift_detected" in upset and "refit_started" not in upset
    assert "model_activated" in shift and "standards_needed" not in shift
    assert lamp.index("standards_needed") < lamp.index("model_activated")
    rows = re.findall(r"^(?:after|in the) \D+\d+ +(\d+)% +(\S+) +(\S+)$", output, flags=re.M)
    assert len(rows) == 5
    for value_percent, uncorrected, corrected in rows:
        assert int(value_percent) >= 90 and float(corrected) < float(uncorrected) / 3


def test_nir_demo_on_simulated_spectra(tmp_path):
    output = run_demo(tmp_path)
    assert "Status page: http://127.0.0.1:" in output
    check_nir_output(output)


def test_nir_demo_on_corn(tmp_path, data):
    check_nir_output(run_demo(tmp_path, "--data", data / "corn"))


def test_thz_demo(tmp_path):
    output = run_demo(tmp_path, "--thz")
    correct_count, wrong_count = re.search(r"(\d+) correct, (\d+) misclassified", output).groups()
    assert int(correct_count) >= 26 and int(wrong_count) == 0
    assert re.search(r"glucose +\S+ +unknown", output) and "drift_detected" in output


def test_directory_without_two_instruments_is_rejected(tmp_path, cli):
    completed = cli("demo", "--data", tmp_path)
    assert completed.status == 2 and "two CSV tables" in completed.err
