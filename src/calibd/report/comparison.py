"""The tables, summary and report of `compare`."""

from collections.abc import Mapping

import numpy as np

from calibd.arrays import Floats
from calibd.model.steps import Banded, LowRank
from calibd.report import figures
from calibd.report.figures import BLUE, COLOURS, GREY, ORANGE, draw_figure, plot_parity
from calibd.report.page import Block, Sections, render_page
from calibd.report.tables import Cell, LabCell, PercentCell, Table
from calibd.transfer.data import TransferData
from calibd.transfer.dtw import DTW
from calibd.transfer.rf_dosc import RFDOSC
from calibd.workflows.compare import Comparison, MethodResult

# With fewer standards, most methods cannot leave one out, and one bad scan decides the ranking.
_MIN_STANDARDS_TO_RANK = 5
# The number of leading methods that get a learning curve, besides `auto`.
_MAX_CURVES = 4
_DEFINITIONS = [
    "RMSEP, bias and SEP are the root mean square, the mean and the standard deviation of "
    "predicted minus reference, for standards that the method was fitted without.",
    "With several targets, the rank is by the geometric mean of their RMSEP.",
    "ARMS is the mean over the standards of the RMS difference between the instruments' spectra, "
    "and “corrected” is 1 − ARMS² after / ARMS² before. A method that changes the model and not "
    "the spectra has neither. Those of msc, dosc and rf-dosc are of filtered spectra.",
    "A standard that is also a calibration sample is known to the model, so every method's "
    "RMSEP is lower here than on new samples. Confirm the choice with calibd validate.",
]


def build_ranking_tables(comparison: Comparison) -> list[Table]:
    """Return the ranking table, followed by one table per target if there are several."""
    targets, ranked = comparison.model.targets, _list_ranked(comparison)
    ties = [row for row, (_, result) in enumerate(ranked) if result.ties_best]
    header = ["RMSEP", "SEP", "bias"]
    errors = [[[m.rmsep, m.sep, m.bias] for m in result.metrics] for _, result in ranked]
    best_error, is_single = comparison.ranking[0].error or np.nan, len(targets) == 1
    rows: list[list[Cell]] = []
    for (rank, result), cells in zip(ranked, errors, strict=True):
        spectral = result.arms, PercentCell(result.correction_rate)
        ratio = result.error / best_error
        rows.append([rank, result.method, ratio, *cells[0] * is_single, *spectral])
    columns = ["rank", "method", "RMSEP/best", *header * is_single, "ARMS", "corrected"]
    tables = [Table(columns, rows, targets[0] if is_single else "all targets", ties)]
    for index, target in enumerate(() if is_single else targets):
        rows = [[row[1], *cells[index]] for row, cells in zip(tables[0].rows, errors, strict=True)]
        tables.append(Table(["method", *header], rows, target, ties))
    return tables


def build_ranking_records(comparison: Comparison) -> Table:
    """Return a row for each method and target, for CSV output."""
    header = ["rank", "method", "target", "rmsep", "sep", "bias", "arms", "correction_rate"]
    rows: list[list[Cell]] = [
        [rank, result.method, target, m.rmsep, m.sep, m.bias, result.arms, result.correction_rate]
        for rank, result in _list_ranked(comparison)
        for target, m in zip(comparison.model.targets, result.metrics, strict=True)
    ]
    return Table(header, rows)


def summarize_comparison(comparison: Comparison) -> str:
    """Return a few sentences that recommend a method."""
    best, *others = comparison.ranking
    ties = [result.method for result in others if result.ties_best]
    text = f"{best.method} has the lowest error."
    if ties:
        text += f" Within one standard error of it: {', '.join(ties)}."
    if len(comparison.reference) < _MIN_STANDARDS_TO_RANK:
        text += " So few standards rank the methods mostly by chance: keep auto."
    elif "auto" in ties:
        text += " Keep auto: the order of a close ranking is often due to chance."
    if comparison.untransferred and comparison.untransferred.error <= best.error:
        text += " No method improves on the untransferred model."
    return text


