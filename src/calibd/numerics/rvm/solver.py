"""The KO-RVM solver: alternating basis selection, noise estimation and kernel optimisation."""

from copy import replace

import numpy as np
from msgspec import Struct

from calibd.arrays import Floats, Ints
from calibd.errors import InputError
from calibd.numerics.rvm.gaussians import Gaussians, compute_gram
from calibd.numerics.rvm.kernels import Bases, compute_posterior, optimize_kernels
from calibd.numerics.rvm.selection import MatchedFilterBank, select_bases

_MIN_POINTS = 8
# The default limit on vectors is the fraction that the paper keeps of 6,349 points. A short
# spectrum needs a larger fraction.
_VECTOR_FRACTION, _MAX_VECTORS = 0.015, 300
_SHORT_VECTOR_FRACTION, _SHORT_MAX_VECTORS = 0.25, 60
_CANDIDATES_PER_ROUND = 40
_MAX_ROUNDS = 24
_KERNEL_STEPS_PER_ROUND = 3
# The narrowest candidate, in points. Each further candidate width is twice the last.
_MIN_CANDIDATE_WIDTH = 1.5
# Bases above this correlation are merged. The fit is repeated if that leaves under this fraction.
_MERGE_CORRELATION, _MAX_MERGED_FRACTION = 0.9, 0.7
# At the limit on vectors, a round must gain this much per point. Otherwise the fit would continue
# indefinitely with gains far below the noise.
_MIN_GAIN_PER_POINT = 0.02
# The rounds without progress that a fit at a fixed mean width may take. A free fit may take none.
_MAX_STALLED_ROUNDS = 3
# The bin size of the coarse fit is odd, so that each bin's centre is a point of the axis.
_BIN_SIZE, _MIN_BIN_COUNT = 7, 400
# The least noise that ΦᵀΦ resolves, as a fraction of the spectrum's RMS.
_NOISE_FLOOR = 1e-4
# In the first rounds, while the model grows, this fraction of the residual variance is noise.
_ANNEALING_FRACTION, _ANNEALING_ROUNDS = 0.1, 6
# Its multiples modulo 1 are a low-discrepancy sequence.
_INVERSE_GOLDEN_RATIO = 0.618


class RvmFit(Struct, frozen=True, eq=False):
    """The result of `fit_rvm`.

    Attributes
    ----------
    curve : Gaussians
        Sorted by centre. Each centre is one of the fitted positions.
    noise : float
        The estimated standard deviation of the noise, in the unit of the spectrum.
    log_likelihood : float
    """

    curve: Gaussians
    noise: float
    log_likelihood: float


class _State(Struct, frozen=True, eq=False):
    """The model after a round. `score` is `log_likelihood` less the bases' penalties."""

    bases: Bases
    weights: Floats
    variance: float
    log_likelihood: float
    score: float


def fit_rvm(
    x: Floats, t: Floats, *, width: float | None = None, max_vectors: int | None = None
) -> RvmFit:
    """Fit a spectrum with a sparse sum of Gaussians, each with its own width.

    Parameters
    ----------
    x, t : (points,)
        The positions, in any order, and the spectrum's values.
    width : float, optional
        The geometric mean of the widths, in the unit of `x`. By default it is fitted too.
    max_vectors : int, optional
        By default 1.5% of the points, up to 300, or for a short spectrum 25%, up to 60.

    Raises
    ------
    InputError
        If an option is not positive, a value is not finite, or there are too few points.

    References
    ----------
    Zhong, Shen, Mao and Yu, Spectroscopy and Spectral Analysis 36, 3857 (2016).
    """
    for name, value in ("width", width), ("max_vectors", max_vectors):
        if value is not None and not 0 < value < np.inf:
            raise InputError(f"{name} must be a positive number, not {value!r}")
    if x.size < _MIN_POINTS or not (np.isfinite(x).all() and np.isfinite(t).all()):
        raise InputError(f"KO-RVM needs at least {_MIN_POINTS} points, all of them finite numbers")
    if x.min() == x.max():
        raise InputError("KO-RVM needs points at more than one position")
    scale = float(np.abs(t).max())
    if scale == 0:
        return RvmFit(Gaussians(*np.empty((3, 0))), 0.0, 0.0)
    if max_vectors is None:
        short_limit = min(int(_SHORT_VECTOR_FRACTION * x.size), _SHORT_MAX_VECTORS)
        max_vectors = min(max(int(_VECTOR_FRACTION * x.size), short_limit), _MAX_VECTORS)

    order = np.argsort(x, kind="stable")
    x, t = x[order], t[order] / scale
    solver = _Solver(x, t, width, max_vectors, min_gain=float(np.log(x.size)))
    state = solver.fit()
    merged = _merge_duplicates(x, state.bases, np.abs(state.weights))
    if merged.indices.size < _MAX_MERGED_FRACTION * state.bases.indices.size:
        state = solver.try_restart(state, merged)
    order = np.argsort(state.bases.indices, kind="stable")
    centers, widths = x[state.bases.indices[order]], state.bases.widths[order]
    curve = Gaussians(centers, widths, state.weights[order] * scale)
    log_likelihood = state.log_likelihood - x.size * float(np.log(scale))
    return RvmFit(curve, state.variance**0.5 * scale, log_likelihood)


