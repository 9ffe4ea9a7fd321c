"""Training of a classifier from spectra and their class labels."""

from collections import Counter
from collections.abc import Iterator
from copy import replace

import numpy as np
from msgspec import Struct

from calibd.arrays import Ints
from calibd.calibration.channels import compute_saturation_limit
from calibd.calibration.preprocessing import PreprocessingConfig
from calibd.errors import InputError
from calibd.model.classifiers import UNKNOWN_CLASS
from calibd.model.model import Model
from calibd.model.records import CalibrationSet, Primary, Provenance
from calibd.model.steps import Step, apply_steps, build_selection_step
from calibd.spectra.axis import Axis
from calibd.spectra.numbers import is_missing
from calibd.spectra.optics.recipes import apply_calibration_recipe
from calibd.spectra.table import Spectra
from calibd.thz.base import BaseSpectralClassifier
from calibd.thz.classifier import SVM_FEATURES, SpectralClassifier, SvmConfig
from calibd.thz.library import MAX_ENTRIES, SpectralLibrary
from calibd.workflows.inputs import SampleSet, format_selected_ids

_LIBRARY = "ko-rvm"
_FEATURES = ("auto", *SVM_FEATURES, _LIBRARY)
# With a smaller median class, an SVM cannot learn the within-class variation.
_MIN_SVM_CLASS_SIZE = 3
# A library scores 100 times slower than an SVM, so it must be more accurate by this margin.
_MIN_LIBRARY_ACCURACY_GAIN = 0.05


class Classification(Struct, frozen=True, eq=False):
    """A trained classifier and its cross-validation results.

    Attributes
    ----------
    held_out : (calibration spectra,)
        The class index that cross-validation predicted, or −1 for an untested spectrum.
    accuracies : dict
        The cross-validated accuracy of every SVM candidate.
    scheme : str
        The cross-validation scheme, such as "leaving out each day".
    """

    model: Model
    held_out: Ints
    accuracies: dict[SvmConfig, float]
    scheme: str


def fit_classifier(
    spectra: Spectra,
    column: str,
    name: str = "",
    *,
    features: str = "auto",
    kernel: str = "auto",
    group: str | None = None,
    publish_features: bool = False,
    crop: tuple[float, float] | None = None,
    preprocessing: PreprocessingConfig | None = None,
    resolution_thz: float | None = None,
) -> Classification:
    """Train a classifier of the labels in `column`.

    Parameters
    ----------
    name : str, optional
        The result field of the predicted label; by default `column`.
    features, kernel : str, default "auto"
        The feature model (one of the SVM's, or "ko-rvm" for a spectral library) and the SVM
        kernel. "auto" chooses by cross-validation.
    group : str, optional
        A column, such as the day, for leave-one-group-out cross-validation.
    publish_features : bool, default False
        Whether results carry the scan's KO-RVM features, which requires a library.
    crop, preprocessing, resolution_thz
        As in `calibd.fit`.

    Raises
    ------
    InputError
        If fewer than two classes have usable spectra, or if the options conflict.
    """
    if features not in _FEATURES:
        raise InputError(f"no feature model {features!r}; choose from {', '.join(_FEATURES)}")
    if publish_features and features not in ("auto", _LIBRARY):
        raise InputError(f"only {_LIBRARY} has features to publish, not {features}")
    class_sizes = Counter(filter(_is_label, spectra.get_text(column)))
    if len(class_sizes) < 2:
        raise InputError(
            f"{spectra.source}: {column!r} names {', '.join(class_sizes) or 'no material'}; "
            "a classifier needs at least two"
        )
    has_small_classes = np.median([*class_sizes.values()]) < _MIN_SVM_CLASS_SIZE
    if features == "auto" and (publish_features or has_small_classes):
        features = _LIBRARY

    # A library compares absorption lines, to which the refractive index adds nothing.
    spectra = apply_calibration_recipe(
        spectra, (), classifier=features != _LIBRARY, resolution_thz=resolution_thz, band_thz=crop
    )
    samples, rows = _select_labelled(spectra, column, None if spectra.pulses else crop)
    labels = np.array(spectra.get_text(column))[rows]
    groups = np.array(spectra.get_text(group))[rows] if group else None
    axis = samples.used_axis
    steps = (preprocessing or PreprocessingConfig()).build_steps(axis, samples.spectra)

    def fit_estimator(
        estimator: BaseSpectralClassifier, chain: tuple[Step, ...]
    ) -> BaseSpectralClassifier:
        preprocessed = apply_steps(chain, samples.spectra)
        try:
            return estimator.fit(preprocessed, labels, groups=groups, samples=samples.ids)
        except InputError as error:
            raise samples.build_error(str(error)) from None

    accuracies: dict[SvmConfig, float] = {}
    if features != _LIBRARY:
        best = fit_estimator(SpectralClassifier(features, kernel, joins=axis.joins), steps)
        best_steps, accuracies = steps, best.accuracies_
        required = _compute_accuracy(best, labels) + _MIN_LIBRARY_ACCURACY_GAIN
    if features == _LIBRARY or (features == "auto" and required <= 1 and len(rows) <= MAX_ENTRIES):
        selection, library_axis = _select_absorption(axis)
        library = SpectralLibrary(library_axis.values, publish=publish_features)
        fit_estimator(library, steps + selection)
        if features == _LIBRARY or _compute_accuracy(library, labels) >= required:
            best, best_steps = library, steps + selection

    predictor, target = best.head_.prepend_steps(best_steps), name or column
    method = best.chosen_.features if isinstance(best, SpectralClassifier) else _LIBRARY
    scheme = f"leaving out each {group}" if best.grouped_ else "leaving out samples"
    accuracy = _compute_accuracy(best, labels)
    metrics = {} if np.isnan(accuracy) else {"accuracy_cv": {target: accuracy}}
    notes = (*_generate_notes(best, labels, samples, group, scheme), *samples.notes)
    calibration = CalibrationSet(
        samples.ids, samples.spectra, np.empty((labels.size, 0)), tuple(labels.tolist())
    )
    model = Model(
        targets=(target,),
        axis=samples.axis,
        unit=spectra.unit,
        window=samples.window,
        predictor=predictor,
        max_saturated_channels=compute_saturation_limit(samples.spectra),
        expected_spectra=samples.spectra,
        primary=Primary(axis, spectra.unit, steps, predictor, calibration=calibration),
        provenance=Provenance("fit", method, metrics=metrics, notes=notes),
        pulse=spectra.recipe if spectra.pulses else None,
    )
    return Classification(model, best.held_out_, accuracies, scheme)