def render_comparison_report(comparison: Comparison, files: Mapping[str, str]) -> str:
    """Return the report's HTML. `files` names the inputs, such as {"Secondary": "line1.csv"}."""
    model, data = comparison.model, comparison.inputs.data
    overall, *by_target = build_ranking_tables(comparison)
    estimators = {r.method: r.estimator for r in comparison.ranking if r.estimator}
    settings = [[name, text] for name, e in estimators.items() if (text := e.format_tuned_params())]
    skipped = [f"{name}: {reason}" for name, reason in comparison.skipped.items()]
    metadata = {
        **files,
        "Model id": model.id,
        "Targets": ", ".join(model.targets),
        "Primary axis": str(data.primary_axis),
        "Secondary axis": str(data.secondary_axis),
    }
    legend = "Shaded methods are within one standard error of the best; “none” is no transfer."
    sections: Sections = {
        "Ranking": [f"{comparison.evaluation_scheme}. {legend}", overall, tuple(by_target)],
        "Left out": [[*comparison.inputs.notes, *skipped]],
        "Predicted against reference": [_plot_predictions(comparison)],
        "Error against the number of standards": _plot_learning_curves(comparison),
        "Spectra before and after": _plot_mapped_spectra(comparison),
        "Warping path": [_plot_path(e, data) for e in estimators.values() if isinstance(e, DTW)],
        "Chosen wavelengths": [
            _plot_selection(e, comparison) for e in estimators.values() if isinstance(e, RFDOSC)
        ],
        "Settings": [Table(["method", "chosen"], settings)] if settings else [],
        "Standards": [_tabulate_standards(comparison)],
        "Definitions": [_DEFINITIONS],
    }
    summary = summarize_comparison(comparison)
    return render_page("Calibration transfer: methods compared", summary, metadata, sections)


def _list_ranked(comparison: Comparison) -> list[tuple[Cell, MethodResult]]:
    """Return (rank, result) pairs. The untransferred model comes last, with an empty rank."""
    unranked = [("", comparison.untransferred)] if comparison.untransferred else []
    return [*enumerate(comparison.ranking, 1), *unranked]


def _plot_predictions(comparison: Comparison) -> Block:
    best, baseline = comparison.ranking[0], comparison.untransferred
    caption = "Each standard on the secondary, predicted by a transfer that was fitted without it."
    with draw_figure(caption, len(best.metrics)) as figure:
        for index, panel in enumerate(figure.panels):
            reference = comparison.reference[:, index]
            if baseline:
                plot_parity(panel, reference, baseline.predicted[:, index], ORANGE, "no transfer")
            plot_parity(panel, reference, best.predicted[:, index], BLUE, best.method)
            source = "lab value" if comparison.from_lab[index] else "predicted on the primary"
            panel.set(title=comparison.model.targets[index], xlabel=source)
        figure.panels[0].legend()
    return figure


def _plot_learning_curves(comparison: Comparison) -> list[Block]:
    paired = [r for r in comparison.ranking if r.estimator and r.estimator.min_standards]
    leading = [r for rank, r in enumerate(paired) if rank < _MAX_CURVES or r.method == "auto"]
    curves, targets = comparison.compute_learning_curves(leading), comparison.model.targets
    if not curves:
        return []
    with draw_figure(
        "The leading methods, fitted on the first standards in Kennard–Stone order and evaluated "
        "on others. Where a curve has flattened, more standards will not help."
    ) as figure:
        (panel,) = figure.panels
        for colour, (name, curve) in zip(COLOURS, curves.items(), strict=False):
            panel.plot(*curve.T, "o-", color=colour, ms=4, lw=1.4, label=name)
        figures.set_log_ticks(panel, np.unique(np.vstack([*curves.values()])[:, 0]))
        label = f"RMSEP of {targets[0]}" if len(targets) == 1 else "geometric mean of RMSEP"
        panel.set(xlabel="standards", ylabel=label, ylim=(0, None))
        panel.legend(ncols=len(curves), loc="lower left")
    return [figure]


