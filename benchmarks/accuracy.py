"""Transfer accuracy: RMSEP on the secondary ÷ RMSEP of a full PLS recalibration there.

The first min(200, 70%) of a seeded permutation calibrate, and the rest test. The standards are the
first 5, 10 or 20 by Kennard–Stone on the primary. A method sees the primary's calibration set and
the standards' spectra. calibd runs `fit` and `transfer_model` with their defaults; the peers and
the recalibration use centred PLS with 1 to 15 components by 10-fold cross-validation. Every test
scan counts, even one for which calibd would withhold its prediction. Means are geometric: within a
data set, then across them.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
from chemotools.adaptation import DirectStandardization, SpectralSpaceTransform
from msgspec import structs
from pycaltransfer.caltransfer import epo_fit
from scipy.stats import gmean
from tqdm import tqdm

from benchmarks.accuracy_pairs import (
    InstrumentPair,
    load_confirmation_pairs,
    load_protocol_pairs,
    load_reserve_pairs,
)
from benchmarks.harness import create_parser, print_table
from calibd import Model, Spectra, fit, transfer_model
from calibd.arrays import Floats
from calibd.calibration.pls import cross_validate, fit_pls
from calibd.model.regression import Regression
from calibd.model.steps import apply_steps
from calibd.numerics.scale import compute_rms
from calibd.numerics.splits import select_kennard_stone
from calibd.transfer.axes import find_overlap

STANDARD_COUNTS = (5, 10, 20)
TARGET_RATIOS = (1.05, 1.00, 0.97)
PROTOCOL_SEEDS = (0, 1, 2)
# No setting of `auto` was chosen on these or later seeds.
FIRST_FRESH_SEED = 200
PEERS = ("no transfer", "mean offset", "chemotools DS", "chemotools SST", "pycaltransfer EPO")
AUTO = "calibd auto"
REBUILD = "calibd rebuild"
# These two are calibrated on the secondary with every lab value. They separate the effect of the
# regression from that of the transfer.
REFITTED = "recalibration by calibd fit"
AUTO_REFITTED = "recalibration by auto's regression"

# RMSEP ratios by method and number of standards, then by data set.
type Ratios = dict[tuple[str, int], dict[str, list[float]]]


def fit_reference_pls(spectra: Floats, values: Floats) -> Regression:
    errors = cross_validate(spectra, values, np.arange(len(values)) % 10, 15).rmsecv
    components = (errors.argmin(axis=0) + 1).tolist()
    return Regression.from_steps((), *fit_pls(spectra, values, components))


def predict_with_peers(
    model: Regression,
    spectra: Floats,
    values: Floats,
    primary: Floats,
    secondary: Floats,
    test: Floats,
) -> list[Floats]:
    """Predict the secondary's `test` spectra with each of `PEERS`."""
    ds = DirectStandardization().fit(secondary, X_source=primary)
    sst = SpectralSpaceTransform().fit(secondary, X_source=primary)
    projection, _ = epo_fit(primary, secondary, 3)
    return [
        model(test),
        model(test + (primary - secondary).mean(axis=0)),
        model(ds.transform(test)),
        model(sst.transform(test)),
        fit_reference_pls(spectra @ projection, values)(test @ projection),
    ]


def evaluate_split(
    pair: InstrumentPair, seed: int, methods: dict[str, str]
) -> Iterator[tuple[str, int, Floats]]:
    """Yield each method's name, number of standards and (targets,) RMSEP ratios on one split."""
    train, test = pair.split_rows(seed)
    values = np.column_stack([pair.primary.get_numbers(name) for name in pair.targets])
    scans = pair.secondary.values

    def compute_rmsep(predicted: Floats) -> Floats:
        return compute_rms(predicted - values[test], axis=0, skip_nan=True)

    baseline_rmsep = compute_rmsep(fit_reference_pls(scans[train], values[train])(scans[test]))

    def compute_ratio(model: Model) -> Floats:
        return compute_rmsep(model.predictor(model.conform(scans[test]))) / baseline_rmsep

    # The peers need one axis, so they get the range that both instruments cover.
    overlap = find_overlap(pair.primary.axis, pair.secondary.axis)
    xp, xs = pair.primary.values[:, overlap.channels], apply_steps(overlap.steps, scans)
    primary_pls = fit_reference_pls(xp[train], values[train])
    model = fit(pair.primary.take(train), pair.targets)
    selected = train[select_kennard_stone(pair.primary.values[train], max(STANDARD_COUNTS))]
    for count in STANDARD_COUNTS:
        rows = selected[:count]
        predictions = predict_with_peers(
            primary_pls, xp[train], values[train], xp[rows], xs[rows], xs[test]
        )
        for name, predicted in zip(PEERS, predictions, strict=True):
            yield name, count, compute_rmsep(predicted) / baseline_rmsep
        standards: Spectra = structs.replace(pair.secondary.take(rows), columns={})
        for name, method in methods.items():
            transferred = transfer_model(model, standards, method=method)
            yield name, count, compute_ratio(transferred)
    if REBUILD in methods:
        labelled = structs.replace(pair.secondary, columns=pair.primary.columns)
        refitted = fit(labelled.take(train), pair.targets)
        for count in STANDARD_COUNTS:
            yield REFITTED, count, compute_ratio(refitted)
            yield (
                AUTO_REFITTED,
                count,
                compute_ratio(transfer_model(refitted, labelled.take(selected[:count]))),
            )


