import numpy as np
import pytest

from calibd.errors import InputError
from calibd.spectra.axis import Axis
from calibd.spectra.resample import build_resampler

NM = np.arange(1100.0, 2500, 2)
FT_NIR = np.arange(10_000.0, 3900, -4)


def compute_spectrum(nm):
    return np.exp(-(((nm - 1450) / 40) ** 2)) + 0.6 * np.exp(-(((nm - 1940) / 30) ** 2)) + nm / 4e3


# The positions of a scan's axis, their unit, and the positions in nm.
SCANS = {
    "descending": (NM[::-1], "nm", NM[::-1]),
    "a channel longer": (np.r_[NM, 2500], "nm", np.r_[NM, 2500]),
    "another grid": (np.arange(1090, 2510, 3.1), "nm", np.arange(1090, 2510, 3.1)),
    "wavenumbers": (FT_NIR, "cm-1", 1e7 / FT_NIR),
    "micrometres": (NM / 1000, "um", NM),
}


@pytest.mark.parametrize("model_unit", ["nm", ""])
@pytest.mark.parametrize("has_unit", [True, False])
@pytest.mark.parametrize("scan", SCANS)
def test_resampled_scan_matches_the_analytic_spectrum(scan, has_unit, model_unit):
    positions, unit, nm = SCANS[scan]
    resample = build_resampler(
        Axis.from_values(positions, unit if has_unit else ""), Axis.from_values(NM, model_unit)
    )
    resampled = resample(compute_spectrum(nm)[None])[0]
    np.testing.assert_allclose(resampled, compute_spectrum(NM), atol=5e-5)


def test_model_axis_without_unit_is_inferred_as_wavenumbers():
    model, nm = np.arange(4100.0, 9000, 8), np.arange(1000.0, 2500)
    resample = build_resampler(Axis.from_values(nm, "nm"), Axis.from_values(model))
    resampled = resample(compute_spectrum(nm)[None])[0]
    np.testing.assert_allclose(resampled, compute_spectrum(1e7 / model), atol=1e-5)


@pytest.mark.parametrize("unit", ["nm", ""])
def test_short_axis_is_not_extrapolated(unit):
    with pytest.raises(InputError, match=r"699 channels \(1100–2496.*needs 1100–2498 nm"):
        build_resampler(Axis.from_values(NM[:-1], unit), Axis.from_values(NM, "nm"))


def test_mid_infrared_wavenumbers_without_unit_are_not_inferred_as_nm():
    with pytest.raises(InputError, match=r"2500–25000 nm.*taken for cm-1.*--axis-unit"):
        build_resampler(Axis.from_values(np.arange(400, 4001, 2)), Axis.from_values(NM, "nm"))


@pytest.mark.parametrize("unit", ["cm-1", ""])
def test_ambiguous_model_axis_unit_is_rejected(unit):
    with pytest.raises(InputError, match=r"nm or cm-1; fit the model again with --axis-unit"):
        build_resampler(Axis.from_values(np.arange(400, 12_000, 4), unit), Axis.from_values(NM))


def test_missing_band_is_not_interpolated():
    gapped = NM[(NM < 1900) | (NM > 2000)]
    with pytest.raises(InputError, match="none between 1898 and 2002 nm"):
        build_resampler(Axis.from_values(gapped, "nm"), Axis.from_values(NM, "nm"))
    reverse = build_resampler(Axis.from_values(gapped[::-1], "nm"), Axis.from_values(gapped, "nm"))
    resampled = reverse(compute_spectrum(gapped[::-1])[None])[0]
    np.testing.assert_allclose(resampled, compute_spectrum(gapped))


def test_dead_pixel_is_interpolated():
    nm = np.delete(NM, 300)
    resample = build_resampler(Axis.from_values(nm), Axis.from_values(NM))
    resampled = resample(compute_spectrum(nm)[None])[0]
    np.testing.assert_allclose(resampled, compute_spectrum(NM), atol=1e-5)


def test_interpolation_does_not_cross_a_join():
    source = np.arange(1095.3, 2505, 1.7)
    model = Axis(NM, "nm", (int(np.searchsorted(NM, 1800)),))
    stepped = compute_spectrum(source) + 0.5 * (source > 1799)
    resampled = build_resampler(Axis.from_values(source, "nm"), model)(stepped[None])[0]
    np.testing.assert_allclose(resampled, compute_spectrum(NM) + 0.5 * (NM > 1799), atol=1e-5)
