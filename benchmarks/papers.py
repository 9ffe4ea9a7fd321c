"""Rerun the DTW, JSDA and RF-DOSC papers' own protocols, and test what each one claims."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.accuracy_pairs import CORN_TARGETS, CORRUPT_WHEAT
from benchmarks.harness import create_parser, measure_time, print_table
from calibd import read_spectra
from calibd.arrays import Floats, Ints
from calibd.numerics.scale import compute_rms
from calibd.numerics.splits import select_kennard_stone
from calibd.transfer import CCA, DOSC, DS, DTW, JSDA, MSC, PDS, RFDOSC, SBC, TCR, TransferData
from calibd.transfer.base import TransferMethod
from calibd.transfer.data import build_transfer_data
from calibd.workflows.compare import compute_arms, compute_correction_rate

TABLET_TARGETS = ("weight", "hardness", "assay")
# As printed by Wang, Yang, Pan and Li: the abstract's SEP, and table 1's correction rate.
PRINTED_SEP = {"mp5": (0.1267, 0.0982, 0.1569, 0.4051), "mp6": (0.1548, 0.0819, 0.1366, 0.3836)}
PRINTED_RATE = {"mp5": (0.9266, 0.9688, 0.9604, 0.9668), "mp6": (0.9639, 0.9775, 0.9611, 0.9714)}


class PaperCase(NamedTuple):
    """One property on one pair of instruments, split into calibration and test rows."""

    name: str
    axis: Floats
    primary: Floats
    secondary: Floats
    values: Floats
    calibration: Ints
    test: Ints

    def build_data(self, standard_count: int | None = None) -> TransferData:
        """Select `standard_count` standards by Kennard–Stone; by default the calibration set."""
        x, scans = self.primary[self.calibration], self.secondary[self.calibration]
        data = build_transfer_data(x, self.values[self.calibration], scans, x)
        return (
            data.with_standards(select_kennard_stone(x, standard_count)) if standard_count else data
        )

    def compute_rmsep(self, method: TransferMethod | None, data: TransferData) -> float:
        """Fit `method`, if any, and return the RMSEP on the secondary's test spectra."""
        regression = method.adapt(data) if method else data.regression
        errors = regression(self.secondary[self.test])[:, 0] - self.values[self.test]
        return float(compute_rms(errors))

    def compute_test_arms(self, method: TransferMethod) -> tuple[float, float]:
        """Return the ARMS of the test spectra before and after the fitted `method`."""
        before, after = method.compute_differences(
            self.secondary[self.test], self.primary[self.test]
        )
        return compute_arms(before), compute_arms(after)


def load_cases(
    directory: Path,
    pair: tuple[str, str],
    targets: Sequence[str],
    calibration_fraction: float | None,
) -> list[PaperCase]:
    """Split by Kennard–Stone, or by the prefix of the ids if `calibration_fraction` is None."""
    primary, secondary = (read_spectra(directory / f"{name}.csv") for name in pair)
    assert primary.ids == secondary.ids
    # The paper does not mention this corrupt scan, which alone would decide the wheat results.
    rows = [row for row, name in enumerate(primary.ids) if name != CORRUPT_WHEAT]
    primary, secondary = primary.take(rows), secondary.take(rows)
    if calibration_fraction is None:
        split = [np.flatnonzero(np.char.startswith(primary.ids, kind)) for kind in ("cal", "test")]
    else:
        count = round(calibration_fraction * len(primary))
        selected = np.sort(select_kennard_stone(primary.values, count))
        split = [selected, np.setdiff1d(np.arange(len(primary)), selected)]
    spectra = (primary.axis.values, primary.values, secondary.values)
    label = f"{directory.name} {'→'.join(pair)}"
    return [
        PaperCase(f"{label} {name}", *spectra, primary.get_numbers(name), *split)
        for name in targets
    ]


def find_best_method(errors: dict[str, float]) -> str:
    """Return the name with the lowest error."""
    return min(errors, key=errors.__getitem__)


