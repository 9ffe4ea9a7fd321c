"""Resampling between spectral axes by local cubic interpolation, with unit inference."""

from itertools import permutations

import numpy as np
from msgspec import Struct

from calibd.arrays import Floats, Ints
from calibd.errors import InputError
from calibd.spectra.axis import Axis

_STENCIL_SIZE = 4
# The source may end this fraction of a step short of the target, since exports round wavelengths.
_END_TOLERANCE_STEPS = 0.05
# A step this many times longer than its neighbours is a missing band, not one or two dead pixels.
_MAX_STEP_RATIO = 4.5
_UNIT_HINT = "state it with --axis-unit, or axis_unit in a scan"


class Resampler(Struct, frozen=True, eq=False):
    """A sparse linear map: target[j] = Σₖ weights[j, k] · source[taps[j, k]].

    Attributes
    ----------
    taps, weights : (target channels, 4)
    """

    taps: Ints
    weights: Floats

    def __call__(self, spectra: Floats) -> Floats:
        """Map (scans, source channels) to (scans, target channels)."""
        return np.einsum("sjk,jk->sj", spectra[:, self.taps], self.weights)


def build_resampler(source: Axis, target: Axis, *, extrapolate: bool = False) -> Resampler:
    """Build the four-point Lagrange interpolation from one axis to another.

    Parameters
    ----------
    source, target : Axis
        They may differ in unit and direction. No stencil crosses a join of `target`.
    extrapolate : bool
        Whether to accept target channels outside `source` or inside one of its gaps.

    Raises
    ------
    InputError
        If `source` does not cover `target`, or an unspecified unit is ambiguous.
    """
    positions = convert_positions(source, target)
    order = np.flatnonzero(np.isfinite(positions))
    order = order[np.argsort(positions[order])]
    nodes = positions[order]
    if not extrapolate:
        _check_range(source, nodes, target)
        _check_gaps(source, nodes, target)

    tolerance = _compute_end_tolerance(target)
    taps = np.zeros((len(target), _STENCIL_SIZE), dtype=np.intp)
    weights = np.zeros(taps.shape)
    for segment in target.get_segments():
        points = target.values[segment]
        low, high = points.min(), points.max()
        start, stop = 0, nodes.size
        if low > target.values.min():
            start = int(np.searchsorted(nodes, low - tolerance))
        if high < target.values.max():
            stop = int(np.searchsorted(nodes, high + tolerance, side="right"))
        width = min(_STENCIL_SIZE, stop - start)
        if width < 1:
            raise InputError(f"{source} has no channel in {low:g}–{high:g}")
        first_nodes = np.clip(np.searchsorted(nodes, points) - width // 2, start, stop - width)
        stencils = first_nodes[:, None] + np.arange(width)
        # Unused taps have zero weight, and point at a used channel so that they add no NaN.
        taps[segment] = order[stencils[:, :1]]
        taps[segment, :width] = order[stencils]
        weights[segment, :width] = _compute_lagrange_weights(nodes[stencils], points)
    return Resampler(taps, weights)


def convert_positions(source: Axis, target: Axis) -> Floats:
    """Express the channel positions of `source` in the unit of `target`.

    If either unit is unspecified, every plausible pair of units is tried. The pair under which
    `source` covers `target` is chosen or, if there is none, the pair under which they overlap.

    Returns
    -------
    positions : (source channels,)

    Raises
    ------
    InputError
        If several pairs of units qualify.
    """
    if source.unit and target.unit:
        return source.to_unit(target.unit).values
    if source.is_close(target) or "ps" in (source.unit, target.unit):
        return source.values
    # The distinct results of the conversion, by (source unit, target unit).
    candidates: dict[tuple[str, str], Floats] = {}
    for source_unit in source.infer_units() or [target.unit]:
        for target_unit in target.infer_units() or [source.unit]:
            positions = Axis(source.values, source_unit).to_unit(target_unit).values
            if not any(np.array_equal(positions, other) for other in candidates.values()):
                candidates[source_unit, target_unit] = positions
    has_identity = any(units[0] == units[1] or "" in units for units in candidates)
    if not (source.unit or target.unit or has_identity):
        candidates["", ""] = source.values
    for criterion in _covers_axis, _overlaps_axis:
        matches = [units for units, positions in candidates.items() if criterion(positions, target)]
        if len(matches) > 1:
            raise InputError(_format_ambiguity(source, target, matches))
        if matches:
            return candidates[matches[0]]
    return next(iter(candidates.values()))


def _compute_end_tolerance(target: Axis) -> float:
    return _END_TOLERANCE_STEPS * float(np.median(np.abs(np.diff(target.values))))


def _covers_axis(positions: Floats, target: Axis) -> bool:
    finite, tolerance = positions[np.isfinite(positions)], _compute_end_tolerance(target)
    low, high = target.values.min() + tolerance, target.values.max() - tolerance
    return bool(finite.min() <= low <= high <= finite.max())


def _overlaps_axis(positions: Floats, target: Axis) -> bool:
    return bool(positions.min() < target.values.max() and positions.max() > target.values.min())


def _check_range(source: Axis, nodes: Floats, target: Axis) -> None:
    """Raise unless `nodes`, the sorted positions of `source` in the target's unit, cover it."""
    if _covers_axis(nodes, target):
        return
    message = f"{source}, but the model needs {target.span}"
    if nodes[0] != source.values.min() or nodes[-1] != source.values.max():
        message += f", and that is {Axis(nodes, target.unit).span}"
        if not source.unit:
            units = " or ".join(source.infer_units())
            message += f" (the axis states no unit and was taken for {units}; {_UNIT_HINT})"
    raise InputError(message)


def _check_gaps(source: Axis, nodes: Floats, target: Axis) -> None:
    """Raise if `target` has channels inside a band that is missing from the sorted `nodes`."""
    steps = np.diff(nodes)
    if steps.size < 3:
        return
    neighbor_steps = np.maximum(np.r_[steps[1], steps[:-1]], np.r_[steps[1:], steps[-2]])
    for index in np.flatnonzero(steps > _MAX_STEP_RATIO * neighbor_steps):
        low, high, margin = nodes[index], nodes[index + 1], neighbor_steps[index]
        if ((target.values > low + margin) & (target.values < high - margin)).any():
            gap = f"{low:g} and {high:g} {target.unit}".rstrip()
            raise InputError(
                f"{source} with none between {gap}, but the model needs all of {target.span}"
            )


def _format_ambiguity(source: Axis, target: Axis, unit_pairs: list[tuple[str, str]]) -> str:
    units = " or ".join(dict.fromkeys(pair[0 if target.unit else 1] for pair in unit_pairs))
    if target.unit:
        return f"{source} states no unit, and could be in {units}; {_UNIT_HINT}"
    return (
        f"the model's axis ({target.span}) states no unit, and {source} covers it whether it is "
        f"in {units}; fit the model again with --axis-unit"
        + ("" if source.unit else ", and give that option for these spectra too")
    )


def _compute_lagrange_weights(nodes: Floats, x: Floats) -> Floats:
    """Evaluate the Lagrange basis of each row of (points, stencil) `nodes` at (points,) `x`."""
    weights = np.ones_like(nodes)
    for i, k in permutations(range(nodes.shape[1]), 2):
        weights[:, i] *= (x - nodes[:, k]) / (nodes[:, i] - nodes[:, k])
    return weights
