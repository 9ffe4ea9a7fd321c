"""The base class of the spectral classifiers, and their cross-validation."""

from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.optimize import minimize_scalar
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_consistent_length, check_is_fitted, validate_data

from calibd.arrays import Bools, Floats, Ints
from calibd.errors import InputError
from calibd.model.classifiers import UNKNOWN_CLASS, AnyClassifier, Fields, compute_softmax
from calibd.numerics.splits import Split, split_by_fold

# An optional key for each row.
type Ids = ArrayLike | None

# Up to this many groups, such as days, each is its own fold. More are spread over five folds.
_MAX_SINGLE_GROUP_FOLDS, _FOLD_COUNT = 10, 5
_INVERSE_TEMPERATURE_BOUNDS = (0.5, 30.0)


class BaseSpectralClassifier(ClassifierMixin, BaseEstimator):
    """An open-set classifier that compiles to a model's predictor, and may answer "unknown".

    Attributes
    ----------
    classes_ : (classes,)
    head_ : Classifier or Library
        The fitted predictor, as plain arrays.
    held_out_ : (samples,)
        The class index that cross-validation predicted for each spectrum, or −1 if no fold could
        test it.
    grouped_ : bool
        Whether cross-validation left out whole `groups`, which requires a class with two of them.
    """

    head_: AnyClassifier

    def fit(self, X: ArrayLike, y: ArrayLike, *, groups: Ids = None, samples: Ids = None) -> Self:
        """Fit the classifier, and calibrate its confidence and limits by cross-validation.

        Parameters
        ----------
        X : (samples, channels)
        y : (samples,)
            The class labels.
        groups : (samples,), optional
            Such as the day of measurement. Cross-validation leaves out whole groups.
        samples : (samples,), optional
            Sample ids, which identify replicate scans.

        Raises
        ------
        InputError
            If `y` has only one class.
        """
        spectra, names = validate_data(self, X, y, dtype=np.float64, ensure_min_samples=2)
        check_classification_targets(names)
        check_consistent_length(spectra, groups, samples)
        self.classes_, labels = np.unique(names, return_inverse=True)
        if self.classes_.size < 2:
            raise InputError(f"all the spectra are of one class, {names[0]}; two are needed")
        sample_indices = np.arange(labels.size)
        # With no more ids than classes, the ids name materials rather than samples.
        if samples is not None and (indices := _encode_keys(samples)).max() >= self.classes_.size:
            sample_indices = indices
        splits = [] if groups is None else split_groups(labels, _encode_keys(groups))
        self.grouped_ = bool(splits)
        splits = splits or split_groups(labels, sample_indices)
        self.head_, margins = self._fit_predictor(spectra, labels, sample_indices, splits)
        self.held_out_ = np.where(mask_tested_rows(splits, labels.size), margins.argmax(axis=1), -1)
        return self

    def _fit_predictor(
        self, spectra: Floats, labels: Ints, sample_indices: Ints, splits: list[Split]
    ) -> tuple[AnyClassifier, Floats]:
        """Return the predictor, and the (samples, classes) cross-validated margins."""
        raise NotImplementedError

    def identify(self, X: ArrayLike) -> Fields:
        """Compute the result fields for (scans, channels) spectra.

        Returns
        -------
        fields : dict
            One value per scan, by field suffix: "" is the class name or "unknown", "_confidence"
            its probability, and "_distance" the ratio to the limit for "unknown".
        """
        check_is_fitted(self)
        return self.head_.classify(validate_data(self, X, dtype=np.float64, reset=False))

    def predict(self, X: ArrayLike) -> NDArray[Any]:
        """Predict the labels of (scans, channels) spectra.

        Returns
        -------
        labels : (scans,)
            For a spectrum of no known class, "unknown", or −1 if the labels are numeric.
        """
        names, classes = self.identify(X)[""], self.classes_
        if UNKNOWN_CLASS in names:
            classes = np.append(classes, -1 if classes.dtype.kind in "biuf" else UNKNOWN_CLASS)
        indices = {name: index for index, name in enumerate(self.head_.classes)}
        return np.asarray(classes[[indices.get(name, -1) for name in names]])


def split_groups(labels: Ints, groups: Ints) -> list[Split]:
    """Build stratified cross-validation splits that keep each group on one side.

    Parameters
    ----------
    labels, groups : (samples,)
        Consecutive indices from 0. Groups are shuffled within each class, with a fixed seed.

    Returns
    -------
    splits : list of (training rows, test rows)
        A row is tested only if its class is in the training rows, so the list is empty if every
        class has a single group.
    """
    first_rows = np.unique(groups, return_index=True)[1]
    count = first_rows.size
    order = np.lexsort((np.random.default_rng(0).permutation(count), labels[first_rows]))
    folds = np.argsort(order) % (count if count <= _MAX_SINGLE_GROUP_FOLDS else _FOLD_COUNT)
    splits = []
    for train, test in split_by_fold(folds[groups]):
        test = test[np.isin(labels[test], labels[train])]
        if np.unique(labels[train]).size > 1 and test.size:
            splits.append((train, test))
    return splits


def mask_tested_rows(splits: list[Split], row_count: int) -> Bools:
    """Mark the rows that are in the test set of any split."""
    return np.isin(np.arange(row_count), [row for _, test in splits for row in test])


def fit_inverse_temperature(margins: Floats, labels: Ints) -> float:
    """Calibrate the softmax of (samples, classes) held-out margins by minimising the log loss.

    As in Platt scaling, a fraction 1/(N + 2) of each target goes to the best wrong class, so that
    a validation without errors does not imply certainty.
    """
    rows, smoothing = np.arange(labels.size), 1 / (labels.size + 2)
    best_wrong = np.where(np.eye(margins.shape[1])[labels], -np.inf, margins).argmax(axis=1)

    def compute_log_loss(inverse_temperature: float) -> float:
        log_p = np.log(compute_softmax(margins, inverse_temperature) + np.finfo(float).tiny)
        terms = (1 - smoothing) * log_p[rows, labels] + smoothing * log_p[rows, best_wrong]
        return float(-terms.mean())

    result = minimize_scalar(compute_log_loss, bounds=_INVERSE_TEMPERATURE_BOUNDS, method="bounded")
    return float(result.x)


def _encode_keys(keys: ArrayLike) -> Ints:
    """Replace each key with its index among the sorted distinct keys."""
    return np.unique(np.asarray(keys), return_inverse=True)[1]
