"""Each spectral map against a peer, a closed form or a known distortion."""

import numpy as np
import pytest
from chemotools import adaptation

from calibd import Axis, read_spectra
from calibd.transfer import CCA, DS, MSC, PDS, SST, Shenk
from tests.support.instruments import make_random_spectra, simulate_pair


@pytest.fixture(scope="module", params=["simulated", "corn"])
def spectra(request):
    """Return secondary standards, primary standards and new secondary scans."""
    if request.param == "simulated":
        calibration, population, _, unseen = simulate_pair()
        return population.values[:20], calibration.values[:20], unseen.values
    corn = request.getfixturevalue("data") / "corn"
    secondary, primary = (read_spectra(corn / f"{n}.csv").values[:, ::3] for n in ("mp5", "m5"))
    return secondary[:20], primary[:20], secondary[20:]


@pytest.mark.parametrize(
    ("method", "peer"),
    [
        (DS(n_components=20), adaptation.DirectStandardization()),
        (SST(2), adaptation.SpectralSpaceTransform(2)),
        (SST(9), adaptation.SpectralSpaceTransform(9)),
        (PDS(3, 3), adaptation.PiecewiseDirectStandardization(3, 3, scale=False)),
        (PDS(25, 2, scale=True), adaptation.PiecewiseDirectStandardization()),
    ],
    ids=str,
)
def test_agrees_with_chemotools(method, peer, spectra):
    secondary, primary, new_scans = spectra
    expected = peer.fit(secondary, X_source=primary).transform(new_scans)
    np.testing.assert_allclose(
        method.fit(secondary, primary).transform(new_scans), expected, atol=1e-7
    )


def test_msc_removes_gain_and_offset_without_paired_rows(spectra):
    secondary, primary, new_scans = spectra
    gain, offset = np.polyfit(primary.mean(axis=0), new_scans.T, 1)[:, :, None]
    expected = (new_scans - offset) / gain
    np.testing.assert_allclose(
        MSC().fit(secondary[:3], primary).transform(new_scans), expected, atol=1e-9
    )


def test_ds_is_truncated_when_full_rank_overfits():
    calibration, population, _, _ = simulate_pair()
    secondary, primary = population.values[:, ::3], calibration.values[:, ::3]
    tuned = DS().fit(secondary[:36], primary[:36])
    full_rank = DS(n_components=34).fit(secondary[:36], primary[:36])
    errors = [np.std(m.transform(secondary[36:]) - primary[36:]) for m in (tuned, full_rank)]
    assert errors[0] < errors[1] / 2


def test_pds_tunes_window_to_cover_shift():
    source = make_random_spectra(40, 206)
    secondary, primary = source[:, 6:], source[:, :200]
    method = PDS().fit(secondary[:30], primary[:30])
    assert method.half_window_ >= 4
    assert np.std((method.transform(secondary[30:]) - primary[30:])[:, 6:]) < 0.1 * primary.std()


@pytest.mark.parametrize("method", [PDS(4, 2), Shenk(5)], ids=str)
def test_no_window_crosses_detector_join(method):
    source, axis = make_random_spectra(20, 202), Axis(np.arange(200.0), "nm", joins=(120,))
    method.fit(source[:, 2:], source[:, :200], secondary_axis=axis, primary_axis=axis)
    step = np.where(np.arange(200) >= 120, 0.0, 5.0)
    change = method.transform(source[:, 2:] + step) - method.transform(source[:, 2:])
    np.testing.assert_allclose(change[:, 120:], 0, atol=1e-12)


def test_shenk_recovers_linearly_growing_shift():
    primary, channels = make_random_spectra(30), np.arange(200.0)
    shift = 0.5 + 1.5 * channels / 200
    secondary = np.array([1.1 * np.interp(channels - shift, channels, x) + 0.3 for x in primary])
    method = Shenk().fit(secondary, primary)
    np.testing.assert_allclose(method.shift_[5:-5], shift[5:-5], atol=0.1)
    assert np.std((method.transform(secondary) - primary)[:, 5:-5]) < 0.03 * primary.std()


@pytest.mark.parametrize("method", [CCA(), DS(center=True)], ids=str)
def test_unrelated_axes_are_mapped_exactly_for_linear_mixtures(method):
    rng = np.random.default_rng(1)
    concentrations = rng.normal(size=(30, 4))
    secondary, primary = (
        concentrations @ rng.normal(size=(4, 50)) + 2,
        concentrations @ rng.normal(size=(4, 80)),
    )
    mapped = method.fit(secondary[:12], primary[:12]).transform(secondary[12:])
    np.testing.assert_allclose(mapped, primary[12:], atol=1e-8)


def test_cca_drops_uncorrelated_components():
    rng = np.random.default_rng(2)
    shared, secondary_only, primary_only = rng.normal(size=(3, 300, 1))
    secondary, primary = np.hstack([shared, secondary_only]), np.hstack([2 * shared, primary_only])
    method = CCA(n_components=2, min_correlation=0.5).fit(secondary, primary)
    np.testing.assert_allclose(np.diff(method.transform([[1, 0], [1, 9]]), axis=0), 0, atol=1e-9)
    np.testing.assert_allclose(method.transform(secondary)[:, 0], primary[:, 0], atol=1e-9)
