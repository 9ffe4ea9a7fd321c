"""T² and Q limits, on the calibrated instrument and after a transfer."""

import numpy as np
import pytest

from calibd.calibration.domain_transfer import transfer_paired
from calibd.calibration.limits import FALSE_ALARM_RATE, cross_validate_pca


def make_sampler(rng, noise_kind):
    """Return a function that draws five-component spectra with "white" or "smooth" noise."""
    components = rng.normal(size=(5, 100)) * 0.5 ** np.arange(5)[:, None]
    noise_root = np.eye(100)
    if noise_kind == "smooth":
        noise_root = rng.normal(size=(100, 100)) / np.arange(3, 103)[:, None]

    def draw_spectra(count):
        signal = 3 + rng.normal(size=(count, 5)) @ components
        return signal + 0.01 * rng.normal(size=(count, 100)) @ noise_root

    return draw_spectra


@pytest.mark.parametrize("noise_kind", ["white", "smooth"])
@pytest.mark.parametrize("sample_count", [40, 200])
def test_false_alarm_rate_is_near_nominal(noise_kind, sample_count):
    rng, rates = np.random.default_rng(0), []
    for _ in range(20):
        draw_spectra = make_sampler(rng, noise_kind)
        domain = cross_validate_pca(draw_spectra(sample_count)).build_domain()
        rates.append(np.mean(np.array(domain.compute_ratios(draw_spectra(1000))) > 1, axis=1))
    for rate in np.mean(rates, axis=0):
        assert FALSE_ALARM_RATE / 20 < rate < 1.5 * FALSE_ALARM_RATE


def test_replicates_do_not_tighten_the_limits():
    draw_spectra = make_sampler(np.random.default_rng(0), "smooth")
    triplicates = np.repeat(draw_spectra(30), 3, axis=0)
    domain = cross_validate_pca(triplicates, np.arange(90) // 3).build_domain()
    assert np.mean(domain.compute_ratios(draw_spectra(1000))[1] > 1) < 0.05


def test_instrument_specific_noise_stays_within_the_transferred_limits():
    rng = np.random.default_rng(0)
    draw_spectra, last_channel = make_sampler(rng, "white"), np.eye(100)[-1]

    def measure_spectra(spectra, gain):
        return gain * spectra + 0.5 * rng.normal(size=(len(spectra), 1)) * last_channel

    samples = draw_spectra(150)
    primary = measure_spectra(samples, 1)
    transferred = transfer_paired(primary, primary[:30], measure_spectra(samples[:30], 1.2))
    domain = transferred.build_domain(np.arange(150))
    t2, q = domain.compute_ratios(measure_spectra(draw_spectra(1000), 1.2))
    assert np.mean((t2 > 1) | (q > 1)) < 0.03


def test_paired_transfer_recovers_a_gain_and_an_offset():
    samples = make_sampler(np.random.default_rng(0), "white")(100)
    transferred = transfer_paired(samples, samples[:15], 1.1 * samples[:15] + 0.3)
    assert np.abs(transferred.expected_spectra - (1.1 * samples + 0.3)).max() < 0.01
