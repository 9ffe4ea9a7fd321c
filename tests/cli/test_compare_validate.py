import re
import sys

import pytest
from msgspec import structs

from calibd import compare, transfer_model, validate
from tests.support.csv_output import parse_csv
from tests.support.instruments import fit_primary_model, simulate_pair
from tests.support.transfer_fixture import write_spectra


@pytest.fixture
def compare_arguments(tmp_path):
    fit_primary_model().save(tmp_path / "m.calib")
    secondary = write_spectra(simulate_pair().standards, tmp_path / "secondary.csv")
    methods = ("--method", "offset", "--method", "sst")
    return "compare", tmp_path / "m.calib", "--secondary", secondary, *methods


def test_compare_prints_the_ranking_and_its_evaluation_scheme(cli, compare_arguments, tmp_path):
    completed = cli(
        *compare_arguments,
        "--primary",
        write_spectra(simulate_pair().calibration, tmp_path / "primary.csv"),
    )
    rows = [line.split()[:2] for line in completed.out.splitlines()[2:5]]
    assert (completed.status, rows[:2], rows[2][0]) == (0, [["1", "sst"], ["2", "offset"]], "none")
    assert "Leave-one-out on 12 standards" in completed.err


def test_compare_csv_matches_the_python_api(cli, compare_arguments):
    first = parse_csv(cli(*compare_arguments, "--csv").out)[0]
    (trial,) = compare(fit_primary_model(), simulate_pair().standards, methods=["sst"]).ranking
    assert (first["method"], first["target"]) == ("sst", "moisture")
    assert float(first["rmsep"]) == pytest.approx(trial.metrics[0].rmsep)
    assert float(first["correction_rate"]) == pytest.approx(trial.correction_rate)


def test_a_report_never_overwrites_an_input(cli, compare_arguments, tmp_path):
    before = (tmp_path / "secondary.csv").read_bytes()
    completed = cli(*compare_arguments, "--report", tmp_path / "secondary.csv")
    assert (completed.status, completed.out) == (2, "")
    assert (tmp_path / "secondary.csv").read_bytes() == before


def test_a_missing_extra_is_named_before_any_work(cli, compare_arguments, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    completed = cli(*compare_arguments, "--report", tmp_path / "r.html")
    assert (completed.status, completed.out) == (2, "")
    assert "calibd[report]" in completed.err


def test_validate_takes_lab_values_from_another_file_by_id(cli, tmp_path):
    model, unseen = (
        transfer_model(fit_primary_model(), simulate_pair().standards, method="sst"),
        simulate_pair().unseen,
    )
    model.save(tmp_path / "line.calib")
    scans = write_spectra(structs.replace(unseen, columns={}), tmp_path / "scans.csv")
    lines = [f"{i},{v}" for i, v in zip(unseen.ids, unseen.get_text("protein"), strict=True)]
    (tmp_path / "lab.csv").write_text("\n".join(["id,protein", *reversed(lines)]))

    assert cli("validate", tmp_path / "line.calib", scans).status == 2
    completed = cli(
        "validate", tmp_path / "line.calib", scans, "--lab", tmp_path / "lab.csv", "--csv"
    )
    (row,) = parse_csv(completed.out)
    assert float(row["sep"]) == pytest.approx(validate(model, unseen)["protein"].sep)


def test_report_header_lists_only_the_given_input_files(cli, tmp_path):
    model_path, report_path = tmp_path / "m.calib", tmp_path / "report.html"
    fit_primary_model().save(model_path)
    spectra_path = write_spectra(simulate_pair().calibration, tmp_path / "scans.csv")
    assert cli("validate", model_path, spectra_path, "--report", report_path).status == 0
    header = re.findall("<dt>(.*?)</dt><dd>(.*?)</dd>", report_path.read_text("utf-8"))
    assert header[:2] == [("Model", str(model_path)), ("Spectra", str(spectra_path))]
    assert header[2][0] == "Model id"
