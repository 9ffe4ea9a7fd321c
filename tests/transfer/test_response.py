"""The response map recovers known changes of an instrument."""

import numpy as np
import pytest

from calibd.sim import faults
from calibd.spectra.axis import Axis
from calibd.transfer.response import DEFAULT_COSINE_COUNT, ResponseMap, apply_response
from tests.support.instruments import make_random_spectra

AXIS = Axis.from_values(np.arange(300.0))
ROWS, INTERIOR = np.arange(6), slice(40, -40)
CHANGES = {
    "gain": (0, faults.scale_gain(0.9), -0.1),
    "shift": (1, faults.shift_axis(0.3), -0.3),
    "bandwidth": (2, faults.broaden_bands(1.0), 0.5),
    "nonlinearity": (3, lambda x: x + 0.2 * x**2, 0.2),
}


def simulate_scans(change):
    primary = make_random_spectra(20, 300)
    noise = 1e-4 * np.random.default_rng(0).normal(size=primary.shape)
    return primary, change(primary) + make_random_spectra(1, 300, seed=5) + noise


@pytest.mark.parametrize("name", CHANGES)
def test_change_is_recovered_despite_irregular_offset(name):
    index, change, expected = CHANGES[name]
    primary, secondary = simulate_scans(change)
    response = ResponseMap(AXIS, primary[ROWS], secondary[ROWS], DEFAULT_COSINE_COUNT)
    curves = response.fit_curves(ROWS)
    assert curves[index, INTERIOR] == pytest.approx(expected, rel=0.1)
    residual_sd = (secondary - apply_response(response.compute_terms(primary), curves))[
        :, INTERIOR
    ].std(axis=0)
    assert residual_sd.mean() < 0.1 * (secondary - primary)[:, INTERIOR].std(axis=0).mean()


def test_pure_offset_gives_zero_gain_and_shift():
    primary, secondary = simulate_scans(lambda x: x)
    response = ResponseMap(AXIS, primary, secondary, DEFAULT_COSINE_COUNT)
    assert np.abs(response.fit_curves(ROWS)[:2]).max() < 1e-3


def test_step_equals_linear_map_and_stays_within_detector():
    primary, secondary = simulate_scans(faults.shift_axis(0.3))
    response = ResponseMap(
        Axis(AXIS.values, joins=(100,)), primary, secondary, DEFAULT_COSINE_COUNT
    )
    curves = response.fit_curves(ROWS, linear=True)
    step = response.build_step(curves)
    assert step(primary) == pytest.approx(apply_response(response.compute_terms(primary), curves))
    assert not step((AXIS.values[None] >= 100) * 1.0)[0, :100].any()
