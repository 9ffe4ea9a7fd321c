"""The predictors that classify a material: a support vector machine and a KO-RVM library."""

from collections.abc import Sequence
from functools import cached_property
from typing import ClassVar, Self

import msgspec
import numpy as np
from msgspec import Struct, field, structs

from calibd.arrays import Floats, Ints
from calibd.model.kernels import Stage, compute_squared_distances
from calibd.model.shapes import check_steps
from calibd.model.steps import Step, apply_steps
from calibd.numerics.rvm.gaussians import CurveIndex, Gaussians
from calibd.numerics.rvm.solver import fit_rvm

UNKNOWN_CLASS = "unknown"
# Published in place of a distance that overflows.
_MAX_DISTANCE = 1e9
# A smaller distance is rounding error, which depends on the batch size, and is published as 0.
_MIN_DISTANCE = 1e-4
_PUBLISHED_DIGITS = 6
_PROBED_ENTRIES = 8

# Result fields by suffix. "" is the class label or "unknown", "_confidence" the probability that
# the label is right, and "_distance" the ratio to the limit beyond which the class is unknown.
Fields = dict[str, list[str] | Floats]


class Neighbourhood(Struct, frozen=True, eq=False):
    """The region around the training spectra, in the feature space of `stages`.

    Attributes
    ----------
    points : ndarray of shape (training spectra, dimensions)
    labels : ndarray of shape (training spectra,)
        The class index of each point.
    radii : ndarray of shape (training spectra,)
        The largest distance from each point at which a spectrum belongs to its class.
    """

    stages: tuple[Stage, ...]
    points: Floats
    labels: Ints = field(name="owners")
    radii: Floats = field(name="reaches")

    def compute_ratios(self, spectra: Floats, labels: Ints) -> Floats:
        """Return each scan's minimum distance over radius, among the points of its class."""
        features = apply_steps(self.stages, spectra)
        squares = compute_squared_distances(features, self.points) / self.radii**2
        in_class = self.labels == labels[:, None]
        return np.sqrt(squares.min(axis=1, where=in_class, initial=np.inf))


class _BaseClassifier(Struct, frozen=True, eq=False, kw_only=True):
    """The part of `Predictor` that the classifiers share."""

    classes: tuple[str, ...]
    steps: tuple[Step, ...] = ()
    inverse_temperature: float = field(name="sharpness")

    predicts_numbers: ClassVar[bool] = False
    linear_form: ClassVar[None] = None

    def __call__(self, spectra: Floats) -> Floats:
        return np.empty((len(spectra), 0))

    def prepend_steps(self, steps: Sequence[Step]) -> Self:
        """Return this classifier applied to the output of `steps`."""
        return structs.replace(self, steps=(*steps, *self.steps))

    def check_shapes(self, channel_count: int, target_count: int) -> None:
        """Check `steps`. The file's self-test covers the other arrays, by `compute_probe`."""
        check_steps(self.steps, channel_count)

    def _build_fields(self, labels: Ints, margins: Floats, distances: Floats) -> Fields:
        confidence = np.fmax(compute_softmax(margins, self.inverse_temperature).max(axis=1), 0)
        distances = np.fmin(distances, _MAX_DISTANCE)
        distances[distances < _MIN_DISTANCE] = 0
        known = distances <= 1
        pairs = zip(labels, known, strict=True)
        names = [self.classes[label] if is_known else UNKNOWN_CLASS for label, is_known in pairs]
        return {"": names, "_confidence": np.where(known, confidence, 0), "_distance": distances}


class Classifier(_BaseClassifier, frozen=True, eq=False, kw_only=True, tag="classifier"):
    """A feature map followed by a one-against-one support vector machine.

    Attributes
    ----------
    classes : tuple of str
    steps : tuple of Step
        Transfer and preprocessing.
    inverse_temperature : float
        Scales the class margins before the softmax.
    hyperparameters : tuple
        The feature model, kernel, shrinkage and penalty with which `stages` were trained.
    stages : tuple of Stage
        From the output of `steps` to the decision value of each pair of classes.
    neighbourhoods : tuple of Neighbourhood
        A spectrum outside any of them is "unknown".
    """

    hyperparameters: tuple[str, str, float, float] = field(name="choice")
    stages: tuple[Stage, ...]
    neighbourhoods: tuple[Neighbourhood, ...]

    suffixes: ClassVar[tuple[str, ...]] = ("", "_confidence", "_distance")

    def classify(self, spectra: Floats) -> Fields:
        """Return the result fields of (scans, channels) spectra."""
        spectra = apply_steps(self.steps, spectra)
        margins = compute_class_margins(apply_steps(self.stages, spectra), len(self.classes))
        labels = margins.argmax(axis=1)
        ratios = [region.compute_ratios(spectra, labels) for region in self.neighbourhoods]
        return self._build_fields(labels, margins, np.max(ratios, axis=0))

    def compute_probe(self, spectra: Floats) -> Floats:
        """Return (scans, n) values that use every array and are continuous in the input."""
        spectra = apply_steps(self.steps, spectra)
        columns = [apply_steps(self.stages, spectra)]
        for region in self.neighbourhoods:
            squares = compute_squared_distances(apply_steps(region.stages, spectra), region.points)
            columns.append(squares @ (1 / region.radii[:, None] ** 2))
        return np.hstack(columns)


