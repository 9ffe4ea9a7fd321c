"""The accuracy of n and α on simulated slabs and published measurements."""

from collections import Counter
from copy import replace

import numpy as np
from scipy.interpolate import CubicSpline

from benchmarks.harness import create_parser, print_table
from calibd.errors import InputError
from calibd.io.pulse_files import read_dotthz, read_pulse
from calibd.sim.thz import Material, ThzInstrument
from calibd.spectra.optics import Measurement, optics
from calibd.spectra.optics.slab import LIGHT_MM_PER_PS

SYNTHETIC_BAND_THZ = (0.2, 3.7)


def compute_synthetic_errors(directory, *, echoes=True):
    """Return the maximum relative errors of n and α on the published synthetic sample."""
    sample = read_pulse(directory / "artificial_sample_1mm.txt")
    reference = read_pulse(directory / "artificial_reference.txt")
    result = optics(Measurement(sample, reference, 1.0), echoes=echoes)
    f, (low, high) = result.frequency_thz, SYNTHETIC_BAND_THZ
    if f[0] > low or f[-1] < high:
        return np.inf, np.inf
    frequency_hz, n, _, alpha_per_m = np.loadtxt(directory / "artificial_truth.txt").T
    band = (f >= low) & (f <= high)
    return tuple(
        float(np.abs(actual[band] / CubicSpline(frequency_hz / 1e12, expected)(f[band]) - 1).max())
        for actual, expected in ((result.n, n), (result.absorption_per_cm, alpha_per_m / 100))
    )


def compute_silicon_index_range(directory):
    """Return the minimum and the maximum of n over 0.3–3 THz."""
    sample = read_pulse(directory / "silicon_3mm_sample.csv")
    reference = read_pulse(directory / "silicon_3mm_reference.csv")
    result = optics(Measurement(sample, reference, 3.0))
    n = result.n[(result.frequency_thz > 0.3) & (result.frequency_thz < 3)]
    return float(n.min()), float(n.max())


def find_lactose_lines(directory):
    """Return the frequencies of the maximum α in 0.3–0.9 THz and in 0.9–1.7 THz."""
    result = optics(*read_dotthz(directory / "lactose.thz").values())
    f, alpha = result.frequency_thz, result.absorption_per_cm
    bands = ((f > low) & (f < high) for low, high in ((0.3, 0.9), (0.9, 1.7)))
    return tuple(float(f[band][alpha[band].argmax()]) for band in bands)


def draw_measurement(seed):
    """Return a random material and its measurement, whose time window may truncate the pulse."""
    rng = np.random.default_rng(seed)

    def log_uniform(low, high):
        return float(np.exp(rng.uniform(np.log(low), np.log(high))))

    lines = tuple(
        (rng.uniform(0.4, 2.5), log_uniform(0.03, 0.3), log_uniform(2, 150))
        for _ in range(rng.choice([0, 0, 1, 3]))
    )
    material = Material(log_uniform(1.05, 4), log_uniform(0.05, 60), lines)
    thickness_mm = log_uniform(0.02, 10)
    width_ps, span_ps = log_uniform(0.15, 0.5), log_uniform(25, 200)
    step_ps = min(log_uniform(0.02, 0.1), width_ps / 3)
    reference_setup = sample_setup = ThzInstrument(
        points=int(span_ps / step_ps),
        step_ps=step_ps,
        peak_ps=log_uniform(1, 0.9 * span_ps),
        width_ps=width_ps,
        noise=log_uniform(1e-6, 3e-3),
    )
    delay_ps = (material.n - 1) * thickness_mm / LIGHT_MM_PER_PS
    if delay_ps > 0.4 * span_ps or rng.random() < 0.3:
        sample_setup = replace(reference_setup, start_ps=delay_ps * rng.uniform(0.7, 1.02))
    sample = sample_setup.measure_pulse(rng, material, thickness_mm)
    return material, Measurement(sample, reference_setup.measure_pulse(rng), thickness_mm)


def classify_outcome(seed):
    """Grade `optics` on one random slab.

    The tolerances are 0.5% of n, and 3% of α plus 1% of the amplitude, each plus 4σ of noise.
    """
    material, measurement = draw_measurement(seed)
    try:
        result = optics(measurement)
    except InputError as error:
        return f"refused: {str(error).split(';')[0]}"
    f, d, noise = result.frequency_thz, measurement.thickness_mm, 4 / result.snr
    n, alpha = material.compute_index(f).real, material.compute_absorption(f)
    n_error, alpha_error = np.abs(result.n - n), np.abs(result.absorption_per_cm - alpha)
    n_per_radian = LIGHT_MM_PER_PS / (2 * np.pi * f * d)
    if (n_error > np.maximum(np.pi * n_per_radian, 0.005 * n)).mean() > 0.05:
        return "wrong: n is off by multiples of 2π in phase"
    error_ratios = np.maximum(
        n_error / (0.005 * n + noise * n_per_radian),
        alpha_error / (0.03 * alpha + 20 / d * (noise + 0.01)),
    )
    return "right" if (error_ratios > 1).mean() <= 0.05 else "wrong at over 5% of its frequencies"


def main():
    parser = create_parser(__doc__)
    parser.add_argument("--slabs", type=int, default=1000, help="the number of simulated slabs")
    parser.add_argument("--seed", type=int, default=10_000, help="the seed of the first slab")
    args = parser.parse_args()
    directory = args.data / "thz_pulses"
    n_error, alpha_error = compute_synthetic_errors(directory)
    n_baseline, alpha_baseline = compute_synthetic_errors(directory, echoes=False)
    silicon = "{:.4f}–{:.4f}".format(*compute_silicon_index_range(directory))
    lactose = "{:.3f}, {:.3f}".format(*find_lactose_lines(directory))
    print_table(
        "Optical constants",
        ["figure", "measured", "target", "without the echo model"],
        [
            ["synthetic, worst error of n", f"{n_error:.3%}", "0.5%", f"{n_baseline:.2%}"],
            ["synthetic, worst error of α", f"{alpha_error:.2%}", "3%", f"{alpha_baseline:,.0%}"],
            ["silicon, n", silicon, "3.46", ""],
            ["lactose, lines (THz)", lactose, "0.53, 1.37", ""],
        ],
    )

    outcomes = Counter(map(classify_outcome, range(args.seed, args.seed + args.slabs)))
    print_table(f"{args.slabs:,} simulated slabs", ["outcome", "slabs"], outcomes.most_common())


if __name__ == "__main__":
    main()
