"""Analysis of a single THz measurement at full resolution, over its usable band."""

import numpy as np
from msgspec import Struct

from calibd.arrays import Bools, Floats
from calibd.errors import InputError
from calibd.spectra.optics import transmission
from calibd.spectra.optics.checks import check_delay, check_thickness
from calibd.spectra.optics.phase_unwrap import USABLE_SNR
from calibd.spectra.optics.slab import LIGHT_MM_PER_PS, compute_optical_constants
from calibd.spectra.optics.transmission import TRAILING_TAPER, Transmission, compute_transmission
from calibd.spectra.pulse import MIN_POINTS, Measurement, Pulse

# A water line or a sample's line may dip into the noise over this width without ending the band.
_MAX_GAP_THZ = 0.1
# Below this fraction of the pulse's mean frequency, drift and diffraction dominate the sample.
_MIN_FREQUENCY_RATIO = 1 / 7
# Drift of the delay line can make the pulse behind a thin film precede its reference by this much.
_DELAY_TOLERANCE_PS = 0.1
# The apparent amplification that drift or focusing can explain.
_MAX_GAIN_NEPERS = 0.3
# The relative change of H allowed when the leading taper changes and, in a deep line, the trailing.
_MAX_LEADING_LEAKAGE, _MAX_TRAILING_LEAKAGE = 0.05, 0.25
# Leakage also distorts the wings of a deep line, up to this height above its core.
_WING_NEPERS = 1.0
# An echo is significant from this fraction of the main pulse.
_STRONG_ECHO_AMPLITUDE = 0.02
# An echo begins this many periods of the mean frequency before its peak.
_ECHO_ONSET_PERIODS = 1.5

# The thickness search covers a micrometer's relative plus absolute error.
_THICKNESS_RTOL, _THICKNESS_ATOL_MM = 0.04, 0.01
# The grid is refined twice. Its largest step moves the first echo by 0.1 ps.
_GRID_LEVELS, _MIN_GRID_POINTS, _MAX_GRID_STEP_MM = 3, 9, 0.015
# With fewer fringes in the band, they cannot be distinguished from the material's own spectrum.
_MIN_FRINGE_COUNT = 3
# A fitted thickness is accepted only if it reduces the ripple to this fraction.
_MAX_RIPPLE_RATIO = 0.6
# Above this SNR, systematic errors dominate, so a frequency gains no further weight.
_MAX_WEIGHTED_SNR = 100.0


class Optics(Struct, frozen=True, eq=False):
    """The result of `optics`.

    Attributes
    ----------
    frequency_thz : (frequencies,)
        The usable band, which omits the cores of opaque lines.
    n : (frequencies,)
        The refractive index; NaN without a thickness.
    absorption_per_cm : (frequencies,)
        The power absorption coefficient α; NaN without a thickness.
    absorbance : (frequencies,)
        −log₁₀ of the power transmittance, including the reflection losses.
    delay_ps : (frequencies,)
        The phase delay.
    snr : (frequencies,)
        The lower of the two spectra's amplitude signal-to-noise ratios.
    echo_thickness_mm : float or None
        The thickness that the echoes imply, if it fits them much better than the given one.
    """

    frequency_thz: Floats
    n: Floats
    absorption_per_cm: Floats
    absorbance: Floats
    delay_ps: Floats
    snr: Floats
    echo_thickness_mm: float | None

    @property
    def transmittance(self) -> Floats:
        """The transmitted fraction of the power."""
        return 10.0**-self.absorbance


