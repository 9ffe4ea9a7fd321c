"""Batch conversion of THz pulses to a model's spectra, and the choice of the `PulseRecipe`."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from copy import replace
from itertools import batched

import numpy as np

from calibd.arrays import Floats
from calibd.errors import InputError
from calibd.spectra.optics.analysis import find_longest_band
from calibd.spectra.optics.checks import check_delay, check_thickness
from calibd.spectra.optics.slab import compute_optical_constants
from calibd.spectra.optics.transmission import Transmission, compute_transmission
from calibd.spectra.pulse import QUANTITY_NAMES, Measurement, PulseRecipe, Quantity
from calibd.spectra.table import Spectra

NO_REFERENCE_ERROR = "the pulse has no reference; measure one with the beam empty"
# Larger batches do not fit in the processor's cache.
_MAX_BATCH_POINTS = 2**17
# A sample can only delay the pulse, and a day's drift advances it by less than this.
_DELAY_TOLERANCE_PS = 2.0
# Two grid steps. It resolves the lines of solids, and averages over those of water vapour.
_DEFAULT_RESOLUTION_THZ = 0.1
# A model's band is where the median sample has this SNR and the reference has this fraction of its
# peak amplitude. Outside it, a small drift dominates the sample.
_MIN_BAND_SNR, _MIN_REFERENCE_AMPLITUDE = 10.0, 0.01
_MIN_FREQUENCY_THZ, _MAX_FREQUENCY_THZ = 0.2, 20.0
_MIN_FREQUENCY_COUNT = 8
# The end of the axis of a table in which no pulse is valid, and whose rows are all NaN.
_FALLBACK_MAX_FREQUENCY_THZ = 2.0


def compute_pulse_spectra(
    recipe: PulseRecipe, measurements: Sequence[Measurement]
) -> tuple[Floats, list[str]]:
    """Convert raw pulses to spectra. `Model.predict` and the daemon both use this function.

    Returns
    -------
    spectra : (measurements, channels)
        On `recipe.axis`. The row of an invalid measurement is NaN.
    errors : list of str
        For each row, why it is invalid, or "".
    """
    spectra = np.full((len(measurements), len(recipe.axis)), np.nan)
    errors = [""] * len(measurements)
    for rows in _iter_batches(measurements):
        try:
            spectra[rows], batch_errors = _convert_batch(recipe, [measurements[i] for i in rows])
        except InputError as error:
            batch_errors = [str(error)] * len(rows)
        for row, message in zip(rows, batch_errors, strict=True):
            if message:
                spectra[row], errors[row] = np.nan, message
    return spectra, errors


def build_pulse_table(
    ids: Sequence[str],
    measurements: Sequence[Measurement],
    columns: Mapping[str, tuple[str, ...]],
    source: str,
) -> Spectra:
    """Build a table of spectra from pulses, over the band that their noise allows.

    The spectra are n and α if more than half of the measurements have a thickness, and otherwise
    delay and absorbance. `ids`, `columns` and `source` are as in `Spectra`.
    """
    has_thickness = 2 * sum(m.thickness_mm is not None for m in measurements) > len(measurements)
    quantity = Quantity.OPTICS if has_thickness else Quantity.TRANSMISSION
    recipe = PulseRecipe(_select_grid(measurements), quantity, measurements[0].sample.time_ps)
    empty = np.empty((len(ids), 0))
    table = Spectra(tuple(ids), recipe.axis, empty, "", columns, source, pulses=tuple(measurements))
    return apply_recipe(recipe, table)


def apply_recipe(recipe: PulseRecipe | None, spectra: Spectra) -> Spectra:
    """Recompute a table from its pulses. Without pulses or a recipe, it is returned unchanged.

    The row of an invalid pulse is NaN, and the table's notes give the reason.
    """
    if recipe is None or not spectra.pulses or recipe is spectra.recipe:
        return spectra
    values, errors = compute_pulse_spectra(recipe, spectra.pulses)
    notes = [f"from THz pulses: {format_recipe(recipe)}"]
    for error, count in Counter(filter(None, errors)).items():
        others = f" and {count - 1} more" if count > 1 else ""
        notes.append(f"{spectra.ids[errors.index(error)]}{others}: {error}")
    unit = "absorbance" if recipe.quantity == Quantity.ABSORBANCE else ""
    return replace(
        spectra, axis=recipe.axis, values=values, unit=unit, notes=tuple(notes), recipe=recipe
    )


def apply_calibration_recipe(
    spectra: Spectra,
    targets: Sequence[str],
    *,
    classifier: bool = False,
    resolution_thz: float | None = None,
    band_thz: tuple[float, float] | None = None,
) -> Spectra:
    """Choose the recipe for a new model, and recompute the calibration table with it.

    Parameters
    ----------
    spectra : Spectra
        Returned unchanged if it was not computed from pulses.
    targets : sequence of str
        The columns to predict. If one of them is the thickness, the recipe does not use it.
    classifier : bool
        Whether to keep the phase segment, which a regression does not get.
    resolution_thz : float, optional
        From 0.002 to 1; by default 0.1.
    band_thz : (low, high), optional
        Narrows the band that the noise allows.

    Raises
    ------
    InputError
        If `resolution_thz` is out of range or given for a table without pulses, or if `band_thz`
        leaves too few frequencies.
    """
    recipe = spectra.recipe
    if recipe is None or not spectra.pulses:
        if resolution_thz is not None:
            raise InputError(f"{spectra.source}: a resolution can be set only for THz pulses")
        return spectra
    quantity = recipe.quantity
    thickness_mm = np.array([m.thickness_mm for m in spectra.pulses], dtype=np.float64)
    if any(np.isclose(spectra.get_numbers(name), thickness_mm).mean() > 0.5 for name in targets):
        quantity = Quantity.TRANSMISSION
    elif not classifier:
        quantity = Quantity.ABSORPTION if recipe.needs_thickness else Quantity.ABSORBANCE
    if resolution_thz is not None and not 0.002 <= resolution_thz <= 1:
        raise InputError(f"the resolution is {resolution_thz:g} THz; expected 0.002 to 1")
    grid = usable = _select_grid(spectra.pulses, resolution_thz)
    if band_thz:
        grid = usable[(usable >= min(band_thz)) & (usable <= max(band_thz))]
        if grid.size < _MIN_FREQUENCY_COUNT:
            raise InputError(
                f"{spectra.source}: {band_thz[0]:g}–{band_thz[1]:g} THz holds {grid.size} "
                f"frequencies of the usable {usable[0]:g}–{usable[-1]:g} THz; widen the range"
            )
    return apply_recipe(PulseRecipe(grid, quantity, recipe.time_ps), spectra)


def adapt_recipe(recipe: PulseRecipe | None, secondary: Spectra) -> PulseRecipe | None:
    """Return the recipe for a secondary instrument, given a table of its standards.

    Pulses replace the recipe's default time axis. Precomputed spectra keep the recipe only if they
    are on its axis; otherwise the result is None.
    """
    if recipe and secondary.pulses:
        return replace(recipe, time_ps=secondary.pulses[0].sample.time_ps)
    return recipe if recipe and recipe.axis.is_close(secondary.axis) else None


def format_recipe(recipe: PulseRecipe) -> str:
    """Describe a recipe's spectra, such as "α (1/cm), 0.2–2.5 THz"."""
    quantities = " at the negative frequencies, and ".join(QUANTITY_NAMES[recipe.quantity])
    return f"{quantities}, {recipe.frequency_thz[0]:g}–{recipe.frequency_thz[-1]:g} THz"


