"""A model's arithmetic, fused into two matrix products.

For a scan x with c = x − mean, every quantity in a result is a weighted sum of projections of c,
their squares, and |c|². That includes the variance by which SNV divides, so one matrix product
reads the scan's channels, whatever the model's chain.
"""

from collections.abc import Sequence

import numpy as np
from msgspec import Struct

from calibd.arrays import Floats
from calibd.model.domain import Domain, Interval, compute_scale_weights
from calibd.model.regression import Regression, Term
from calibd.model.steps import LowRank, Snv, Step, apply_steps

# The first rows of the output table. The scorer divides Q by Q_LIMIT, and fills SATURATED_COUNT.
T2, Q, Q_LIMIT, SIGNAL_SCALE, SATURATED_COUNT, FIRST_VALUE = range(6)
# More projections than this cost more than the pass over the scan that they would save.
_MAX_RANK = 16
_MIN_EIGENVALUE = 1e-12

# (channels, k) directions, and the (k, table rows) coefficients of the projections onto them.
type _Projections = list[tuple[Floats, Floats]]


class FusedKernel(Struct, frozen=True, eq=False):
    """Computes table = coefficients · p, with a column for each scan.

    The vector p is `projections` · c, then |c|², then 1. After its named rows, the table has blocks
    of one row for each target: the linear part of the values, the squared half-widths without
    their Q term, and two blocks for each of `snv_ratios`.

    Attributes
    ----------
    squared_count : int
        This many leading entries of p are squared.
    snv_ratios : tuple of (slice, slice)
        Rows a and b of an SNV term, which adds a / √b to the values.
    unfused_terms : tuple of Term
        Terms that the scorer must evaluate separately and add to the values.
    """

    projections: Floats
    squared_count: int
    coefficients: Floats
    values: slice
    half_widths: slice
    snv_ratios: tuple[tuple[slice, slice], ...]
    unfused_terms: tuple[Term, ...]

    def compute_table(self, p: Floats) -> Floats:
        """Return the table. `p` holds the projections and |c|², and is completed in place."""
        squared = p[: self.squared_count]
        squared *= squared
        p[-1] = 1
        return self.coefficients.dot(p)


def compile_kernel(
    regression: Regression, domain: Domain, interval: Interval | None
) -> FusedKernel:
    """Fuse `regression`, `domain.compute_ratios` and `interval.compute_half_width`."""
    mean, target_count = domain.mean, len(regression.intercept)
    snv_terms = [term for term in regression.terms if _is_fusable_snv(term.steps)]
    edges = [FIRST_VALUE + target_count * block for block in range(3 + 2 * len(snv_terms))]
    values, half_widths, *blocks = map(slice, edges[:-1], edges[1:], strict=True)
    snv_ratios = tuple(zip(blocks[::2], blocks[1::2], strict=True))

    constants, norm_coefficients = np.zeros((2, edges[-1]))
    squared: _Projections = []
    linear: _Projections = []

    def add_projections(
        group: _Projections, directions: Floats, rows: slice | int, weights: Floats | float
    ) -> Floats:
        coefficients = np.zeros((directions.shape[1], edges[-1]))
        coefficients[:, rows] = weights
        group.append((directions, coefficients))
        return coefficients

    def add_affine_map(weights: Floats, intercept: Floats, rows: slice) -> None:
        add_projections(linear, weights, rows, np.eye(target_count))
        constants[rows] += intercept + mean @ weights

    scores = add_projections(squared, domain.loadings, T2, 1 / (domain.variances * domain.t2_limit))
    scores[:, Q], norm_coefficients[Q] = -1, 1
    scores[:, Q_LIMIT] = domain.q_limit * domain.q_growth * scores[:, T2]
    constants[[Q_LIMIT, SIGNAL_SCALE]] = domain.q_limit, 1
    constants[half_widths] = interval.base if interval else np.nan
    scores[:, half_widths] = np.outer(scores[:, T2], interval.per_t2) if interval else 0
    add_projections(linear, compute_scale_weights(mean)[:, None], SIGNAL_SCALE, 1.0)

    if weights := [term.weights for term in regression.terms if not term.steps]:
        add_affine_map(sum(weights[1:], weights[0]), regression.intercept, values)
    else:
        constants[values] = regression.intercept
    for term, (numerator, variance) in zip(snv_terms, snv_ratios, strict=True):
        steps, centred_weights = term.steps[:-1], term.weights - term.weights.mean(axis=0)
        folded = Regression.from_steps(steps, centred_weights, np.zeros(target_count))
        add_affine_map(folded.terms[0].weights, folded.intercept, numerator)
        directions, eigenvalues, gradient, constant = _expand_squared_norm(steps, mean)
        add_projections(squared, directions, variance, eigenvalues[:, None] / len(mean))
        add_projections(linear, gradient[:, None], variance, 1 / len(mean))
        norm_coefficients[variance], constants[variance] = 1 / len(mean), constant / len(mean)

    all_directions, all_coefficients = zip(*squared, *linear, strict=True)
    return FusedKernel(
        projections=np.ascontiguousarray(np.hstack(all_directions).T),
        squared_count=sum(len(coefficients) for _, coefficients in squared),
        coefficients=np.vstack([*all_coefficients, norm_coefficients, constants]).T,
        values=values,
        half_widths=half_widths,
        snv_ratios=snv_ratios,
        unfused_terms=tuple(t for t in regression.terms if t.steps and t not in snv_terms),
    )


def _is_fusable_snv(steps: Sequence[Step]) -> bool:
    """Return whether `steps` are SNV, optionally after a low-rank correction such as detrending."""
    match steps:
        case [Snv()]:
            return True
        case [LowRank(identity=True, right=right), Snv()]:
            return len(right) <= _MAX_RANK
    return False


def _expand_squared_norm(
    steps: Sequence[Step], mean: Floats
) -> tuple[Floats, Floats, Floats, float]:
    """Expand |e|² = |c|² + Σ eigenvalues · (c · directions)² + c · gradient + constant.

    Here e is mean + c after `steps`, centred on its own average: e = c·(I + A·B) + e₀.
    """
    channel_count = len(mean)
    a, b = np.empty((channel_count, 0)), np.empty((0, channel_count))
    for step in steps:
        assert isinstance(step, LowRank)
        a, b = step.left, step.right
    a = np.column_stack([a, (1 + a @ b.sum(axis=1)) / channel_count])
    b = np.vstack([b, -np.ones(channel_count)])
    e0 = apply_steps(steps, mean[None])[0]
    e0 = e0 - e0.mean()

    # Diagonalise (I + A·B)·(I + A·B)ᵀ − I in a basis of its range, which has low rank.
    basis = np.linalg.qr(np.hstack([a, b.T]))[0]
    mapped = basis.T + (basis.T @ a) @ b
    eigenvalues, eigenvectors = np.linalg.eigh(mapped @ mapped.T - np.eye(len(mapped)))
    nonzero = np.abs(eigenvalues) > _MIN_EIGENVALUE
    gradient = 2 * (e0 + a @ (b @ e0))
    return basis @ eigenvectors[:, nonzero], eigenvalues[nonzero], gradient, float(e0 @ e0)
