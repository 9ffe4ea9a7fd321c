import numpy as np
import pytest

from calibd.errors import InputError
from calibd.spectra.axis import MAX_CHANNELS, Axis

# The same two wavelengths in every unit; c = 299,792,458 m/s.
POSITIONS_BY_UNIT = {
    "nm": [1000, 2500],
    "um": [1, 2.5],
    "cm-1": [10_000, 4000],
    "THz": [299.792458, 119.9169832],
}


@pytest.mark.parametrize("source", POSITIONS_BY_UNIT)
@pytest.mark.parametrize("target", POSITIONS_BY_UNIT)
def test_conversion_between_every_pair_of_units(source, target):
    axis = Axis.from_values(POSITIONS_BY_UNIT[source], source)
    np.testing.assert_allclose(axis.to_unit(target).values, POSITIONS_BY_UNIT[target], rtol=1e-12)
    assert axis.is_close(Axis.from_values(POSITIONS_BY_UNIT[target], target))


@pytest.mark.parametrize(
    ("alias", "unit"), [("µm", "um"), ("cm⁻¹", "cm-1"), ("1/CM", "cm-1"), (" NM ", "nm")]
)
def test_unit_aliases_are_normalized(alias, unit):
    assert Axis.from_values([1, 2], alias).unit == unit


@pytest.mark.parametrize(
    ("values", "unit", "message"),
    [
        ([1, 2, 2], "", "2 follows 2"),
        ([1, 3, 2], "", r"2 follows 3 \(channel 3\)"),
        ([1, np.nan], "", "finite"),
        ([1], "", "2 to"),
        (np.arange(MAX_CHANNELS + 1), "", "131,072"),
        ([1, 2], "furlong", "use nm"),
    ],
)
def test_invalid_axis_error_names_the_violation(values, unit, message):
    with pytest.raises(InputError, match=message):
        Axis.from_values(values, unit)


def test_time_axis_is_not_convertible_to_a_spectral_unit():
    assert not Axis.from_values([1, 2], "ps").is_close(Axis.from_values([1, 2], "THz"))
    with pytest.raises(InputError, match="ps cannot be converted"):
        Axis.from_values([1, 2], "ps").to_unit("nm")


def test_slice_keeps_and_reindexes_interior_joins():
    sliced = Axis(np.arange(10.0), "nm", (2, 6)).slice_channels(2, 9)
    assert sliced.get_segments() == [slice(0, 4), slice(4, 7)]
