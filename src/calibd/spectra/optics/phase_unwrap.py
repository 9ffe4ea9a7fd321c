"""Unwrapping of a transmission's phase, also across opaque absorption lines."""

from math import tau

import numpy as np

from calibd.arrays import Bools, Floats

# At this amplitude SNR in both spectra, the phase is accurate to 0.25 rad.
USABLE_SNR = 4.0
# A line D nepers deep swings the phase by D radians, so one that is measured this deep may hide
# half a wrap.
_DEEP_LINE_NEPERS = 2.0
# So may any dip into the noise after which the spectrum recovers by this much.
_RECOVERY_NEPERS = 0.3
# Within this distance of such a line's minimum, H may be noise or leakage from a short window.
_CORE_NEPERS = 1.2
# The number of hat functions that model the loss in each core, and the loss above the band.
_HAT_COUNT = 3
# The prior standard deviation of each hat's height, and that of the phase model's own error.
_HAT_PRIOR_NEPERS, _MODEL_ERROR_RAD = 50.0, 0.1
# A wrap count is accepted within this distance of an integer, and below this standard error.
_MAX_WRAP_RESIDUAL, _MAX_WRAP_SD = 0.25, 0.15
# The model's errors are correlated between neighbouring bins, which caps the effective bin count.
_MAX_INDEPENDENT_BINS = 50


def unwrap_phase(phase: Floats, f: Floats, is_usable: Bools, amplitude: Floats) -> Floats:
    """Unwrap phases along the frequency axis, so that they extrapolate to about 0 at f = 0.

    The extrapolation is a straight line, fitted up to 1.5 times the frequency of the largest
    amplitude, which is below most resonances.

    Parameters
    ----------
    phase : (samples, frequencies)
        In radians.
    f : (frequencies,)
    is_usable : (samples, frequencies)
        The other bins are skipped, since their noise would add spurious wraps.
    amplitude : (samples, frequencies)
        The weights of the line fit.

    Returns
    -------
    unwrapped : (samples, frequencies)
    """
    last_usable = np.maximum.accumulate(np.where(is_usable, np.arange(f.size), 0), axis=1)
    trend = np.take_along_axis(phase, last_usable, axis=1)
    trend[:, 1:] -= tau * np.cumsum(np.rint(np.diff(trend) / tau), axis=1)
    max_fitted = np.maximum(1.5 * f[amplitude.argmax(axis=1)], f[min(3, f.size - 1)])
    weights = amplitude * (is_usable & (f <= max_fitted[:, None]))
    weights /= weights.sum(axis=1, keepdims=True)
    center = weights @ f
    offsets = f - center[:, None]
    slope = np.vecdot(weights * offsets, trend) / np.vecdot(weights * offsets, offsets)
    intercept = np.nan_to_num(np.vecdot(weights, trend) - slope * center)
    trend -= tau * np.rint(intercept / tau)[:, None]
    return phase + tau * np.rint((trend - phase) / tau)


def find_line_cores(log_amplitude: Floats, snr: Floats) -> Bools:
    """Mark the bottoms of the absorption lines that are deep enough to hide a 2π wrap.

    The arguments and the result are (samples, frequencies), with `log_amplitude` in nepers.
    """
    # At a water line in the reference, H is uncertain, not small: depth is judged by its bound.
    upper_bound = log_amplitude + np.log1p(2 / snr)
    measured = np.where(snr >= USABLE_SNR, log_amplitude, -np.inf)
    # A dielectric is transparent at f = 0, where log |H| is therefore 0.
    left_max = np.maximum(np.maximum.accumulate(measured, axis=1), 0)
    right_max = np.maximum.accumulate(measured[:, ::-1], axis=1)[:, ::-1]
    min_rise = np.where(snr >= USABLE_SNR, _DEEP_LINE_NEPERS, _RECOVERY_NEPERS)
    is_deep = (upper_bound < left_max - _DEEP_LINE_NEPERS) & (upper_bound < right_max - min_rise)
    is_core = np.zeros(snr.shape, dtype=bool)
    for row in np.flatnonzero(is_deep.any(axis=1)):
        # Prepending f = 0 moves bin i to the index i + 1.
        level, bound = np.append(0, measured[row]), np.append(np.inf, upper_bound[row])
        for i in np.flatnonzero(is_deep[row]):
            left = _count_core_bins(level[i + 1 :: -1], bound[i + 1 :: -1], _DEEP_LINE_NEPERS)
            right = left and _count_core_bins(level[i + 1 :], bound[i + 1 :], min_rise[row, i])
            is_core[row, i + 1 - left : i + right] |= right > 0
    return is_core


