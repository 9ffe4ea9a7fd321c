"""The models, streams and faults of the drift benchmark."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.accuracy_pairs import InstrumentPair, load_confirmation_pairs, load_protocol_pairs
from calibd import Spectra
from calibd.arrays import Floats
from calibd.messages.kinds import EventType
from calibd.messages.outbound import Result
from calibd.model.model import Model
from calibd.monitor.scoring import predict_targets
from calibd.numerics.scale import compute_rms
from calibd.numerics.splits import select_kennard_stone
from calibd.refit.inline import InlineMonitor
from calibd.sim import faults
from calibd.sim.faults import Fault
from calibd.sim.instrument import SimulatedInstrument, make_secondary
from calibd.sim.process import RealProcess, SimulatedProcess
from calibd.workflows.fit import fit
from calibd.workflows.transfer.adapt import transfer_model

# Real spectra contain their own noise; this much more makes the scans of one sample distinct.
NOISE_SD = 1e-5
INITIAL_SCANS = 200
# The sample sequences: each sample for ten scans on average, an autocorrelated mixture, a new
# sample in each scan, a mixture that changes a hundred times more slowly, and one constant sample.
STREAMS = {
    "lots": {"autocorrelation": 0.9},
    "blend": {"autocorrelation": 0.9, "blend": True},
    "unrelated": {"autocorrelation": 0.0},
    "slow": {"autocorrelation": 0.999, "blend": True},
    "steady": {"autocorrelation": 1.0},
}
# For each kind, a function from a size to the fault, and the largest plausible size.
FAULTS: dict[str, tuple[Callable[[float], Fault], float]] = {
    "axis shift": (faults.shift_axis, 3.0),
    "baseline": (lambda size: faults.add_baseline(size / 4, size / 2, size), 0.2),
    "gain": (lambda size: faults.scale_gain(1 + size), 0.2),
    "lamp": (faults.change_lamp, 0.05),
}


class Case(NamedTuple):
    """A single-target model, and test samples on its instrument.

    Attributes
    ----------
    spectra, values : (samples, channels), (samples,)
        The test samples, which are not in the calibration set.
    swapped_spectra : (samples, channels) or None
        The same samples on the other instrument of the pair, unless its axis differs.
    standards, swapped_standards : Spectra
        The ten standards on the two instruments.
    """

    data_set: str
    seed: int
    model: Model
    spectra: Floats
    values: Floats
    swapped_spectra: Floats | None
    standards: Spectra
    swapped_standards: Spectra

    @property
    def name(self) -> str:
        """A row label, such as "corn, transferred"."""
        return f"{self.data_set}, {'transferred' if self.model.standards else 'primary'}"

    def compute_rmsep(self, spectra: Floats, model: Model | None = None) -> float:
        """Return the RMSEP on these scans of the test samples; by default of the case's model."""
        return float(compute_rms(predict_values(model or self.model, spectra) - self.values))

    def recenter_spectra(self, spectra: Floats, window: Floats) -> Floats:
        """Apply the naive refit, which moves the mean of `window` to the calibration mean."""
        recentered = spectra - window.mean(axis=0)
        recentered[:, slice(*self.model.window)] += self.model.expected_spectra.mean(axis=0)
        return recentered

    def compare_refits(self, line: SimulatedLine, spectra: Floats, window: Floats) -> Floats:
        """Return the RMSEP of the line's model, of no refit, and of re-centring on `window`."""
        refitted = self.compute_rmsep(spectra, line.get_active_model())
        recentered = self.compute_rmsep(self.recenter_spectra(spectra, window))
        return np.array([refitted, self.compute_rmsep(spectra), recentered])

    def find_doubling_fault(self, kind: str, sign: int) -> Fault | None:
        """Bisect for the fault that doubles the RMSEP; None if its size would be implausible."""
        make_fault, high = FAULTS[kind]
        low, target_rmsep = 0.0, 2 * self.compute_rmsep(self.spectra)
        if self.compute_rmsep(make_fault(sign * high)(self.spectra)) < target_rmsep:
            return None
        for _ in range(12):
            size = (low + high) / 2
            is_above = self.compute_rmsep(make_fault(sign * size)(self.spectra)) > target_rmsep
            low, high = (low, size) if is_above else (size, high)
        return make_fault(sign * high)

    def is_visible(self, fault: Fault) -> bool:
        """Test whether `fault` at least doubles the median residual of a ten-component PCA."""
        calibration = self.model.expected_spectra - self.model.expected_spectra.mean(axis=0)
        loadings = np.linalg.svd(calibration, full_matrices=False)[2][:10]
        change = (fault(self.spectra) - self.spectra).mean(axis=0)
        rows = self.model.conform(np.vstack([change, self.spectra - self.spectra.mean(axis=0)]))
        fault_norm, *sample_norms = np.linalg.norm(rows - rows @ loadings.T @ loadings, axis=1)
        return bool(np.hypot(fault_norm, np.median(sample_norms)) >= 2 * np.median(sample_norms))


