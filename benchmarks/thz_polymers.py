"""Classification of plastics from raw pulses, and the comparison of Wang, Luo, Li and Cheng.

Each fold runs all of `fit` on its training pulses, including the choice of the band, the feature
model and the limits. The answer `unknown` counts as incorrect.
"""

import numpy as np
from sklearn.model_selection import StratifiedKFold
from tqdm import tqdm

from benchmarks.harness import create_parser, print_table
from calibd.io.pulse_files import read_pulse_index
from calibd.model.classifiers import UNKNOWN_CLASS, compute_class_margins
from calibd.model.steps import apply_steps
from calibd.thz import RadialBasisKPCA, class_separation
from calibd.thz.classifier import PAPER_FEATURES, PAPER_KERNELS, SvmConfig
from calibd.workflows.classify import fit_classifier

MULTI_DAY_MATERIALS = ("PET", "PP", "PS")
MIN_THICK_MM = 0.11


class PolymerDataset:
    """The labelled pulses, except the three whose material is `other`."""

    def __init__(self, data):
        index = read_pulse_index(data / "thz_polymers" / "index.csv")
        self.spectra = index.take(np.flatnonzero(np.array(index.get_text("material")) != "other"))
        self.labels = np.array(self.spectra.get_text("material"))
        # A directory such as 20220812n has the date, and sometimes the reference, of another.
        self.dates = np.array([day[:8] for day in self.spectra.get_text("day")])
        self.is_thick = self.spectra.get_numbers("thickness_mm") >= MIN_THICK_MM
        self.is_multi_day = np.isin(self.labels, MULTI_DAY_MATERIALS)

    def split_shuffled(self, seed):
        return StratifiedKFold(5, shuffle=True, random_state=seed).split(self.labels, self.labels)

    def split_by_day(self, is_trainable):
        """Hold out each date in turn, testing only the materials measured on several days."""
        for date in np.unique(self.dates[self.is_multi_day]):
            on_date = self.dates == date
            train, test = is_trainable & ~on_date, self.is_multi_day & on_date
            yield np.flatnonzero(train), np.flatnonzero(test)

    def cross_predict(self, splits, **options):
        """Return the held-out prediction for each pulse, or "" if no split tests it."""
        predicted = np.full(self.labels.size, "", dtype=object)
        for train, test in splits:
            model = fit_classifier(self.spectra.take(train), "material", **options).model
            predicted[test] = model.predict(self.spectra.take(test))["material"]
        return predicted

    def score_held_out_days(self, is_trainable, **options):
        """Return the accuracy, the misclassification rate, and the accuracy on thick samples."""
        predicted = self.cross_predict(self.split_by_day(is_trainable), **options)
        is_correct = predicted == self.labels
        is_misclassified = ~is_correct & (predicted != UNKNOWN_CLASS)
        return (
            is_correct[self.is_multi_day].mean(),
            is_misclassified[self.is_multi_day].mean(),
            is_correct[self.is_multi_day & self.is_thick].mean(),
        )

    def compute_rejection_rate(self, material):
        """Return the fraction of `material` that a model trained without it calls `unknown`."""
        is_test = self.labels == material
        predicted = self.cross_predict([(np.flatnonzero(~is_test), np.flatnonzero(is_test))])
        return (predicted[is_test] == UNKNOWN_CLASS).mean()


def score_svm(dataset, config, splits):
    """Return the closed-set accuracy of the SVM, with no `unknown`, as the paper reports it."""
    spectra, labels = dataset.spectra.values, np.unique(dataset.labels, return_inverse=True)[1]
    hits = []
    for train, test in splits:
        stages = config.fit_stages(spectra[train], labels[train], dataset.spectra.axis.joins)
        classes = np.unique(labels[train])
        margins = compute_class_margins(apply_steps(stages, spectra[test]), classes.size)
        hits.extend(classes[margins.argmax(axis=1)] == labels[test])
    return np.mean(hits)


def print_paper_comparison(dataset, repeat_count):
    protocols = {
        "shuffled": [s for seed in range(repeat_count) for s in dataset.split_shuffled(seed)],
        "days left out": list(dataset.split_by_day(dataset.is_multi_day)),
    }
    for title, splits in protocols.items():
        rows = []
        for name in PAPER_FEATURES:
            scores = [score_svm(dataset, SvmConfig(name, k), splits) for k in PAPER_KERNELS]
            rows.append([name, *(f"{score:.1%}" for score in scores)])
        print_table(f"The paper's comparison, {title}", ["features", *PAPER_KERNELS], rows)


def print_class_separation(dataset):
    rows = []
    for name in PAPER_FEATURES:
        transformer = RadialBasisKPCA.from_name(name, dataset.spectra.axis.joins)
        result = class_separation(transformer.fit_transform(dataset.spectra.values), dataset.labels)
        between = list(result.between.values())
        rows.append([name, *result.within.values(), float(np.mean(between)), min(between)])
    header = ["features", *(f"within {name}" for name in result.within), "between, mean", "least"]
    print_table("Distances within and between the classes", header, rows)


def main():
    parser = create_parser(__doc__)
    parser.add_argument("--repeats", type=int, default=10, help="repeats of the shuffled 5-fold CV")
    parser.add_argument("--seed", type=int, default=0, help="the seed of the first shuffle")
    args = parser.parse_args()
    dataset = PolymerDataset(args.data)
    accuracies = [
        (dataset.cross_predict(dataset.split_shuffled(seed)) == dataset.labels).mean()
        for seed in tqdm(range(args.seed, args.seed + args.repeats), leave=False, disable=None)
    ]
    summary = f"{np.mean(accuracies):.2%} ({min(accuracies):.1%} to {max(accuracies):.1%})"
    print_table("Shuffled 5-fold CV, six materials", ["right", "target"], [[summary, "98.5%"]])

    multi_day, all_rows = dataset.is_multi_day, np.ones_like(dataset.is_multi_day)
    protocols = {
        "PET, PP and PS trained": dataset.score_held_out_days(multi_day),
        "the same, with --group day": dataset.score_held_out_days(multi_day, group="day"),
        "all six trained, with --group day": dataset.score_held_out_days(all_rows, group="day"),
    }
    print_table(
        "Whole days left out, tested on PET, PP and PS",
        ["protocol", "right", "wrongly named", f"right at {MIN_THICK_MM} mm or more"],
        [
            ["target", "92%", "2%", "97%"],
            *([name, *(f"{rate:.1%}" for rate in rates)] for name, rates in protocols.items()),
        ],
    )
    materials = np.unique(dataset.labels).tolist()
    print_table(
        "Called `unknown` when left out of training (target: most of PET and PVC)",
        materials,
        [[f"{dataset.compute_rejection_rate(material):.0%}" for material in materials]],
    )
    print_paper_comparison(dataset, args.repeats)
    print_class_separation(dataset)


if __name__ == "__main__":
    main()
