"""Preparation of the data that a transfer method sees, from tables or from a refit's standards."""

from copy import replace

import numpy as np
from msgspec import Struct

from calibd.arrays import Floats
from calibd.calibration.channels import find_finite_window, find_joins, find_secondary_window
from calibd.calibration.domain_transfer import MIN_BAND_CORRELATION, remove_quadratic_baseline
from calibd.errors import InputError, prefix_errors
from calibd.model.model import Model
from calibd.model.records import Standards
from calibd.spectra.axis import Axis
from calibd.spectra.optics.recipes import apply_recipe
from calibd.spectra.resample import convert_positions
from calibd.spectra.table import Spectra
from calibd.spectra.units import convert_signal
from calibd.transfer.axes import convert_axis_unit
from calibd.transfer.data import TransferData
from calibd.transfer.screening import screen_standards
from calibd.workflows.inputs import find_invalid_spectra
from calibd.workflows.transfer.standards import drop_invalid_spectra, pair_standards

# The fewest overlapping channels on which the instruments' band shapes are correlated.
_MIN_CHANNELS_TO_CORRELATE = 20


class TransferInputs(Struct, frozen=True, eq=False):
    """The data of a transfer, and the metadata that the transferred model records.

    Attributes
    ----------
    data : TransferData
        What a transfer method is fitted on.
    ids : tuple of str
        Of the standards in `data`.
    axis, unit, window
        The secondary's full axis and signal unit, and the (start, stop) channels in `data`.
    notes : tuple of str
        The spectra and channels that were left out, with the reasons.
    """

    data: TransferData
    ids: tuple[str, ...]
    axis: Axis
    unit: str
    window: tuple[int, int]
    notes: tuple[str, ...] = ()

    def apply_to(self, model: Model) -> Model:
        """Return `model` with the secondary's input format, these standards and no correction."""
        data = self.data
        standards = Standards(self.ids, data.primary, data.secondary, data.standard_values)
        model = replace(model, axis=self.axis, unit=self.unit, window=self.window)
        return replace(model, correction=(), standards=standards)


def load_transfer_inputs(
    model: Model,
    secondary: Spectra,
    primary: Spectra | None = None,
    *,
    paired: bool = True,
    window: tuple[int, int] | None = None,
) -> TransferInputs:
    """Pair the standards by id, average their replicates, and drop the corrupt or swapped ones.

    Parameters
    ----------
    secondary, primary
        The standards on each instrument. `primary` defaults to the calibration set.
    paired : bool, default True
        If false, `secondary` holds unlabelled samples, whatever their ids.
    window : (start, stop), optional
        The secondary's channels to use. By default, those that span the primary's range, without
        end channels that are empty, constant or very noisy.

    Raises
    ------
    InputError
        If the axes do not overlap, the spectra are inverted or reversed, or no standard is usable.
    """
    secondary, primary_axis = apply_recipe(model.pulse, secondary), model.primary.axis
    with prefix_errors(secondary.source):
        axis, overlap = (
            (secondary.axis, window) if window else _find_overlap(secondary.axis, primary_axis)
        )
        window = window or _trim_window(model, secondary, overlap)
        values = convert_signal(
            secondary.values[:, slice(*window)], secondary.unit, model.primary.unit
        )
    scans, notes = drop_invalid_spectra(replace(secondary, values=values))
    if window != overlap:
        reason = "the secondary's channels beyond are empty, constant or very noisy"
        notes += (f"only {axis.slice_channels(*window).span} is used: {reason}",)
    joins = {window[0] + join for join in find_joins(scans.values, axis.values[slice(*window)])}
    axis = replace(axis, joins=tuple(sorted({*axis.joins, *joins})))

    if paired:
        standards, pairing_notes = pair_standards(model, scans, primary)
        notes += pairing_notes
    else:
        no_values = np.empty((0, len(model.targets)))
        standards = Standards((), np.empty((0, len(primary_axis))), values[:0], no_values)
    data = _build_data(model, axis.slice_channels(*window), standards, scans.values)
    _check_orientation(data, secondary.source)
    inputs = TransferInputs(data, standards.ids, axis, secondary.unit, window, notes)
    return _screen_standards(inputs)


def build_transfer_inputs(
    model: Model, standards: Standards, unlabelled: Floats | None = None
) -> TransferInputs:
    """Build the inputs of a refit, from scans of `model`'s own instrument on `model.used_axis`.

    The result's `notes` hold one entry for each standard that screening left out, and no others.
    """
    scans = standards.secondary if unlabelled is None else unlabelled
    data = _build_data(model, model.used_axis, standards, scans)
    inputs = TransferInputs(data, standards.ids, model.axis, model.unit, model.window)
    return _screen_standards(inputs)


