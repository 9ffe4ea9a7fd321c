import numpy as np
import pytest

from calibd.errors import InputError
from calibd.io.cells import read_cells
from calibd.io.columns import parse_columns, read_numeric_columns
from calibd.spectra.numbers import parse_number


def test_header_is_found_below_titles(tmp_path):
    path = tmp_path / "index.csv"
    path.write_text('Pulses;of;May\n\nFile;Thickness mm;note\na.csv;0,5;"x;\ny"\nb.csv;NA\n')
    table = parse_columns(read_cells(path), "file")
    assert table.get_text("note") == ("x;\ny", "")
    assert table.line_numbers == [4, 6]
    thicknesses = list(map(parse_number, table.get_normalized("thickness_mm")))
    np.testing.assert_equal(thicknesses, [0.5, np.nan])


@pytest.mark.parametrize(
    "body", ["1\t2.5\n3\t-0.5\n4\t1\n", "1;2,5\n3;-,5\n4;1\n", "+1  2.5\n3 -.5\n4 1"]
)
# Without a trailing comment, the table is parsed as one matrix.
@pytest.mark.parametrize("footer", ["", "\nend\n"])
def test_numeric_columns_are_read_with_their_titles(tmp_path, body, footer):
    (tmp_path / "pulse.txt").write_text("time\n" + body + footer)
    titles, values = read_numeric_columns(tmp_path / "pulse.txt")
    assert (titles, values.tolist()) == (("time",), [[1, 2.5], [3, -0.5], [4, 1]])


def test_corrupt_line_in_numeric_columns_is_named(tmp_path):
    (tmp_path / "pulse.txt").write_text("1,2\n3,4\n5,x\n7,8\n9,1\n")
    with pytest.raises(InputError, match="line 3"):
        read_numeric_columns(tmp_path / "pulse.txt")
