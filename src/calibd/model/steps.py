"""Spectral transformation steps, stored as plain arrays.

Each step maps (scans, input channels) to (scans, output channels). A linear step can also
`pull_back` the weights that follow it, which folds a chain into one matrix product.
"""

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any, Literal

import numpy as np
from msgspec import Struct

from calibd.arrays import Floats, Ints

# A banded matrix is applied to a batch as dense tiles, at the speed of a matrix product. Up to
# this many scans, gathering the taps is faster.
_MAX_GATHER_SCANS = 16
_TILE_CHANNELS = 64
# Gathering one tap costs as much as multiplying this many entries of a tile.
_GATHER_COST = 48
_NORM_ORDERS = {"l1": 1.0, "l2": 2.0, "max_abs": np.inf}


class Banded(Struct, frozen=True, eq=False, dict=True, tag="banded"):
    """A sparse affine map: y[j] = offset[j] + Σₖ weights[j, k] · x[taps[j, k]].

    Cropping, resampling, Savitzky–Golay filters, scaling, PDS and DTW all have this form.

    Attributes
    ----------
    channels_in : int
        The number of input channels.
    taps, weights : ndarray of shape (output channels, taps)
    offset : ndarray of shape (output channels,)
    """

    channels_in: int
    taps: Ints
    weights: Floats
    offset: Floats

    def __call__(self, spectra: Floats) -> Floats:
        if len(spectra) <= _MAX_GATHER_SCANS or not self._tiles:
            output: Floats = np.einsum("sjk,jk->sj", spectra.take(self.taps, axis=1), self.weights)
            return output + self.offset
        output = np.empty((len(spectra), len(self.offset)))
        for inputs, outputs, tile in self._tiles:
            np.matmul(spectra[:, inputs], tile, output[:, outputs])
        output += self.offset
        return output

    @cached_property
    def _tiles(self) -> list[tuple[slice, slice, Floats]]:
        """(input channels, output channels, dense block) triples; empty if gathering is faster."""
        tiles: list[tuple[slice, slice, Any]] = []
        for start in range(0, len(self.offset), _TILE_CHANNELS):
            outputs = slice(start, start + _TILE_CHANNELS)
            taps = self.taps[outputs]
            first, width = int(taps.min()), int(np.ptp(taps)) + 1
            if width > _GATHER_COST * taps.shape[1]:
                return []
            indices = (taps - first) + width * np.arange(len(taps))[:, None]
            tile = np.bincount(indices.ravel(), self.weights[outputs].ravel(), len(taps) * width)
            tiles.append((slice(first, first + width), outputs, tile.reshape(-1, width).T))
        return tiles

    def pull_back(self, weights: Floats) -> Floats:
        """Convert (output channels, k) `weights` to the equivalent (input channels, k) weights."""
        taps = self.taps.ravel()
        products = ((self.weights * column[:, None]).ravel() for column in weights.T)
        return np.column_stack([np.bincount(taps, row, self.channels_in) for row in products])


class LowRank(Struct, frozen=True, eq=False, tag="low_rank"):
    """A factored affine map: y = x · left · right + offset, plus x if `identity`.

    DS, SST, CCA and DOSC have this form.

    Attributes
    ----------
    left : ndarray of shape (input channels, rank)
    right : ndarray of shape (rank, output channels)
    offset : ndarray of shape (output channels,)
    """

    left: Floats
    right: Floats
    offset: Floats
    identity: bool = False

    def __call__(self, spectra: Floats) -> Floats:
        output: Floats = spectra @ self.left @ self.right + self.offset
        return output + spectra if self.identity else output

    def pull_back(self, weights: Floats) -> Floats:
        """Convert (output channels, k) `weights` to the equivalent (input channels, k) weights."""
        input_weights: Floats = self.left @ (self.right @ weights)
        return input_weights + weights if self.identity else input_weights


class Snv(Struct, frozen=True, eq=False, tag="snv"):
    """Standard normal variate: (x − mean(x)) / std(x), with divisor n."""

    def __call__(self, spectra: Floats) -> Floats:
        centred = _centre_rows(spectra)
        centred *= np.sqrt(spectra.shape[1] / np.vecdot(centred, centred))[:, None]
        return centred


class Msc(Struct, frozen=True, eq=False, tag="msc"):
    """Multiplicative scatter correction: invert each spectrum's regression on `reference`."""

    reference: Floats

    def __call__(self, spectra: Floats) -> Floats:
        reference_mean = self.reference.sum() / len(self.reference)
        reference = self.reference - reference_mean
        centred = _centre_rows(spectra)
        centred *= (reference @ reference / (centred @ reference))[:, None]
        centred += reference_mean
        return centred


class Normalise(Struct, frozen=True, eq=False, tag="normalise"):
    """Divide each spectrum by a norm, its maximum, its range, or its product with `weights`.

    With `by="range"`, the minimum is subtracted first.
    """

    by: Literal["l1", "l2", "max_abs", "max", "range", "weights"]
    weights: Floats | None = None

    def __call__(self, spectra: Floats) -> Floats:
        if self.by == "range":
            spectra = spectra - spectra.min(axis=1, keepdims=True)
        if self.weights is not None:
            scale = spectra @ self.weights
        elif self.by in _NORM_ORDERS:
            scale = np.linalg.norm(spectra, _NORM_ORDERS[self.by], axis=1)
        else:
            scale = spectra.max(axis=1)
        return spectra / scale[:, None]


def _centre_rows(spectra: Floats) -> Floats:
    return spectra - np.add.reduce(spectra, axis=1, keepdims=True) / spectra.shape[1]


LinearStep = Banded | LowRank
Step = Banded | LowRank | Snv | Msc | Normalise


def build_offset_step(offset: Floats) -> Banded:
    """Build the step that adds a (channels,) `offset` to each spectrum."""
    return build_scaling_step(np.ones(len(offset)), offset)


def build_scaling_step(scale: Floats, offset: Floats) -> Banded:
    """Build the step x·scale + offset, for (channels,) `scale` and `offset`."""
    return Banded(scale.size, np.arange(scale.size)[:, None], scale[:, None], offset)


def build_selection_step(channel_count: int, indices: Ints) -> Banded:
    """Build the step that keeps the channels at `indices`, of `channel_count` inputs."""
    return Banded(
        channel_count, indices[:, None], np.ones((len(indices), 1)), np.zeros(len(indices))
    )


def apply_steps(steps: Iterable[Callable[[Floats], Floats]], spectra: Floats) -> Floats:
    """Apply `steps` in order to (scans, channels) `spectra`."""
    for step in steps:
        spectra = step(spectra)
    return spectra
