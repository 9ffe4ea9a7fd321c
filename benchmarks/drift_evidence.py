"""The drift benchmark's trials of refits from standards, lab values and imitations of faults."""

from collections import defaultdict
from collections.abc import Iterator
from functools import reduce
from itertools import islice

import numpy as np
from msgspec import structs

from benchmarks.drift_cases import STREAMS, Case, SimulatedLine, format_count
from benchmarks.harness import print_table
from calibd.arrays import Floats
from calibd.messages.inbound import Command, Lab
from calibd.messages.kinds import Action, EventType, RefitKind
from calibd.sim import faults
from calibd.sim.faults import Fault
from calibd.workflows.transfer.adapt import transfer_model

WATER_BANDS_NM = (970, 1450, 1940)
IMITATION_STREAMS = ("lots", "unrelated", "steady")


def make_swapped_line(case: Case, seed: int) -> SimulatedLine:
    """Return a line whose instrument was replaced 300 scans ago."""
    line = SimulatedLine(case, "lots", seed)
    line.process.spectra = case.swapped_spectra
    line.run_process(300)
    return line


def report_swaps(cases: list[Case]) -> None:
    """Report the recovery, with ten standards, from a swap for another real instrument."""
    runs_by_data_set = defaultdict(list)
    for index, case in enumerate(cases):
        if (spectra := case.swapped_spectra) is None:
            continue
        line = make_swapped_line(case, index)
        needs_standards, window = bool(line.get_event_times(EventType.STANDARDS_NEEDED)), line.scans
        standards = line.scan_standards(case.swapped_standards, refit_after_each=index % 4 > 1)
        valid_fraction = np.mean([result.status.has_number for result in line.run_process(200)])
        offline_rmsep = case.compute_rmsep(spectra, transfer_model(case.model, standards))
        ratios = case.compare_refits(line, spectra, window) / offline_rmsep
        runs_by_data_set[case.data_set].append((needs_standards, valid_fraction, *ratios))
    rows = []
    for data_set, runs in runs_by_data_set.items():
        needs_standards, valid_fractions, *ratios = np.array(runs).T
        counts = format_count(needs_standards > 0), format_count(ratios[0] <= 1.1)
        cells = [f"{np.median(column):.2f} ({column.max():.2f})" for column in ratios]
        rows.append((data_set, *counts, *cells, f"{valid_fractions.mean():.1%}"))
    header = ("data", "asked for standards", "≤ 1.1", "calibd", "no refit", "re-centred")
    header += ("with a number",)
    print_table("4. After a swap, RMSEP over an offline transfer's: median (worst)", header, rows)


def iter_evidence_trials(case: Case, seed: int) -> Iterator[tuple[str, SimulatedLine]]:
    """Yield labelled lines that have received standards or lab values, some of them wrong."""
    rng = np.random.default_rng(seed)
    for is_swapped, count, has_wrong_standard in (
        (True, 3, True),
        (True, 10, False),
        (True, 5, True),
        (False, 3, True),
        (False, 10, True),
    ):
        if is_swapped and case.swapped_spectra is None:
            continue
        line = make_swapped_line(case, seed) if is_swapped else SimulatedLine(case, "lots", seed)
        standards = (case.swapped_standards if is_swapped else case.standards).take(range(count))
        if has_wrong_standard:
            values, spectra = standards.values.copy(), line.process.spectra
            values[rng.integers(count)] = spectra[rng.integers(len(spectra))]
            standards = structs.replace(standards, values=values)
        line.scan_standards(standards, refit_after_each=not has_wrong_standard)
        line.run_process(20)
        condition = ", one wrong" if has_wrong_standard else " one by one"
        yield f"{'swap' if is_swapped else 'no change'}, {count} standards{condition}", line

    gain_fault = case.find_doubling_fault("gain", 1)
    for label, spectra in (
        ("no change", case.spectra),
        ("gain", gain_fault and gain_fault(case.spectra)),
        ("swap", case.swapped_spectra),
    ):
        if spectra is None:
            continue
        line = SimulatedLine(case, "lots", seed)
        line.process.spectra = spectra
        outlier_index = rng.integers(8)
        for index, row in enumerate(rng.permutation(len(spectra))[:24]):
            line.run_process(10)
            line.feed_spectra(spectra[[row]], sample=f"s{index}")
            # A misplaced decimal point, or an error of about four standard deviations.
            outlier_factor = rng.choice([10, 1 + 4 * case.values.std() / case.values.mean()])
            value = float(case.values[row] * (outlier_factor if index == outlier_index else 1))
            line.handle_input(Lab(sample=f"s{index}", values={case.model.targets[0]: value}))
        yield f"{label}, 24 lab values, one outlier", line


