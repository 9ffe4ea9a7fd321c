"""Faults applied to Gaussian bands, against their closed forms."""

import numpy as np
import pytest

from calibd.sim import faults
from calibd.sim.instrument import SimulatedInstrument

CHANNELS = np.arange(201.0)


def make_band(center, width=6.0):
    return np.exp(-0.5 * ((CHANNELS - center) / width) ** 2)[None] / width


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        (faults.shift_axis(1.5), make_band(51.5) + make_band(151.5)),
        (faults.shift_axis(-0.4), make_band(49.6) + make_band(149.6)),
        (faults.broaden_bands(2.5), make_band(50, 6.5) + make_band(150, 6.5)),
        (faults.scale_gain(1.1), 1.1 * (make_band(50) + make_band(150))),
        (
            faults.add_baseline(1, 2, 3),
            make_band(50) + make_band(150) + np.polyval([3, 2, 1], CHANNELS / 100 - 1),
        ),
    ],
)
def test_fault_matches_its_closed_form(fault, expected):
    np.testing.assert_allclose(fault(make_band(50) + make_band(150)), expected, atol=1e-4)


def test_band_shift_moves_one_band_in_axis_units():
    fault = faults.shift_band(1000 + 2 * CHANNELS, 1100, 40, 1.0)
    shifted = fault(make_band(50, 3) + make_band(150, 3))[0]
    centers = [np.average(CHANNELS[half], weights=shifted[half]) for half in np.s_[:100, 100:]]
    assert centers == pytest.approx([50.5, 150], abs=0.03)


def test_instrument_applies_response_then_faults_then_noise():
    instrument = SimulatedInstrument([faults.add_baseline(1)], noise=0.01)
    instrument.faults.append(faults.scale_gain(2))
    scans = instrument.scan(np.zeros((100, 100)))
    assert (scans.mean(), scans.std()) == pytest.approx((2, 0.01), rel=0.03)


def test_axis_shifts_of_response_and_fault_add_up():
    x = np.arange(200.0)
    band = np.exp(-(((x - 80) / 9) ** 2))[None]
    instrument = SimulatedInstrument([faults.shift_axis(0.5)], noise=0)
    instrument.faults.append(faults.shift_axis(1.0))
    assert instrument.scan(band)[0] == pytest.approx(np.exp(-(((x - 81.5) / 9) ** 2)), abs=1e-4)


def test_band_shift_does_not_move_distant_bands():
    nm = np.arange(1100.0, 2500.0, 2)
    bands = np.exp(-(((nm - [[1450], [2200]]) / 20) ** 2))
    shifted = faults.shift_band(nm, 1450, 150, 1.0)(bands)
    assert shifted @ nm / shifted.sum(axis=1) == pytest.approx([1451, 2200], abs=0.02)