def _plot_mapped_spectra(comparison: Comparison) -> list[Block]:
    """Plot the standards and their differences, before and after the best spectral map."""
    data, baseline = comparison.inputs.data, comparison.untransferred
    axis, caption = data.primary_axis, "The standards on both instruments."
    spectra = [("As scanned", ORANGE, data.secondary_axis, data.secondary)]
    differences = []
    if baseline and baseline.residuals is not None:
        differences.append(("Before", ORANGE, baseline.residuals))
    for result in comparison.ranking:
        # MSC corrects the primary's spectra too, so its residuals are not from the raw primary.
        if result.residuals is not None and result.method != "msc":
            caption += f" Of the methods that map spectra, {result.method} ranks highest."
            spectra.append((f"After {result.method}", BLUE, axis, data.primary + result.residuals))
            differences.append((f"After {result.method}", BLUE, result.residuals))
            break

    with draw_figure(caption, len(spectra), share_y=True) as figure:
        for panel, (title, colour, values_axis, values) in zip(figure.panels, spectra, strict=True):
            figures.plot_spectra(panel, axis, data.primary, GREY, "primary")
            figures.plot_spectra(panel, values_axis, values, colour, "secondary")
            panel.set_title(title)
            panel.legend()
        figure.panels[0].set_ylabel(comparison.model.primary.unit or "signal")
    if not differences:
        return [figure]
    caption = "Their differences, on one scale. Each standard is mapped by a fit without it."
    with draw_figure(caption, len(differences), share_y=True) as difference_figure:
        for panel, (title, colour, values) in zip(
            difference_figure.panels, differences, strict=True
        ):
            figures.plot_spectra(panel, axis, values, colour)
            panel.axhline(0, color=GREY, lw=0.8)
            panel.set_title(title)
        difference_figure.panels[0].set_ylabel("secondary − primary")
    return [figure, difference_figure]


def _plot_path(dtw: DTW, data: TransferData) -> Block:
    primary = data.primary_axis.values[dtw.path_[:, 0]]
    secondary = data.secondary_axis.values[dtw.path_[:, 1]]
    label, shift = figures.format_axis_label(data.primary_axis), secondary - primary
    caption = (
        f"The channels that dtw matched, within its band of ±{dtw.band_} channels. "
        "A steady shift is an error of the wavelength scale; an irregular one is noise."
    )
    with draw_figure(caption, 2) as figure:
        left, right = figure.panels
        left.plot(primary, secondary, color=BLUE, lw=1.2)
        left.set(title="Path", xlabel=f"primary {label}", ylabel=f"secondary {label}")
        right.axhline(0, color=GREY, lw=0.8)
        right.plot(primary, shift, color=BLUE, lw=1)
        limit = 1.3 * max(np.abs(shift).max(), np.abs(np.diff(primary)).max())
        right.set_ylim(-limit, limit)
        right.set(title="Shift", xlabel=f"primary {label}", ylabel="secondary − primary")
    return figure


def _plot_selection(rf_dosc: RFDOSC, comparison: Comparison) -> Block:
    data, targets = comparison.inputs.data, comparison.model.targets
    axis, positions = data.primary_axis, _compute_preprocessed_positions(data)
    mean, order = data.spectra.mean(axis=0), np.argsort(axis.values)
    caption = (
        "The channels that rf-dosc kept, on the mean calibration spectrum, and the PLS error in "
        "each round of elimination."
    )
    with draw_figure(caption, 2 * len(targets), height=2.1) as figure:
        for index, target in enumerate(targets):
            left, right = figure.panels[2 * index : 2 * index + 2]
            selected, curve = positions[list(rf_dosc.channels_[index])], rf_dosc.elimination_[index]
            figures.plot_spectra(left, axis, mean[None], GREY)
            heights = np.interp(selected, axis.values[order], mean[order])
            left.plot(selected, heights, "o", color=BLUE, ms=3, mew=0, rasterized=True)
            left.set_title(f"{target}: {len(selected)} of {len(positions)} channels")
            right.plot(*curve.T, "o-", color=BLUE, ms=3, lw=1.2)
            right.axvline(len(selected), color=ORANGE, lw=1)
            right.set(xlabel="channels kept", ylabel="RMSECV")
            figures.set_log_ticks(right, curve[::-2, 0])
    return figure


def _compute_preprocessed_positions(data: TransferData) -> Floats:
    """Return the axis position of each preprocessed channel: the weighted mean of its inputs'."""
    positions = data.primary_axis.values
    for step in data.preprocessing:
        if isinstance(step, Banded | LowRank) and len(step.offset) != len(positions):
            weights = np.abs(step.pull_back(np.eye(len(step.offset))))
            positions = positions @ weights / weights.sum(axis=0)
    return positions


def _tabulate_standards(comparison: Comparison) -> Table:
    best, targets = comparison.ranking[0], comparison.model.targets
    header = ["id", *(text for target in targets for text in (target, "error"))]
    rows: list[list[Cell]] = [[name] for name in comparison.inputs.ids]
    for row, references, predicted in zip(rows, comparison.reference, best.predicted, strict=True):
        for reference, value in zip(references, predicted, strict=True):
            row += [LabCell(reference), float(value - reference)]
    return Table(header, rows, f"Reference values, and the errors of {best.method}")
