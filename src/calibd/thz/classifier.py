"""An SVM on spectral features, with both selected by cross-validation."""

from collections.abc import Sequence
from itertools import product
from math import ceil

import numpy as np
from msgspec import Struct, structs
from sklearn.svm import SVC

from calibd.arrays import Floats, Ints
from calibd.errors import InputError
from calibd.model.classifiers import Classifier, compute_class_margins
from calibd.model.kernels import Kernel, KernelSum, Stage
from calibd.model.steps import apply_steps
from calibd.numerics.splits import Split
from calibd.thz import stages
from calibd.thz.base import BaseSpectralClassifier, fit_inverse_temperature, mask_tested_rows
from calibd.thz.kpca import RadialBasisKPCA
from calibd.thz.novelty import fit_neighbourhoods

# For features of total variance 1. The paper names its six kernels as MATLAB's Classification
# Learner does, whose Gaussians have the scales √P/4, √P and 4√P for P standardised features.
PAPER_KERNELS = {
    "linear": Kernel("polynomial", 1),
    "quadratic": Kernel("polynomial", 2),
    "cubic": Kernel("polynomial", 3),
    "fine-gaussian": Kernel("gaussian", 16),
    "medium-gaussian": Kernel("gaussian", 1),
    "coarse-gaussian": Kernel("gaussian", 1 / 16),
}
# The Cauchy kernel's heavy tail still ranks the classes for an outlier, where a Gaussian gives 0.
_KERNELS = {"cauchy": Kernel("cauchy", 1)} | PAPER_KERNELS
PAPER_FEATURES = ("rbf-kpca", "kpca", "pca")
SVM_FEATURES = ("whitened", *PAPER_FEATURES)
# From mild whitening to nearly that of a linear discriminant, which smooth NIR spectra need. Only
# the mildest compresses outliers first, since the others rely on baselines cancelling exactly.
_SHRINKAGES = (0.5, 1e-2, 1e-4)
# The SVM's C: a hard margin, and a soft one for overlapping classes.
_PENALTIES = (100.0, 1.0)

# The kernel matrix of this many spectra takes 200 MB, and this many classes form 4,950 pairs.
MAX_SPECTRA, _MAX_CLASSES = 5000, 100
# Configurations are compared on at most about this many training spectra per fold.
_MAX_SELECTION_ROWS = 800
# A configuration replaces the default only if it wins by this many standard errors. Among about
# thirty, the highest score is otherwise mostly chance.
_MIN_Z_SCORE = 2.0
# One without errors also wins if its soft error is below this fraction of the default's.
_MAX_SOFT_ERROR_RATIO = 0.25
# The margin of a class that is absent from a fold's training set.
_ABSENT_MARGIN = -10.0
# Without validation data, margins of 1 and −1 give a confidence of 98%.
_DEFAULT_INVERSE_TEMPERATURE = 2.0


