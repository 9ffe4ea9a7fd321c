import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from calibd.io.csv_writer import write_csv, write_spectra_csv
from calibd.io.readers import read_spectra
from calibd.spectra.axis import Axis
from calibd.spectra.table import Spectra
from calibd.spectra.units import SIGNAL_UNITS


def test_formulas_are_escaped_and_numbers_are_not():
    stream = io.StringIO()
    rows = [["=1+1", -0.5, None], ["@x", np.float64(0.1), True], ["-5", np.nan, "<b>,"]]
    write_csv(stream, ["+a", "b", "c"], rows)
    assert stream.getvalue() == "'+a,b,c\n'=1+1,-0.5,\n'@x,0.1,true\n-5,,\"<b>,\"\n"


def write_and_read(spectra, directory):
    with (directory / "table.csv").open("w", encoding="utf-8", newline="") as stream:
        write_spectra_csv(stream, spectra)
    return read_spectra(directory / "table.csv")


IDS = st.text("ab07.,;\t\n\"'=+-@#<é ", min_size=1, max_size=8).filter(lambda s: s == s.strip())
VALUES = st.lists(st.floats(-1.9, 1.9), min_size=6, max_size=6)


@given(
    st.lists(st.tuples(IDS, VALUES), min_size=1, max_size=6), st.sampled_from(["", *SIGNAL_UNITS])
)
def test_spectra_csv_round_trips_exactly(tmp_path_factory, rows, unit):
    ids, values = zip(*rows, strict=True)
    axis = Axis.from_values(np.linspace(9000.1, 4000, 6), "cm-1")
    spectra = Spectra(ids, axis, np.array(values), unit, {"=oil": ("-1.5",) * len(ids)})
    restored = write_and_read(spectra, tmp_path_factory.getbasetemp())
    assert (restored.ids, restored.unit, restored.axis.unit) == (ids, unit, "cm-1")
    assert restored.columns == spectra.columns
    assert restored.axis.values.tolist() == axis.values.tolist()
    assert restored.values.tolist() == list(values)


@pytest.mark.parametrize("unit", ["", "nm", "um", "THz", "ps"])
def test_axis_unit_and_missing_values_round_trip(tmp_path, unit):
    axis = Axis.from_values([-2.5, -2.4, -2.3, 2.3, 2.4, 2.5], unit)
    values = np.array([[1, np.nan, 3, 4, 5, 6], [np.nan] * 6, [1, 2, 3, 4, 5, np.nan]])
    restored = write_and_read(Spectra(("1", "2", "3"), axis, values), tmp_path)
    assert (restored.axis.values.tolist(), restored.axis.unit) == (axis.values.tolist(), unit)
    np.testing.assert_equal(restored.values, values)
