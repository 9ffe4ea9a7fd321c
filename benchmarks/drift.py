"""Drift detection and refits at default settings, on real spectra with injected faults."""

from collections import defaultdict
from itertools import product

import numpy as np
from chemotools.datasets import load_fermentation_test, load_fermentation_train

from benchmarks.drift_cases import (
    FAULTS,
    INITIAL_SCANS,
    STREAMS,
    Case,
    SimulatedLine,
    build_cases,
    format_count,
    predict_values,
)
from benchmarks.drift_evidence import report_activations, report_imitations, report_swaps
from benchmarks.harness import create_parser, print_table
from calibd import Spectra
from calibd.arrays import Floats
from calibd.messages.kinds import EventType
from calibd.refit.inline import InlineMonitor
from calibd.sim import faults
from calibd.sim.faults import Fault
from calibd.spectra.axis import Axis
from calibd.workflows.fit import fit

FERMENTATION_SCAN_PERIOD_H = 1.28 / 60
CORRECTABLE_FAULTS = ("axis shift", "baseline")
DETECTION_DEADLINE_SCANS = 20


def report_false_alarms(cases: list[Case], scan_count: int) -> None:
    """Run the first case of each name through every stream, without a fault."""
    rows = []
    for case in reversed({case.name: case for case in reversed(cases)}.values()):
        alarm_counts, refit_count, has_number = [], 0, []
        for stream in STREAMS:
            line = SimulatedLine(case, stream, initial_scans=0)
            for _ in range(scan_count // len(STREAMS) // 1000):
                has_number += [result.status.has_number for result in line.run_process(1000, 200)]
            alarm_counts.append(len(line.get_event_times(EventType.DRIFT_DETECTED)))
            refit_count += len(line.get_activated_models())
        totals = sum(alarm_counts), refit_count, f"{np.mean(has_number):.1%}"
        rows.append((case.name, *alarm_counts, *totals))
    header = ("model", *STREAMS, "alarms (≤ 1 per 100,000)", "refits (0)", "with a number")
    title = f"1. In control: {scan_count:,} scans a row, shared equally among the streams"
    print_table(title, header, rows)


def measure_process_shift(
    case: Case, seed: int, fault: Fault | None, shift_sd: float
) -> tuple[float, float, float, float]:
    """Measure a process shift 200 to 300 scans after it, relative to its fault-free size.

    Returns the ratios for calibd, for no refit and for mean re-centring, and the fraction of
    scans for which calibd published a value.
    """
    line = SimulatedLine(case, "lots", seed)
    line.process.shift_sd = shift_sd
    line.instrument.faults += [fault] if fault else []
    line.run_process(200)
    window, target = line.scans, case.model.targets[0]
    published = np.array([result.fields[target] for result in line.run_process(100)], dtype=float)

    control = SimulatedLine(case, "lots", seed, initial_scans=0)
    unshifted_spectra = control.process.draw_samples(INITIAL_SCANS + 300).spectra[-100:]
    unshifted = predict_values(case.model, unshifted_spectra)
    true_shift, no_refit, recentered = (
        np.mean(predict_values(case.model, spectra) - unshifted)
        for spectra in (line.samples.spectra, line.scans, case.recenter_spectra(line.scans, window))
    )
    has_number = np.isfinite(published)
    shift = np.mean((published - unshifted)[has_number]) if has_number.any() else np.nan
    return shift / true_shift, no_refit / true_shift, recentered / true_shift, has_number.mean()


def report_process_shifts(cases: list[Case]) -> None:
    """Report how much of a true process shift is published, with and without a fault."""
    rows = []
    for label, fault in (
        ("none", None),
        ("axis shift, half a channel", faults.shift_axis(0.5)),
        ("curved baseline, 0.01", faults.add_baseline(curve=0.01)),
    ):
        runs = [
            measure_process_shift(case, index, fault, shift_sd)
            for index, case in enumerate(cases)
            for shift_sd in ((1.0, -2.0) if index % 4 < 2 else (-1.0, 2.0))
        ]
        *ratios, valid_fractions = np.array(runs).T
        cells = [f"{np.nanmedian(column):.2f} ({np.nanmin(column):.2f})" for column in ratios]
        rows.append(
            (label, format_count(ratios[0] >= 0.95), *cells, f"{valid_fractions.mean():.1%}")
        )
    header = ("fault as well", "≥ 0.95", "calibd", "no refit", "re-centred", "with a number")
    print_table("2. A shift of 1 or 2 SD, over its fault-free size: median (least)", header, rows)


def report_fermentation() -> None:
    """Monitor a real process that moves far outside its calibration set."""
    train, train_glucose = load_fermentation_train()
    test, hplc = load_fermentation_test()
    scans, axis = test.to_numpy(), Axis.from_values(train.columns.astype(float), "cm-1")

    def build_calibration_set(spectra: Floats, glucose: Floats) -> Spectra:
        ids = tuple(map(str, range(len(spectra))))
        return Spectra(ids, axis, spectra, columns={"glucose": tuple(map(str, glucose))})

    mixtures = build_calibration_set(train.to_numpy(), train_glucose.to_numpy().ravel())
    # A model of the run's start includes the broth, so the acceptance tests meet smaller changes.
    early_rows = np.arange(0, len(scans) // 3, 6)
    early_glucose = np.interp(early_rows * FERMENTATION_SCAN_PERIOD_H, hplc.time, hplc.glucose)
    first_third = build_calibration_set(scans[early_rows], early_glucose)
    counted_types = (EventType.DRIFT_DETECTED, EventType.REFIT_STARTED, EventType.MODEL_ACTIVATED)
    rows = []
    for label, calibration, crop in (
        ("mixtures, all channels", mixtures, None),
        ("mixtures, 950–1550 cm⁻¹", mixtures, (950, 1550)),
        ("the run's first third, 950–1550 cm⁻¹", first_third, (950, 1550)),
    ):
        monitor = InlineMonitor(fit(calibration, "glucose", crop=crop))
        valid_fraction = np.mean([r.status.has_number for r in monitor.feed_spectra(scans)])
        counts = map([event.type for event in monitor.events].count, counted_types)
        rows.append((label, len(scans), f"{valid_fraction:.0%}", *counts))
    header = ("model", "scans", "with a number", "alarms", "refits tried", "activated (0)")
    print_table("2. chemotools' fermentation run", header, rows)


def measure_detection(case: Case, line: SimulatedLine, scan_count: int) -> tuple[float, bool]:
    """Run a faulty line; return the alarm delay, and whether the fault was flagged in time.

    A fault is flagged by an alarm, or by the status of most scans just before the deadline.
    """
    results = line.run_process(scan_count)
    delay = min(line.get_event_times(EventType.DRIFT_DETECTED), default=np.inf) - INITIAL_SCANS
    rows = slice(DETECTION_DEADLINE_SCANS // 2, DETECTION_DEADLINE_SCANS)
    statuses = np.array([result.status for result in results[rows]])
    # A status that the sample also gets without the fault does not count.
    fault_free_statuses = case.model.predict(line.samples.spectra[rows]).status_code
    flagged_fraction = np.mean((statuses != 0) & (statuses != fault_free_statuses))
    return delay, delay <= DETECTION_DEADLINE_SCANS or flagged_fraction >= 0.8


def measure_recovery(case: Case, line: SimulatedLine, fault: Fault) -> tuple[float, ...]:
    """Measure the RMSEP of a faulty line, relative to its fault-free value.

    Returns the ratios for calibd, for no refit and for mean re-centring, and whether standards
    were requested.
    """
    spectra = fault(case.spectra)
    errors = case.compare_refits(line, spectra, line.scans[:160])
    needs_standards = bool(line.get_event_times(EventType.STANDARDS_NEEDED))
    return (*errors / case.compute_rmsep(case.spectra), needs_standards)


def report_doubling_faults(cases: list[Case]) -> None:
    """Report the detection and the correction of the smallest faults that double the RMSEP."""
    detections, recoveries = defaultdict(list), defaultdict(list)
    for index, case in enumerate(cases):
        for kind, (sign, direction) in product(FAULTS, ((1, "up"), (-1, "down"))):
            if (fault := case.find_doubling_fault(kind, sign)) is None:
                continue
            is_visible, is_correctable = case.is_visible(fault), kind in CORRECTABLE_FAULTS
            streams = {"varied": ("lots", "blend")[(index // 2 + (sign > 0)) % 2]}
            if is_correctable and sign > 0:
                streams["steady"] = "steady"
            for variety, stream in streams.items():
                line = SimulatedLine(case, stream, index)
                line.instrument.faults.append(fault)
                detection = measure_detection(case, line, 300 if is_correctable else 40)
                detections[kind, direction].append((is_visible, *detection))
                if is_correctable:
                    recoveries[kind, variety, is_visible].append(
                        measure_recovery(case, line, fault)
                    )

    rows = []
    for key, runs in detections.items():
        is_visible, delays, is_flagged = map(np.array, zip(*runs, strict=True))
        delays = delays[is_visible]
        counts = map(format_count, (is_flagged[is_visible], delays <= DETECTION_DEADLINE_SCANS))
        median = f"{np.median(delays):.0f}" if len(delays) else ""
        rows.append((*key, *counts, median, format_count(is_flagged[~is_visible])))
    header = ("fault", "", "flagged (all)", "alarm raised", "median scans", "flagged, if faint")
    print_table("3. Within 20 scans of a fault that doubles the error and shows", header, rows)

    rows = []
    recoveries["both", "varied", None] = [
        run for (_, variety, _), runs in recoveries.items() if variety == "varied" for run in runs
    ]
    for (kind, variety, is_visible), runs in sorted(recoveries.items()):
        *ratios, needs_standards = np.array(runs).T
        label = {True: f"{kind}, shows", False: f"{kind}, faint", None: "all"}[is_visible]
        counts = format_count(ratios[0] <= 1.2), int(needs_standards.sum())
        rows.append((label, variety, *counts, *np.median(ratios, axis=1)))
    header = ("fault", "samples", "≤ 1.2 (90% if varied)", "asked for standards")
    header += ("calibd", "no refit", "re-centred")
    print_table("3. RMSEP after 300 scans, over its fault-free value: medians", header, rows)


def main() -> None:
    """Print every table, or those that `--only` selects."""
    parser = create_parser(__doc__)
    parser.add_argument("--runs", type=int, default=1, help="splits of each data set")
    parser.add_argument("--first-seed", type=int, default=20, help="lower seeds tuned the limits")
    parser.add_argument("--confirm", action="store_true", help="use the confirmation instruments")
    parser.add_argument("--scans", type=int, default=100_000, help="in-control scans per model")
    parser.add_argument("--imitations", type=int, default=1056, help="minimum imitation runs")
    parser.add_argument("--only", default="12345", help="the table numbers to print, such as 35")
    args = parser.parse_args()
    seeds = range(args.first_seed, args.first_seed + args.runs)
    cases = build_cases(args.data, seeds, confirm=args.confirm)
    if "1" in args.only:
        report_false_alarms(cases, args.scans)
    if "2" in args.only:
        report_process_shifts(cases)
        report_fermentation()
    if "3" in args.only:
        report_doubling_faults(cases)
    if "4" in args.only:
        report_swaps(cases)
    if "5" in args.only:
        report_activations(cases)
        report_imitations(cases, args.imitations)


if __name__ == "__main__":
    main()
