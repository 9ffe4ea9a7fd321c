"""n and α of slabs with known optical constants."""

from copy import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.thz_optics import (
    compute_silicon_index_range,
    compute_synthetic_errors,
    find_lactose_lines,
)
from calibd.errors import InputError
from calibd.sim.thz import MATERIALS, Material, ThzInstrument
from calibd.spectra.optics import Measurement, optics
from calibd.spectra.pulse import Pulse
from tests.support.requirements import requires_dotthz

LOW_NOISE = ThzInstrument(noise=1e-6)
PLASTIC = Material(1.6, 5.0)
C_MM_PER_PS = 0.299792458


def measure_slab(material, thickness_mm, instrument=LOW_NOISE, reference_instrument=None):
    rng = np.random.default_rng(0)
    sample = instrument.measure_pulse(rng, material, thickness_mm)
    reference = (reference_instrument or instrument).measure_pulse(rng)
    return Measurement(sample, reference, thickness_mm)


def assert_constants_close(result, material, n_rtol=0.005, alpha_atol=0.5):
    band = (result.frequency_thz > 0.3) & (result.frequency_thz < 2.2)
    f = result.frequency_thz[band]
    assert f[0] < 0.45 and f[-1] > 2
    np.testing.assert_allclose(result.n[band], material.compute_index(f).real, rtol=n_rtol)
    np.testing.assert_allclose(
        result.absorption_per_cm[band], material.compute_absorption(f), rtol=0.03, atol=alpha_atol
    )


def test_published_synthetic_sample_is_recovered_at_every_frequency(data):
    n, alpha = compute_synthetic_errors(data / "thz_pulses")
    assert n < 0.005 and alpha < 0.03
    assert min(compute_synthetic_errors(data / "thz_pulses", echoes=False)) > 0.005


def test_silicon_index_is_recovered_from_traces_with_different_start_times(data):
    n_range = compute_silicon_index_range(data / "thz_pulses")
    assert n_range == pytest.approx((3.46, 3.46), abs=0.003)


@requires_dotthz
def test_lactose_lines_are_at_the_literature_frequencies(data):
    assert find_lactose_lines(data / "thz_pulses") == pytest.approx((0.53, 1.37), abs=0.01)


def test_index_is_recovered_from_a_time_domain_echo_train():
    n, thickness_mm, t = 3.0, 0.2, np.arange(0, 60, 0.05)
    rho, vacuum_ps = ((n - 1) / (n + 1)) ** 2, thickness_mm / C_MM_PER_PS

    def make_trace(delay):
        return (t - 10 - delay) * np.exp(-(((t - 10 - delay) / 0.25) ** 2))

    echo_train = sum(
        (1 - rho) * rho**m * make_trace((n - 1 + 2 * n * m) * vacuum_ps) for m in range(20)
    )
    result = optics(Measurement(Pulse(t, echo_train), Pulse(t, make_trace(0)), thickness_mm))
    assert_constants_close(result, Material(n), n_rtol=1e-4, alpha_atol=0.05)


@given(n=st.floats(1.2, 4), log_thickness=st.floats(np.log(0.02), np.log(3)))
def test_constants_are_recovered_from_films_to_plates(n, log_thickness):
    material, thickness_mm = Material(n, 2.0), float(np.exp(log_thickness))
    result = optics(measure_slab(material, thickness_mm, replace(LOW_NOISE, points=1400)))
    # Up to 1.5% of the amplitude, where a late echo meets the window's trailing taper.
    assert_constants_close(result, material, alpha_atol=min(0.3 / thickness_mm, 1.5))


def test_narrow_lines_keep_their_peak_absorption():
    result = optics(measure_slab(MATERIALS["lactose"], 0.5, replace(LOW_NOISE, points=3000)))
    assert_constants_close(result, MATERIALS["lactose"])


@pytest.mark.parametrize(
    "time_axis",
    [
        {"start_ps": 25.0},
        {"start_ps": 25.013},
        {"start_ps": 20.0, "points": 700},
        {"start_ps": 25.0, "step_ps": 0.033, "points": 1500},
    ],
)
def test_thick_plate_on_another_time_axis_is_unwrapped_correctly(time_axis):
    silicon = Material(3.42)
    result = optics(measure_slab(silicon, 3.0, replace(LOW_NOISE, **time_axis), LOW_NOISE))
    assert_constants_close(result, silicon, n_rtol=1e-4, alpha_atol=0.05)


