"""KO-RVM against a fixed-width RVM (fastrvm), ε-SVR, Savitzky–Golay and wavelet smoothing.

Each baseline gets the best of several settings, scored against the truth. KO-RVM uses its defaults.
"""

import time
from typing import NamedTuple

import numpy as np
import pywt
from fastrvm import RVR
from scipy.interpolate import CubicSpline
from scipy.signal import savgol_filter
from sklearn.svm import SVR

from benchmarks.harness import create_parser, measure_peak_bytes, print_table
from calibd.io.pulse_files import read_dotthz, read_pulse
from calibd.numerics.scale import compute_rms
from calibd.spectra.optics import Measurement, optics
from calibd.thz import KernelOptimizedRVM

# The size and the range of the paper's spectra.
AXIS_THZ = np.linspace(0.9, 6, 6349)
# The arguments of `simulate_spectrum` after the seed.
SYNTHETIC_CASES = {
    "8 lines": (8, 0.02, 0.15, 0.015),
    "20 narrow lines": (20, 0.01, 0.06, 0.015),
    "3 broad lines, noisy": (3, 0.1, 0.4, 0.05),
    "8 lines, quiet": (8, 0.02, 0.15, 0.003),
}


class Case(NamedTuple):
    """A noisy spectrum with a known truth. `line_width` is a typical half-width in THz."""

    name: str
    x: np.ndarray
    truth: np.ndarray
    noisy: np.ndarray
    line_width: float
    noise: float


class Score(NamedTuple):
    rmse: float
    vector_count: int
    cpu_s: float


def simulate_spectrum(seed, line_count, min_width, max_width, noise):
    """Return a transmittance with Lorentzian lines (half-widths in THz), and a noisy copy."""
    rng = np.random.default_rng(seed)
    lines = rng.uniform((0.1, 1, min_width), (0.9, 5.9, max_width), (line_count, 3))
    heights, centers, widths = lines.T
    peaks = heights / (1 + ((AXIS_THZ[:, None] - centers) / widths) ** 2)
    truth = np.exp(-0.03 * AXIS_THZ - peaks.sum(axis=1))
    return truth, truth + rng.normal(0, noise, truth.size)


def iter_measured_spectra(data):
    """Yield the name, frequencies and transmittance of real samples, where the SNR exceeds 20."""
    pulses, polymers = data / "thz_pulses", data / "thz_polymers" / "20220721"
    paths = {
        "BNA": (pulses / "bna_sample.txt", pulses / "bna_reference.txt"),
        "PET": (polymers / "1_20220721_10_145.csv", polymers / "ref_20220721.csv"),
    }
    measurements = {name: Measurement(*map(read_pulse, pair)) for name, pair in paths.items()}
    for name, file_name in ("lactose", "lactose.thz"), ("PVDF", "pvdf_520um.thz"):
        measurements[name] = next(iter(read_dotthz(pulses / file_name).values()))
    for name, measurement in measurements.items():
        result = optics(measurement)
        band = result.snr > 20
        yield name, result.frequency_thz[band], result.transmittance[band]


def iter_long_cases(data, seed):
    """Yield simulated and measured cases of 6,349 points."""
    for case_seed, (name, parameters) in enumerate(SYNTHETIC_CASES.items(), seed):
        _, min_width, max_width, noise = parameters
        truth, noisy = simulate_spectrum(case_seed, *parameters)
        yield Case(name, AXIS_THZ, truth, noisy, np.sqrt(min_width * max_width), noise)
    # A measured spectrum has no known truth, so it is smoothed and used as that of a noisier copy.
    for name, f, transmittance in iter_measured_spectra(data):
        if name in ("lactose", "PVDF"):
            x = np.linspace(0.3, f[-1], AXIS_THZ.size)
            truth = CubicSpline(f, savgol_filter(transmittance, 5, 2))(x)
            noisy = truth + np.random.default_rng(seed).normal(0, 0.015, x.size)
            yield Case(f"{name}, interpolated", x, truth, noisy, 0.05, 0.015)


def score_estimator(estimator, x, t, x_test, t_test):
    """Fit `t` at `x`, and score the prediction at `x_test` against `t_test`."""
    start = time.process_time()
    estimator.fit(x[:, None], t)
    cpu_s = time.process_time() - start
    attribute = next(a for a in ("centers_", "relevance_", "support_") if hasattr(estimator, a))
    rmse = float(compute_rms(estimator.predict(x_test[:, None]) - t_test))
    return Score(rmse, len(getattr(estimator, attribute)), cpu_s)


