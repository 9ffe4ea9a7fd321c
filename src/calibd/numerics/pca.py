"""Principal component analysis and the thin SVD, by eigendecomposition of a Gram matrix.

For spectra, whose two dimensions differ widely, the smaller Gram matrix is several times faster
than a direct SVD. Squaring halves the number of significant digits of the small singular values.
"""

import numpy as np

from calibd.arrays import Floats

# Eigenvalues of a Gram matrix below this fraction of the largest are rounding error.
RANK_TOLERANCE = 1e-13
# Above this matrix size, computing only the leading eigenvectors repays the import of SciPy.
_MAX_FULL_DECOMPOSITION_SIZE = 300


def decompose_symmetric(matrix: Floats, max_count: int | None = None) -> tuple[Floats, Floats]:
    """Compute the eigendecomposition of a symmetric matrix, largest eigenvalue first.

    Parameters
    ----------
    matrix : (n, n)
    max_count : int, optional
        Compute only this many leading eigenpairs. A value below n imports SciPy.

    Returns
    -------
    eigenvalues : (k,)
    eigenvectors : (n, k)
    """
    size = len(matrix)
    if max_count is None or max_count >= size:
        eigenvalues, eigenvectors = np.linalg.eigh(matrix)
    else:
        from scipy.linalg import eigh

        eigenvalues, eigenvectors = eigh(matrix, subset_by_index=(size - max_count, size - 1))
    return eigenvalues[::-1], eigenvectors[:, ::-1]


def decompose_gram(gram: Floats, max_rank: int | None = None) -> tuple[Floats, Floats]:
    """Compute the left singular vectors and the singular values of X from X·Xᵀ.

    Parameters
    ----------
    gram : (samples, samples)
    max_rank : int, optional
        As `max_count` in `decompose_symmetric`.

    Returns
    -------
    left_vectors : (samples, rank)
    singular_values : (rank,)
        In descending order. The rank is numerical, by `RANK_TOLERANCE`.
    """
    eigenvalues, eigenvectors = decompose_symmetric(gram, max_rank)
    nonzero = np.flatnonzero(eigenvalues > RANK_TOLERANCE * eigenvalues.max(initial=0.0))
    return eigenvectors[:, nonzero], np.sqrt(eigenvalues[nonzero])


def compute_thin_svd(matrix: Floats, max_rank: int | None = None) -> tuple[Floats, Floats, Floats]:
    """Factor a (rows, columns) matrix as U·diag(s)·Vᵀ, truncated as in `decompose_gram`.

    Returns
    -------
    left_vectors : (rows, rank)
    singular_values : (rank,)
    right_vectors : (columns, rank)
    """
    if len(matrix) > matrix.shape[1]:
        return compute_thin_svd(matrix.T, max_rank)[::-1]
    left_vectors, singular_values = decompose_gram(matrix @ matrix.T, max_rank)
    return left_vectors, singular_values, matrix.T @ (left_vectors / singular_values)


def fit_pca(centered: Floats, component_count: int) -> tuple[Floats, Floats]:
    """Compute the leading principal components of mean-centred (samples, channels) data.

    Returns
    -------
    loadings : (channels, component_count)
        Orthonormal, even if `component_count` exceeds the rank of the data.
    variances : (component_count,)
        The sample variances of the scores.
    """
    is_wide = len(centered) < centered.shape[1]
    gram = centered @ centered.T if is_wide else centered.T @ centered
    max_count = component_count if len(gram) > _MAX_FULL_DECOMPOSITION_SIZE else None
    leading = decompose_symmetric(gram, max_count)[1][:, :component_count]
    # QR, because dividing by the singular values would fail on rank-deficient data.
    loadings = np.linalg.qr(centered.T @ leading)[0] if is_wide else leading
    return loadings, ((centered @ loadings) ** 2).sum(axis=0) / max(len(centered) - 1, 1)


def project_out(rows: Floats, loadings: Floats) -> Floats:
    """Return the residuals of (n, channels) `rows` on orthonormal (channels, k) `loadings`."""
    return rows - rows @ loadings @ loadings.T
