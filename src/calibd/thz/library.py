"""Spectral library search on KO-RVM fits."""

import numpy as np
from numpy.typing import ArrayLike
from tqdm import tqdm

from calibd.arrays import Floats, Ints
from calibd.errors import InputError
from calibd.model.classifiers import Library, compute_class_distances, compute_library_margins
from calibd.numerics.rvm.gaussians import compute_similarity
from calibd.numerics.rvm.solver import fit_rvm
from calibd.numerics.scale import compute_rms
from calibd.numerics.splits import Split
from calibd.thz.base import BaseSpectralClassifier, fit_inverse_temperature, mask_tested_rows

# Every entry is compared with every other, which takes about a minute for this many.
MAX_ENTRIES = 2000
# Limits are on the distance √(1 − similarity). Without replicates, a match needs a similarity of
# 0.9, the usual hit threshold of a library search, and must be within this fraction of the distance
# to the nearest other class.
_DEFAULT_LIMIT, _MAX_CLASS_GAP_FRACTION = np.sqrt(1 - 0.9), 0.6
# Replicates raise the limit to this multiple of their RMS distance, down to a similarity of 0.5.
_REPLICATE_RMS_FACTOR, _MAX_LIMIT = 3.0, np.sqrt(1 - 0.5)
_MIN_LIMIT = 1e-3
# Without validation data, a class twice as distant as another is 16 times less probable.
_DEFAULT_INVERSE_TEMPERATURE = 4.0


class SpectralLibrary(BaseSpectralClassifier):
    """A nearest-neighbour classifier on the correlation of KO-RVM fits, which may answer "unknown".

    One spectrum per material is enough. Gain, offset and slope are ignored, so it suits materials
    with absorption lines, and not those that differ only in level.

    Parameters
    ----------
    axis : (channels,), optional
        The channel positions; by default they are evenly spaced.
    publish : bool
        Whether `identify` also returns each spectrum's Gaussians.

    Attributes
    ----------
    classes_, head_, held_out_, grouped_
        As in `BaseSpectralClassifier`.

    References
    ----------
    Zhong, Shen, Mao and Yu, Spectroscopy and Spectral Analysis 36, 3857 (2016).
    """

    def __init__(self, axis: ArrayLike | None = None, *, publish: bool = False) -> None:
        self.axis = axis
        self.publish = publish

    def _fit_predictor(
        self, spectra: Floats, labels: Ints, sample_indices: Ints, splits: list[Split]
    ) -> tuple[Library, Floats]:
        class_count, channel_count = self.classes_.size, spectra.shape[1]
        x = np.array(range(channel_count) if self.axis is None else self.axis, dtype=np.float64)
        if x.shape != (channel_count,):
            raise InputError(f"axis has {x.size} positions, but X has {channel_count} channels")
        if len(spectra) > MAX_ENTRIES:
            raise InputError(f"{len(spectra):,} spectra exceed the library limit {MAX_ENTRIES:,}")
        rows = tqdm(spectra, "KO-RVM", unit="spectra", delay=2, leave=False, disable=None)
        entries = tuple(fit_rvm(x, row).curve for row in rows)
        band = float(x.min()), float(x.max())
        similarity = compute_similarity(entries, entries, band)

        # Untested rows keep the largest possible distance, that of a similarity of −1.
        held_out = np.full((labels.size, class_count), np.sqrt(2))
        for train, test in splits:
            block = similarity[test[:, None], train]
            held_out[test] = compute_class_distances(block, labels[train], class_count)
        tested, margins = mask_tested_rows(splits, labels.size), compute_library_margins(held_out)
        inverse_temperature = _DEFAULT_INVERSE_TEMPERATURE
        if splits:
            inverse_temperature = fit_inverse_temperature(margins[tested], labels[tested])

        gaps = compute_class_distances(similarity, labels, class_count)
        gaps[np.arange(labels.size), labels] = np.inf
        limits = np.empty(class_count)
        for label in range(class_count):
            replicates = held_out[tested & (labels == label), label]
            rms = float(compute_rms(replicates)) if replicates.size else 0.0
            default = min(_DEFAULT_LIMIT, _MAX_CLASS_GAP_FRACTION * gaps[labels == label].min())
            limits[label] = max(default, min(_REPLICATE_RMS_FACTOR * rms, _MAX_LIMIT), _MIN_LIMIT)
        predictor = Library(
            classes=tuple(map(str, self.classes_)),
            positions=x,
            band=band,
            entries=entries,
            labels=labels,
            limits=limits,
            inverse_temperature=inverse_temperature,
            publish=self.publish,
        )
        return predictor, margins
