"""The complex transmission of a sample, from its pulse and a reference pulse."""

from copy import replace

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from calibd.arrays import Bools, Floats, Ints
from calibd.errors import InputError
from calibd.spectra.axis import MAX_CHANNELS
from calibd.spectra.optics import phase_unwrap
from calibd.spectra.optics.checks import check_ringing, check_traces, check_window_margins
from calibd.spectra.optics.phase_unwrap import USABLE_SNR, find_line_cores, unwrap_phase
from calibd.spectra.pulse import Pulse

type Complexes = NDArray[np.complex128]

# The tapered fractions of the time window before and after the peak.
LEADING_TAPER, TRAILING_TAPER = 0.5, 0.2
LOW_SNR_ERROR = "the pulse's spectrum is lost in the noise"
# A window that ends sooner after the peak, in periods of the mean frequency, is tested for ringing.
_SHORT_TAIL_PERIODS = 30.0
# Files round their times, so a deviation up to this fraction of a step counts as uniform sampling.
_TIME_TOLERANCE_STEPS = 0.03
_SPLINE_DEGREE = 7
# The ridge penalty on the slope of a local fit that rests on one or two bins. It is small compared
# with 1/6, the variance of the triangular kernel.
_SLOPE_RIDGE = 0.01


class Transmission(Struct, frozen=True, eq=False):
    """The ratio H = exp(log_amplitude − i·phase) of sample to reference, for a batch of samples.

    Attributes
    ----------
    frequency_thz : (frequencies,)
    log_amplitude : (samples, frequencies)
        In nepers.
    phase : (samples, frequencies)
        In radians, unwrapped, and positive for a delay.
    is_line_core : (samples, frequencies)
        The bottoms of absorption lines that are deep enough to hide a 2π wrap of the phase.
    is_unambiguous : (samples, frequencies)
        Where the number of 2π wraps is certain despite those lines.
    snr : (samples, frequencies)
        The lower of the two spectra's amplitude signal-to-noise ratios.
    reference_amplitude : (samples, frequencies)
        As a fraction of its maximum.
    tail_ps : (samples,)
        The time from the peak to the end of the window.
    resolution_thz : float
        The half-width of the triangular kernel with which H was smoothed, or 0.
    errors : list of str
        For each sample, why its row is invalid, or "".
    """

    frequency_thz: Floats
    log_amplitude: Floats
    phase: Floats
    is_line_core: Bools
    is_unambiguous: Bools
    snr: Floats
    reference_amplitude: Floats
    tail_ps: Floats
    resolution_thz: float
    errors: list[str]

    @property
    def absorbance(self) -> Floats:
        """−log₁₀ of the power transmittance."""
        return -2 / np.log(10) * self.log_amplitude

    @property
    def delay_ps(self) -> Floats:
        """The phase delay."""
        return self.phase / (2 * np.pi * self.frequency_thz)

    def truncate_band(self, count: int) -> Transmission:
        """Keep the first `count` frequencies."""
        # The fields before `tail_ps` are those with a frequency dimension.
        names = self.__struct_fields__[: self.__struct_fields__.index("tail_ps")]
        return replace(self, **{name: getattr(self, name)[..., :count] for name in names})

    def compute_echo_weights(self, delay_ps: Floats) -> Floats:
        """Compute the fraction of an echo's amplitude that the window and the smoothing leave in H.

        `delay_ps` is (samples, echoes), and is measured from the main peak.
        """
        tail_ps = self.tail_ps[:, None]
        window = _compute_taper((tail_ps - delay_ps) / (TRAILING_TAPER * tail_ps))
        return window * np.sinc(self.resolution_thz * delay_ps) ** 2


