import numpy as np
import pandas as pd
import pytest

from calibd.io.readers import read_spectra
from tests.support.requirements import requires_dotthz


@pytest.mark.parametrize(
    "pattern",
    [
        "formats/*",
        "thz_pulses/silicon_3mm_sample.csv",
        pytest.param("thz_pulses/lactose.thz", marks=requires_dotthz),
    ],
)
def test_every_sample_file_converts_and_reads_back(cli, data, tmp_path, pattern):
    paths = list(data.glob(pattern))
    assert paths
    for path in paths:
        completed = cli("convert", path)
        assert (completed.status, completed.err) == (0, "")
        (tmp_path / "plain.csv").write_text(completed.out, encoding="utf-8")
        original, round_trip = read_spectra(path), read_spectra(tmp_path / "plain.csv")
        assert (round_trip.ids, round_trip.columns) == (original.ids, original.columns)
        assert (round_trip.unit, round_trip.axis.unit) == (original.unit, original.axis.unit)
        np.testing.assert_equal(round_trip.axis.values, original.axis.values)
        np.testing.assert_equal(round_trip.values, original.values)


def test_repeats_and_lab_values_make_one_table(cli, data, tmp_path):
    files = [data / "sugarcane" / f"Micronir1700rep{number}.CSV" for number in (1, 2)]
    cli("convert", *files, "--lab", data / "sugarcane" / "References.csv", "-o", tmp_path / "o.csv")
    frame = pd.read_csv(tmp_path / "o.csv", index_col="id")
    assert frame.shape == (120, 4 + 125)
    assert frame.loc[100, ["TS", "908.1"]].to_numpy().tolist() == [[4.76, 0.19322], [4.76, 0.19647]]


def test_units_are_converted_only_from_known_ones(cli, tmp_path):
    (tmp_path / "a.csv").write_text("id,10000,5000\n=1+1,10,1\n")
    arguments = ["convert", tmp_path / "a.csv", "--to-axis-unit", "nm", "--to-unit", "absorbance"]
    assert "give it with --axis-unit" in cli(*arguments).err
    completed = cli(*arguments, "--axis-unit", "cm-1", "--unit", "%T")
    assert completed.out == "id (axis: nm / values: absorbance),1000,2000\n'=1+1,1.0,2.0\n"


def test_an_input_is_never_overwritten(cli, tmp_path):
    (tmp_path / "a.csv").write_text("id;1000;1002\na;1;2\n")
    assert cli("convert", tmp_path / "a.csv", "-o", tmp_path / "a.csv").status == 2
    assert ";" in (tmp_path / "a.csv").read_text()


@pytest.fixture
def predict_variant(cli, data, tmp_path):
    """Moisture from a model fitted on bare nm headers, for corn saved another way."""
    corn = pd.read_csv(data / "corn" / "m5.csv", index_col=0)
    cli("fit", data / "corn" / "m5.csv", "--target", "moisture", "-o", tmp_path / "m.calib")

    def predict(change, *options):
        change(corn.iloc[:8, 4:].rename(columns=float)).to_csv(tmp_path / "scans.csv")
        completed = cli("predict", tmp_path / "m.calib", tmp_path / "scans.csv", *options)
        (tmp_path / "results.csv").write_text(completed.out)
        return pd.read_csv(tmp_path / "results.csv")["moisture"].to_numpy()

    return predict


def test_other_axes_and_units_give_the_prediction_of_the_clean_scan(predict_variant):
    clean = predict_variant(lambda scans: scans)
    assert np.isfinite(clean).all()
    for change, options in [
        (lambda scans: scans.iloc[:, ::-1], []),
        (lambda scans: scans.rename(columns=lambda nm: 1e7 / nm), []),
        (lambda scans: scans.rename(columns=lambda nm: f"{nm / 1000} µm"), []),
        (lambda scans: scans.T, []),
        (lambda scans: 10**-scans, ["--unit", "reflectance"]),
        (lambda scans: (100 * 10**-scans).rename_axis("%R"), []),
    ]:
        np.testing.assert_allclose(predict_variant(change, *options), clean, rtol=1e-7)


def test_reflectance_without_a_stated_unit_gets_no_value(predict_variant):
    assert np.isnan(predict_variant(lambda scans: 10**-scans)).all()
    assert np.isnan(predict_variant(lambda scans: 100 * 10**-scans)).all()
