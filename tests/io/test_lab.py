import numpy as np
import openpyxl
import pandas as pd
import pytest

from calibd.errors import InputError
from calibd.io.lab import join_lab
from calibd.io.readers import read_spectra
from calibd.spectra.axis import Axis
from calibd.spectra.table import Spectra

SPECTRA = Spectra(
    ("1", "2", "3"), Axis.from_values([1, 2]), np.ones((3, 2)), columns={"oil": ("9",) * 3}
)


@pytest.fixture
def join_oil(tmp_path):
    def write_and_join(text, **options):
        (tmp_path / "lab.csv").write_text(text, encoding="utf-8")
        return join_lab(SPECTRA, tmp_path / "lab.csv", **options).get_numbers("oil").tolist()

    return write_and_join


@pytest.mark.parametrize(
    "text",
    [
        "id,oil\n3,1250.5\n001,1.5\n9,7\n2,2\n",
        "Sample;OIL (%)\n1;1,5\n2;2\n3;1.250,5\n",
        'id,oil\n1,"1,5"\n2,2\n3,"1 250,5"\n',
        "oil\tid\n1.5\t1\n2\t2\n1,250.5\t3\n",
        "Lab report\nOperator:,Ann\nCount:,3\n\nid,oil\n,%\n1,1.5\n\n2,2\n3,1250.5\nTotal,1254\n",
        ",code,oil\n1,3,1250.5\n2,1,1.5\n3,2,2\n",
        '"code" "oil"\n"1" 3 1250.5\n"2" 1 1.5\n"3" 2 2\n',
        "id,oil\n1,1.5 %\n2,2 %\n3,1250.5 %\n",
        "id,oil,ash\n1,1,\n1,2,\n2,2,\n2,,4\n3,1250.5,\n",
        "sep=;\nid;oil;\n1 ; 1.5;\n2 ; 2;\n3 ; 1250.5;\n",
    ],
)
def test_lab_file_dialects_give_the_same_values(join_oil, text):
    assert join_oil(text) == [1.5, 2, 1250.5]


@pytest.mark.parametrize("cell", ["", "NA", "<0.1", "n.d.", "#DIV/0!", "-", "pending", "inf"])
def test_missing_value_is_nan_and_not_zero(join_oil, cell):
    np.testing.assert_equal(join_oil(f"id,oil\n1,{cell}\n2,4.5\n"), [np.nan, 4.5, np.nan])


def test_sample_absent_from_the_lab_file_is_logged(join_oil, caplog):
    np.testing.assert_equal(join_oil("id,oil\n1,4.5\n2,5.5\n3x,6.5\n"), [4.5, 5.5, np.nan])
    assert caplog.messages[0].endswith("lab.csv has no row for '3'")


def test_ambiguous_comma_requires_the_decimal_option(join_oil):
    text = "id\toil\n1\t1,250\n2\t2,500\n3\t3,750\n"
    with pytest.raises(InputError, match=r"'1,250'.*--decimal comma"):
        join_oil(text)
    assert join_oil(text, decimal=",") == [1.25, 2.5, 3.75]
    assert join_oil(text, decimal=".") == [1250, 2500, 3750]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,oil\na,1\nb,2\n", r"'a', 'b'.*none of the ids.*'1', '2', '3'"),
        ("id,oil\n1,1.5\n2,2,5\n3,4\n", "line 3: 3 cells under a header of 2"),
        ("id,oil\n1,1,5\n2,2,5\n3,4,5\n", "line 2: 3 cells under a header of 2"),
        ("id,oil\n1,1\n01,2\n", "'1' and '01' are ambiguous"),
    ],
)
def test_invalid_lab_file_is_rejected_with_the_cause(join_oil, text, message):
    with pytest.raises(InputError, match=message):
        join_oil(text)


def test_sheet_with_the_sample_ids_is_selected(tmp_path):
    workbook = openpyxl.Workbook()
    for row in (["method", "year"], ["Soxhlet", 2020]):
        workbook.active.append(row)
    results = workbook.create_sheet("results")
    for row in (["id", "oil"], [1, 1.125], [2, "<0.1"], [3, 3]):
        results.append(row)
    workbook.save(tmp_path / "lab.xlsx")
    oil = join_lab(SPECTRA, tmp_path / "lab.xlsx").get_numbers("oil")
    np.testing.assert_equal(oil, [1.125, np.nan, 3])


def test_ambiguous_comma_in_a_workbook_requires_the_decimal_option(tmp_path):
    workbook, path = openpyxl.Workbook(), tmp_path / "lab.xlsx"
    for row in (["id", "oil"], [1, 9.5], [2, "10,250"], [3, 3]):
        workbook.active.append(row)
    workbook.save(path)
    with pytest.raises(InputError, match=r"'10,250'.*--decimal comma"):
        join_lab(SPECTRA, path)
    assert join_lab(SPECTRA, path, decimal=",").get_numbers("oil").tolist() == [9.5, 10.25, 3]


def test_sugarcane_lab_values_match_pandas(data):
    lab = data / "sugarcane" / "References.csv"
    spectra = join_lab(read_spectra(data / "sugarcane" / "Nirscan_nano.CSV"), lab)
    frame = pd.read_csv(lab, sep=";", index_col=0, na_values=["NA "]).loc[
        list(map(int, spectra.ids))
    ]
    assert frame["TS"].isna().any()
    for name in ("TS", "CP", "ADF", "IVOMD"):
        np.testing.assert_allclose(spectra.get_numbers(name), frame[name])
