"""The optical constants of a plane-parallel slab in air, from its transmission."""

import numpy as np

from calibd.arrays import Floats
from calibd.spectra.optics.transmission import Complexes, Transmission

LIGHT_MM_PER_PS = 0.299792458
_MM_PER_CM = 10.0
# Echoes below this fraction of the main pulse are omitted from the model.
_MIN_ECHO_AMPLITUDE = 1e-5
_MAX_ECHO_COUNT = 32
# Newton's method is restarted at a root this far from the mean N, as a fraction of n.
_MAX_ROOT_DEVIATION = 0.1
# The equation can be ill-conditioned above this reflectance (n = 2.3), if the window removes
# echoes that total more than this fraction of the main pulse.
_HIGH_REFLECTANCE, _MAX_TRUNCATED_AMPLITUDE = 0.15, 0.005
# A frequency is well-conditioned if ∂log H/∂N keeps this fraction of its value without echoes.
_MIN_SENSITIVITY = 0.6
_MAX_ITERATIONS = 30
# Newton's method converges quadratically, so the error after a step of this size is far smaller.
_STEP_TOLERANCE = 1e-5


@np.errstate(all="ignore")
def compute_optical_constants(
    transmission: Transmission, thickness_mm: Floats, *, echoes: bool = True
) -> tuple[Floats, Floats]:
    """Solve the transmission of a slab at normal incidence for n and α.

    With the complex index N = n − iκ, x = 2πf·d/c and ρ = ((N − 1)/(N + 1))²,

        H = (1 − ρ) · exp(−i(N − 1)x) · Σₘ wₘ qᵐ,    q = ρ · exp(−2iNx),    α = 2κx/d,

    where wₘ is the fraction of echo m that passes the time window. The same equation thus holds
    for a film, whose echoes overlap the pulse, and a thick plate, whose echoes fall outside the
    window. It is solved for N by Newton's method on log H. Where noise prevents convergence, the
    solution without echoes is returned.

    Parameters
    ----------
    transmission : Transmission
    thickness_mm : (samples,)
    echoes : bool
        Whether to model the Fabry–Pérot echoes. If not, the sum is 1 and ρ is taken to be real.

    Returns
    -------
    n : (samples, frequencies)
        The refractive index.
    absorption_per_cm : (samples, frequencies)
        The power absorption coefficient α.

    References
    ----------
    Duvillaret, Garet and Coutaz, IEEE J. Sel. Top. Quantum Electron. 2, 739 (1996).
    """
    d = thickness_mm[:, None]
    x = 2 * np.pi * transmission.frequency_thz * d / LIGHT_MM_PER_PS
    n = 1 + transmission.phase / x
    log_fresnel = np.log(1 - _compute_reflectance(np.maximum(n, 1)))
    index = np.asarray(n - 1j * (log_fresnel - transmission.log_amplitude) / x, np.complex128)
    if echoes:
        index = _solve_with_echoes(transmission, index, x, d)
    return index.real, -2 * index.imag * x / d * _MM_PER_CM


def _compute_reflectance(n: Floats) -> Floats:
    """Compute the Fresnel power reflectance ρ of one surface, for a real index."""
    return ((n - 1) / (n + 1)) ** 2