class SimulatedLine(InlineMonitor):
    """A monitor on a stream of a case's samples, after `initial_scans` in-control scans.

    Attributes
    ----------
    samples, scans
        The samples of the last `run_process` call, and their spectra as measured.
    """

    def __init__(
        self, case: Case, stream: str, seed: int = 0, initial_scans: int = INITIAL_SCANS
    ) -> None:
        super().__init__(case.model)
        seed += 1000 * case.seed
        self.process = RealProcess(case.spectra, case.values, seed, **STREAMS[stream])
        self.instrument = SimulatedInstrument(noise=NOISE_SD, seed=seed)
        self.run_process(initial_scans)
        self.events.clear()

    def run_process(self, count: int, batch: int = 20) -> list[Result]:
        """Draw, scan and score the next `count` samples."""
        self.samples = self.process.draw_samples(count)
        self.scans = self.instrument.scan(self.samples.spectra)
        return self.feed_spectra(self.scans, batch=batch)

    def scan_standards(self, standards: Spectra, *, refit_after_each: bool = False) -> Spectra:
        """Scan the standards, run the refits that they trigger, and return the scans."""
        self.auto_refit, scans = refit_after_each, self.instrument.scan_table(standards)
        for standard_id, spectrum in zip(scans.ids, scans.values, strict=True):
            self.feed_spectra(spectrum[None], standard=standard_id)
        self.auto_refit = True
        self.run_pending_refits()
        return scans

    def get_active_model(self) -> Model:
        """Return the model that scores the next scan."""
        return self.archive.get_model(self.monitor.get_summary().products[""].model)

    def get_activated_models(self) -> list[Model]:
        """Return the models that refits have activated, in order."""
        events = (event for event in self.events if event.type == EventType.MODEL_ACTIVATED)
        return [self.archive.get_model(event.model) for event in events]

    def get_event_times(self, event_type: EventType) -> list[float]:
        """Return the time of each event of this type. Scans are one second apart."""
        return [event.time for event in self.events if event.type == event_type]


def predict_values(model: Model, spectra: Floats) -> Floats:
    """Return the (scans,) predictions of the first target, whatever their status."""
    return predict_targets(model, model.conform(spectra))[:, 0]


def build_cases(data_directory: Path, seeds: range, *, confirm: bool = False) -> list[Case]:
    """Build a case for each data set, seed and target: on the primary, and after a transfer."""
    load_pairs = _load_confirmation_data_sets if confirm else load_protocol_pairs
    cases = []
    for data_set, pairs in load_pairs(data_directory).items():
        for seed in seeds:
            primary, secondary, targets = pair = pairs[seed % len(pairs)]
            train, test = pair.split_rows(seed)
            standard_rows = train[select_kennard_stone(primary.values[train], 10)]
            can_swap = primary.axis.is_close(secondary.axis)
            for target in targets:
                values = primary.get_numbers(target)
                rows = test[np.isfinite(values[test])]
                primary_model = fit(primary.take(train), target)
                secondary_model = transfer_model(primary_model, secondary.take(standard_rows))
                for model, table, other_table in (
                    (primary_model, primary, secondary),
                    (secondary_model, secondary, primary),
                ):
                    swapped = other_table.values[rows] if can_swap else None
                    samples = table.values[rows], values[rows], swapped
                    standards = table.take(standard_rows), other_table.take(standard_rows)
                    cases.append(Case(data_set, seed, model, *samples, *standards))
    return cases


def format_count(flags: Iterable[bool]) -> str:
    """Format the number of true flags, such as "17 of 18"."""
    flags = list(flags)
    return f"{sum(flags)} of {len(flags)}"


def _load_confirmation_data_sets(data_directory: Path) -> dict[str, list[InstrumentPair]]:
    """Load other transfer directions, instruments and manufacturers, and add a simulated pair."""
    pairs = load_confirmation_pairs(data_directory)
    samples, targets = SimulatedProcess(seed=7).collect_samples(160), ("moisture", "protein")
    simulated = SimulatedInstrument().scan_table(samples), make_secondary().scan_table(samples)
    sugarcane = pairs["sugarcane, across makers"]
    return {
        "corn": [pair._replace(targets=targets) for pair in pairs["corn, reversed"]],
        "tablet": pairs["tablet, reversed"],
        "wheat": pairs["wheat, other pairs"],
        "sugarcane": [pair._replace(targets=("TS", "CP")) for pair in sugarcane],
        "simulator": [InstrumentPair(*simulated, targets)],
    }
