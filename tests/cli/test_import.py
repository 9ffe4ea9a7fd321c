from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import calibd
from calibd.calibration.preprocessing import PreprocessingConfig, SavitzkyGolay
from calibd.model.steps import apply_steps
from tests.support.transfer_fixture import (
    compute_rmsep,
    get_transfer_fixture,
    join_notes,
    write_spectra,
)

FIXTURE = get_transfer_fixture()
NM = FIXTURE.test.axis.values
WEIGHTS = FIXTURE.model.predictor.terms[0].weights[:, 0]
B0 = float(FIXTURE.model.predictor.intercept[0])
PAIRS = "".join(f"{position},{weight}\n" for position, weight in zip(NM, WEIGHTS, strict=True))


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_spectra(FIXTURE.calibration, tmp_path / "primary.csv")
    FIXTURE.model.save("primary.calib")
    return tmp_path


@pytest.fixture
def run_import(cli):
    def run(text, options=""):
        Path("b.csv").write_text(text, encoding="utf-8")
        source = [] if "--matrix" in options else ["b.csv"]
        completed = cli("import", *source, *options.split(), "-o", "a.calib")
        return calibd.load("a.calib") if completed.status == 0 else completed.err

    return run


def format_row(*cells):
    return ",".join(map(str, cells)) + "\n"


LAYOUTS = {
    "column": (f"nm,moisture\nintercept,{B0}\n{PAIRS}", ""),
    "title, B0 last": (f"Exported model\n\nnm,moisture\n{PAIRS}B0,{B0}\n", ""),
    "decimal commas": (f"nm,moisture\nbias,{B0}\n{PAIRS}".replace(",", ";").replace(".", ","), ""),
    "no header": (PAIRS, f"--target moisture --intercept={B0}"),
    "row": (format_row("target", "intercept", *NM) + format_row("moisture", B0, *WEIGHTS), ""),
    "bare": (
        "".join(map(format_row, WEIGHTS)),
        f"--target moisture --intercept={B0} --axis-from primary.csv",
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_coefficients_give_the_vendors_prediction(run_import, layout):
    model, scans = run_import(*LAYOUTS[layout]), FIXTURE.test
    assert_allclose(model.predict(scans)["moisture"], scans.values @ WEIGHTS + B0)
    assert "these are off" in join_notes(model)


def test_the_vendors_preprocessing_is_applied(run_import):
    model, scans = (
        run_import(LAYOUTS["column"][0], "--snv --savgol 7,2,1"),
        FIXTURE.test,
    )
    prepared = apply_steps(
        PreprocessingConfig("snv", SavitzkyGolay(7, 2, 1)).build_steps(scans.axis, scans.values),
        scans.values,
    )
    assert_allclose(model.predict(scans)["moisture"], prepared @ WEIGHTS + B0)


def test_calibration_set_enables_the_limits(run_import):
    model = run_import(LAYOUTS["column"][0], "--calibration primary.csv")
    assert model.interval.error[0] == pytest.approx(compute_rmsep(model, FIXTURE.test), rel=0.25)
    assert set(model.predict(FIXTURE.secondary_test).status) == {"out_of_spec"}


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (f"nm,moisture\n{PAIRS}", "", "no row labelled `intercept`"),
        (f"intercept,1\n{PAIRS}", "", "name each with --target"),
        (f"nm,a\nb0,1\n{PAIRS}", "--intercept 2", "has its own intercept"),
        (f"nm,a\nb0,1\nbias,2\n{PAIRS}", "", "each a constant term"),
        (f"nm,a\nb0,1\nslope,2\n{PAIRS}", "", "'slope' is neither"),
        (f"nm,a\nb0,1\n{PAIRS}2600,n/a\n", "", "'n/a' at 2600 is not a number"),
        (f"nm,a\nb0,1\n{PAIRS}", "--msc", "give --calibration"),
        (f"nm,a\nb0,1\n{PAIRS}", "--transpose", "no effect without --matrix"),
        ("1\n2\n3\n", "--target a --intercept 0", "--axis-from"),
        ("1,2\n3,4\n", "primary.calib --matrix b.csv", "the matrix is 2 × 2"),
    ],
    ids=range(10),
)
def test_import_errors_name_their_cause(run_import, text, options, message):
    assert message in run_import(text, options)


@pytest.mark.parametrize("layout", ["bare", "transposed", "labelled"])
def test_external_transfer_matrix_is_applied(run_import, layout):
    rng = np.random.default_rng(0)
    matrix = np.eye(120) + rng.normal(0, 1e-3, (120, 120))
    offset = rng.normal(0, 1e-3, 120) * (layout == "labelled")
    rows = {
        "bare": matrix,
        "transposed": matrix.T,
        "labelled": [("nm", *NM), *np.column_stack([NM, matrix]), ("offset", *offset)],
    }[layout]
    options = "primary.calib --matrix b.csv" + " --transpose" * (layout == "transposed")
    model, scans = (
        run_import("".join(format_row(*row) for row in rows), options),
        FIXTURE.test.values,
    )
    assert_allclose(model.predict(scans).values, FIXTURE.model.predictor(scans @ matrix + offset))
    assert "T² and Q" in join_notes(model)


def test_standards_give_a_matrix_its_limits(run_import, directory):
    write_spectra(FIXTURE.get_standards(10), directory / "standards.csv")
    offset = (FIXTURE.calibration.values - FIXTURE.secondary_calibration.values).mean(axis=0)
    rows = [("", *NM), *np.column_stack([NM, np.eye(120)]), ("offset", *offset)]
    model = run_import(
        "".join(format_row(*row) for row in rows),
        "primary.calib --matrix b.csv --secondary standards.csv",
    )
    prediction = model.predict(FIXTURE.secondary_test)
    assert (
        np.mean(
            np.abs(prediction["moisture"] - FIXTURE.test.get_numbers("moisture"))
            < prediction.half_width[:, 0]
        )
        > 0.9
    )
    assert model.predict(FIXTURE.secondary_test.values[0, ::-1]).status == ["out_of_spec"]