def run_dtw_protocol(data_directory: Path) -> None:
    """Run corn 50/30 and tablets 155/460, with every calibration sample as a standard."""
    groups = [
        load_cases(data_directory / "corn", ("m5", name), CORN_TARGETS, 50 / 80)
        for name in ("mp5", "mp6")
    ]
    groups.append(
        load_cases(data_directory / "tablet", ("instrument1", "instrument2"), TABLET_TARGETS, None)
    )
    rows, spectral_rows = [], []
    for group in groups:
        for case in group:
            data = case.build_data()
            # As published: the full-rank pseudo-inverse; no band, and least squares on each run.
            methods = {
                "DS": DS(len(case.calibration)),
                "PDS": PDS(),
                "DTW": DTW(band=len(case.axis), n_components=5),
            }
            errors = {name: case.compute_rmsep(method, data) for name, method in methods.items()}
            untransferred, default = case.compute_rmsep(None, data), case.compute_rmsep(DTW(), data)
            rows.append(
                [case.name, untransferred, *errors.values(), find_best_method(errors), default]
            )

        standards = (data.secondary, data.primary)
        methods["PDS"].fit(*standards)
        path = methods["DTW"].path_
        shift = np.abs(np.diff(case.axis[path], axis=1))[:, 0]
        near_700 = shift[np.abs(case.axis[path[:, 0]] - 700) <= 30]
        times = [measure_time(lambda m=m, s=standards: m().fit(*s), 0.3) for m in (DTW, PDS)]
        spectral_rows.append(
            [
                case.name.rpartition(" ")[0],
                case.compute_test_arms(methods["DS"])[0],
                *(case.compute_test_arms(method)[1] for method in methods.values()),
                f"{np.mean(shift == 0):.0%}",
                f"{near_700.max():g}" if near_700.size else "",
                times[0] / times[1],
            ]
        )
    header = ["case", "no transfer", "DS", "PDS", "DTW", "lowest", "`dtw` with its defaults"]
    print_table("DTW paper: RMSEP", header, rows)
    wins = sum(row[5] == "DTW" for row in rows)
    print(f"\nDTW is lowest in {wins} of {len(rows)}; the paper says 4 of 8.")
    header = ["pair", "ARMS before", "DS", "PDS", "DTW", "path on the diagonal"]
    header += ["largest shift at 670–730 nm", "`dtw` ÷ `pds` fit time"]
    print_table("DTW paper: spectra and path", header, spectral_rows)


def run_jsda_protocol(data_directory: Path) -> None:
    """Run an 80/20 split against three methods with 15, 25 and 35 standards and two with none."""
    pairs = [
        ("corn", pair, CORN_TARGETS) for pair in (("m5", "mp5"), ("m5", "mp6"), ("mp5", "mp6"))
    ]
    pairs += [("wheat", pair, ("protein",)) for pair in (("a1", "a2"), ("a1", "a3"), ("a3", "a2"))]
    rows, wins = [], np.zeros(2, dtype=int)
    for data_set, pair, targets in pairs:
        for case in load_cases(data_directory / data_set, pair, targets, 0.8):
            subsets = [case.build_data(count) for count in (15, 25, 35)]
            paired = {
                m.__name__: [case.compute_rmsep(m(), p) for p in subsets] for m in (SBC, PDS, CCA)
            }
            full_data = case.build_data()
            unpaired = {m.__name__: case.compute_rmsep(m(), full_data) for m in (MSC, TCR, JSDA)}
            winner = find_best_method(
                {name: min(errors) for name, errors in paired.items()} | unpaired
            )
            wins += [winner == "JSDA", find_best_method(unpaired) == "JSDA"]
            triples = (" / ".join(f"{error:.3f}" for error in errors) for errors in paired.values())
            rows.append([case.name, *triples, *unpaired.values(), winner])
    header = ["case", *(f"{name}, 15 / 25 / 35" for name in paired), *unpaired, "lowest"]
    print_table("JSDA paper: RMSEP", header, rows)
    print(
        f"\nJSDA is lowest in {wins[0]} of {len(rows)}, and lowest of the three methods without "
        f"standards in {wins[1]}; the paper says in all."
    )


def run_rf_dosc_protocol(data_directory: Path) -> None:
    """Run corn 30/50, with the paper's own SEP, √(Σe² / (n − 1))."""
    rows, met_count = [], 0
    for name, printed in PRINTED_SEP.items():
        cases = load_cases(data_directory / "corn", ("m5", name), CORN_TARGETS, 30 / 80)
        for index, case in enumerate(cases):
            data, rf_dosc = case.build_data(), RFDOSC()
            methods = {"DS": DS(30), "PDS": PDS(), "DOSC": DOSC(), "RF-DOSC": rf_dosc}
            factor = np.sqrt(len(case.test) / (len(case.test) - 1))
            errors = {
                key: factor * case.compute_rmsep(method, data) for key, method in methods.items()
            }
            met_count += errors["RF-DOSC"] <= printed[index]
            rate = compute_correction_rate(*case.compute_test_arms(rf_dosc))
            rates = f"{rate:.1%} ({PRINTED_RATE[name][index]:.1%})"
            best, channel_count = find_best_method(errors), len(rf_dosc.channels_[0])
            rows.append([case.name, *errors.values(), printed[index], best, channel_count, rates])
    header = ["case", *methods, "paper's RF-DOSC", "lowest of ours", "channels (paper: 70)"]
    print_table("RF-DOSC paper: SEP", [*header, "correction rate (paper's)"], rows)
    wins = sum(row[6] == "RF-DOSC" and row[4] < row[3] for row in rows)
    print(f"\nRF-DOSC is lowest in {wins} of 8 (the paper: all), and meets its SEP in {met_count}.")


if __name__ == "__main__":
    directory = create_parser(__doc__).parse_args().data
    for run_protocol in (run_dtw_protocol, run_jsda_protocol, run_rf_dosc_protocol):
        run_protocol(directory)