def optics(measurement: Measurement, *, echoes: bool = True) -> Optics:
    """Compute the transmission and the optical constants of a flat, isotropic slab in air.

    Parameters
    ----------
    measurement : Measurement
    echoes : bool
        Whether to model the Fabry–Pérot echoes. Pass False for a wedged or rough sample, whose
        echoes miss the detector.

    Returns
    -------
    Optics
        At the frequencies where both spectra are at least four times their noise floors.

    Raises
    ------
    InputError
        If a pulse is flat, clipped, too noisy, truncated or still ringing at the end of its window,
        if the sample precedes its reference, or if the thickness is implausible.

    References
    ----------
    Duvillaret, Garet and Coutaz, IEEE J. Sel. Top. Quantum Electron. 2, 739 (1996).
    """
    sample, reference, d = measurement.sample, measurement.reference, measurement.thickness_mm
    if d is not None and (error := check_thickness(d)):
        raise InputError(error)
    h = compute_transmission(sample.time_ps, sample.signal[None], reference)
    if h.errors[0]:
        raise InputError(h.errors[0])
    if d is not None and echoes and (truncated := _truncate_before_echo(sample, h, d)):
        truncated_h = compute_transmission(truncated.time_ps, truncated.signal[None], reference)
        if not truncated_h.errors[0]:
            sample, h = truncated, truncated_h

    band = _select_band(sample, reference, h)
    f, delay_ps = h.frequency_thz[band], h.delay_ps[0, band]
    n = alpha = np.full(f.size, np.nan)
    echo_d = None
    if d is not None:
        if error := check_delay(float(np.median(delay_ps)), _DELAY_TOLERANCE_PS):
            raise InputError(error)
        fitted_d = _fit_thickness(h, band, d) if echoes else d
        (n,), (alpha,) = compute_optical_constants(h, np.array([fitted_d]), echoes=echoes)
        # The fitted thickness only times the echoes: n and α are reported for the given one.
        n, alpha = 1 + (n[band] - 1) * fitted_d / d, alpha[band] * fitted_d / d
        if np.median(alpha) * d / 20 < -_MAX_GAIN_NEPERS:
            raise InputError(
                f"the transmission exceeds that of a lossless slab of n = {np.median(n):.3g}; "
                "check the thickness, and that both pulses were measured at the same gain"
            )
        echo_d = None if fitted_d == d else fitted_d
    return Optics(f, n, alpha, h.absorbance[0, band], delay_ps, h.snr[0, band], echo_d)


def find_longest_band(frequency_thz: Floats, is_usable: Bools) -> Bools:
    """Keep the longest run of a (frequencies,) mask. Gaps up to 0.1 THz do not end a run."""
    usable = np.flatnonzero(is_usable)
    max_step = _MAX_GAP_THZ + 1.5 * (frequency_thz[1] - frequency_thz[0])
    runs = np.split(usable, np.flatnonzero(np.diff(frequency_thz[usable]) > max_step) + 1)
    band = np.zeros_like(is_usable)
    band[max(runs, key=len)] = True
    return band


def _select_band(sample: Pulse, reference: Pulse, h: Transmission) -> Bools:
    """Mask the frequencies at which neither noise, leakage nor a phase ambiguity corrupts `h`."""

    def estimate_leakage(tapers: tuple[float, float]) -> Floats:
        """The relative change of H under a window with these leading and trailing tapers."""
        other = compute_transmission(sample.time_ps, sample.signal[None], reference, None, tapers)
        log_ratio = other.log_amplitude - h.log_amplitude - 1j * (other.phase - h.phase)
        return np.abs(np.expm1(log_ratio[0]))

    f, snr, is_core = h.frequency_thz, h.snr[0], h.is_line_core[0]
    in_range = f >= _MIN_FREQUENCY_RATIO * _compute_mean_frequency(h)
    is_usable = (snr >= USABLE_SNR) & in_range
    if not is_usable.any():
        raise InputError(transmission.LOW_SNR_ERROR)
    leakage = estimate_leakage((transmission.LEADING_TAPER / 2, TRAILING_TAPER))
    is_usable &= leakage < _MAX_LEADING_LEAKAGE + 1 / snr
    if not is_usable.any():
        raise InputError("the pulse is cut off by the start of its time window; start earlier")
    band = find_longest_band(f, is_usable | is_core) & in_range & h.is_unambiguous[0]
    if is_core.any():
        leakage = estimate_leakage((transmission.LEADING_TAPER, 3 * TRAILING_TAPER))
        is_deep = h.log_amplitude[0] < h.log_amplitude[0, is_core].max() + _WING_NEPERS
        band &= (is_usable & (leakage < _MAX_TRAILING_LEAKAGE)) | ~(is_core | is_deep)
    if not band.any():
        raise InputError("the sample absorbs too strongly to unwrap its phase; use a thinner one")
    return band