def make_fixed_width_rvm(width):
    return RVR(gamma=width**-2, fit_intercept=True)


def smooth_spectrum(t):
    """Return Savitzky–Golay and wavelet smoothings of several strengths, by method."""
    windows = [window for window in (5, 9, 21, 41, 81, 161, 321) if window < t.size]
    level = min(6, pywt.dwt_max_level(t.size, "sym8"))
    approximation, *details = pywt.wavedec(t, "sym8", level=level)
    # The universal threshold, with the noise estimated from the finest details.
    threshold = np.median(np.abs(details[-1])) / 0.6745 * np.sqrt(2 * np.log(t.size))
    wavelet_curves = []
    for mode in "soft", "hard":
        shrunk = [pywt.threshold(detail, threshold, mode) for detail in details]
        wavelet_curves.append(pywt.waverec([approximation, *shrunk], "sym8")[: t.size])
    return {"savgol": [savgol_filter(t, w, 3) for w in windows], "wavelet": wavelet_curves}


def iter_long_rows(case, width_factors):
    """Yield a table row for each method on one long case."""

    def score_on_case(estimator):
        return score_estimator(estimator, case.x, case.noisy, case.x, case.truth)

    ko_rvm = score_on_case(KernelOptimizedRVM())
    scores = {"**KO-RVM**": ko_rvm}
    for width in case.line_width * np.array(width_factors):
        scores[f"fastrvm, width {width:.3f}"] = score_on_case(make_fixed_width_rvm(width))
    scores["ε-SVR"] = min(
        score_on_case(SVR(gamma=(case.line_width * factor) ** -2, epsilon=case.noise))
        for factor in (1, 2)
    )
    for method, (rmse, count, cpu_s) in scores.items():
        fraction = f"{count / case.x.size:.1%}"
        yield [case.name, method, rmse, count, fraction, cpu_s, cpu_s / ko_rvm.cpu_s]
    for method, curves in smooth_spectrum(case.noisy).items():
        rmse = min(float(compute_rms(curve - case.truth)) for curve in curves)
        yield [case.name, method, rmse, "", "", "", ""]


def build_measured_row(name, x, t):
    """Fit each method on the even points of a measured spectrum, and score it on the odd ones."""
    train, test = slice(0, None, 2), slice(1, -1, 2)

    def format_best(estimators):
        best = min(score_estimator(e, x[train], t[train], x[test], t[test]) for e in estimators)
        return f"{best.rmse:.4f} ({best.vector_count})"

    widths = (0.03, 0.06, 0.12, 0.25)
    smoothing_errors = [
        min(compute_rms(np.interp(x[test], x[train], curve) - t[test]) for curve in curves)
        for curves in smooth_spectrum(t[train]).values()
    ]
    return [
        f"{name}, {x[train].size} points",
        format_best([KernelOptimizedRVM()]),
        format_best(map(make_fixed_width_rvm, widths)),
        format_best(SVR(gamma=width**-2, epsilon=0.005) for width in widths),
        *(f"{error:.4f}" for error in smoothing_errors),
    ]


def measure_peak_memory_mb():
    _, noisy = simulate_spectrum(1, *SYNTHETIC_CASES["20 narrow lines"])
    return measure_peak_bytes(lambda: KernelOptimizedRVM().fit(AXIS_THZ[:, None], noisy)) / 1e6


def main():
    parser = create_parser(__doc__)
    help_text = "fastrvm's kernel widths, as multiples of the typical half-width of a line"
    parser.add_argument("--widths", type=float, nargs="+", default=[1.2], help=help_text)
    parser.add_argument("--seed", type=int, default=200, help="the seed of the first spectrum")
    args = parser.parse_args()
    peak_mb = measure_peak_memory_mb()
    cases = iter_long_cases(args.data, args.seed)
    print_table(
        "Spectra of 6,349 points (targets: fastrvm takes 20 times as long or more, with "
        "no lower error; at most 1.5% kept)",
        ["spectrum", "method", "RMSE to truth", "vectors", "kept", "CPU s", "times KO-RVM's"],
        (row for case in cases for row in iter_long_rows(case, args.widths)),
    )
    print(f"\nKO-RVM's peak allocation: {peak_mb:.1f} MB (target: under 200 MB)")
    print_table(
        "Real transmittance spectra: RMSE on held-out points (vectors)",
        ["spectrum", "KO-RVM", "fastrvm", "ε-SVR", "savgol", "wavelet"],
        (build_measured_row(*spectrum) for spectrum in iter_measured_spectra(args.data)),
    )


if __name__ == "__main__":
    main()
