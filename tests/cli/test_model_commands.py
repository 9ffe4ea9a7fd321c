import subprocess
import sys

import numpy as np
import pytest
from msgspec import structs
from numpy.testing import assert_allclose

import calibd
from tests.support.csv_output import parse_csv
from tests.support.transfer_fixture import (
    get_transfer_fixture,
    get_transferred_model,
    join_notes,
    replace_column,
    write_spectra,
)

FIXTURE = get_transfer_fixture()


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_spectra(FIXTURE.calibration, tmp_path / "primary.csv")
    FIXTURE.model.save("primary.calib")
    return tmp_path


def test_from_two_tables_to_predictions(cli, directory):
    fit = cli("fit", "primary.csv", "--target", "moisture", "--target", "protein", "-o", "a.calib")
    assert (fit.status, fit.out) == (0, "")
    assert "moisture: rmsecv" in fit.err
    ids = cli("standards", "a.calib", "-n", 10).out.splitlines()
    assert len(ids) == 10
    assert ids == list(FIXTURE.get_standards(10).ids)

    write_spectra(FIXTURE.get_standards(10), directory / "standards.csv")
    assert (
        cli(
            "transfer",
            "a.calib",
            "--secondary",
            "standards.csv",
            "--instrument",
            "line1",
            "-o",
            "b.calib",
        ).status
        == 0
    )
    scans = FIXTURE.secondary_test.take(range(5))
    write_spectra(scans, directory / "scans.csv")
    rows = parse_csv(cli("predict", "b.calib", "scans.csv", "scans.csv").out)
    assert [row["id"] for row in rows] == list(scans.ids) * 2
    expected = get_transferred_model().predict(scans)
    for field in ("moisture", "protein_low", "t2", "q"):
        assert_allclose([float(row[field]) for row in rows[:5]], expected[field], rtol=1e-6)
    assert rows[0]["model"] == calibd.load("b.calib").id
    assert "instrument:  line1" in cli("inspect", "b.calib").out


def test_predict_keeps_ids_as_text_and_continues_after_a_failure(cli, directory):
    scans = FIXTURE.test.take(np.argsort(FIXTURE.model.predict(FIXTURE.test).t2)[:3])
    scans.values[1, 4] = np.nan
    write_spectra(structs.replace(scans, ids=("=1+1", "007", "a,b")), directory / "scans.csv")
    rows = parse_csv(cli("predict", "primary.calib", "scans.csv").out)
    assert [row["id"] for row in rows] == ["'=1+1", "007", "a,b"]
    assert [(row["status_code"], bool(row["moisture"])) for row in rows] == [
        ("0", True),
        ("1", False),
        ("0", True),
    ]


def test_predict_suggests_a_transfer_when_all_scans_are_out_of_domain(cli, directory):
    write_spectra(FIXTURE.secondary_test.take(range(3)), directory / "scans.csv")
    assert "use `calibd transfer`" in cli("predict", "primary.calib", "scans.csv").err
    assert not cli("predict", "primary.calib", "primary.csv").err


def test_fit_takes_a_lab_file_and_its_options(cli, directory):
    samples = FIXTURE.calibration
    lines = [
        f"{name},{value}" for name, value in zip(samples.ids, samples.get_text("oil"), strict=True)
    ]
    (directory / "lab.csv").write_text("\n".join(["id,q", *reversed(lines)]))
    arguments = "fit primary.csv --lab lab.csv --target q -o a.calib --crop 1200:2400 --snv"
    arguments += " --savgol 7,2,1 --components 4"
    assert "--rename q=NEW_NAME" in cli(*arguments.split()).err
    assert cli(*arguments.split(), "--rename", "q=quality").status == 0
    model = calibd.load("a.calib")
    assert (model.targets, model.primary.components, model.window) == (("quality",), (4,), (9, 111))
    assert "SNV, then Savitzky–Golay (window 7, order 2, derivative 1)" in join_notes(model)
    assert_allclose(model.primary.calibration.values[:, 0], samples.get_numbers("oil"))


def test_a_text_target_makes_a_classifier(cli, directory):
    samples = FIXTURE.calibration
    moisture = samples.get_numbers("moisture")
    labelled = replace_column(
        samples, "kind", np.where(moisture > np.median(moisture), "wet", "dry")
    )
    write_spectra(labelled, directory / "kinds.csv")
    assert (
        cli("fit", "kinds.csv", "--target", "kind", "--features", "pca", "-o", "a.calib").status
        == 0
    )
    rows = [row["kind"] for row in parse_csv(cli("predict", "a.calib", "kinds.csv").out)]
    assert np.mean(np.array(rows) == labelled.get_text("kind")) > 0.8
    assert (
        "of its own"
        in cli("fit", "kinds.csv", "--target", "kind", "--target", "oil", "-o", "a.calib").err
    )


def test_inspect_describes_spectra(cli):
    out = cli("inspect", "primary.csv").out
    assert "120 channels (1100–2498 nm), ascending" in out
    assert "moisture: 80 numbers" in out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("fit primary.csv --target fat -o a.calib", "no column 'fat'"),
        ("fit primary.csv --target oil -o primary.csv", "exists and is not a model"),
        ("fit primary.csv --target oil -o nowhere/a.calib", "a.calib: No such file"),
        ("fit primary.csv --target oil --savgol 4 -o a.calib", "odd window"),
        ("fit primary.csv --target oil --crop 12 -o a.calib", "not like 1100:2400"),
        (
            "fit primary.csv --target oil --group day -o a.calib",
            "--group is for a target that holds text",
        ),
        ("fit primary.csv --target oil --target oil -o a.calib", "'oil' is named twice"),
        ("transfer primary.calib --secondary primary.csv --instrument a/b -o a.calib", "without /"),
        ("standards primary.calib -n 0", "1 to 80"),
        ("transfer primary.calib --secondary primary.csv --method pdf -o a.calib", "mean pds"),
        ("predict primary.csv primary.csv", "primary.csv: not a calibd model"),
        ("predict absent.calib primary.csv", "absent.calib: No such file"),
        ("predict primary.calib primary.csv short.csv", "short.csv: 119 channels"),
    ],
)
def test_user_error_exits_2_with_a_message(cli, directory, arguments, message):
    samples = FIXTURE.calibration
    write_spectra(
        structs.replace(
            samples, axis=samples.axis.slice_channels(0, 119), values=samples.values[:, :119]
        ),
        directory / "short.csv",
    )
    completed = cli(*arguments.split())
    assert (completed.status, completed.out) == (2, "")
    assert message in completed.err


@pytest.mark.parametrize(
    "arguments",
    [
        "predict primary.calib primary.csv",
        "inspect primary.calib",
        "fit primary.csv --target oil -o a.calib",
    ],
)
def test_scikit_learn_is_not_loaded(arguments):
    code = f"""
import sys
from calibd.cli.main import main
assert main({arguments.split()}) == 0
assert not {{"sklearn", "pandas", "matplotlib"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)