def _solve_with_echoes(h: Transmission, initial: Complexes, x: Floats, d: Floats) -> Complexes:
    """Refine the echo-free index `initial`, which like `x` is (samples, frequencies)."""
    weights = np.nan_to_num(h.reference_amplitude**2 * h.frequency_thz**2 * (h.snr > 1))
    mean_n = np.vecdot(weights, np.nan_to_num(initial.real)) / weights.sum(axis=1)
    mean_n = np.fmax(mean_n, 1.01)[:, None]
    orders, rho = np.arange(_MAX_ECHO_COUNT + 1), _compute_reflectance(mean_n)
    all_echo_weights = h.compute_echo_weights(orders * 2 * mean_n * d / LIGHT_MM_PER_PS)
    w = np.where(all_echo_weights * rho**orders >= _MIN_ECHO_AMPLITUDE, all_echo_weights, 0)
    w = w[:, : np.flatnonzero(w.any(axis=0)).max(initial=0) + 1]

    log_h = h.log_amplitude - 1j * h.phase
    # In a film thinner than the wavelength, the echoes raise the apparent n to (n² + 1)/2.
    start = np.where(x * initial.real < 1, np.sqrt(2 * initial - 1), initial)
    index = _solve_newton(start, x, log_h, w)

    # Strong echoes give the equation several roots. The one nearest the mean N is the physical one.
    weights = weights * np.isfinite(index)
    mean = (np.vecdot(weights, np.nan_to_num(index)) / weights.sum(axis=1))[:, None]
    deviation = np.nan_to_num(np.abs(index - mean), nan=np.inf)
    start = np.where(deviation > _MAX_ROOT_DEVIATION * mean.real, mean, np.nan)
    restarted = _solve_newton(start, x, log_h, w)
    index = np.where(np.abs(restarted - mean) < deviation, restarted, index)

    # A strong echo whose successors are truncated can cancel ∂log H/∂N once per fringe. N is
    # interpolated across those frequencies.
    is_truncated = np.vecdot(1 - all_echo_weights, rho**orders) > _MAX_TRUNCATED_AMPLITUDE
    for row in np.flatnonzero(is_truncated & (rho[:, 0] > _HIGH_REFLECTANCE)):
        _, derivative = _evaluate_log_h(index[row], x[row], w[row, None])
        is_sensitive = -derivative.imag > _MIN_SENSITIVITY * x[row]
        if is_sensitive.any():
            index[row] = np.interp(x[row], x[row, is_sensitive], index[row, is_sensitive])
    return np.where(np.isfinite(index) & (index.real > 0), index, initial)


def _solve_newton(start: Complexes, x: Floats, log_h: Complexes, w: Floats) -> Complexes:
    """Solve for N at each finite element of `start`, giving NaN where it does not converge.

    Each element stops iterating independently, so a result does not depend on its batch.
    """
    index: Complexes = start.flatten()
    x, log_h = x.ravel(), log_h.ravel()
    active = np.flatnonzero(np.isfinite(index))
    for _ in range(_MAX_ITERATIONS):
        if not active.size:
            break
        rows = active // start.shape[1]
        model, derivative = _evaluate_log_h(index[active], x[active], w[rows])
        step = (model - log_h[active]) / derivative
        # A phase step of more than half a radian could jump to another fringe.
        step /= np.maximum(1, 2 * np.abs(step) * np.maximum(x[active], 0.5))
        index[active] -= step
        active = active[np.abs(step) > _STEP_TOLERANCE]
    index[active] = np.nan
    return index.reshape(start.shape)


def _evaluate_log_h(index: Complexes, x: Floats, w: Floats) -> tuple[Complexes, Complexes]:
    """Evaluate log H and ∂log H/∂N at (points,) `index` and `x`, for (points, echoes) `w`."""
    r = (index - 1) / (index + 1)
    rho, d_rho = r * r, 4 * r / (index + 1) ** 2
    round_trip = np.exp(-2j * index * x)
    q = rho * round_trip
    # Horner's scheme for Σ wₘ qᵐ and its derivative with respect to q.
    series, d_series = w[:, -1].astype(complex), np.zeros_like(q)
    for coefficient in w.T[-2::-1]:
        d_series = d_series * q + series
        series = series * q + coefficient
    interfaces = (1 - rho) * series
    log_h = np.log(np.abs(interfaces)) + 1j * (np.angle(interfaces) - (index - 1) * x)
    d_log_series = d_series / series * (d_rho - 2j * x * rho) * round_trip
    return log_h, -d_rho / (1 - rho) - 1j * x + d_log_series
