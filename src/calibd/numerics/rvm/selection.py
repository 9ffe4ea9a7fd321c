"""Basis selection: the search for candidates, and fast marginal likelihood maximisation."""

from collections.abc import Iterable

import numpy as np

from calibd.arrays import Floats, Ints

# A candidate with less than this fraction of its energy outside the span of the model's bases
# would only add rounding error.
_MIN_INDEPENDENT_FRACTION = 1e-7
# Selection stops when the best step increases L by less than this.
_MIN_GAIN = 0.05
_MAX_STEPS_PER_CANDIDATE = 3


@np.errstate(all="ignore")
def select_bases(
    gram: Floats, alphas: Floats, variance: float, penalties: Floats, max_count: int
) -> Floats:
    """Add, re-estimate and delete bases greedily, to maximise L less the bases' penalties.

    For a basis with sparsity s and quality q, the optimal α is s²/(q² − s), and its contribution
    to L is l(α) = ½(q²/(α + s) − log(1 + s/α)).

    The matrix σ⁻²[Φ, t]ᵀ[Φ, t] + A is kept swept on the bases in the model. It then holds −Σ and μ
    for those, and s and q for the others, so that each step is a rank-one update.

    Parameters
    ----------
    gram : (candidates + 1, candidates + 1)
        [Φ, t]ᵀ[Φ, t].
    alphas : (candidates,)
        The initial precisions; infinite for a basis outside the model.
    variance : float
        The noise variance σ².
    penalties : (candidates,)
        The contribution to L that each basis must exceed.
    max_count : int
        The limit on the number of bases in the model.

    Returns
    -------
    alphas : (candidates,)

    References
    ----------
    Tipping and Faul (2003), fast marginal likelihood maximisation.
    """
    alphas = alphas.copy()
    swept = _sweep_active(gram / variance, alphas)
    min_s = _MIN_INDEPENDENT_FRACTION * gram.diagonal()[:-1] / variance
    # These are views, which follow the in-place sweeps.
    diagonal, last_row = swept.diagonal()[:-1], swept[-1, :-1]
    for _ in range(_MAX_STEPS_PER_CANDIDATE * alphas.size):
        active = alphas < np.inf
        s = np.where(active, -1 / diagonal - alphas, diagonal)
        q2 = np.where(active, last_row / diagonal, last_row) ** 2
        ratio = q2 / s
        best = np.where((ratio > 1) & (s > min_s), (ratio - 1 - np.log(ratio)) / 2 - penalties, 0)
        current = np.where(active, (q2 / (alphas + s) - np.log1p(s / alphas)) / 2 - penalties, 0)
        # A basis that has become redundant stays until its deletion is a gain.
        gains = np.fmax(np.maximum(best, 0) - current, 0)
        if np.count_nonzero(active) >= max_count:
            gains[~active] = 0
        m = int(gains.argmax())
        if gains[m] < _MIN_GAIN:
            break
        if active[m]:
            _sweep_pivot(swept, m, -1)
            swept[m, m] -= alphas[m]
        alphas[m] = s[m] / (ratio[m] - 1) if best[m] > 0 else np.inf
        if best[m] > 0:
            swept[m, m] += alphas[m]
            _sweep_pivot(swept, m, 1)
    return alphas


def _sweep_active(matrix: Floats, alphas: Floats) -> Floats:
    """Add the finite `alphas` to the diagonal, and sweep on all of their pivots at once."""
    active = np.flatnonzero(alphas < np.inf)
    rows = matrix[active]
    inverse = np.linalg.inv(np.linalg.cholesky(rows[:, active] + np.diag(alphas[active])))
    whitened = inverse @ rows
    swept = matrix - whitened.T @ whitened
    swept[active] = inverse.T @ whitened
    swept[:, active] = swept[active].T
    swept[active[:, None], active] = -inverse.T @ inverse
    return swept


def _sweep_pivot(matrix: Floats, index: int, sign: int) -> None:
    """Apply the symmetric sweep operator in place, or its inverse for sign −1 (Goodnight 1979)."""
    pivot = matrix[index, index]
    column = matrix[index] / pivot
    matrix -= matrix[index, :, None] * column
    matrix[index] = matrix[:, index] = sign * column
    matrix[index, index] = -1 / pivot


class MatchedFilterBank:
    """Finds the candidate bases that correlate best with a residual r, without the N × N matrix Φ.

    For each width, Φᵀr is the convolution of r with a Gaussian, which is computed by FFT.

    Parameters
    ----------
    point_count : int
    widths : (filters,)
        In points, so that on a non-uniform axis they follow the local spacing.
    """

    def __init__(self, point_count: int, widths: Iterable[float]) -> None:
        self._fft_size = size = 1 << int(np.ceil(np.log2(1.25 * point_count)))
        self._filters = []
        for width in widths:
            # A wide Gaussian is band-limited, so its convolution can be decimated.
            stride = min(1 << int(np.log2(max(width / 2, 1))), size // 4)
            f = np.arange(size // stride // 2 + 1) / size
            response = np.exp(-((np.pi * width * f) ** 2)) * np.sqrt(width) / stride
            self._filters.append((width, stride, response))

    def find_peaks(self, residual: Floats, count: int) -> tuple[Ints, Floats]:
        """Return the indices and the widths of the `count` highest local maxima of |φᵀr| / ‖φ‖."""
        spectrum = np.fft.rfft(residual, self._fft_size)
        candidates = []
        for width, stride, response in self._filters:
            output = np.abs(np.fft.irfft(spectrum[: response.size] * response))
            output = np.concatenate([[0], output[: (residual.size - 1) // stride + 1], [0]])
            peaks = np.flatnonzero((output[1:-1] >= output[:-2]) & (output[1:-1] > output[2:]))
            candidates.append((peaks * stride, np.full(peaks.size, width), output[peaks + 1]))
        indices, widths, scores = map(np.concatenate, zip(*candidates, strict=True))
        best = np.argsort(-scores)[:count]
        return indices[best], widths[best]