class SvmConfig(Struct, frozen=True):
    """The hyperparameters of a classifier. A model file stores them in this order.

    Attributes
    ----------
    features, kernel : str
        As in `SpectralClassifier`, but not "auto".
    shrinkage : float
        The regularisation of the "whitened" features; 0 for the others.
    penalty : float
        The SVM's C.
    """

    features: str
    kernel: str
    shrinkage: float = 0.0
    penalty: float = _PENALTIES[0]

    def __str__(self) -> str:
        shrinkage = f" (shrinkage {self.shrinkage:g})" if self.shrinkage else ""
        return f"{self.features}{shrinkage}, {self.kernel} SVM, C = {self.penalty:g}"

    def fit_stages(self, spectra: Floats, labels: Ints, joins: Sequence[int]) -> tuple[Stage, ...]:
        """Fit the features and the SVM to (samples, channels) spectra and their class indices."""
        chain = self.fit_features(spectra, labels, joins)
        return (*chain, self.fit_svm(apply_steps(chain, spectra), labels))

    def fit_features(
        self, spectra: Floats, labels: Ints, joins: Sequence[int]
    ) -> tuple[Stage, ...]:
        """Fit the stages that map spectra to features of total variance 1."""
        chain: tuple[Stage, ...]
        if self.features == "whitened":
            chain = (stages.fit_compression(spectra),) if self.shrinkage >= _SHRINKAGES[0] else ()
            chain += (stages.fit_standardization(apply_steps(chain, spectra)),)
            chain += (stages.fit_whitening(apply_steps(chain, spectra), labels, self.shrinkage),)
        else:
            chain = RadialBasisKPCA.from_name(self.features, joins).fit(spectra).stages_
        return (*chain, stages.fit_unit_variance(apply_steps(chain, spectra)))

    def fit_svm(self, features: Floats, labels: Ints) -> KernelSum:
        """Fit a one-vs-one SVM, with an output for each pair i < j of the classes in `labels`.

        An output is positive in favour of i, as `compute_class_margins` expects.
        """
        kernel = _KERNELS[self.kernel]
        svc = SVC(C=self.penalty, kernel="precomputed").fit(kernel(features, features), labels)
        support_labels = np.repeat(np.arange(len(svc.classes_)), svc.n_support_)[:, None]
        i, j = np.triu_indices(len(svc.classes_), 1)
        # libsvm stores a vector's coefficient against class k in row k, or in row k − 1 if k is
        # above the vector's own class.
        weights = svc.dual_coef_[j - 1].T * (support_labels == i)
        weights += svc.dual_coef_[i].T * (support_labels == j)
        # For two classes, scikit-learn inverts libsvm's sign.
        sign = -1 if i.size == 1 else 1
        return KernelSum(kernel, features[svc.support_], sign * weights, sign * svc.intercept_)


class SpectralClassifier(BaseSpectralClassifier):
    """An SVM that identifies the material of a spectrum, or answers "unknown".

    Parameters
    ----------
    features : str
        "whitened", "rbf-kpca", "kpca", "pca", or "auto" to select by cross-validation.
    kernel : str
        "linear", "quadratic", "cubic", "fine-gaussian", "medium-gaussian", "coarse-gaussian",
        "cauchy", or "auto" to select by cross-validation.
    joins : sequence of int
        The first channel of each detector or quantity but the first.

    Attributes
    ----------
    chosen_ : SvmConfig
        The selected configuration.
    accuracies_ : dict of SvmConfig to float
        The cross-validated accuracy of each configuration; empty if no split was possible.
    classes_, head_, held_out_, grouped_
        As in `BaseSpectralClassifier`.
    """

    def __init__(
        self, features: str = "auto", kernel: str = "auto", *, joins: Sequence[int] = ()
    ) -> None:
        self.features = features
        self.kernel = kernel
        self.joins = joins

    def _fit_predictor(
        self, spectra: Floats, labels: Ints, sample_indices: Ints, splits: list[Split]
    ) -> tuple[Classifier, Floats]:
        configs = self._list_configs()
        if len(spectra) > MAX_SPECTRA or self.classes_.size > _MAX_CLASSES:
            raise InputError(
                f"{len(spectra):,} spectra of {self.classes_.size:,} classes are too many for an "
                f"SVM; use at most {MAX_SPECTRA:,} of {_MAX_CLASSES}, or a ko-rvm library"
            )
        margins = self._cross_validate(configs, spectra, labels, splits)
        best, inverse_temperature, self.accuracies_ = 0, _DEFAULT_INVERSE_TEMPERATURE, {}
        if splits:
            tested = mask_tested_rows(splits, labels.size)
            best = _select_config(margins, labels, splits)
            inverse_temperature = fit_inverse_temperature(margins[best, tested], labels[tested])
            accuracies = (margins[:, tested].argmax(axis=2) == labels[tested]).mean(axis=1)
            self.accuracies_ = dict(zip(configs, accuracies.tolist(), strict=True))
        self.chosen_ = configs[best]
        predictor = Classifier(
            classes=tuple(map(str, self.classes_)),
            hyperparameters=structs.astuple(self.chosen_),
            stages=self.chosen_.fit_stages(spectra, labels, self.joins),
            inverse_temperature=inverse_temperature,
            neighbourhoods=fit_neighbourhoods(spectra, labels, sample_indices, splits),
        )
        return predictor, margins[best]

    def _list_configs(self) -> list[SvmConfig]:
        """List the configurations that `features` and `kernel` allow, with the default first."""
        for name, choices in ("features", SVM_FEATURES), ("kernel", _KERNELS):
            if (value := getattr(self, name)) not in ("auto", *choices):
                raise InputError(f"{name} is {value!r}; choose from auto, {', '.join(choices)}")
        is_auto = self.kernel == "auto"
        grid = product(_SHRINKAGES, _PENALTIES, ("cauchy", "linear") if is_auto else [self.kernel])
        configs = [SvmConfig("whitened", kernel, shrinkage, c) for shrinkage, c, kernel in grid]
        kernels = PAPER_KERNELS if is_auto else [self.kernel]
        configs += [SvmConfig(name, kernel) for name in PAPER_FEATURES for kernel in kernels]
        return [config for config in configs if self.features in ("auto", config.features)]

    def _cross_validate(
        self, configs: list[SvmConfig], spectra: Floats, labels: Ints, splits: list[Split]
    ) -> Floats:
        """Compute (configs, samples, classes) held-out margins, refitting the features per fold."""
        margins = np.full((len(configs), labels.size, self.classes_.size), _ABSENT_MARGIN)
        for train, test in splits:
            classes, stride = np.unique(labels[train]), ceil(train.size / _MAX_SELECTION_ROWS)
            train = np.concatenate([train[labels[train] == label][::stride] for label in classes])
            cache: dict[tuple[str, float], list[Floats]] = {}
            for config, output in zip(configs, margins, strict=True):
                key = config.features, config.shrinkage
                if key not in cache:
                    chain = config.fit_features(spectra[train], labels[train], self.joins)
                    cache[key] = [apply_steps(chain, spectra[rows]) for rows in (train, test)]
                train_features, test_features = cache[key]
                decisions = config.fit_svm(train_features, labels[train])(test_features)
                output[test[:, None], classes] = compute_class_margins(decisions, classes.size)
        return margins