class _Solver(Struct, frozen=True, eq=False):
    """One fitting problem, with `x` ascending and `t` scaled to a peak of 1.

    `width` and `max_vectors` are as in `fit_rvm`. The search stops when a step increases the score
    by less than `min_gain`.
    """

    x: Floats
    t: Floats
    width: float | None
    max_vectors: int
    min_gain: float

    def fit(self) -> _State:
        """Fit from an empty model. A long spectrum is initialised from a fit to its bin means."""
        if self.x.size >= _BIN_SIZE * _MIN_BIN_COUNT:
            stop, middle = self.x.size // _BIN_SIZE * _BIN_SIZE, _BIN_SIZE // 2
            means = self.t[:stop].reshape(-1, _BIN_SIZE).mean(axis=1)
            coarse = replace(self, x=self.x[middle:stop:_BIN_SIZE], t=means).fit().bases
            return self.run_rounds(replace(coarse, indices=coarse.indices * _BIN_SIZE + middle))
        empty = Bases(np.empty(0, np.intp), np.empty(0), np.empty(0))
        state = self.run_rounds(empty)
        if self.width is None:
            return state
        # Candidates of one width can miss a much narrower line, which a free fit finds.
        return self.try_restart(state, replace(self, width=None).run_rounds(empty).bases)

    def try_restart(self, state: _State, bases: Bases) -> _State:
        """Fit again from `bases`, and return that result if its score exceeds that of `state`."""
        restarted = self.run_rounds(self.rescale_widths(bases))
        return restarted if restarted.score > state.score else state

    def run_rounds(self, bases: Bases) -> _State:
        """Iterate from `bases` until the score stalls, and return the best state."""
        x, t, is_fixed = self.x, self.t, self.width is not None
        mean_step = (x[-1] - x[0]) / (x.size - 1)
        spacing = np.maximum(np.gradient(x), mean_step / 100)
        octaves = _MIN_CANDIDATE_WIDTH * 2.0 ** np.arange(np.log2(x.size) + 1)
        filters = MatchedFilterBank(x.size, [self.width / mean_step] if self.width else octaves)
        floor = _NOISE_FLOOR**2 * float(np.mean(t**2))
        # `noise` is the variance σ² that a round assumes, and `variance` is its new estimate.
        noise = white_noise = max(_estimate_white_noise(t), floor)
        gram = compute_gram(x, t, x[bases.indices], bases.widths)
        posterior = compute_posterior(gram, bases.alphas, noise, x.size)
        best, stalled_rounds = None, 0
        for round_index in range(_MAX_ROUNDS):
            residual = t - Gaussians(x[bases.indices], bases.widths, posterior.mean)(x)
            dof = x.size - float(np.sum(1 - bases.alphas * posterior.covariance.diagonal()))
            variance = max(float(residual @ residual) / dof, floor)
            # L is corrected to the new estimate of the noise.
            ratio = variance / noise
            log_likelihood = posterior.log_likelihood + dof * (ratio - 1 - np.log(ratio)) / 2
            score = log_likelihood - float(self.compute_penalties(bases).sum())

            is_full = bases.indices.size >= self.max_vectors
            min_gain = max(self.min_gain, is_full * _MIN_GAIN_PER_POINT * x.size)
            is_annealing = round_index < _ANNEALING_ROUNDS and variance > 2 * white_noise
            if best and score < best.score + min_gain and not is_annealing:
                stalled_rounds += 1
            if best is None or score > best.score:
                best = _State(bases, posterior.mean, variance, float(log_likelihood), score)
            if stalled_rounds > is_fixed * _MAX_STALLED_ROUNDS:
                break

            noise = max(_ANNEALING_FRACTION * variance, white_noise) if is_annealing else variance
            indices, widths = filters.find_peaks(residual, _CANDIDATES_PER_ROUND)
            widths = widths * spacing[indices]
            bases = self.reselect_bases(bases, indices, widths, round_index, noise)
            if not bases.indices.size:
                break
            for _ in range(_KERNEL_STEPS_PER_ROUND):
                bases, posterior, gain = optimize_kernels(x, t, bases, noise, is_fixed)
                if gain < self.min_gain:
                    break
        assert best is not None
        return best

    def reselect_bases(
        self, bases: Bases, indices: Ints, widths: Floats, round_index: int, variance: float
    ) -> Bases:
        """Select the model's bases among `bases` and the candidates at `indices` with `widths`."""
        x = self.x
        if self.width is not None:
            # Bases of one width must tile a baseline, so a grid at about that spacing is added.
            count = int(min(1.5 * (x[-1] - x[0]) / self.width + 1, 2 * self.max_vectors))
            fractions = (np.arange(-1, count + 1) + round_index * _INVERSE_GOLDEN_RATIO % 1) / count
            grid = np.searchsorted(x, x[0] + fractions * (x[-1] - x[0])).clip(max=x.size - 1)
            indices = np.append(indices, np.unique(grid))
            widths = np.full(indices.size, self.width)
        alphas = np.append(bases.alphas, np.full(indices.size, np.inf))
        pool = Bases(np.append(bases.indices, indices), np.append(bases.widths, widths), alphas)
        gram = compute_gram(x, self.t, x[pool.indices], pool.widths)
        penalties = self.compute_penalties(pool)
        alphas = select_bases(gram, alphas, variance, penalties, self.max_vectors)
        kept = alphas < np.inf
        # A deletion changes the mean width.
        return self.rescale_widths(Bases(pool.indices[kept], pool.widths[kept], alphas[kept]))

    def compute_penalties(self, bases: Bases) -> Floats:
        """Compute the gain in L that each basis must exceed.

        A narrow basis has more independent positions at which it can fit noise by chance.
        """
        return 1 + np.log1p((self.x[-1] - self.x[0]) / bases.widths)

    def rescale_widths(self, bases: Bases) -> Bases:
        """Scale the widths to the geometric mean `width`, if that is fixed."""
        if self.width is None or not bases.widths.size:
            return bases
        mean_width = np.exp(np.log(bases.widths).mean())
        return replace(bases, widths=bases.widths * self.width / mean_width)


