import numpy as np
import pytest

from calibd.errors import InputError
from calibd.spectra.axis import Axis
from calibd.spectra.pairing import IdIndex, pair_spectra
from calibd.spectra.table import Spectra


def make_spectra(ids, levels):
    return Spectra(tuple(ids), Axis.from_values([1, 2]), np.outer(levels, [1.0, 1.0]))


def test_standards_are_paired_by_id_with_replicates_averaged():
    primary = make_spectra(["007", "b", "C", "d"], [1, 2, 3, 4])
    pairs = pair_spectra(primary, make_spectra(["c", "7", "x", "c", "b"], [29, 10, 0, 31, 20]))
    assert pairs.primary.ids == pairs.secondary.ids == ("007", "b", "C")
    assert pairs.primary.values[:, 0].tolist() == [1, 2, 3]
    assert pairs.secondary.values[:, 0].tolist() == [10, 20, 30]
    assert pairs.unmatched == ("x",)


def test_exact_match_takes_precedence_over_normalization():
    pairs = pair_spectra(make_spectra(["007", "7"], [1, 2]), make_spectra(["7", "007"], [20, 10]))
    assert pairs.secondary.values[:, 0].tolist() == [10, 20]


@pytest.mark.parametrize(
    ("primary_ids", "secondary_ids"), [(["007", "07"], ["7", "x"]), (["7", "x"], ["007", "7"])]
)
def test_ambiguous_id_is_named_in_the_error(primary_ids, secondary_ids):
    with pytest.raises(InputError, match=r"ambiguous") as error:
        pair_spectra(make_spectra(primary_ids, [1, 2]), make_spectra(secondary_ids, [1, 2]))
    assert "'007'" in str(error.value)


def test_tables_without_common_ids_are_rejected():
    with pytest.raises(InputError, match=r"'x', 'y'.*shares no id.*'a', 'b'"):
        pair_spectra(make_spectra("ab", [1, 2]), make_spectra("xy", [1, 2]))


@pytest.mark.parametrize(
    ("query", "expected"),
    [("7.0", "007"), ("70", None), ("1.10", None), ("e\u0301", "é"), ("00", "0"), ("7\0\0", "007")],
)
def test_id_lookup_after_normalization(query, expected):
    assert IdIndex(["007", "1.1", "é", "0"]).find_id(query) == expected