def _select_config(margins: Floats, labels: Ints, splits: list[Split]) -> int:
    """Return the index of the best configuration that significantly beats the first, or else 0.

    `margins` is (configs, samples, classes).
    """
    hits = (margins.argmax(axis=2) == labels).astype(np.float64)
    fold_gains = [hits[:, test] - hits[0, test] for _, test in splits]
    gains = np.hstack(fold_gains)
    standard_errors = gains.std(axis=1) / np.sqrt(max(gains.shape[1] - 1, 1))
    is_better = gains.mean(axis=1) > _MIN_Z_SCORE * standard_errors
    if len(splits) > 1:
        # One day's errors are correlated, so the gain must survive the removal of its best fold.
        is_better &= gains.sum(axis=1) > np.max([fold.sum(axis=1) for fold in fold_gains], axis=0)

    # An error count ties often, and depends on one or two borderline spectra. The soft error goes
    # smoothly from 0 for a large positive margin of the true class to 1 for a large negative one.
    tested = np.flatnonzero(mask_tested_rows(splits, labels.size))
    true_margins = margins[:, tested, labels[tested]]
    soft_errors = np.array([((1 - np.tanh(4 * row)) / 2).mean() for row in true_margins])
    is_perfect = hits[:, tested].all(axis=1)
    if tested.size == labels.size:
        is_better |= is_perfect & (soft_errors < _MAX_SOFT_ERROR_RATIO * soft_errors[0])
    if (finalists := is_better & is_perfect).any():
        # Their soft errors differ only by rounding. The margins with the lowest coefficient of
        # variation are the least likely to change sign.
        variation = true_margins.std(axis=1) / true_margins.mean(axis=1)
        return int(np.where(finalists, variation, np.inf).argmin())
    return int(np.where(is_better, soft_errors, np.inf).argmin())