def _compute_mean_frequency(h: Transmission) -> float:
    return float(np.average(h.frequency_thz, weights=h.reference_amplitude[0] ** 2))


def _truncate_before_echo(sample: Pulse, h: Transmission, thickness_mm: float) -> Pulse | None:
    """End the trace before a strong echo that the trailing taper would distort, if there is one."""
    weights = h.reference_amplitude[0] ** 2 * (h.snr[0] >= USABLE_SNR)
    vacuum_ps = thickness_mm / LIGHT_MM_PER_PS
    n = 1 + max(float(np.average(h.delay_ps[0], weights=weights)), 0) / vacuum_ps
    tail_ps, onset_ps = float(h.tail_ps[0]), _ECHO_ONSET_PERIODS / _compute_mean_frequency(h)
    order = np.ceil(((1 - TRAILING_TAPER) * tail_ps - onset_ps) / (2 * n * vacuum_ps))
    end_ps = order * 2 * n * vacuum_ps - onset_ps
    if order < 1 or end_ps > tail_ps or ((n - 1) / (n + 1)) ** (2 * order) < _STRONG_ECHO_AMPLITUDE:
        return None
    time_ps, signal = sample.time_ps, sample.signal
    kept = time_ps <= time_ps[np.abs(signal - signal.mean()).argmax()] + end_ps
    return Pulse(time_ps[kept], signal[kept]) if kept.sum() >= MIN_POINTS else None


def _fit_thickness(h: Transmission, band: Bools, thickness_mm: float) -> float:
    """Search near `thickness_mm` for the thickness that minimises the residual fringes in n and α.

    An error of 1% in a 3 mm plate moves its echo by half a period, and the echo model then doubles
    the fringes instead of removing them. `thickness_mm` is returned unless another is much better.
    """
    f, snr = h.frequency_thz, np.where(band, np.minimum(h.snr[0], _MAX_WEIGHTED_SNR), 0)
    round_trip_ps = 2 * (np.median(h.delay_ps[0, band]) + thickness_mm / LIGHT_MM_PER_PS)
    if np.ptp(f[band]) * round_trip_ps < _MIN_FRINGE_COUNT or round_trip_ps > h.tail_ps[0]:
        return thickness_mm
    # Half a fringe, in bins.
    lag = max(round(0.5 / round_trip_ps / (f[1] - f[0])), 1)
    weights = np.minimum(snr[: -2 * lag], snr[2 * lag :]) * band[lag:-lag]
    bins = np.flatnonzero(weights)
    h = h.truncate_band(int(np.flatnonzero(band)[-1]) + 1)

    def compute_ripple(d: float) -> float:
        """The weighted L1 norm of the second difference of the propagation exponent."""
        (n,), (alpha,) = compute_optical_constants(h, np.array([d]))
        z = d * (alpha / 20 + 2j * np.pi * h.frequency_thz * n / LIGHT_MM_PER_PS)
        return float(weights[bins] @ np.abs(z[bins] - 2 * z[bins + lag] + z[bins + 2 * lag]))

    best, radius = thickness_mm, _THICKNESS_RTOL * thickness_mm + _THICKNESS_ATOL_MM
    for _ in range(_GRID_LEVELS):
        point_count = max(int(2 * radius / _MAX_GRID_STEP_MM), _MIN_GRID_POINTS)
        grid = best + np.linspace(-radius, radius, point_count)
        best, radius = float(min(grid, key=compute_ripple)), float(grid[1] - grid[0])
    is_better = compute_ripple(best) < _MAX_RIPPLE_RATIO * compute_ripple(thickness_mm)
    return best if is_better else thickness_mm
