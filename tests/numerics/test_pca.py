import numpy as np
import pytest
from sklearn.decomposition import PCA

from calibd.numerics.pca import (
    compute_thin_svd,
    decompose_gram,
    decompose_symmetric,
    fit_pca,
    project_out,
)


def make_matrix(row_count, column_count, rank):
    rng = np.random.default_rng(0)
    return rng.normal(size=(row_count, rank)) @ rng.normal(size=(rank, column_count))


def assert_equal_up_to_sign(actual, expected):
    np.testing.assert_allclose(
        actual * np.sign(np.vecdot(actual.T, expected.T)), expected, atol=1e-8
    )


@pytest.mark.parametrize(("max_count", "expected_count"), [(None, 4), (2, 2), (9, 4)])
def test_eigenpairs_are_returned_in_descending_order(max_count, expected_count):
    rotation = np.linalg.qr(make_matrix(4, 4, 4))[0]
    spectrum = np.array([5.0, 2.0, 1.0, -3.0])
    eigenvalues, eigenvectors = decompose_symmetric(rotation * spectrum @ rotation.T, max_count)
    np.testing.assert_allclose(eigenvalues, spectrum[:expected_count])
    assert_equal_up_to_sign(eigenvectors, rotation[:, :expected_count])


@pytest.mark.parametrize("shape", [(12, 40), (40, 12)])
@pytest.mark.parametrize(("max_rank", "rank"), [(None, 5), (3, 3), (8, 5)])
def test_thin_svd_matches_lapack_up_to_the_numerical_rank(shape, max_rank, rank):
    matrix = make_matrix(*shape, rank=5)
    left, singular_values, right = compute_thin_svd(matrix, max_rank)
    u, s, vt = np.linalg.svd(matrix)
    np.testing.assert_allclose(singular_values, s[:rank])
    assert_equal_up_to_sign(left, u[:, :rank])
    np.testing.assert_allclose(
        left * singular_values @ right.T, u[:, :rank] * s[:rank] @ vt[:rank], atol=1e-8
    )


@pytest.mark.parametrize("size", [0, 3])
def test_zero_gram_matrix_has_rank_zero(size):
    left, singular_values = decompose_gram(np.zeros((size, size)))
    assert (left.shape, singular_values.shape) == ((size, 0), (0,))


@pytest.mark.parametrize("shape", [(20, 50), (50, 20), (310, 320)])
def test_pca_matches_scikit_learn(shape):
    data = make_matrix(*shape, rank=10)
    loadings, variances = fit_pca(data - data.mean(axis=0), 4)
    expected = PCA(4, svd_solver="full").fit(data)
    np.testing.assert_allclose(variances, expected.explained_variance_)
    assert_equal_up_to_sign(loadings, expected.components_.T)


def test_pca_loadings_are_orthonormal_beyond_the_rank():
    data = make_matrix(10, 30, rank=2)
    loadings, variances = fit_pca(data - data.mean(axis=0), 5)
    np.testing.assert_allclose(loadings.T @ loadings, np.eye(5), atol=1e-12)
    np.testing.assert_allclose(variances[2:], 0, atol=1e-20)


def test_projection_residuals_match_least_squares():
    rows, loadings = make_matrix(6, 9, rank=6), np.linalg.qr(make_matrix(9, 3, rank=3))[0]
    fitted = loadings @ np.linalg.lstsq(loadings, rows.T)[0]
    np.testing.assert_allclose(project_out(rows, loadings), rows - fitted.T, atol=1e-12)