def measure_ratios(
    data_sets: dict[str, list[InstrumentPair]], seeds: Sequence[int], methods: dict[str, str]
) -> Ratios:
    ratios: Ratios = defaultdict(lambda: defaultdict(list))
    runs = [
        (name, pair, seed) for name, pairs in data_sets.items() for pair in pairs for seed in seeds
    ]
    for name, pair, seed in tqdm(runs, unit="split", leave=False, disable=None):
        for method, count, row in evaluate_split(pair, seed, methods):
            ratios[method, count][name].extend(row)
    return ratios


def average_ratios(ratios: Ratios, method: str, count: int, data_sets: Sequence[str]) -> float:
    return float(gmean([gmean(ratios[method, count][name]) for name in data_sets]))


def print_method_table(title: str, ratios: Ratios) -> None:
    data_sets = list(ratios[AUTO, STANDARD_COUNTS[0]])
    methods = dict.fromkeys(method for method, _ in ratios)
    rows = [
        [m, *(average_ratios(ratios, m, count, data_sets) for count in STANDARD_COUNTS)]
        for m in methods
    ]
    rows.append(["target for auto", *(f"≤ {target:.2f}" for target in TARGET_RATIOS)])
    print_table(title, ["Method", *(f"{count} standards" for count in STANDARD_COUNTS)], rows)


def print_data_set_table(title: str, ratios: Ratios) -> None:
    """Print the ratio of `auto` in each cell, with that of the best peer in brackets."""
    data_sets = list(ratios[AUTO, STANDARD_COUNTS[0]])

    def get_best_peer_ratio(count: int, names: Sequence[str]) -> float:
        return min(average_ratios(ratios, peer, count, names) for peer in PEERS)

    def format_cell(count: int, names: Sequence[str]) -> str:
        auto_ratio = average_ratios(ratios, AUTO, count, names)
        return f"{auto_ratio:.2f} ({get_best_peer_ratio(count, names):.2f})"

    rows = [
        [label, *(format_cell(count, names) for count in STANDARD_COUNTS)]
        for label, names in {**{name: [name] for name in data_sets}, "all": data_sets}.items()
    ]
    limits = (1 + (get_best_peer_ratio(count, data_sets) - 1) / 2 for count in STANDARD_COUNTS)
    rows.append(["target: half the best peer's loss", *(f"≤ {limit:.2f}" for limit in limits)])
    print_table(
        title, ["auto (best peer)", *(f"{count} standards" for count in STANDARD_COUNTS)], rows
    )


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument(
        "--fresh-seeds", type=int, default=1, help="splits for the confirmation; 0 skips it"
    )
    args = parser.parse_args()
    ratios = measure_ratios(
        load_protocol_pairs(args.data), PROTOCOL_SEEDS, {REBUILD: "rebuild", AUTO: "auto"}
    )
    print_method_table("RMSEP ÷ a recalibration's", ratios)
    print_data_set_table("The same, by data set", ratios)
    if args.fresh_seeds:
        seeds = range(FIRST_FRESH_SEED, FIRST_FRESH_SEED + args.fresh_seeds)
        print_method_table(
            "Fresh splits", measure_ratios(load_protocol_pairs(args.data), seeds, {AUTO: "auto"})
        )
        print_data_set_table(
            "Other pairs", measure_ratios(load_confirmation_pairs(args.data), seeds, {AUTO: "auto"})
        )
        print_data_set_table(
            "Pairs in reserve", measure_ratios(load_reserve_pairs(args.data), seeds, {AUTO: "auto"})
        )


if __name__ == "__main__":
    main()
