"""The table, summary and report of `validate`."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from calibd.report.figures import BLUE, GREY, ORANGE, draw_figure, plot_parity
from calibd.report.page import Block, Sections, render_page
from calibd.report.tables import Cell, LabCell, MixedUnitCell, PercentCell, Table
from calibd.workflows.validate import ConfusionMatrix, Validation

# A longer table is a data export, which `predict` provides.
_MAX_LISTED_SCANS = 500
_DEFINITIONS = [
    "RMSEP, bias and SEP are the root mean square, the mean and the standard deviation of "
    "predicted minus lab value.",
    "Slope, intercept and R² are of the lab values regressed on the predictions. RPD is the lab "
    "values' standard deviation over SEP.",
    "Coverage is the fraction of lab values inside the model's 95% interval.",
    "A row marked “withheld” is of out_of_spec scans, for which the model publishes no number.",
    "Bias and slope are tested with Student's t at 95% confidence.",
]


def build_validation_table(validation: Validation) -> Table:
    """Return a row of metrics for each target, or a classifier's confusion matrix."""
    if validation.confusion:
        return build_confusion_table(validation.confusion)
    header = ["target", "n", "RMSEP", "bias", "SEP", "slope", "intercept", "R2", "RPD", "coverage"]
    results = {result.target: result for result in validation.published if result.ids}
    results |= {f"{result.target} (withheld)": result for result in validation.withheld}
    rows: list[list[Cell]] = []
    for label, result in results.items():
        m = result.metrics
        cells = map(MixedUnitCell, (m.rmsep, m.bias, m.sep, m.slope, m.intercept, m.r2, m.rpd))
        rows.append([label, m.count, *cells, PercentCell(result.coverage)])
    return Table(header, rows)


def build_confusion_table(confusion: ConfusionMatrix) -> Table:
    """Return a row for each true label, with a column for each predicted label."""
    labels, predicted = (sorted(set(names)) for names in zip(*confusion.counts, strict=True))
    rows: list[list[Cell]] = [
        [label, *(confusion.counts[label, name] for name in predicted)] for label in labels
    ]
    rates = ", ".join(f"{rate:.1%} {name}" for name, rate in confusion.compute_rates().items())
    return Table([f"{confusion.target} / named", *predicted], rows, rates)


def summarize_validation(validation: Validation) -> str:
    """Return the outcome in a few sentences."""
    if confusion := validation.confusion:
        return f"Of {confusion.counts.total()} scans: {build_confusion_table(confusion).caption}."
    results, prediction = validation.published, validation.prediction
    valid_count = np.isfinite(prediction.values).all(axis=1).sum()
    text = f"{valid_count} of {len(prediction)} scans have a prediction."
    if not any(result.ids for result in results):
        return f"{text} If they are from another instrument, transfer the model to it."
    if names := [r.target for r in results if r.metrics.has_bias or r.metrics.has_slope_error]:
        text += f" The bias or the slope error is significant for {', '.join(names)}."
    elif names := [r.target for r in results if np.isnan(r.metrics.slope_limit)]:
        text += f" There are too few different lab values to test {', '.join(names)}."
    else:
        text += " Neither the bias nor the slope error is significant."
    if names := [result.target for result in results if result.has_low_coverage]:
        text += f" The interval is too narrow for {', '.join(names)}."
    return text


def render_validation_report(validation: Validation, files: Mapping[str, str]) -> str:
    """Return the report's HTML. `files` names the inputs, such as {"Spectra": "check.csv"}."""
    model, prediction = validation.model, validation.prediction
    metadata = {
        **files,
        "Model id": model.id,
        "Model origin": f"{model.provenance.origin} ({model.provenance.method})",
        "Axis": str(model.used_axis),
    }
    statuses = [
        (status, count, PercentCell(count / len(prediction)))
        for status, count in Counter(prediction.status).most_common()
    ]
    sections: Sections = {
        "Metrics": [build_validation_table(validation), validation.list_findings()],
        "Notes": [list(validation.notes)],
        "Predicted against reference": [] if validation.confusion else [_plot_errors(validation)],
        "Statuses": [Table(["status", "scans", "fraction"], statuses)],
        "Scans": [_tabulate_scans(validation)],
        "Definitions": [] if validation.confusion else [_DEFINITIONS],
    }
    return render_page("Model validation", summarize_validation(validation), metadata, sections)


def _plot_errors(validation: Validation) -> Block:
    published = [result for result in validation.published if result.ids]
    results = published or validation.withheld
    caption = (
        "Predictions and their errors. Grey bars are the 95% intervals, orange errors lie outside "
        "theirs, and the dashed line is the bias."
    )
    with draw_figure(caption, 2 * len(results), height=2.9) as figure:
        for index, result in enumerate(results):
            left, right = figure.panels[2 * index : 2 * index + 2]
            reference, errors = result.reference, result.predicted - result.reference
            plot_parity(left, reference, result.predicted, BLUE, "")
            left.set(title=result.target + ("" if published else " (withheld)"), xlabel="lab value")
            right.vlines(reference, -result.half_width, result.half_width, "#dfe3e8", lw=2)
            right.axhline(0, color=GREY, lw=0.8)
            right.axhline(result.metrics.bias, color=BLUE, lw=0.8, ls="--")
            outside = np.abs(errors) > result.half_width
            for mask, colour in (~outside, BLUE), (outside, ORANGE):
                right.plot(reference[mask], errors[mask], "o", color=colour, ms=4.5, mew=0)
            right.set(xlabel="lab value", ylabel="predicted − lab value")
    return figure


def _tabulate_scans(validation: Validation) -> Table:
    spectra, prediction = validation.spectra, validation.prediction
    header = ["id", "status"]
    columns: list[Sequence[Cell]] = [spectra.ids, prediction.status]
    if validation.confusion:
        target = validation.confusion.target
        header += [target, "predicted"]
        columns += [spectra.get_text(target), [label or "" for label in prediction[target]]]
    for result in validation.published:
        reference = spectra.get_numbers(result.target)
        header += [result.target, "error"]
        columns += [[*map(LabCell, reference)], (prediction[result.target] - reference).tolist()]
    rows = list(zip(*columns, strict=True))[:_MAX_LISTED_SCANS]
    caption = f"The first {len(rows)} of {len(spectra):,}" if len(rows) < len(spectra) else ""
    return Table(header, rows, caption)
