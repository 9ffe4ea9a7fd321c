"""Selection of transfer standards, and their pairing across two instruments."""

from copy import replace

import numpy as np

from calibd.arrays import Floats
from calibd.errors import InputError, prefix_errors
from calibd.model.model import Model
from calibd.model.records import Standards
from calibd.numerics.splits import select_kennard_stone
from calibd.spectra import pairing
from calibd.spectra.names import find_name
from calibd.spectra.optics.recipes import apply_recipe
from calibd.spectra.resample import build_resampler
from calibd.spectra.table import Spectra
from calibd.spectra.units import convert_signal
from calibd.workflows.inputs import find_invalid_spectra, format_selected_ids

# Distances that differ by less than this relative rounding error are equal.
_DISTANCE_RTOL = 1e-9


def select_standards(model: Model, n: int = 10) -> list[str]:
    """Select the calibration samples to scan on a secondary instrument.

    Parameters
    ----------
    model : Model
        A model that holds its calibration set.
    n : int, default 10
        The number of standards.

    Returns
    -------
    list of str
        Sample ids in Kennard–Stone order, the most useful first. For `n=1`, the sample nearest
        the mean spectrum.

    Raises
    ------
    InputError
        If the model has no calibration set, or `n` is not between 1 and its number of samples.
    """
    samples = pairing.average_replicates(_get_calibration_spectra(model))
    if not 0 < n <= len(samples):
        raise InputError(f"{n} standards were asked for, but 1 to {len(samples)} are possible")
    if n == 1:
        # One standard determines only an offset, which the most typical sample estimates best.
        centred = samples.values - samples.values.mean(axis=0)
        return [samples.ids[np.vecdot(centred, centred).argmin()]]
    return [samples.ids[row] for row in select_kennard_stone(samples.values, n)]


def pair_standards(
    model: Model, secondary: Spectra, primary: Spectra | None
) -> tuple[Standards, tuple[str, ...]]:
    """Pair `secondary` by id with `primary`, or by default with the calibration set.

    Returns
    -------
    standards : Standards
        Replicates are averaged. The order is the calibration set's, and then by id, so that
        cross-validation folds do not depend on the row order of a file.
    notes : tuple of str
        On the invalid primary spectra and the unmatched secondary spectra.
    """
    if primary is None:
        primary, notes = drop_invalid_spectra(_get_calibration_spectra(model))
    else:
        primary, notes = drop_invalid_spectra(_conform_primary(model, primary))
        calibration = model.primary.calibration
        indices = {name: row for row, name in enumerate(calibration.ids if calibration else ())}
        keys = [(indices.get(name, len(indices)), name) for name in primary.ids]
        primary = primary.take(sorted(range(len(keys)), key=keys.__getitem__))
    pairs = pairing.pair_spectra(primary, secondary)
    if pairs.unmatched:
        unmatched = pairing.format_ids(pairs.unmatched)
        notes += (f"not used, as {primary.source} lacks them: {unmatched}",)
    values = _collect_lab_values(model, pairs.secondary, pairs.primary)
    return Standards(pairs.primary.ids, pairs.primary.values, pairs.secondary.values, values), notes


def drop_invalid_spectra(spectra: Spectra) -> tuple[Spectra, tuple[str, ...]]:
    """Return the valid spectra and a note on any others. Raise InputError if none is valid."""
    mask = find_invalid_spectra(spectra.values)
    if mask.all():
        raise InputError(f"{spectra.source}: every spectrum is flat or has gaps; check the export")
    if not mask.any():
        return spectra, ()
    ids = format_selected_ids(spectra.ids, mask)
    note = f"left out of {spectra.source}, as flat or with gaps: {ids}"
    return spectra.take(np.flatnonzero(~mask)), (note,)


def _get_calibration_spectra(model: Model) -> Spectra:
    primary = model.primary
    if primary.calibration is None:
        raise InputError(
            "the model holds no calibration set; import it again with --calibration, or choose "
            "the standards yourself and give their spectra with --primary"
        )
    ids, spectra = primary.calibration.ids, primary.calibration.spectra
    return Spectra(ids, primary.axis, spectra, primary.unit, source="the model's calibration set")


def _conform_primary(model: Model, spectra: Spectra) -> Spectra:
    """Convert primary `spectra` to the axis and the unit of the calibration."""
    axis, spectra = model.primary.axis, apply_recipe(model.pulse, spectra)
    with prefix_errors(spectra.source):
        resample = build_resampler(spectra.axis, axis)
        values = resample(convert_signal(spectra.values, spectra.unit, model.primary.unit))
    return replace(spectra, axis=axis, values=values)


def _collect_lab_values(model: Model, secondary: Spectra, primary: Spectra) -> Floats:
    """Return (standards, targets) lab values from the calibration set, or else from the tables.

    The calibration set takes precedence even where it holds NaN for an outlier that `fit` dropped.
    """
    values = np.full((len(primary), len(model.targets)), np.nan)
    for table in primary, secondary:
        for column, target in enumerate(model.targets):
            if find_name(target, table.columns):
                numbers = table.get_numbers(target)
                values[:, column] = np.where(np.isnan(numbers), values[:, column], numbers)
    calibration = model.primary.calibration
    if calibration and calibration.values.size:
        known_ids = pairing.IdIndex(calibration.ids)
        rows = pairing.group_rows_by_id(calibration.ids)
        # Ids of different files can coincide, so a match must also be the nearest calibration
        # sample, by the first differences of the spectra.
        samples, standards = np.diff(calibration.spectra), np.diff(primary.values)
        nearest = (np.vecdot(samples, samples) - 2 * standards @ samples.T).argmin(axis=1)
        for row, name in enumerate(primary.ids):
            if match := known_ids.find_id(name):
                candidates = np.array([samples[rows[match]].mean(axis=0), samples[nearest[row]]])
                distance, min_distance = np.linalg.norm(candidates - standards[row], axis=1)
                if distance <= min_distance * (1 + _DISTANCE_RTOL):
                    values[row] = np.fmax.reduce(calibration.values[rows[match]])
    return values