def _is_label(cell: str) -> bool:
    return not is_missing(cell) and cell.casefold() != UNKNOWN_CLASS


def _select_labelled(
    spectra: Spectra, column: str, crop: tuple[float, float] | None
) -> tuple[SampleSet, Ints]:
    """Return the valid spectra that have a label, and their row indices in `spectra`."""
    # `values` holds the row indices, so that they are filtered with the spectra.
    samples = SampleSet.from_table(spectra, np.arange(len(spectra), dtype=np.float64)[:, None])
    unlabelled = np.array([not _is_label(cell) for cell in spectra.get_text(column)])
    samples = samples.drop_rows(unlabelled, f"its {column} is empty or {UNKNOWN_CLASS}")
    samples = samples.select_usable(crop)
    if len(samples.ids) < 2:
        raise samples.build_error(f"{len(samples.ids)} spectra are usable, but two are needed")
    return samples, samples.values[:, 0].astype(np.intp)


def _select_absorption(axis: Axis) -> tuple[tuple[Step, ...], Axis]:
    """Return the steps that drop the phase half of a pulse's spectrum, and the remaining axis."""
    indices = np.flatnonzero(axis.values > 0)
    if axis.unit != "THz" or indices.size == len(axis):
        return (), axis
    step = build_selection_step(len(axis), indices)
    return (step,), replace(axis, values=axis.values[indices], joins=())


def _compute_accuracy(estimator: BaseSpectralClassifier, labels: np.ndarray) -> float:
    """Return the accuracy on the spectra that cross-validation tested; NaN if it tested none."""
    tested = estimator.held_out_ >= 0
    correct = estimator.classes_[estimator.held_out_[tested]] == labels[tested]
    return float(correct.mean()) if tested.any() else np.nan


def _generate_notes(
    estimator: BaseSpectralClassifier,
    labels: np.ndarray,
    samples: SampleSet,
    group: str | None,
    scheme: str,
) -> Iterator[str]:
    tested = estimator.held_out_ >= 0
    is_svm = isinstance(estimator, SpectralClassifier)
    yield f"features: {estimator.chosen_ if is_svm else 'KO-RVM library'}"
    if tested.any():
        yield f"cross-validated by {scheme}"
    if group and not estimator.grouped_:
        yield f"no class occurs with more than one {group}, so none could be left out"
    if untested := sorted({*labels.tolist()} - {*labels[tested].tolist()}):
        unit = group if estimator.grouped_ else "sample"
        yield f"not validated, as they have only one {unit}: {', '.join(untested)}"
    errors = tested & (estimator.classes_[estimator.held_out_] != labels)
    if errors.any():
        yield f"misclassified in cross-validation: {format_selected_ids(samples.ids, errors)}"
