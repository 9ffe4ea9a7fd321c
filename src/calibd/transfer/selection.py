"""Hyperparameter selection and error estimation by cross-validation over the standards."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from calibd.arrays import Floats
from calibd.errors import InputError
from calibd.numerics.splits import DEFAULT_FOLD_COUNT, Split, split_interleaved
from calibd.transfer.data import TransferData

# A sum of squared errors between mapped and primary spectra, each (scans, primary channels).
type Loss = Callable[[Floats, Floats], float]

# For fits whose folds are expensive, such as the maps with one model per channel.
FAST_FOLD_COUNT = 5
# A method is evaluated by leave-one-out up to this many standards. Above it, 20 folds give the
# same figures, in a time that no longer grows with the square of their number.
_MAX_LEAVE_ONE_OUT_STANDARDS = 40
_EVALUATION_FOLD_COUNT = 20
# Losses within this relative distance of the minimum differ only by rounding.
_TIE_TOLERANCE = 1e-6


def make_evaluation_folds(count: int) -> list[Split]:
    """Split `count` standards into the folds on which a method's error is estimated."""
    is_small = count <= _MAX_LEAVE_ONE_OUT_STANDARDS
    return split_interleaved(count, count if is_small else _EVALUATION_FOLD_COUNT)


def compute_spectral_loss(mapped: Floats, primary: Floats) -> float:
    """Sum the squared differences of the spectra: the only `Loss` that needs no model."""
    return float(np.sum((mapped - primary) ** 2))


def make_prediction_loss(data: TransferData) -> Loss:
    """Make the `Loss` on the primary model's predictions, with each target standardised.

    The model weights a few directions of the spectrum very heavily, so the map with the closest
    spectra often does not give the closest predictions.
    """
    sd = data.regression(np.vstack([data.spectra, data.primary])).std(axis=0)
    scales = np.where(sd > 0, sd, 1.0)

    def compute_loss(mapped: Floats, primary: Floats) -> float:
        return float(np.sum(((data.regression(mapped) - data.regression(primary)) / scales) ** 2))

    return compute_loss


def cross_validate_maps(
    map_candidates: Callable[[Floats, Floats, Floats], Iterable[Floats]],
    secondary: Floats,
    primary: Floats,
    loss: Loss,
    max_fold_count: int = DEFAULT_FOLD_COUNT,
) -> Floats:
    """Compute the cross-validated loss of each candidate of a spectral map.

    Parameters
    ----------
    map_candidates : callable
        Takes the secondary's and the primary's training spectra and the secondary's test spectra.
        Yields the mapped test spectra for each candidate, so candidates can share a factorisation.
    secondary, primary : (standards, secondary channels), (standards, primary channels)
    loss : Loss
    max_fold_count : int
        More folds than the default cost time and select no better.

    Returns
    -------
    losses : (candidates,)
    """
    losses = []
    for train, test in split_interleaved(len(secondary), max_fold_count):
        candidates = map_candidates(secondary[train], primary[train], secondary[test])
        losses.append([loss(mapped, primary[test]) for mapped in candidates])
    return np.array(losses).sum(axis=0)


def find_best_index(losses: Floats) -> int:
    """Return the flat index of the minimum. Ties go to the first, so list simple models first."""
    losses = np.nan_to_num(losses, nan=np.inf, posinf=np.inf)
    return int(np.argmax(losses <= losses.min() * (1 + _TIE_TOLERANCE)))


def make_count_grid(max_count: int) -> list[int]:
    """List counts from 1 to `max_count`: in steps of 1 up to 10, then of about 20%."""
    counts = [1]
    while counts[-1] < max_count:
        counts.append(min(max_count, counts[-1] + max(1, counts[-1] // 5)))
    return counts


def broadcast_param(value: Any, target_count: int) -> tuple[Any, ...]:
    """Expand a parameter, either a scalar or one value per target, to one value per target."""
    if np.ndim(value) == 0:
        return (value,) * target_count
    if len(value) != target_count:
        raise InputError(
            f"a parameter has {len(value)} values for {target_count} targets; "
            "give one value, or one per target"
        )
    return tuple(value)
