"""`calibd thz`."""

import io

import numpy as np
import pandas as pd
import pytest

from calibd.sim.thz import ThzInstrument, draw_slabs, measure_slabs, write_index
from tests.support.requirements import requires_dotthz


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    rng = np.random.default_rng(0)
    table = measure_slabs(ThzInstrument(points=2048), draw_slabs(rng, 8), rng)
    return write_index(tmp_path_factory.mktemp("pulses"), table).parent


def parse_output(completed):
    assert completed.status == 0, completed.err
    return pd.read_csv(io.StringIO(completed.out))


def test_optics_prints_n_and_alpha_and_draws_them(cli, directory, tmp_path):
    thickness = pd.read_csv(directory / "index.csv").thickness_mm[2]
    arguments = (
        directory / "PS-3.csv",
        "--reference",
        directory / "reference.csv",
        "--thickness-mm",
        thickness,
    )
    table = parse_output(cli("thz", "optics", *arguments, "--report", tmp_path / "o.html"))
    assert list(table) == ["frequency_thz", "n", "absorption_per_cm"]
    assert table.n.median() == pytest.approx(1.59, abs=0.02)
    assert (tmp_path / "o.html").read_text(encoding="utf-8").count("<img") == 2


def test_transmission_needs_no_thickness(cli, directory):
    arguments = (
        "thz",
        "optics",
        directory / "HDPE-1.csv",
        "--reference",
        directory / "reference.csv",
    )
    assert parse_output(cli(*arguments, "--transmission")).transmittance.median() == pytest.approx(
        0.87, abs=0.07
    )
    completed = cli(*arguments)
    assert (completed.status, completed.out) == (2, "") and "--thickness-mm" in completed.err


def test_a_missing_reference_names_the_option(cli, directory):
    completed = cli("thz", "optics", directory / "PS-3.csv", "--thickness-mm", 1)
    assert completed.status == 2 and "--reference" in completed.err


@requires_dotthz
def test_a_dotthz_file_needs_no_options(cli, data):
    completed = cli("thz", "optics", data / "thz_pulses" / "pvdf_520um.thz")
    assert parse_output(completed).n.median() == pytest.approx(1.55, abs=0.05)
    assert "first of 2" in completed.err


def test_features_find_the_lines_of_lactose(cli, directory, tmp_path):
    table = parse_output(
        cli("thz", "features", directory / "index.csv", "--report", tmp_path / "f.html")
    )
    assert list(table) == ["id", "center", "width", "weight"]
    peaks = table[(table.id == "lactose-4") & (table.width < 0.1) & (table.weight > 8)]
    assert all(np.abs(peaks.center - line).min() < 0.015 for line in (0.53, 1.37))
    assert "lactose-4" in (tmp_path / "f.html").read_text(encoding="utf-8")


def test_similarity_pairs_the_two_lactose_samples(cli, directory):
    similarities = parse_output(
        cli("thz", "features", directory / "index.csv", "--similarity")
    ).set_index("id")
    assert similarities.loc["lactose-4"].drop("lactose-4").idxmax() == "lactose-8"


def test_optics_rejects_an_index_with_advice(cli, tmp_path):
    (tmp_path / "index.csv").write_text("file,reference,thickness_mm\na.csv,b.csv,1\n")
    completed = cli("thz", "optics", tmp_path / "index.csv")
    assert completed.status == 2 and "an index of pulses" in completed.err
