"""The fast parser of numeric lines."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from calibd.io.delimited import parse_numeric_lines


@pytest.mark.parametrize(
    "cell",
    [
        *("[2]", "true", "null", '"2"', "", " ", "2,3", "2 3", "2#", "2\n3"),
        *("1e999", "nan", "inf", "1_0", "0x10", "1d3", "2j"),
    ],
)
def test_cell_that_is_not_a_finite_number_is_rejected(cell):
    assert parse_numeric_lines([f"1,{cell}"], 2) is None


@pytest.mark.parametrize("lines", [["1"], [""], ["\n"], ["1,2", ""], ["1,2", "3"]])
def test_line_of_the_wrong_width_is_rejected(lines):
    assert parse_numeric_lines(lines, 2) is None


@pytest.mark.parametrize(("line", "decimal"), [("1.250;2", ","), ("1,250;2", ".")])
def test_digit_grouping_is_left_to_the_caller(line, decimal):
    assert parse_numeric_lines([line], 2, ";", decimal) is None


def test_padding_signs_and_decimal_commas_are_accepted():
    assert parse_numeric_lines([" 1,2.5e-3\n"], 2).tolist() == [[1, 0.0025]]
    assert parse_numeric_lines(["+1;-,5", "2,5 ;3"], 2, ";", ",").tolist() == [[1, -0.5], [2.5, 3]]


@given(st.from_regex(r"-?[0-9]{1,20}\.[0-9]{1,25}(e-?[12]?[0-9]{1,2})?", fullmatch=True))
def test_numbers_are_correctly_rounded(text):
    values = parse_numeric_lines([text], 1)
    assert abs(float(text)) == float("inf") if values is None else values.item() == float(text)