def _count_core_bins(level: Floats, upper_bound: Floats, min_rise: float) -> int:
    """Count the bins of a core on one side of its minimum, which is at the index 0.

    The result is 0 unless `level` rises by `min_rise` nepers before a deeper bin occurs.
    """
    has_risen = level > upper_bound[0] + min_rise
    if not has_risen.any() or upper_bound[: has_risen.argmax()].min() < upper_bound[0]:
        return 0
    return int((level > upper_bound[0] + min(min_rise, _CORE_NEPERS)).argmax())


def estimate_phase_wraps(
    f: Floats, log_amplitude: Floats, phase: Floats, snr: Floats, is_core: Bools
) -> tuple[Floats, Bools]:
    """Correct the 2π wraps of one spectrum between its line cores, using causality.

    The phase of a causal system is a delay plus the Hilbert transform of its log amplitude. The
    unmeasured loss in the cores and above the band shows in the phase of the wings, so it is
    fitted by regularised least squares, together with the delay and one offset for each segment
    between cores. The offsets are then rounded to multiples of 2π.

    Parameters
    ----------
    f : (frequencies,)
        Evenly spaced.
    log_amplitude, phase, snr, is_core : (frequencies,)
        As in `Transmission`.

    Returns
    -------
    phase : (frequencies,)
    is_unambiguous : (frequencies,)
        Where the wrap count is certain.
    """
    valid = (snr >= USABLE_SNR) & ~is_core
    segment_index = np.cumsum(np.diff(is_core, prepend=False) & is_core)
    segments = segment_index == np.unique(segment_index[valid])[:, None]
    cores = np.flatnonzero(np.diff(is_core, prepend=False, append=False)).reshape(-1, 2)

    step, f_max = f[1] - f[0], f[valid][-1]
    grid = step * np.arange(2 ** int(np.ceil(np.log2(4 * f[-1] / step))) + 1)
    losses = [np.interp(grid, np.append(0, f[valid]), np.append(0, log_amplitude[valid]))]
    core_bands = [(f[start] - step, f[stop - 1] + step) for start, stop in cores]
    for low, high in (*core_bands, (f_max, 2 * f_max)):
        knots = np.linspace(low, high, _HAT_COUNT + 2)
        losses += [np.interp(grid, knots, hat) for hat in np.eye(_HAT_COUNT + 2)[1:-1]]
    bins = np.rint(f / step).astype(np.intp)
    minimum_phase, *hats = _compute_minimum_phase(np.array(losses))[:, bins]

    design = np.vstack([tau * segments, hats, f / f_max]).T[valid]
    excess_phase, noise_variance = (phase - minimum_phase)[valid], snr[valid] ** -2
    inflation = max(valid.sum() / _MAX_INDEPENDENT_BINS, 1)
    weighted = design.T * (1 / (noise_variance + _MODEL_ERROR_RAD**2 * inflation))
    prior_precision = np.r_[np.zeros(len(segments)), np.full(len(hats), _HAT_PRIOR_NEPERS**-2), 0]
    covariance = np.linalg.pinv(weighted @ design + np.diag(prior_precision), hermitian=True)
    estimate = covariance @ (weighted @ excess_phase)
    # Scaled by the reduced χ², since the model does not hold behind a birefringent crystal, say.
    residuals = excess_phase - design @ estimate
    covariance *= max(float(np.mean(residuals**2 / (noise_variance + _MODEL_ERROR_RAD**2))), 1)

    # Round the most precise count first, and condition the others on it.
    phase, is_unambiguous = phase.copy(), np.zeros(f.size, dtype=bool)
    pending = list(range(len(segments)))
    while pending:
        i = pending.pop(int(covariance.diagonal()[pending].argmin()))
        wraps, variance = np.rint(estimate[i]), covariance[i, i]
        phase[segments[i]] -= tau * wraps
        if abs(estimate[i] - wraps) < _MAX_WRAP_RESIDUAL and 0 < variance < _MAX_WRAP_SD**2:
            is_unambiguous |= segments[i]
            estimate -= covariance[i] * (estimate[i] - wraps) / variance
            covariance -= covariance[i, :, None] * covariance[i] / variance
    # Each core is unwrapped inwards from both of its edges, as far as its deepest bin.
    for start, stop in cores.tolist():
        before, deepest = max(start - 1, 0), start + int(log_amplitude[start:stop].argmin())
        for half in np.s_[before : deepest + 1, stop:deepest:-1]:
            phase[half] = np.unwrap(phase[half])
        is_unambiguous[start:stop] = is_unambiguous[before] & is_unambiguous[stop]
    return phase, is_unambiguous


def _compute_minimum_phase(log_amplitudes: Floats) -> Floats:
    """Compute the phase lag of minimum-phase filters from (filters, 2ᵏ + 1) log amplitudes."""
    cepstra = np.fft.irfft(log_amplitudes)
    return -2 * np.fft.rfft(cepstra[:, : log_amplitudes.shape[1] - 1], cepstra.shape[1]).imag
