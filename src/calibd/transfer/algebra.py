"""Channel-wise statistics and regressions shared by several transfer methods."""

import numpy as np

from calibd.arrays import Bools, Floats, Ints

# A PLS score is rounding error if orthogonalisation leaves this fraction of its squared norm.
_SCORE_TOLERANCE = 1e-18
# Minimum channels per matrix product in `correlate_band`, which amortises the call overhead.
_MIN_BLOCK_SIZE = 64


def center_columns(matrix: Floats) -> Floats:
    """Subtract the mean of each column. A constant column gives exact zeros."""
    centered = matrix - matrix[0]
    centered -= centered.mean(axis=0)
    return centered


def divide_or_zero(numerator: Floats | float, denominator: Floats) -> Floats:
    """Divide elementwise, with a result of 0 where `denominator` is not positive."""
    inverse = np.divide(1.0, denominator, out=np.zeros_like(denominator), where=denominator > 0)
    return numerator * inverse


def normalize_columns(matrix: Floats) -> Floats:
    """Centre the columns and scale them to unit norm, so that dot products are correlations."""
    centered = center_columns(matrix)
    return divide_or_zero(centered, np.linalg.norm(centered, axis=0))


def fit_lines(x: Floats, y: Floats) -> tuple[Floats, Floats]:
    """Regress each column of `y` on the same column of `x`, both (samples, columns).

    Returns
    -------
    slope, intercept : (columns,)
        The slope is 0 for a constant column of `x`.
    """
    dx = center_columns(x)
    slope = divide_or_zero(np.sum(dx * y, axis=0), np.sum(dx * dx, axis=0))
    return slope, y.mean(axis=0) - slope * x.mean(axis=0)


def correlate_band(primary: Floats, secondary: Floats, starts: Ints, width: int) -> Floats:
    """Compute a band of the Pearson correlation matrix of two instruments' channels.

    Parameters
    ----------
    primary, secondary : (standards, primary channels), (standards, secondary channels)
    starts : (primary channels,)
        The first secondary channel of each row of the band; non-decreasing.
    width : int

    Returns
    -------
    band : (primary channels, width)
        Element (i, k) correlates primary channel i with secondary channel `starts[i] + k`.
    """
    xp, xs = normalize_columns(primary), normalize_columns(secondary)
    band = np.empty((len(starts), width))
    block_size = max(width, _MIN_BLOCK_SIZE)
    for index in range(0, len(starts), block_size):
        block = slice(index, index + block_size)
        first = starts[block]
        product = xp[:, block].T @ xs[:, first[0] : first[-1] + width]
        columns = (first - first[0])[:, None] + np.arange(width)
        band[block] = np.take_along_axis(product, columns, axis=1)
    return band


def fit_local_pls(inputs: Floats, mask: Bools, outputs: Floats, max_components: int) -> Floats:
    """Fit one PLS1 model per output channel, vectorised over the channels.

    With as many components as taps, the result is ordinary least squares.

    Parameters
    ----------
    inputs : (channels, taps, standards)
        Centred. It is only read, so it may be a sliding-window view.
    mask : (channels, taps)
        The taps that may have a nonzero weight.
    outputs : (channels, standards)
        Centred.
    max_components : int

    Returns
    -------
    weights : (max_components, channels, taps)
        The regression weights with 1 to `max_components` components.
    """
    residual = np.array(outputs, order="C")
    components: list[tuple[Floats, Floats]] = []
    weights = np.zeros((max_components, *mask.shape))
    for index in range(max_components):
        direction = (inputs @ residual[:, :, None])[:, :, 0] * mask
        score = (direction[:, None] @ inputs)[:, 0]
        tolerance = _SCORE_TOLERANCE * np.vecdot(score, score)
        # One pass of Gram–Schmidt loses orthogonality on collinear channels; two do not.
        for previous_direction, previous_score in components * 2:
            projection = np.vecdot(score, previous_score)[:, None]
            score -= projection * previous_score
            direction -= projection * previous_direction
        squared_norm = np.vecdot(score, score)
        scale = divide_or_zero(1.0 * (squared_norm > tolerance), np.sqrt(squared_norm))[:, None]
        score *= scale
        direction *= scale
        slope = np.vecdot(score, residual)[:, None]
        residual -= slope * score
        weights[index] = slope * direction
        components.append((direction, score))
    return np.cumsum(weights, axis=0)


def predict_local_pls(weights: Floats, inputs: Floats) -> Floats:
    """Apply the `weights` of `fit_local_pls` to centred (channels, taps, scans) `inputs`.

    Returns
    -------
    outputs : (components, scans, channels)
        Centred.
    """
    return (weights.transpose(1, 0, 2) @ inputs).transpose(1, 2, 0)