class _WindowedSpectra:
    """The Fourier transforms of pulses and their reference, validated, aligned and windowed.

    The parameters are those of `compute_transmission`.

    Attributes
    ----------
    frequency_thz : (bins,)
    sample : (samples, bins)
    reference : (windows, bins)
        Samples with the same lag have the same window, so the reference is transformed once for
        all of them.
    window_index : (samples,)
        The row of `reference` for each sample.
    sample_noise, reference_noise : (samples, 1)
        The noise power per bin.
    shift_ps : (samples,)
        The delay that the alignment removed.
    tail_ps, errors
        As in `Transmission`.
    """

    def __init__(
        self, time_ps: Floats, signals: Floats, reference: Pulse, tapers: tuple[float, float]
    ) -> None:
        if error := check_traces(reference.signal[None], "reference pulse")[0]:
            raise InputError(error)
        errors = check_traces(signals, "pulse")
        step_ps = float(np.ptp(reference.time_ps)) / (reference.time_ps.size - 1)
        air = _resample_uniformly(reference.time_ps, reference.signal[None], step_ps)[0]
        signals = _resample_uniformly(time_ps, signals, step_ps)
        peak = int(np.abs(air).argmax())
        lags = np.abs(signals).argmax(axis=1) - peak
        aligned = _shift_traces(signals, lags, air.size)

        # Each window covers the points `first` to `last` that both traces have.
        distinct_lags, window_index = np.unique(lags, return_inverse=True)
        first = np.maximum(0, -distinct_lags)
        last = np.minimum(air.size, signals.shape[1] - distinct_lags) - 1
        points = np.arange(air.size)
        rising = (points - first[:, None]) / (tapers[0] * np.maximum(peak - first[:, None], 1))
        falling = (last[:, None] - points) / (tapers[1] * np.maximum(last[:, None] - peak, 1))
        windows = _compute_taper(np.minimum(rising, falling))

        size = _choose_fft_size(air.size)
        f = np.arange(size // 2 + 1, dtype=np.float64) / (size * step_ps)
        power = np.abs(np.fft.rfft(air, size)) ** 2
        # In points, at the power-weighted mean frequency of the reference.
        period = power.sum() / (power @ f) / step_ps
        margins = peak / period, (air.size - peak) / period
        if error := check_window_margins("reference pulse", *margins):
            raise InputError(error)
        for row, window in enumerate(window_index):
            head, tail = peak - first[window], last[window] - peak
            errors[row] = errors[row] or check_window_margins("pulse", head / period, tail / period)
            if not errors[row] and tail / period < _SHORT_TAIL_PERIODS:
                tapered = slice(last[window] - int(TRAILING_TAPER * tail), last[window] + 1)
                errors[row] = check_ringing(aligned[row], air, peak, tapered)

        self.sample = np.fft.rfft(aligned * windows[window_index], size)
        self.reference = np.fft.rfft(air * windows, size)
        self.sample_noise = _estimate_noise_power(self.sample, size / period)
        self.reference_noise = _estimate_noise_power(self.reference, size / period)[window_index]
        self.shift_ps = time_ps[0] - reference.time_ps[0] + lags * step_ps
        self.tail_ps = ((last - peak) * step_ps)[window_index]
        self.frequency_thz, self.window_index, self.errors = f, window_index, errors


@np.errstate(all="ignore")
def compute_transmission(
    time_ps: Floats,
    signals: Floats,
    reference: Pulse,
    frequency_thz: Floats | None = None,
    tapers: tuple[float, float] = (LEADING_TAPER, TRAILING_TAPER),
) -> Transmission:
    """Compute the transmission H of pulses that have the same times and the same reference.

    Each sample is shifted by whole steps so that its peak coincides with the reference's, and both
    get the same window. The residual phase is then small, whatever the sample's thickness and the
    traces' start times.

    Parameters
    ----------
    time_ps : (points,)
    signals : (samples, points)
    reference : Pulse
    frequency_thz : (frequencies,), optional
        An evenly spaced grid. At each of its points, H is the least-squares ratio
        Σ w·S·R* / Σ w·|R|² under a triangular kernel w with a half-width of two grid steps, so
        that water lines, where R is weak, have little weight. By default H is S/R at the FFT bins.
    tapers : (leading, trailing)
        The tapered fractions of the window.

    Raises
    ------
    InputError
        If the reference is invalid, or the sampling does not suit it or `frequency_thz`. An
        invalid sample is reported in `Transmission.errors` instead.
    """
    spectra = _WindowedSpectra(time_ps, signals, reference, tapers)
    f, errors = spectra.frequency_thz, spectra.errors
    resolution_thz, bins = _select_bins(f, frequency_thz)
    f, air = f[bins], spectra.reference[:, bins]
    cross = spectra.sample[:, bins] * air.conj()[spectra.window_index]
    power = (air.real**2 + air.imag**2)[spectra.window_index]

    # The group delay is estimated from the bins above the noise, which are few for a dark sample.
    valid = cross * (cross.real**2 + cross.imag**2 > USABLE_SNR**2 * spectra.sample_noise * power)
    group_delay_ps = -np.angle(np.vecdot(valid[:, :-1], valid[:, 1:])) / (2 * np.pi * (f[1] - f[0]))
    cross *= np.exp(2j * np.pi * group_delay_ps[:, None] * f)
    if frequency_thz is not None:
        cross, power = _smooth_spectra(cross, power, (f[:, None] - frequency_thz) / resolution_thz)
        f = frequency_thz

    amplitude = np.abs(cross) / power
    log_amplitude = np.log(amplitude)
    inverse_noise = np.minimum(1 / spectra.reference_noise, amplitude**2 / spectra.sample_noise)
    snr = np.sqrt(power * inverse_noise)
    for row in np.flatnonzero(np.count_nonzero(snr >= USABLE_SNR, axis=1) < 3):
        errors[row] = errors[row] or LOW_SNR_ERROR

    phase = unwrap_phase(-np.angle(cross), f, snr >= USABLE_SNR, np.abs(cross))
    is_core, is_unambiguous = find_line_cores(log_amplitude, snr), np.ones(snr.shape, dtype=bool)
    for row in np.flatnonzero(is_core.any(axis=1)):
        spectrum = log_amplitude[row], phase[row], snr[row], is_core[row]
        phase[row], is_unambiguous[row] = phase_unwrap.estimate_phase_wraps(f, *spectrum)
    return Transmission(
        frequency_thz=f,
        log_amplitude=log_amplitude,
        phase=phase + 2 * np.pi * f * (spectra.shift_ps + group_delay_ps)[:, None],
        is_line_core=is_core,
        is_unambiguous=is_unambiguous,
        snr=snr,
        reference_amplitude=np.sqrt(power / power.max(axis=1, keepdims=True)),
        tail_ps=spectra.tail_ps,
        resolution_thz=resolution_thz,
        errors=errors,
    )


def _select_bins(f: Floats, grid: Floats | None) -> tuple[float, slice]:
    """Return the resolution for `grid` in THz, and the FFT bins `f` that it needs, without DC."""
    if grid is None:
        return 0.0, slice(1, None)
    if grid[-1] > f[-1]:
        raise InputError(
            f"the pulse is sampled up to {f[-1]:.3g} THz, but the model needs {grid[-1]:g} THz"
        )
    if grid[-1] < f[1]:
        raise InputError(
            f"the pulse spans {1 / f[1]:.3g} ps, too little to resolve {grid[-1]:g} THz; "
            "check the unit of its times"
        )
    resolution_thz = max(2 * float(grid[1] - grid[0]), float(f[1]))
    return resolution_thz, slice(1, int(np.searchsorted(f, grid[-1] + resolution_thz)))


def _smooth_spectra(cross: Complexes, power: Floats, offsets: Floats) -> tuple[Complexes, Floats]:
    """Smooth the (samples, bins) cross and power spectra to (samples, frequencies).

    `offsets` is (bins, frequencies), in half-widths of the triangular kernel. The ratio of the
    results is the intercept of a local linear regression. A weighted mean would be biased towards
    the side where the reference is stronger, which differs between instruments.
    """
    kernels = np.maximum(0, 1 - np.abs(offsets))
    kernels /= kernels.sum(axis=0)
    ramps = kernels * offsets
    # The moments of the offsets, weighted by the power (m) and by the cross spectrum (c).
    m0, m1, m2 = power @ kernels, power @ ramps, power @ (ramps * offsets)
    c0, c1 = (cross.real @ weights + 1j * (cross.imag @ weights) for weights in (kernels, ramps))
    m2 += _SLOPE_RIDGE * m0
    return m0 * (m2 * c0 - m1 * c1) / (m2 * m0 - m1**2), m0


def _estimate_noise_power(spectra: Complexes, mean_bin: float) -> Floats:
    """Average the power of each row at 5 to 8 times the mean frequency, giving (rows, 1).

    The pulse has no power left there, and at higher frequencies a lock-in's filter attenuates the
    noise. The lower bound keeps the SNR of a noise-free simulation finite.
    """
    stop = min(8 * mean_bin, 0.95 * spectra.shape[1])
    band = spectra[:, int(5 / 8 * stop) : int(stop) + 1]
    noise = np.vecdot(band, band).real / band.shape[1]
    return np.maximum(noise, 1e-12 * np.vecdot(spectra, spectra).real / spectra.shape[1])[:, None]


def _resample_uniformly(time_ps: Floats, signals: Floats, step_ps: float) -> Floats:
    """Subtract each row's mean, zero the non-finite rows, and resample at steps of `step_ps`."""
    signals = signals - signals.mean(axis=1, keepdims=True)
    signals[~np.isfinite(signals[:, 0])] = 0
    t = time_ps - time_ps[0]
    if np.abs(t / step_ps - np.arange(t.size)).max() <= _TIME_TOLERANCE_STEPS:
        return signals
    if not t.size / 16 <= t[-1] / step_ps <= min(16 * t.size, MAX_CHANNELS):
        raise InputError(
            f"the pulse has steps of {t[-1] / (t.size - 1):.3g} ps, but its reference "
            f"{step_ps:.3g} ps; give both in the same unit"
        )
    # Deferred: SciPy is slow to import, and few instruments sample non-uniformly.
    from scipy.interpolate import make_interp_spline

    spline = make_interp_spline(t, signals, k=_SPLINE_DEGREE, axis=1, check_finite=False)
    return spline(np.arange(0, t[-1], step_ps))


def _shift_traces(signals: Floats, lags: Ints, point_count: int) -> Floats:
    """Return `point_count` points of row i from the index `lags[i]` on, padded with zeros."""
    shifted = np.zeros((len(signals), point_count))
    for target, signal, lag in zip(shifted, signals, lags.tolist(), strict=True):
        overlap = signal[max(lag, 0) : point_count + lag]
        target[max(-lag, 0) :][: overlap.size] = overlap
    return shifted


def _compute_taper(x: Floats) -> Floats:
    """Evaluate a raised-cosine edge, which rises from 0 at x ≤ 0 to 1 at x ≥ 1."""
    taper = np.clip(x, 0, 1)
    on_edge = (taper > 0) & (taper < 1)
    taper[on_edge] = np.sin(np.pi / 2 * taper[on_edge]) ** 2
    return taper


def _choose_fft_size(point_count: int) -> int:
    """Round up to a size with no prime factor above 5. A prime size is many times slower."""
    unit = 1 << max(point_count.bit_length() - 4, 0)
    return next(m * unit for m in (8, 9, 10, 12, 15, 16) if m * unit >= point_count)
