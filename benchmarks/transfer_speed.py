"""Fit times of the transfer methods, compared with chemotools, and their scaling."""

from functools import partial
from pathlib import Path

import psutil
from chemotools import adaptation
from msgspec import structs
from threadpoolctl import threadpool_limits

from benchmarks.accuracy_pairs import CORN_TARGETS
from benchmarks.harness import (
    create_parser,
    format_target,
    measure_peak_bytes,
    measure_time,
    print_table,
)
from calibd import Spectra, compare, fit, read_spectra
from calibd.calibration.preprocessing import PreprocessingConfig
from calibd.sim.instrument import SimulatedInstrument, make_secondary
from calibd.sim.process import SimulatedProcess
from calibd.transfer import DS, DTW, METHODS, PDS, RFDOSC, SST, Auto, TransferData
from calibd.workflows.transfer.inputs import load_transfer_inputs

SAMPLE_COUNT = 200
# Samples, channels and standards: a handheld, a laboratory instrument, and a THz spectrum.
SIZES = ((200, 125, 5), (200, 1000, 20), (2000, 1000, 20), (200, 6349, 5), (200, 6349, 200))
BUDGET_S = 0.15


def simulate_instruments(channels: int, count: int = SAMPLE_COUNT) -> tuple[Spectra, Spectra]:
    """Scan the same simulated samples on a primary and on a secondary."""
    samples = SimulatedProcess(11, channels=channels).collect_samples(count)
    return SimulatedInstrument().scan_table(samples), make_secondary().scan_table(samples)


def build_benchmark_data(
    primary: Spectra, scans: Spectra, targets: tuple[str, ...], count: int
) -> TransferData:
    """Build the data of a PLS model on raw spectra: `count` standards, all scans unlabelled."""
    model = fit(primary, targets, preprocessing=PreprocessingConfig())
    return structs.replace(
        load_transfer_inputs(model, scans.take(range(count))).data, unlabelled=scans.values
    )


def compare_with_chemotools(data_directory: Path) -> None:
    """Time fits at chemotools' default parameters, and DTW with tuning against that PDS."""
    corn = [read_spectra(data_directory / "corn" / f"{name}.csv") for name in ("m5", "mp5")]
    sets = {"corn, 700 × 30": (*corn, 30)}
    sets |= {
        f"{c:,} × {n}": (*simulate_instruments(c), n)
        for c, n in ((125, 5), (1000, 200), (6349, 20))
    }
    rows = []
    for name, (primary, scans, count) in sets.items():
        xp, xs = primary.values[:count], scans.values[:count]
        peers = {
            "PDS": adaptation.PiecewiseDirectStandardization(storage="band"),
            "DS": adaptation.DirectStandardization(),
            "SST": adaptation.SpectralSpaceTransform(),
        }
        peer_times = {
            key: measure_time(partial(peer.fit, xs, X_source=xp), BUDGET_S)
            for key, peer in peers.items()
        }
        for label, method, peer, target in (
            ("PDS", PDS(25, 2, scale=True), "PDS", 20),
            ("DTW, choosing its settings", DTW(), "PDS", 5),
            ("DS", DS(count), "DS", 2),
            ("SST", SST(2), "SST", 2),
        ):
            fit_time = measure_time(partial(method.fit, xs, xp), BUDGET_S)
            ratio = peer_times[peer] / fit_time
            verdict = format_target(ratio, target)
            rows.append([name, label, 1e3 * fit_time, 1e3 * peer_times[peer], ratio, verdict])
    header = ["channels × standards", "fit", "calibd, ms", "chemotools, ms", "ratio", "target"]
    print_table("Transfer fits beside chemotools", header, rows)


def time_jobs(data_directory: Path) -> None:
    """Time the jobs that have a target in seconds, and `compare`."""
    corn = [read_spectra(data_directory / "corn" / f"{name}.csv") for name in ("m5", "mp5")]
    primary, scans = simulate_instruments(1000)
    targets = SimulatedProcess.targets
    model = fit(primary, targets)
    jobs = {
        f"`auto`, 200 × 1,000, 3 targets, {count} standards": (
            partial(Auto().adapt, load_transfer_inputs(model, scans.take(range(count))).data),
            "under 1",
        )
        for count in (10, 200)
    }
    jobs["RF-DOSC, corn, 80 samples, 4 targets"] = (
        partial(RFDOSC().adapt, build_benchmark_data(*corn, CORN_TARGETS, 30)),
        "under 10",
    )
    job = partial(compare, model, scans.take(range(10)))
    jobs["`compare`, 200 × 1,000, 3 targets, 10 standards"] = (job, "")
    rows = [[name, measure_time(job), target] for name, (job, target) in jobs.items()]
    print_table("Whole jobs", ["job", "seconds", "target"], rows)


def measure_scaling() -> None:
    """Time every method, with parameter tuning, for one target."""
    inputs = [
        build_benchmark_data(*simulate_instruments(c, n), ("moisture",), count)
        for n, c, count in SIZES
    ]
    resident_mb = psutil.Process().memory_info().rss / 2**20
    rows = []
    for name, method in METHODS.items():
        fits = [partial(method().adapt, data) for data in inputs]
        rows.append(
            [
                name,
                *(1e3 * measure_time(run_fit, 0.05) for run_fit in fits),
                measure_peak_bytes(fits[-1]) / 2**20,
            ]
        )
    header = ["method", *(f"{n:,} × {c:,} × {k}" for n, c, k in SIZES), "peak MB at the last"]
    print_table("Milliseconds to fit, by samples × channels × standards", header, rows)
    total_mb = resident_mb + max(row[-1] for row in rows)
    print(
        f"\nWith the process's own {resident_mb:.0f} MB, "
        f"the most is {total_mb:.0f} MB; target: 1 GB."
    )


if __name__ == "__main__":
    parser = create_parser(__doc__)
    parts = ("peers", "jobs", "scaling")
    parser.add_argument("--only", choices=parts, help="run one table")
    args = parser.parse_args()
    runs = (
        partial(compare_with_chemotools, args.data),
        partial(time_jobs, args.data),
        measure_scaling,
    )
    with threadpool_limits(1):
        for part, run in zip(parts, runs, strict=True):
            if args.only in (None, part):
                run()
