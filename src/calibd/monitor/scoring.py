"""Conversion of scans to a model's input, and of its predictions to results."""

from collections.abc import Iterable, Sequence
from itertools import compress

import numpy as np

from calibd.arrays import Floats
from calibd.errors import InputError
from calibd.messages.inbound import Scan
from calibd.messages.outbound import Result
from calibd.model.model import Model
from calibd.spectra.axis import Axis
from calibd.spectra.units import parse_signal_unit
from calibd.status import Status

# Plain lookups, which are faster per scan than the enum's own.
_STATUSES, _FAILURE_CODE = tuple(Status), Status.FAILURE.value
# The lower rank is the more severe status.
_RANKS = {status: status.value or len(Status) for status in Status}
_DIAGNOSTIC_FIELDS = ("t2", "q")


class ScoredBatch:
    """Consecutive scans of one product, scored by one model.

    Parameters
    ----------
    scans
        With raw THz pulses already converted to spectra.
    label, provisional
        The `product` and `provisional` fields of the results.

    Attributes
    ----------
    spectra : (scans, used channels)
        As `conform_scans` returns them.
    valid_rows
        The rows whose status is not `failure`.
    prediction, results
        The model's output, and one result per scan, whose status the monitor may escalate.
    """

    def __init__(self, model: Model, scans: Sequence[Scan], label: str, provisional: bool) -> None:
        self.spectra, errors = conform_scans(model, scans)
        self.prediction = prediction = model.scorer(self.spectra)
        model_id, codes = model.id, prediction.status_code.tolist()
        self.valid_rows = [row for row, code in enumerate(codes) if code != _FAILURE_CODE]
        rows = zip(codes, prediction.reason, prediction.to_rows(), strict=True)
        self.results = [
            Result(label, model_id, _STATUSES[code], reason, provisional, fields)
            for code, reason, fields in rows
        ]
        for row, error in errors.items():
            self.results[row].reason = error


def conform_scans(model: Model, scans: Sequence[Scan]) -> tuple[Floats, dict[int, str]]:
    """Convert scans to the axis and signal unit of `model`.

    Returns
    -------
    spectra : (scans, used channels)
        NaN in the row of an unusable scan.
    errors
        Why each such scan is unusable, by row.
    """
    errors: dict[int, str] = {}
    groups: dict[tuple[int, bytes | None, str, str], list[int]] = {}
    for row, scan in enumerate(scans):
        if scan.error:
            errors[row] = scan.error
        else:
            axis = None if scan.axis is None else scan.axis.tobytes()
            groups.setdefault((scan.values.size, axis, scan.axis_unit, scan.unit), []).append(row)

    blocks = []
    for rows in groups.values():
        try:
            blocks.append((rows, _conform_group(model, [scans[row] for row in rows])))
        except InputError as error:
            errors |= dict.fromkeys(rows, str(error))
    if len(blocks) == 1 and not errors:
        return blocks[0][1], errors
    spectra = np.full((len(scans), len(model.used_axis)), np.nan)
    for rows, block in blocks:
        spectra[rows] = block
    return spectra, errors


def _conform_group(model: Model, scans: list[Scan]) -> Floats:
    """Conform scans that have the same length, axis and unit."""
    first = scans[0]
    values = np.array([scan.values for scan in scans], dtype=np.float64)
    if first.axis is None and not first.unit:
        return model.conform(values)
    axis = None if first.axis is None else Axis.from_values(first.axis, first.axis_unit)
    # Corrupt values may overflow in the conversion; the scorer then rejects them.
    with np.errstate(all="ignore"):
        return model.conform(values, axis, parse_signal_unit(first.unit))


def select_valid_spectra(model: Model, scans: Sequence[Scan]) -> tuple[list[Scan], Floats]:
    """Return the scans that are not a `failure` under `model`, and their conformed spectra."""
    spectra = conform_scans(model, scans)[0]
    if not scans:
        return [], spectra
    is_valid = model.scorer(spectra).status_code != Status.FAILURE
    return list(compress(scans, is_valid)), spectra[is_valid]


def predict_targets(model: Model, spectra: Floats) -> Floats:
    """Predict (scans, targets) from uncorrected (scans, used channels), whatever their status."""
    return model.scorer.compute_statistics(spectra)[-1]


def escalate_status(results: Iterable[Result], status: Status, reason: str) -> None:
    """Apply `status` to each result that has no more severe one, withholding values if required."""
    for result in results:
        if result.status is status:
            result.reason = f"{result.reason}; {reason}"
        elif _RANKS[status] < _RANKS[result.status]:
            result.status, result.reason = status, reason
            if not status.has_number:
                fields = result.fields
                fields.update((name, None) for name in fields if name not in _DIAGNOSTIC_FIELDS)
