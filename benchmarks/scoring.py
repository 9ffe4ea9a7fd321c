"""Scoring and fitting in Python, beside chemotools' SST and scikit-learn's PLS.

The peers give a bare number; calibd also gives T², Q, the interval and a status. Times are CPU
time on one thread, the best of several rounds in which the functions alternate.
"""

import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from sklearn.cross_decomposition import PLSRegression
from sklearn.model_selection import GridSearchCV

import calibd
from benchmarks.harness import create_parser, format_target, print_table
from calibd.calibration.pls import MAX_COMPONENTS
from calibd.numerics.scale import compute_rms
from calibd.numerics.splits import DEFAULT_FOLD_COUNT
from calibd.sim.instrument import SimulatedInstrument, make_secondary
from calibd.sim.process import SimulatedProcess

# Python warns of the backslashes in its docstrings.
with warnings.catch_warnings(action="ignore"):
    from chemotools.adaptation import SpectralSpaceTransform

CHANNELS = (125, 700, 6349)
# Scans in a call, and how many times the peers' speed is the target.
BATCHES = {1: 10, 20: None, 200: None, 10_000: 3}
FITS = ((200, 1000), (200, 125), (200, 6349), (2000, 1000))
FIT_TARGET = 10
TARGET = "moisture"
_ROUND_S = 0.05


def time_functions(*functions: Callable[[], object], rounds: int) -> list[float]:
    """Return the CPU seconds per call of each function, as the minimum over `rounds`."""
    best = [np.inf] * len(functions)
    for _ in range(rounds):
        for index, function in enumerate(functions):
            calls, start = 0, time.process_time()
            while (elapsed_s := time.process_time() - start) < _ROUND_S:
                # Reading the clock costs as much as a tenth of one scan.
                for _ in range(calls + 1):
                    function()
                calls += calls + 1
            best[index] = min(best[index], elapsed_s / calls)
    return best


def measure_scoring(channels: int, method: str):
    samples = SimulatedProcess(7, channels=channels).collect_samples(400)
    primary_scans, secondary_scans = (
        SimulatedInstrument(seed=7).scan_table(samples),
        make_secondary(8).scan_table(samples),
    )
    calibration = primary_scans.take(range(200))
    primary = calibd.fit(calibration, TARGET)
    standards = [primary_scans.ids.index(name) for name in calibd.select_standards(primary, 10)]
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "line.calib")
        calibd.transfer_model(primary, secondary_scans.take(standards), method=method).save(path)
        model = calibd.load(path)

    sst = SpectralSpaceTransform().fit(
        secondary_scans.values[standards], X_source=primary_scans.values[standards]
    )
    pls = PLSRegression(primary.primary.components[0], scale=False)
    pls.fit(calibration.values, calibration.get_numbers(TARGET))

    def predict_with_peers(scans):
        return pls.predict(sst.transform(scans))

    assert np.isfinite(model.predict(secondary_scans.values[200:])[f"{TARGET}_high"]).mean() > 0.95
    for count, target in BATCHES.items():
        scans = np.resize(secondary_scans.values[200:], (count, channels))
        rounds = 2 if scans.size > 10**7 else 5
        calibd_s, peer_s = time_functions(
            partial(model.predict, scans), partial(predict_with_peers, scans), rounds=rounds
        )
        ratio = peer_s / calibd_s
        yield (
            channels,
            f"{count:,}",
            calibd_s * 1e6,
            peer_s * 1e6,
            ratio,
            format_target(ratio, target),
        )


def measure_fit(samples: int, channels: int):
    process = SimulatedProcess(7, channels=channels)
    table = SimulatedInstrument(seed=7).scan_table(process.collect_samples(samples + 200))
    calibration, test = table.take(range(samples)), table.take(range(samples, samples + 200))
    grid = {"n_components": range(1, MAX_COMPONENTS + 1)}
    search = GridSearchCV(
        PLSRegression(scale=False), grid, cv=DEFAULT_FOLD_COUNT, scoring="neg_mean_squared_error"
    )
    (calibd_s,) = time_functions(lambda: calibd.fit(calibration, TARGET), rounds=3)
    (peer_s,) = time_functions(
        lambda: search.fit(calibration.values, calibration.get_numbers(TARGET)), rounds=1
    )
    model = calibd.fit(calibration, TARGET)
    predicted = model.predictor(model.conform(test.values))[:, 0], search.predict(test.values)
    errors = compute_rms(np.array(predicted) - test.get_numbers(TARGET), axis=1)
    ratio = peer_s / calibd_s
    return (
        f"{samples:,} × {channels:,}",
        calibd_s,
        peer_s,
        ratio,
        format_target(ratio, FIT_TARGET),
        *errors,
    )


def main():
    parser = create_parser(__doc__)
    parser.add_argument("--method", default="auto", help="of calibd's transfer")
    parser.add_argument("--only", choices=("predict", "fit"))
    args = parser.parse_args()
    if args.only != "fit":
        print_table(
            "`calibd.load(path).predict`, beside SST and PLS",
            ["channels", "scans", "calibd, µs", "peers, µs", "times faster", "target"],
            (row for channels in CHANNELS for row in measure_scoring(channels, args.method)),
        )
    if args.only != "predict":
        print_table(
            "`calibd.fit`, beside PLS under `GridSearchCV`",
            ["size", "calibd, s", "peer, s", "times faster", "target", "RMSEP", "peer's RMSEP"],
            (measure_fit(*size) for size in FITS),
        )


if __name__ == "__main__":
    main()