class Library(_BaseClassifier, frozen=True, eq=False, kw_only=True, dict=True, tag="library"):
    """A nearest-neighbour classifier on KO-RVM descriptions of the training spectra.

    `classes`, `steps` and `inverse_temperature` are as in `Classifier`.

    Attributes
    ----------
    positions : ndarray of shape (channels,)
        The axis of the spectra after `steps`.
    band : (low, high)
        The range in which curves are compared.
    entries : tuple of Gaussians
    labels : ndarray of shape (entries,)
        The class index of each entry.
    limits : ndarray of shape (classes,)
        The largest distance √(1 − similarity) at which a scan is assigned to each class.
    publish : bool
        Whether a result includes the scan's own Gaussians.
    """

    positions: Floats
    band: tuple[float, float]
    entries: tuple[Gaussians, ...]
    labels: Ints = field(name="owners")
    limits: Floats
    publish: bool = False

    @property
    def suffixes(self) -> tuple[str, ...]:
        """The keys of the result of `classify`."""
        suffixes = (*Classifier.suffixes, "_similarity")
        return (*suffixes, "_vectors", "_features") if self.publish else suffixes

    @cached_property
    def shapes(self) -> CurveIndex:
        """The entries, prepared for similarity queries."""
        return CurveIndex(self.entries, self.band)

    def classify(self, spectra: Floats) -> Fields:
        """Return the result fields of (scans, channels) spectra."""
        curves = [
            fit_rvm(self.positions, row if np.isfinite(row).all() else np.zeros(row.size)).curve
            for row in apply_steps(self.steps, spectra)
        ]
        similarities = self.shapes.compute_similarity(curves)
        distances = compute_class_distances(similarities, self.labels, len(self.classes))
        labels, nearest = distances.argmin(axis=1), distances.min(axis=1)
        margins = compute_library_margins(distances)
        fields = self._build_fields(labels, margins, nearest / self.limits[labels])
        fields["_similarity"] = 1 - nearest**2
        if self.publish:
            fields["_vectors"] = np.array([float(len(curve)) for curve in curves])
            fields["_features"] = [_encode_curve(curve) for curve in curves]
        return fields

    def compute_probe(self, spectra: Floats) -> Floats:
        """Return (scans, n) self-test values, without KO-RVM, whose selection rounding can flip."""
        curves = [entry(self.positions) for entry in self.entries[:_PROBED_ENTRIES]]
        weights = np.column_stack(curves) / self.limits[self.labels[:_PROBED_ENTRIES]]
        return apply_steps(self.steps, spectra) @ weights


AnyClassifier = Classifier | Library


def compute_class_margins(decisions: Floats, class_count: int) -> Floats:
    """Return each class's minimum decision value against the others, as (scans, classes).

    `decisions` has a column for each pair i < j, positive in favour of class i.
    """
    first, second = np.triu_indices(class_count, 1)
    pairwise = np.full((len(decisions), class_count, class_count), np.inf)
    pairwise[:, first, second], pairwise[:, second, first] = decisions, -decisions
    return pairwise.min(axis=2)


def compute_softmax(margins: Floats, inverse_temperature: float) -> Floats:
    """Convert (scans, classes) `margins` to class probabilities."""
    odds = np.exp(inverse_temperature * (margins - margins.max(axis=1, keepdims=True)))
    return odds / odds.sum(axis=1, keepdims=True)


def compute_class_distances(similarities: Floats, labels: Ints, class_count: int) -> Floats:
    """Return √(1 − similarity) to the most similar entry of each class, as (scans, classes)."""
    max_similarities = np.full((class_count, len(similarities)), -1.0)
    np.maximum.at(max_similarities, labels, similarities.T)
    return np.sqrt(1 - max_similarities.T)


def compute_library_margins(distances: Floats) -> Floats:
    """Return −log(`distances`), so that the softmax depends on their ratios."""
    return -np.log(np.maximum(distances, 1 / _MAX_DISTANCE))


def _encode_curve(curve: Gaussians) -> str:
    """Encode rows of centre, width and weight as JSON text, which keeps the result flat."""
    rows = np.column_stack([curve.centers, curve.widths, curve.weights]).tolist()
    rounded = [[float(f"{value:.{_PUBLISHED_DIGITS}g}") for value in row] for row in rows]
    return msgspec.json.encode(rounded).decode()