def report_activations(cases: list[Case]) -> None:
    """Compare the RMSEP of every activated model with that of the model that it replaced."""
    histories = defaultdict(list)
    for index, case in enumerate(cases):
        for label, line in iter_evidence_trials(case, index):
            models = case.model, *line.get_activated_models()
            rmseps = [case.compute_rmsep(line.process.spectra, model) for model in models]
            histories[label].append(np.array(rmseps))
    rows = []
    for label, runs in histories.items():
        ratios = np.concatenate([rmseps[1:] / rmseps[:-1] for rmseps in runs])
        max_ratio = float(ratios.max()) if len(ratios) else ""
        overall = float(np.median([rmseps[-1] / rmseps[0] for rmseps in runs]))
        rows.append((label, len(runs), len(ratios), int((ratios > 1.2).sum()), max_ratio, overall))
    header = ("evidence", "runs", "activated", "over 1.2 (0)", "worst", "median, over no refit")
    print_table("5. RMSEP of an activated model over that of the one it replaced", header, rows)


def iter_imitations(axis_nm: Floats, rng: np.random.Generator) -> Iterator[tuple[str, str, Fault]]:
    """Endlessly yield a label, a stream and a change of the sample that resembles a fault.

    The refit tests for a single shifted band and for a pure gain, so half the changes are neither.
    """
    bands = [band for band in WATER_BANDS_NM if axis_nm.min() < band < axis_nm.max()]
    while True:
        yield "one sample", "steady", faults.scale_gain(1.0)
        for label, centers in (("one water band", [rng.choice(bands)]), ("all water bands", bands)):
            for distance_nm in (0.05, 0.2, 0.5, 1.0):
                width_nm, shift_nm = rng.uniform(20, 80), distance_nm * rng.choice([-1, 1])
                shifts = [faults.shift_band(axis_nm, c, width_nm, shift_nm) for c in centers]
                yield f"{label}, 0.05–1 nm", rng.choice(IMITATION_STREAMS), compose_faults(*shifts)
        gain = rng.uniform(-0.08, 0.08)
        scatter = faults.scale_gain(1 + gain, gain / 4)
        yield "scatter, up to 8%", rng.choice(IMITATION_STREAMS), scatter
        gain, tilt, offset = rng.uniform(-1, 1, 3) * (0.08, 0.02, 0.04)
        scatter = compose_faults(faults.scale_gain(1 + gain, tilt), faults.add_baseline(offset))
        yield "scatter, with any tilt and offset", rng.choice(IMITATION_STREAMS), scatter


def compose_faults(*changes: Fault) -> Fault:
    """Return the fault that applies `changes` from left to right."""
    return lambda spectra: reduce(lambda changed, change: change(changed), changes, spectra)


def report_imitations(cases: list[Case], min_run_count: int) -> None:
    """Report the harm from refits after imitations of faults, half of them with a process shift.

    A refit is commanded if the monitor starts none.
    """
    runs_by_label = defaultdict(list)
    for index, case in enumerate(cases):
        rng = np.random.default_rng([case.seed, index])
        imitations = iter_imitations(case.model.axis.values, rng)
        for label, stream, change in islice(imitations, -(-min_run_count // len(cases))):
            line = SimulatedLine(case, "lots", int(rng.integers(1000)), initial_scans=100)
            line.process.spectra = change(case.spectra)
            line.process.autocorrelation = STREAMS[stream]["autocorrelation"]
            line.process.shift_sd = rng.choice([0, 0, -2, 2])
            line.run_process(200, batch=50)
            if not line.get_event_times(EventType.REFIT_STARTED):
                line.handle_input(Command(action=Action.REFIT, kind=RefitKind.FAULT_CORRECTION))
            refit, no_refit, recentered = case.compare_refits(
                line, line.process.spectra, line.scans
            )
            is_activated = bool(line.get_activated_models())
            runs_by_label[label].append((is_activated, refit / no_refit, recentered / no_refit))
    runs_by_label["all"] = [run for runs in runs_by_label.values() for run in runs]
    rows = []
    for label, runs in runs_by_label.items():
        is_activated, *ratios = np.array(runs).T
        cells = [cell for column in ratios for cell in (format_count(column > 1.2), column.max())]
        rows.append((label, int(is_activated.sum()), *cells))
    header = ("change", "activated", "over 1.2 (< 0.5%)", "worst", "re-centred: over 1.2", "worst")
    print_table("5. Imitations of faults: RMSEP over that with no refit", header, rows)