@pytest.mark.parametrize("peak_ps", [0.2, 0.6, 1, 1.5, 2, 3, 35, 40, 44, 46, 47, 48, 49, 50.5])
@pytest.mark.parametrize("material", [PLASTIC, Material(3.4)])
def test_pulse_near_a_window_edge_is_accurate_or_rejected(peak_ps, material):
    try:
        result = optics(measure_slab(material, 0.4, replace(LOW_NOISE, peak_ps=peak_ps)))
    except InputError as error:
        assert not 2 <= peak_ps <= 35
        assert "time window" in str(error) or "delay range" in str(error)
    else:
        assert_constants_close(result, material, alpha_atol=1.0)


def test_ringing_at_the_end_of_the_window_is_rejected():
    with pytest.raises(InputError, match="still ringing"):
        optics(measure_slab(MATERIALS["lactose"], 1.0, replace(LOW_NOISE, peak_ps=40)))


def test_band_ends_where_the_sample_reaches_the_noise_floor():
    noisy = ThzInstrument(noise=1e-3)
    transparent, absorbing = (
        optics(measure_slab(Material(1.6, loss), 2.0, noisy)) for loss in (0.1, 30)
    )
    assert 1 < absorbing.frequency_thz[-1] < 1.5 < 2.5 < transparent.frequency_thz[-1]
    np.testing.assert_allclose(absorbing.n, 1.6, rtol=0.01)


def test_result_is_invariant_to_gain_and_offset():
    measurement = measure_slab(PLASTIC, 1.0)
    sample, reference = (
        Pulse(p.time_ps, 1e-9 * (p.signal + 3)) for p in (measurement.sample, measurement.reference)
    )
    scaled = optics(Measurement(sample, reference, 1.0))
    np.testing.assert_allclose(scaled.n, optics(measurement).n, rtol=1e-6)


def test_swapped_pulses_are_rejected():
    measurement = measure_slab(PLASTIC, 1.0)
    with pytest.raises(InputError, match="swapped"):
        optics(Measurement(measurement.reference, measurement.sample, 1.0))


@pytest.mark.parametrize(
    ("thickness_mm", "lines"),
    [
        (2.4, ((0.63, 0.19, 130.0),)),
        (3.0, ((1.06, 0.08, 135.0),)),
        (4.0, ((0.62, 0.06, 35.0), (1.9, 0.08, 125.0))),
        (6.5, ((0.48, 0.21, 17.0),)),
    ],
)
@pytest.mark.parametrize("noise", [1e-6, 1e-4])
def test_phase_is_unwrapped_across_an_opaque_line(thickness_mm, lines, noise):
    material = Material(1.55, 0.4, lines)
    result = optics(measure_slab(material, thickness_mm, ThzInstrument(points=1600, noise=noise)))
    f = result.frequency_thz
    n_per_wrap = C_MM_PER_PS / (f * thickness_mm)
    assert f[0] < 0.45 and f[-1] > 2.5
    assert np.abs((result.n - material.compute_index(f).real) / n_per_wrap).max() < 0.15


def test_deep_line_is_reported_only_if_resolved():
    material = Material(1.5, 0.3, ((1.0, 0.1, 80.0),))
    deep, opaque = (optics(measure_slab(material, d, ThzInstrument(points=2000))) for d in (0.8, 4))
    assert deep.absorption_per_cm.max() == pytest.approx(80, rel=0.03)
    assert np.abs(opaque.frequency_thz - 1).min() > 0.03 and opaque.frequency_thz[-1] > 2


@pytest.mark.parametrize(("n", "thickness_mm"), [(3.85, 0.04), (3.98, 0.107), (3.99, 0.028)])
def test_high_index_film_is_accurate_down_to_the_lowest_frequency(n, thickness_mm):
    result = optics(measure_slab(Material(n, 1.0), thickness_mm, replace(LOW_NOISE, width_ps=0.48)))
    assert result.frequency_thz[0] < 0.13
    np.testing.assert_allclose(result.n[result.frequency_thz < 2], n, rtol=0.005)


@pytest.mark.parametrize(("true_mm", "given_mm"), [(0.5, 0.52), (2.0, 1.97), (2.6, 2.65)])
def test_small_thickness_error_leaves_no_fringes(true_mm, given_mm):
    material = Material(1.6, 0.5)
    measurement = measure_slab(material, true_mm, ThzInstrument(points=1600, noise=1e-5))
    result = optics(replace(measurement, thickness_mm=given_mm))
    assert optics(measurement).echo_thickness_mm is None
    assert result.echo_thickness_mm == pytest.approx(true_mm, abs=0.002)
    scaled = Material(1 + 0.6 * true_mm / given_mm, 0.5 * true_mm / given_mm)
    assert_constants_close(result, scaled, n_rtol=2e-4, alpha_atol=0.05)


def test_thickness_that_implies_amplification_is_rejected():
    with pytest.raises(InputError, match="check the thickness"):
        optics(replace(measure_slab(Material(3.42), 3.0), thickness_mm=0.3))
