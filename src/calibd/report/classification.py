"""The report of `fit` for a classifier."""

from collections.abc import Mapping
from itertools import cycle, product

import numpy as np

from calibd.arrays import Floats, Ints
from calibd.model.model import Model
from calibd.model.steps import apply_steps
from calibd.report.figures import COLOURS, draw_figure, plot_spectra
from calibd.report.page import Block, Sections, render_page
from calibd.report.tables import Cell, PercentCell, Table
from calibd.spectra.axis import Axis
from calibd.spectra.pulse import QUANTITY_NAMES
from calibd.thz.classifier import PAPER_FEATURES, PAPER_KERNELS
from calibd.thz.kpca import RadialBasisKPCA, class_separation
from calibd.workflows.classify import Classification

# More classes make a legend or a confusion matrix unreadable.
_MAX_PLOTTED_CLASSES = 21


def render_classification_report(result: Classification, files: Mapping[str, str]) -> str:
    """Return the report's HTML. `files` names the inputs, such as {"Spectra": "index.csv"}."""
    model, calibration = result.model, result.model.primary.calibration
    assert calibration
    labels = np.array(calibration.labels)
    class_count = np.unique(labels).size
    accuracy = model.provenance.metrics.get("accuracy_cv", {}).get(model.targets[0])
    summary = f"{labels.size} spectra of {class_count} classes."
    if accuracy is not None:
        summary += f" The cross-validated accuracy, {result.scheme}, is {accuracy:.1%}."
    sections: Sections = {"Notes": [list(model.provenance.notes)]}
    if class_count <= _MAX_PLOTTED_CLASSES:
        preprocessed = apply_steps(model.primary.preprocessing, calibration.spectra)
        sections["Spectra"] = [_plot_classes(model, calibration.spectra, labels)]
        sections["Cross-validation"] = _tabulate_confusion(result.held_out, labels)
        sections["Features"] = _describe_features(preprocessed, labels, model.used_axis)
    sections["Feature models and kernels"] = _tabulate_candidates(result)
    metadata = {**files, "Model id": model.id, "Features": model.provenance.method}
    return render_page(f"Classifier of {model.targets[0]}", summary, metadata, sections)


def _plot_classes(model: Model, spectra: Floats, labels: np.ndarray) -> Block:
    axis = model.used_axis
    quantities = QUANTITY_NAMES[model.pulse.quantity] if model.pulse else (model.unit,)
    segments = axis.get_segments() if len(quantities) > 1 else [slice(None)]
    with draw_figure("The training spectra, by class.", len(segments), height=3.6) as figure:
        for panel, segment, quantity in zip(figure.panels, segments, quantities, strict=True):
            segment_axis = Axis(np.abs(axis.values[segment]), axis.unit)
            for name, colour in zip(np.unique(labels), cycle(COLOURS)):
                plot_spectra(panel, segment_axis, spectra[labels == name, segment], colour, name)
            panel.set_ylabel(quantity)
        figure.panels[-1].legend(ncols=2)
    return figure


def _tabulate_confusion(held_out: Ints, labels: np.ndarray) -> list[Block]:
    classes = np.unique(labels).tolist()
    rows: list[list[Cell]] = []
    for index, name in enumerate(classes):
        predicted = held_out[(labels == name) & (held_out >= 0)]
        if predicted.size:
            counts = np.bincount(predicted, minlength=len(classes)).tolist()
            rows.append([name, *counts, PercentCell(counts[index] / predicted.size)])
    caption = "A row for each true class, a column for each predicted class"
    return [Table(["class", *classes, "recall"], rows, caption)] if rows else []


def _describe_features(spectra: Floats, labels: np.ndarray, axis: Axis) -> list[Block]:
    """Return a score plot and the class distances of each feature model."""
    rows: list[list[Cell]] = []
    caption = "The classes in the two leading features of each feature model."
    with draw_figure(caption, 3, columns=3) as figure:
        for panel, features in zip(figure.panels, PAPER_FEATURES, strict=True):
            scores = RadialBasisKPCA.from_name(features, axis.joins).fit_transform(spectra)
            styles = product("o^s", COLOURS)
            for name, (marker, colour) in zip(np.unique(labels), styles, strict=False):
                leading = scores[labels == name, :2].T
                panel.plot(leading[0], leading[-1], marker, color=colour, ms=4, mew=0, label=name)
            panel.set(title=features, xlabel="first feature")

            separation = class_separation(scores, labels)
            within = float(np.mean([*separation.within.values()] or np.nan))
            between = [*separation.between.values()]
            rows.append([features, within, float(np.mean(between)), min(between)])
        figure.panels[0].set_ylabel("second feature")
        figure.panels[-1].legend(loc="upper left", bbox_to_anchor=(1, 1))
    header = ["features", "within a class", "between centres", "between the closest two"]
    return [figure, Table(header, rows, "Mean distances, with each feature scaled to span −1 to 1")]


def _tabulate_candidates(result: Classification) -> list[Block]:
    accuracies = {(c.features, c.kernel): PercentCell(a) for c, a in result.accuracies.items()}
    grid: list[list[Cell]] = [
        [name, *(accuracies.get((name, kernel), np.nan) for kernel in PAPER_KERNELS)]
        for name in PAPER_FEATURES
        if any(features == name for features, _ in accuracies)
    ]
    others: list[list[Cell]] = [
        [str(candidate), PercentCell(accuracy)]
        for candidate, accuracy in result.accuracies.items()
        if candidate.features not in PAPER_FEATURES or candidate.kernel not in PAPER_KERNELS
    ]
    tables = [
        Table(["features", *PAPER_KERNELS], grid, "Cross-validated accuracy, by SVM kernel"),
        Table(["model", "accuracy"], others, "Further candidates"),
    ]
    return [table for table in tables if table.rows]
