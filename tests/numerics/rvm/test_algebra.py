"""The banded, swept and closed-form algebra against the dense textbook formulas."""

import numpy as np
import pytest
from scipy.stats import multivariate_normal

from calibd.numerics.rvm.gaussians import Gaussians, compute_gram, compute_similarity
from calibd.numerics.rvm.kernels import Bases, compute_gradient, compute_posterior, optimize_kernels
from calibd.numerics.rvm.selection import select_bases

X = np.linspace(0, 4, 600)
T = np.sinc(3 * (X - 2)) + np.random.default_rng(0).normal(0, 0.05, X.size)
BASES = Bases(np.array([150, 230, 300, 380]), np.array([0.3, 0.1, 0.2, 0.05]), np.arange(1.0, 5))
VARIANCE = 0.01


def compute_dense_likelihood(centers, widths, alphas):
    phi = np.exp(-(((X[:, None] - centers) / widths) ** 2))
    covariance = VARIANCE * np.eye(X.size) + phi / alphas @ phi.T
    sign, log_det = np.linalg.slogdet(covariance)
    return -(X.size * np.log(2 * np.pi) + sign * log_det + T @ np.linalg.solve(covariance, T)) / 2


def test_likelihood_matches_the_dense_multivariate_normal():
    phi = np.exp(-(((X[:, None] - X[BASES.indices]) / BASES.widths) ** 2))
    normal = multivariate_normal(cov=VARIANCE * np.eye(X.size) + phi / BASES.alphas @ phi.T)
    gram = compute_gram(X, T, X[BASES.indices], BASES.widths)
    posterior = compute_posterior(gram, BASES.alphas, VARIANCE, X.size)
    assert posterior.log_likelihood == pytest.approx(normal.logpdf(T))


def test_gradient_matches_finite_differences():
    centers, widths, alphas = X[BASES.indices], BASES.widths, BASES.alphas
    gram = compute_gram(X, T, centers, widths, derivatives=True)
    gradient = compute_gradient(gram, compute_posterior(gram, alphas, VARIANCE, X.size), VARIANCE)

    def evaluate_step(step):
        shifts, factors = step[4:] * widths, np.exp(step[:4])
        return compute_dense_likelihood(centers + shifts, widths * factors, alphas)

    differences = [(evaluate_step(step) - evaluate_step(-step)) / 2e-5 for step in 1e-5 * np.eye(8)]
    np.testing.assert_allclose(gradient, differences, rtol=1e-4, atol=1e-3)


def test_kernel_step_increases_the_likelihood_and_keeps_the_geometric_mean():
    after, _, gain = optimize_kernels(X, T, BASES, VARIANCE)
    old, new = (compute_dense_likelihood(X[b.indices], b.widths, b.alphas) for b in (BASES, after))
    assert gain > 1 and new - old == pytest.approx(gain)
    assert after.widths.prod() == pytest.approx(BASES.widths.prod())


def test_selection_is_a_local_maximum_of_the_likelihood():
    centers, widths = X[200:404:17], np.full(12, 0.25)
    gram = compute_gram(X, T, centers, widths)
    alphas = select_bases(gram, np.full(12, np.inf), VARIANCE, penalties=np.zeros(12), max_count=12)
    best = compute_dense_likelihood(centers, widths, alphas)
    assert 2 < np.isfinite(alphas).sum() < 12
    for index in range(12):
        for alpha in (1.0, 300.0, np.inf):
            changed = np.where(np.arange(12) == index, alpha, alphas)
            assert compute_dense_likelihood(centers, widths, changed) < best + 0.06


def test_similarity_is_the_correlation_of_the_detrended_curves():
    rng = np.random.default_rng(1)
    curves = [Gaussians(*rng.uniform((-1, 0.05, -1), (5, 3, 1), (6, 3)).T) for _ in range(3)]
    x = np.linspace(0.5, 3.5, 20_001)
    detrended = [curve(x) - np.polyval(np.polyfit(x, curve(x), 1), x) for curve in curves]
    np.testing.assert_allclose(
        compute_similarity(curves, curves, (0.5, 3.5)), np.corrcoef(detrended), atol=1e-3
    )
