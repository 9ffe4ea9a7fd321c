"""Kernel optimisation: Gauss–Newton steps in the widths and centres that increase L."""

import numpy as np
from msgspec import Struct

from calibd.arrays import Bools, Floats, Ints
from calibd.numerics.rvm.gaussians import compute_gram

# The largest step in log b, which about doubles or halves a width, and in a centre, in widths.
_MAX_STEP = 0.7
# The Levenberg–Marquardt damping factors, in the order in which they are tried.
_DAMPING_FACTORS = (1e-3, 3e-2, 1.0)


class Bases(Struct, frozen=True, eq=False):
    """The basis functions of a model.

    Attributes
    ----------
    indices : (vectors,)
        The centres, as indices into x.
    widths : (vectors,)
    alphas : (vectors,)
        The prior precisions of the weights; infinite for a candidate outside the model.
    """

    indices: Ints
    widths: Floats
    alphas: Floats


class Posterior(Struct, frozen=True, eq=False):
    """The weights' (vectors,) mean μ and (vectors, vectors) covariance Σ, and L."""

    mean: Floats
    covariance: Floats
    log_likelihood: float


def compute_posterior(gram: Floats, alphas: Floats, variance: float, point_count: int) -> Posterior:
    """Compute Σ = (σ⁻²ΦᵀΦ + A)⁻¹, μ = σ⁻²ΣΦᵀt and L, for the noise `variance` σ².

    `gram` is a result of `compute_gram` for `point_count` points, with or without derivatives.
    """
    count = alphas.size
    phi_phi, phi_t, t_t = gram[:count, :count], gram[:count, -1], gram[-1, -1]
    cholesky = np.linalg.cholesky(phi_phi / variance + np.diag(alphas))
    inverse = np.linalg.inv(cholesky)
    mean = inverse.T @ (inverse @ phi_t) / variance
    squared_error = max(float(t_t - 2 * mean @ phi_t + mean @ phi_phi @ mean), 0.0)
    log_det_precision = 2 * np.log(cholesky.diagonal()).sum()
    log_det = point_count * np.log(variance) + log_det_precision - np.log(alphas).sum()
    total = point_count * np.log(2 * np.pi) + log_det + squared_error / variance + mean**2 @ alphas
    return Posterior(mean, inverse.T @ inverse, float(-total / 2))


def compute_gradient(gram: Floats, posterior: Posterior, variance: float) -> Floats:
    """Compute ∂L/∂log b followed by b·∂L/∂c, as (2·vectors,), from a `gram` with derivatives.

    With D = ∂L/∂Φ = σ⁻²((t − Φμ)μᵀ − ΦΣ), the derivative for basis m is Σₙ Dₙₘ ∂φₙₘ. The paper
    prints σ² for σ⁻², which finite differences show to be a misprint.
    """
    count = posterior.mean.size
    d_phi_phi, d_phi_t = gram[count:-1, :count], gram[count:-1, -1]
    residual_term = (d_phi_t - d_phi_phi @ posterior.mean) * np.tile(posterior.mean, 2)
    covariance_term = np.vecdot(d_phi_phi, np.tile(posterior.covariance, (2, 1)))
    return (residual_term - covariance_term) / variance


def optimize_kernels(
    x: Floats, t: Floats, bases: Bases, variance: float, fix_mean_width: bool = True
) -> tuple[Bases, Posterior, float]:
    """Take one step in the log widths and the centres, if it increases L.

    Scaling the gradient by the Gauss–Newton curvature saves most of the iterations of gradient
    ascent. Moving a centre to another point is equivalent to a deletion and an addition.

    Parameters
    ----------
    x, t : (points,)
        With `x` ascending.
    bases : Bases
    variance : float
        The noise variance σ².
    fix_mean_width : bool
        Whether to keep Σ log b constant, which is the paper's constraint.

    Returns
    -------
    bases : Bases
    posterior : Posterior
    gain : float
        The increase of L; 0 if every trial step was rejected.
    """
    count = bases.indices.size
    gram = compute_gram(x, t, x[bases.indices], bases.widths, derivatives=True)
    current = compute_posterior(gram, bases.alphas, variance, x.size)
    gradient = compute_gradient(gram, current, variance)
    cross, weights = gram[count:-1, :count] / variance, np.tile(current.mean, 2)
    curvature = gram[count:-1, count:-1] / variance - cross @ current.covariance @ cross.T
    curvature *= weights * weights[:, None]
    for damping in _DAMPING_FACTORS:
        # The 1 is a unit-variance prior on each step, for parameters that the data leave free.
        damped = curvature + np.diag(1 + damping * np.abs(curvature.diagonal()))
        trial = _take_step(x, bases, damped, gradient, fix_mean_width)
        gram = compute_gram(x, t, x[trial.indices], trial.widths)
        posterior = compute_posterior(gram, bases.alphas, variance, x.size)
        if posterior.log_likelihood > current.log_likelihood:
            return trial, posterior, posterior.log_likelihood - current.log_likelihood
    return bases, current, 0.0


def _take_step(
    x: Floats, bases: Bases, curvature: Floats, gradient: Floats, fix_mean_width: bool
) -> Bases:
    """Round the centres' Newton step to points of `x`, then solve for the widths given those."""
    count, centers = bases.indices.size, x[bases.indices]
    constrained = (np.arange(2 * count) < count) & fix_mean_width
    step = _solve_constrained(curvature, gradient, constrained)
    # Clipping one long component would unbalance the others, so it is damped and solved again.
    excess = np.maximum(np.abs(step) / _MAX_STEP, 1)
    if excess.max() > 1:
        marginal_precision = 1 / np.linalg.inv(curvature).diagonal()
        curvature = curvature + np.diag(2 * (excess - 1) * marginal_precision)
        step = _solve_constrained(curvature, gradient, constrained)
    targets = centers + np.clip(step[count:], -_MAX_STEP, _MAX_STEP) * bases.widths
    indices = np.rint(np.interp(targets, x, np.arange(x.size))).astype(np.intp)

    rhs = gradient[:count] - curvature[:count, count:] @ ((x[indices] - centers) / bases.widths)
    step = _solve_constrained(curvature[:count, :count], rhs, constrained[:count])
    # A Gaussian narrower than the axis spacing would be unconstrained between the points.
    left, right = np.maximum(indices - 1, 0), np.minimum(indices + 1, x.size - 1)
    spacing = (x[right] - x[left]) / (right - left)
    step = np.clip(step, np.log(np.clip(spacing / bases.widths, np.exp(-_MAX_STEP), 1)), _MAX_STEP)
    return Bases(indices, bases.widths * np.exp(step - fix_mean_width * step.mean()), bases.alphas)


def _solve_constrained(matrix: Floats, rhs: Floats, constrained: Bools) -> Floats:
    """Solve for the Newton step whose `constrained` elements sum to 0, by a Lagrange multiplier."""
    free, correction = np.linalg.solve(matrix, np.column_stack([rhs, constrained])).T
    return free - correction * (free @ constrained) / (correction @ constrained or 1)
