"""Conversion of pulses to a model's spectra."""

from copy import replace

import numpy as np
import pytest

from calibd.errors import InputError
from calibd.sim.thz import Material, ThzInstrument, draw_slabs, measure_slabs
from calibd.spectra.optics.recipes import apply_calibration_recipe, compute_pulse_spectra
from calibd.spectra.pulse import Measurement, Pulse, Quantity


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    return measure_slabs(ThzInstrument(), draw_slabs(rng, 12), rng)


@pytest.mark.parametrize("quantity", Quantity)
def test_spectrum_does_not_depend_on_the_batch(table, quantity):
    recipe = replace(table.recipe, quantity=quantity)
    batched, _ = compute_pulse_spectra(recipe, table.pulses)
    single = np.vstack([compute_pulse_spectra(recipe, [m])[0] for m in table.pulses])
    assert np.isfinite(batched).all()
    np.testing.assert_allclose(single, batched, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("thickness_mm", [0.05, 0.3, 0.8, 3.0])
def test_absorption_is_corrected_for_echoes(table, thickness_mm):
    rng, material = np.random.default_rng(1), Material(2.5, 4.0)
    instrument = ThzInstrument(noise=1e-6)
    recipe = replace(table.recipe, quantity=Quantity.ABSORPTION)
    sample = instrument.measure_pulse(rng, material, thickness_mm)
    measurement = Measurement(sample, instrument.measure_pulse(rng), thickness_mm)
    f, alpha = recipe.frequency_thz, compute_pulse_spectra(recipe, [measurement])[0][0]
    band = (f > 0.5) & (f < 2)
    expected = material.compute_absorption(f[band])
    np.testing.assert_allclose(alpha[band], expected, rtol=0.03, atol=0.2 / thickness_mm)


@pytest.mark.parametrize(
    ("corrupt", "reason"),
    [
        (np.zeros_like, "flat"),
        (lambda s: s + np.where(np.arange(s.size) == 5, np.nan, 0), "not finite"),
        (lambda s: s * 1e308, "not finite"),
        (lambda s: s.clip(max=s.max() / 3), "clipped"),
        (lambda s: np.random.default_rng(0).normal(size=s.size), "no peak"),
        (lambda s: np.roll(s, -int(s.argmax()) + 3), "cut off by the start"),
        (lambda s: np.roll(s, -int(s.argmax()) - 30), "cut off by the end"),
    ],
)
def test_invalid_pulse_gets_an_error_without_affecting_its_batch(table, corrupt, reason):
    valid = table.pulses[0]
    invalid = replace(valid, sample=Pulse(valid.sample.time_ps, corrupt(valid.sample.signal)))
    values, errors = compute_pulse_spectra(table.recipe, [valid, invalid])
    assert errors[0] == "" and reason in errors[1]
    np.testing.assert_allclose(values[0], table.values[0])
    assert np.isnan(values[1]).all()


@pytest.mark.parametrize("quantity", Quantity)
def test_shifted_time_origin_is_an_error_unless_only_absorbance_is_used(table, quantity):
    recipe, valid = replace(table.recipe, quantity=quantity), table.pulses[0]
    early = replace(valid, sample=Pulse(valid.sample.time_ps - 100, valid.sample.signal))
    values, errors = compute_pulse_spectra(recipe, [valid, early])
    if quantity == Quantity.ABSORBANCE:
        np.testing.assert_allclose(values[1], values[0], atol=1e-9)
    else:
        assert errors[0] == "" and "same zero" in errors[1]


@pytest.mark.parametrize("factor", [1e-12, 1e-6, 1e-3, 1e3, 1e12])
def test_times_in_the_wrong_unit_are_an_error(table, factor):
    valid = table.pulses[0]
    pair = [Pulse(p.time_ps * factor, p.signal) for p in (valid.sample, valid.reference)]
    values, errors = compute_pulse_spectra(table.recipe, [Measurement(*pair, valid.thickness_mm)])
    assert "THz" in errors[0] and np.isnan(values).all()


@pytest.mark.parametrize("thickness_mm", [None, 0.0, -1.0, np.nan, 1e6])
def test_missing_or_implausible_thickness_is_an_error(table, thickness_mm):
    measurement = replace(table.pulses[0], thickness_mm=thickness_mm)
    assert "thickness_mm" in compute_pulse_spectra(table.recipe, [measurement])[1][0]


def test_recipe_for_a_thickness_target_does_not_use_the_thickness(table):
    cells = tuple(str(m.thickness_mm) for m in table.pulses)
    labelled = replace(table, columns={"gauge": cells, "water": ("1.5",) * len(cells)})
    assert not apply_calibration_recipe(labelled, ["gauge"]).recipe.needs_thickness
    assert apply_calibration_recipe(labelled, ["water"]).recipe.quantity == Quantity.ABSORPTION


def test_resolution_and_band_are_configurable(table):
    cropped = apply_calibration_recipe(table, [], resolution_thz=0.04, band_thz=(0.5, 1.0))
    np.testing.assert_allclose(cropped.axis.values, np.linspace(0.5, 1, 26))
    with pytest.raises(InputError, match="widen the range"):
        apply_calibration_recipe(table, [], band_thz=(8, 9))
