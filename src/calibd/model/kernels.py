"""Nonlinear stages of kernel models, stored as plain arrays."""

from typing import Literal

import numpy as np
from msgspec import Struct

from calibd.arrays import Floats
from calibd.model.steps import Step


def compute_squared_distances(rows: Floats, points: Floats) -> Floats:
    """Return the (rows, points) matrix of squared Euclidean distances."""
    squared_norms = np.vecdot(rows, rows)[:, None] + np.vecdot(points, points)
    return np.maximum(squared_norms - 2 * rows @ points.T, 0)


class Kernel(Struct, frozen=True):
    """The kernel (1 + x·y)ᵖ, exp(−p‖x − y‖²) or 1/(1 + p‖x − y‖²), where p is `parameter`."""

    shape: Literal["polynomial", "gaussian", "cauchy"]
    parameter: float

    def __call__(self, rows: Floats, points: Floats) -> Floats:
        """Return the (rows, points) kernel matrix."""
        if self.shape == "polynomial":
            return (1 + rows @ points.T) ** self.parameter
        scaled = self.parameter * compute_squared_distances(rows, points)
        return np.exp(-scaled) if self.shape == "gaussian" else 1 / (1 + scaled)


class RadialMap(Struct, frozen=True, eq=False, tag="radial_map"):
    """The element-wise map exp(−x²/2σ²), with the (channels,) widths `sigma`."""

    sigma: Floats

    def __call__(self, spectra: Floats) -> Floats:
        return np.exp(-((spectra / self.sigma) ** 2) / 2)


class Compression(Struct, frozen=True, eq=False, tag="compression"):
    """The element-wise map asinh((x − centre)/scale): linear near `centre`, logarithmic beyond."""

    centre: Floats
    scale: Floats

    def __call__(self, spectra: Floats) -> Floats:
        return np.arcsinh((spectra - self.centre) / self.scale)


class KernelSum(Struct, frozen=True, eq=False, tag="kernel_sum"):
    """The expansion k(x, points) · weights + offset: kernel PCA scores, or SVM decision values.

    Attributes
    ----------
    points : ndarray of shape (points, input dimensions)
    weights : ndarray of shape (points, output dimensions)
    offset : ndarray of shape (output dimensions,)
    """

    kernel: Kernel
    points: Floats
    weights: Floats
    offset: Floats

    def __call__(self, rows: Floats) -> Floats:
        return self.kernel(rows, self.points) @ self.weights + self.offset


Stage = Step | RadialMap | Compression | KernelSum