def _iter_batches(measurements: Sequence[Measurement]) -> Iterator[list[int]]:
    """Yield the indices of each batch of `measurements` with one reference and one time axis."""
    groups: dict[tuple[int, bytes], list[int]] = {}
    for row, m in enumerate(measurements):
        groups.setdefault((id(m.reference), m.sample.time_ps.tobytes()), []).append(row)
    for group in groups.values():
        batch_size = max(1, _MAX_BATCH_POINTS // measurements[group[0]].sample.signal.size)
        yield from map(list, batched(group, batch_size, strict=False))


def _compute_batch_transmission(batch: list[Measurement], frequency_thz: Floats) -> Transmission:
    # A reader marks a missing reference by passing the sample in its place.
    if batch[0].sample is batch[0].reference:
        raise InputError(NO_REFERENCE_ERROR)
    signals = np.array([m.sample.signal for m in batch])
    return compute_transmission(batch[0].sample.time_ps, signals, batch[0].reference, frequency_thz)


def _convert_batch(recipe: PulseRecipe, batch: list[Measurement]) -> tuple[Floats, list[str]]:
    """As `compute_pulse_spectra`, but the values of an invalid row are undefined."""
    h = _compute_batch_transmission(batch, recipe.frequency_thz)
    errors, thickness_mm = h.errors, np.full(len(batch), np.nan)
    for row, (m, delay_ps) in enumerate(zip(batch, np.median(h.delay_ps, axis=1), strict=True)):
        if np.array_equal(m.sample.signal, m.reference.signal):
            errors[row] = "the pulse is a copy of its reference"
        if recipe.quantity != Quantity.ABSORBANCE:
            errors[row] = errors[row] or check_delay(delay_ps, _DELAY_TOLERANCE_PS)
        if recipe.needs_thickness:
            errors[row] = errors[row] or check_thickness(m.thickness_mm)
            thickness_mm[row] = np.nan if errors[row] else m.thickness_mm
    if recipe.needs_thickness:
        phase, loss = compute_optical_constants(h, thickness_mm, echoes=not recipe.has_phase)
    else:
        phase, loss = h.delay_ps, h.absorbance
    return (np.hstack([phase[:, ::-1], loss]) if recipe.has_phase else loss), errors


def _select_grid(
    measurements: Sequence[Measurement], resolution_thz: float | None = None
) -> Floats:
    """Choose the frequencies in THz at which these pulses are strong enough for a model."""
    step_thz = (resolution_thz or _DEFAULT_RESOLUTION_THZ) / 2
    steps_ps = [np.ptp(m.reference.time_ps) / m.reference.time_ps.size for m in measurements]
    # 90% of the Nyquist frequency.
    max_thz = min(0.45 / float(np.median(steps_ps)), _MAX_FREQUENCY_THZ)
    f = _make_grid(max(max_thz, _FALLBACK_MAX_FREQUENCY_THZ / 2), step_thz)
    margins: list[Floats] = []
    for rows in _iter_batches(measurements):
        with suppress(InputError):
            h = _compute_batch_transmission([measurements[i] for i in rows], f)
            ratios = h.snr / _MIN_BAND_SNR, h.reference_amplitude / _MIN_REFERENCE_AMPLITUDE
            margins.extend(np.minimum(*ratios)[[not error for error in h.errors]])
    if margins:
        usable = np.flatnonzero(find_longest_band(f, np.median(margins, axis=0) >= 1))
        if usable.size >= _MIN_FREQUENCY_COUNT:
            return f[usable[0] : usable[-1] + 1]
    return _make_grid(min(_FALLBACK_MAX_FREQUENCY_THZ, f[-1]), step_thz)


def _make_grid(max_thz: float, step_thz: float) -> Floats:
    """Return at least two multiples of `step_thz`, from 0.2 THz up to `max_thz`."""
    first = max(round(_MIN_FREQUENCY_THZ / step_thz), 1)
    multiples = np.arange(first, max(max_thz // step_thz, first + 1) + 1, dtype=np.float64)
    return np.round(step_thz * multiples, 9)
