import numpy as np
import pytest

from calibd.errors import InputError
from calibd.spectra.units import SIGNAL_UNITS, convert_signal, parse_signal_unit

# Intensity ratios of 0.1 and 0.5 in every unit. Kubelka–Munk is (1 - R)² / 2R.
VALUES_BY_UNIT = {
    "absorbance": [1, np.log10(2)],
    "transmittance": [0.1, 0.5],
    "reflectance": [0.1, 0.5],
    "percent_transmittance": [10, 50],
    "percent_reflectance": [10, 50],
    "kubelka_munk": [4.05, 0.25],
}


@pytest.mark.parametrize("source", SIGNAL_UNITS)
@pytest.mark.parametrize("target", SIGNAL_UNITS)
def test_conversion_between_every_pair_of_units(source, target):
    values = np.array(VALUES_BY_UNIT[source], dtype=float)
    np.testing.assert_allclose(
        convert_signal(values, source, target), VALUES_BY_UNIT[target], rtol=1e-12
    )


def test_non_positive_ratio_has_no_finite_absorbance():
    assert not np.isfinite(convert_signal(np.array([0, -0.1]), "transmittance", "absorbance")).any()


def test_values_with_unspecified_unit_are_unchanged():
    assert convert_signal(np.array([0.5]), "", "percent_reflectance") == 0.5


def test_unknown_unit_error_lists_the_valid_units():
    assert parse_signal_unit("%T") == "percent_transmittance"
    with pytest.raises(InputError, match="absorbance, transmittance"):
        parse_signal_unit("volts")
