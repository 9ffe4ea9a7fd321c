import math

from calibd.report.tables import LabCell, MixedUnitCell, PercentCell, Table


def test_numbers_in_a_column_have_equal_decimals_and_are_right_aligned():
    rows = [
        ["sst", 0.1234, PercentCell(0.987), LabCell(10.448)],
        ["none", 12.0, math.nan, LabCell(9)],
    ]
    assert str(
        Table(["method", "bias", "ratio", "lab"], [*rows, ["ds", -1e-9, PercentCell(0), 0]])
    ) == (
        "method    bias  ratio     lab\n"
        "sst      0.123  98.7%  10.448\n"
        "none    12.000      -       9\n"
        "ds       0.000   0.0%       0"
    )


def test_small_and_large_magnitudes_keep_three_significant_digits():
    assert Table(["a", "b"], [[1.234e-7, 123456.7]]).format_rows() == [("1.23e-07", "123,457")]


def test_mixed_unit_cells_are_formatted_independently():
    rows = [
        [MixedUnitCell(0.04312)],
        [MixedUnitCell(1953.0)],
        [MixedUnitCell(0.0)],
        [MixedUnitCell(math.nan)],
    ]
    assert Table(["bias"], rows).format_rows() == [("0.0431",), ("1,953",), ("0",), ("-",)]
