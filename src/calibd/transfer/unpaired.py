"""The base class of the methods without standards, and least squares on nested subspaces."""

from typing import ClassVar

import numpy as np

from calibd.arrays import Floats
from calibd.errors import InputError
from calibd.model.steps import apply_steps
from calibd.numerics.splits import split_interleaved
from calibd.transfer.algebra import center_columns
from calibd.transfer.base import Minimums, ModelMethod
from calibd.transfer.data import TransferData, count_lab_values

# Twice the PLS components of a typical calibration, because these components are unsupervised.
MAX_COMPONENTS = 30


class UnpairedMethod(ModelMethod):
    """A method that uses unlabelled secondary scans of the calibration set's population.

    It attributes any difference between the two populations to the instrument.
    """

    min_standards = 0
    # Fewer scans cannot represent a population at all; a good result needs dozens.
    min_unlabelled = 4
    needs_calibration_set = True
    _minimums: ClassVar[Minimums] = (("n_components", 1),)

    def _preprocess_spectra(self, data: TransferData) -> tuple[Floats, Floats]:
        """Return the preprocessed calibration spectra and secondary scans."""
        for name, spectra in ("calibration", data.spectra), ("secondary", data.unlabelled):
            if not np.ptp(spectra, axis=0).any():
                raise InputError(
                    f"{type(self).__name__} needs scans of different samples, "
                    f"but the {len(spectra)} {name} spectra are all the same"
                )
        steps = data.preprocessing
        return apply_steps(steps, data.spectra), apply_steps(steps, data.unlabelled)


def fit_nested_models(scores: Floats, y: Floats) -> Floats:
    """Regress (samples,) `y` on each leading block of (samples, components) `scores`.

    Samples whose `y` is NaN are ignored.

    Returns
    -------
    slopes : (components, components)
        Column d holds the least-squares slopes on the first d + 1 components.
    """
    labelled = np.isfinite(y)
    x = center_columns(scores[labelled])
    q, r = np.linalg.qr(x)
    # The inverse of a triangular matrix's leading block is the leading block of its inverse.
    increments = np.linalg.pinv(r) * (q.T @ (y[labelled] - y[labelled].mean()))
    return np.pad(np.cumsum(increments, axis=1), ((0, 0), (0, x.shape[1] - len(r))), mode="edge")


def cross_validate_nested(scores: Floats, y: Floats) -> Floats:
    """Return the (components,) cross-validated mean squared error of `fit_nested_models`."""
    scores, y = scores[np.isfinite(y)], y[np.isfinite(y)]
    squared_errors = np.zeros(scores.shape[1])
    for train, test in split_interleaved(len(y)):
        slopes = fit_nested_models(scores[train], y[train])
        predicted = (scores[test] - scores[train].mean(axis=0)) @ slopes
        squared_errors += np.sum((predicted + (y[train].mean() - y[test])[:, None]) ** 2, axis=0)
    return squared_errors / len(y)


def get_max_components(values: Floats) -> int:
    """Return the number of components that (samples, targets) lab `values` can cross-validate."""
    return max(1, min(MAX_COMPONENTS, count_lab_values(values) * 2 // 3))