def _find_overlap(secondary: Axis, primary: Axis) -> tuple[Axis, tuple[int, int]]:
    """Return the secondary's axis, and its window that spans the primary's range.

    Where the channels coincide, the axis inherits the primary's detector joins.
    """
    positions = convert_positions(secondary, primary)
    tolerance = np.abs(np.diff(primary.values)).min() / 100
    low, high = primary.values.min() - tolerance, primary.values.max() + tolerance
    inside = np.flatnonzero((positions >= low) & (positions <= high))
    if len(inside) < 2:
        raise InputError(
            f"{secondary}, but the model needs {primary.span}; check the axis unit (--axis-unit)"
        )
    start, stop = int(inside[0]), int(inside[-1]) + 1
    if primary.is_close(Axis(positions[start:stop], primary.unit)):
        joins = {*secondary.joins, *(start + join for join in primary.joins)}
        return replace(secondary, joins=tuple(sorted(joins))), (start, stop)
    # One more channel on each side, so that the primary's end channels are interpolated.
    return secondary, (max(start - 1, 0), min(stop + 1, len(secondary)))


def _trim_window(model: Model, secondary: Spectra, window: tuple[int, int]) -> tuple[int, int]:
    """Remove from `window` the end channels that have a signal only on the primary."""
    first, last = find_finite_window(secondary.values[:, slice(*window)])
    start, stop = window[0] + first, window[0] + last
    axis, calibration = model.primary.axis, model.primary.calibration
    scans = secondary.values[:, start:stop]
    scans = scans[~find_invalid_spectra(scans)]
    # Optical constants and a classifier's channels mix quantities, whose noise may differ.
    if model.pulse or not (calibration and calibration.values.size and len(scans)):
        return start, stop
    positions = convert_positions(secondary.axis, axis)[start:stop]
    first, last = find_secondary_window(scans, positions, calibration.spectra, axis.values)
    return start + first, start + last


def _build_data(model: Model, axis: Axis, standards: Standards, unlabelled: Floats) -> TransferData:
    primary, calibration = model.primary, model.primary.calibration
    # The transfer methods fold their maps into the regression's weights, or refit them.
    if (regression := primary.predictor.linear_form) is None:
        raise InputError("this needs a linear model that predicts numbers, not a classifier")
    return TransferData(
        primary_axis=primary.axis,
        secondary_axis=convert_axis_unit(axis, primary.axis),
        preprocessing=primary.preprocessing,
        regression=regression,
        components=primary.components,
        spectra=calibration.spectra if calibration else np.empty((0, len(primary.axis))),
        values=calibration.values if calibration else np.empty((0, len(model.targets))),
        primary=standards.primary,
        secondary=standards.secondary,
        standard_values=standards.values,
        unlabelled=unlabelled,
        preprocessing_given=primary.preprocessing_given,
    )


def _check_orientation(data: TransferData, source: str) -> None:
    """Raise InputError if the secondary's bands are the primary's negated or reversed.

    A transfer would fit either, and give a poor model that requires the same mistake in every scan.
    """
    primary = data.primary if len(data.primary) else data.spectra
    positions, primary_positions = data.secondary_axis.values, data.primary_axis.values
    overlap = (positions >= primary_positions.min()) & (positions <= primary_positions.max())
    if not len(primary) or overlap.sum() < _MIN_CHANNELS_TO_CORRELATE:
        return
    order, mean = primary_positions.argsort(), data.unlabelled.mean(axis=0)
    expected = np.interp(positions[overlap], primary_positions[order], primary.mean(axis=0)[order])
    shapes = remove_quadratic_baseline(np.array([expected, mean[overlap], mean[::-1][overlap]]))
    norms = np.linalg.norm(shapes, axis=1)
    forward, backward = shapes[1:] @ shapes[0] / np.maximum(norms[1:] * norms[0], 1e-300)
    if forward < MIN_BAND_CORRELATION < backward and backward - forward > 1 - MIN_BAND_CORRELATION:
        raise InputError(
            f"{source}: the spectra match the primary's in reverse channel order; check that the "
            "values run in the direction of the axis"
        )
    if forward < -MIN_BAND_CORRELATION:
        raise InputError(
            f"{source}: the spectra are the primary's inverted, as transmittance or reflectance "
            "is to absorbance; state what each instrument measures with --unit, in `fit` and here"
        )


def _screen_standards(inputs: TransferInputs) -> TransferInputs:
    """Drop the standards that are corrupt or swapped, with a note for each."""
    data, ids = inputs.data, inputs.ids
    suspects = screen_standards(
        data.primary_axis, data.primary, data.secondary_axis, data.secondary
    )
    notes = tuple(
        f"standard {ids[suspect.row]} {suspect.reason}"
        + ("" if suspect.matched_row is None else f" (it looks like {ids[suspect.matched_row]})")
        + "; it was left out"
        for suspect in suspects
    )
    rows = np.delete(np.arange(len(ids)), [suspect.row for suspect in suspects])
    if ids and not rows.size:
        raise InputError(
            f"no standard is left of {len(ids)}: {notes[0]}, as was every other. "
            "Check the ids, and scan again"
        )
    ids = tuple(ids[row] for row in rows)
    return replace(inputs, data=data.with_standards(rows), ids=ids, notes=inputs.notes + notes)
