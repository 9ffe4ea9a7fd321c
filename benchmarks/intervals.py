"""Coverage of the 95% prediction interval on valid scans, and rejection of invalid scans.

The splits, standards and pairs are those of the accuracy benchmark.
"""

from collections import defaultdict

import numpy as np

import calibd
from benchmarks.accuracy_pairs import load_confirmation_pairs, load_protocol_pairs
from benchmarks.harness import create_parser, print_table
from calibd.numerics.splits import select_kennard_stone
from calibd.transfer.registry import METHODS

MIN_REPORTED_PERCENT = 97
MIN_COVERAGE_PERCENT = 92
MAX_COVERAGE_PERCENT = 98
# Methods that need no standards see this many calibration samples on the secondary, unpaired.
UNLABELLED_COUNT = 30
INVALID_SCAN_COUNT = 50
UNTRANSFERRED = "none: primary's model on the secondary"
RNG = np.random.default_rng(0)
CORRUPTIONS = {
    "zeros": lambda x: 0 * x,
    "a constant": lambda x: 0 * x + x.mean(axis=1, keepdims=True),
    "noise": lambda x: RNG.normal(x.mean(), x.std(), x.shape),
    "reversed": lambda x: x[:, ::-1],
    "as transmittance": lambda x: 10**-x,
    "as percent": lambda x: 100 * 10**-x,
    "negated": lambda x: -x,
}


def iter_trials(pair, seed, args):
    """Yield (method, standard count, model, test scans, lab values), the primary's model first."""
    calibration, test = pair.split_rows(seed)
    primary, scans = pair.primary.take(calibration), pair.secondary.take(test)
    standards = calibration[select_kennard_stone(primary.values, max(args.standards))]
    for targets in [pair.targets] if args.jointly else zip(pair.targets):
        model = calibd.fit(primary, targets)
        lab_values = np.column_stack([pair.primary.get_numbers(target)[test] for target in targets])
        yield "none: primary's model on the primary", 0, model, pair.primary.take(test), lab_values
        if scans.axis.is_close(primary.axis):
            yield UNTRANSFERRED, 0, model, scans, lab_values
        for method in args.methods:
            min_count = METHODS[method].min_standards
            for count in [n for n in args.standards if n >= min_count] if min_count else [0]:
                rows = standards[:count] if count else calibration[:UNLABELLED_COUNT]
                secondary = pair.secondary.take(rows)
                try:
                    transferred = calibd.transfer_model(
                        model, secondary, primary if count else None, method=method
                    )
                except calibd.InputError as error:
                    print(f"{method}, {count} standards: {error}")
                    continue
                yield method, count, transferred, scans, lab_values


def count_coverage(model, scans, lab_values):
    """Count the reported predictions, those whose interval covers, and the lab values."""
    prediction = model.predict(scans)
    errors = np.abs(prediction.values - lab_values)
    return (
        np.isfinite(errors).sum(),
        (errors <= prediction.half_width).sum(),
        np.isfinite(lab_values).sum(),
    )


def iter_invalid_scans(valid, window, other_materials):
    """Yield (kind, scans). Other materials are matched to `valid` in length, mean and SD."""
    for kind, corrupt in CORRUPTIONS.items():
        yield kind, corrupt(valid)
    ceiling = np.quantile(valid[:, slice(*window)], 0.9, axis=1, keepdims=True)
    yield "a tenth of the used channels saturated", np.minimum(valid, ceiling)
    for other in other_materials:
        channels = np.linspace(0, other.shape[1] - 1, valid.shape[1]).round().astype(int)
        other = other[:INVALID_SCAN_COUNT, channels]
        yield "another material", valid.mean() + (other - other.mean()) * valid.std() / other.std()


def format_coverage_cell(method, reported, covered_count, total):
    if not total:
        return ""
    reported_percent, coverage = 100 * reported / total, 100 * covered_count / max(reported, 1)
    meets_targets = (
        reported_percent >= MIN_REPORTED_PERCENT
        and MIN_COVERAGE_PERCENT <= coverage <= MAX_COVERAGE_PERCENT
    )
    if method == UNTRANSFERRED:
        return f"{reported_percent:.1f} / {coverage:.1f}" if reported else "0"
    return f"{reported_percent:.1f} / {coverage:.1f}{'' if meets_targets else ' ✗'}"


def main():
    parser = create_parser(__doc__)
    parser.add_argument("--methods", nargs="+", default=["auto"], choices=[*METHODS])
    parser.add_argument("--standards", nargs="+", type=int, default=[1, 2, 3, 5, 10, 20])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--confirm", action="store_true", help="other pairs, targets and makers")
    parser.add_argument("--jointly", action="store_true", help="one model for a pair's targets")
    args = parser.parse_args()
    data_sets = (load_confirmation_pairs if args.confirm else load_protocol_pairs)(args.data)
    materials = [pairs[0].primary.values for pairs in load_protocol_pairs(args.data).values()]

    valid = defaultdict(lambda: defaultdict(lambda: np.zeros(3)))
    invalid = defaultdict(lambda: defaultdict(lambda: np.zeros(2, int)))
    for name, pairs in data_sets.items():
        for pair in pairs:
            other_materials = [x for x in materials if x.shape[1] != len(pair.primary.axis)]
            for seed in args.seeds:
                for method, count, model, scans, lab_values in iter_trials(pair, seed, args):
                    valid[method, count][name] += count_coverage(model, scans, lab_values)
                    for kind, values in iter_invalid_scans(
                        scans.values[:INVALID_SCAN_COUNT], model.window, other_materials
                    ):
                        reported = np.isfinite(model.predict(values).values[:, 0])
                        invalid[kind][name] += reported.sum(), len(reported)

    print_table(
        f"Percent of good scans with a number (target ≥ {MIN_REPORTED_PERCENT}) / percent of those "
        f"inside the interval (target {MIN_COVERAGE_PERCENT}–{MAX_COVERAGE_PERCENT})",
        ["method", "standards", *data_sets],
        (
            [
                method,
                count or "",
                *(format_coverage_cell(method, *by_data_set[name]) for name in data_sets),
            ]
            for (method, count), by_data_set in valid.items()
        ),
    )
    print_table(
        "Wrong scans that got a number from any of those models (target 0)",
        ["scan", *data_sets],
        (
            [kind, *("{:,} of {:,}".format(*by_data_set[name]) for name in data_sets)]
            for kind, by_data_set in invalid.items()
        ),
    )


if __name__ == "__main__":
    main()