def _merge_duplicates(x: Floats, bases: Bases, magnitudes: Floats) -> Bases:
    """Replace each cluster of highly correlated bases with their mean, weighted by `magnitudes`.

    Greedy selection cannot do this, since deleting any one member of a cluster lowers L.
    """
    c, b = x[bases.indices], bases.widths
    total = b**2 + b[:, None] ** 2
    correlation = np.sqrt(2 * b * b[:, None] / total) * np.exp(-((c - c[:, None]) ** 2) / total)
    is_duplicate = correlation > _MERGE_CORRELATION
    if np.count_nonzero(is_duplicate) == c.size:
        return bases
    # Each basis joins its duplicate with the largest weight, which may be itself.
    clusters = (is_duplicate * magnitudes).argmax(axis=1)
    weights = (clusters == np.unique(clusters)[:, None]) * magnitudes
    sums = weights.sum(axis=1)
    indices = np.rint(weights @ bases.indices / sums).astype(np.intp)
    return Bases(indices, weights @ b / sums, 1 / sums**2)


def _estimate_white_noise(t: Floats) -> float:
    """Estimate the variance of white noise from the median absolute second difference."""
    # 0.6745 is the median of |N(0, 1)|, and a second difference has six times the variance.
    return float((np.median(np.abs(np.diff(t, 2))) / 0.6745) ** 2 / 6)
