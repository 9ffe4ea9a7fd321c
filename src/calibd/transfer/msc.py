"""Multiplicative scatter correction as a transfer method."""

from typing import Self

import numpy as np

from calibd.arrays import Floats
from calibd.calibration.pls import cross_validate, fit_pls
from calibd.errors import InputError
from calibd.model.regression import Regression
from calibd.model.steps import Msc, Step, apply_steps
from calibd.transfer.base import SpectralMap
from calibd.transfer.data import TransferData
from calibd.transfer.selection import Loss, compute_spectral_loss


class MSC(SpectralMap):
    """Remove each scan's offset and gain relative to the primary's mean spectrum.

    The method uses no standards, so the rows passed to `fit` need not be paired. It also removes
    the samples' own scatter, so `adapt` refits the calibration on corrected spectra.

    Attributes
    ----------
    steps_ : tuple of Step
        The fitted map. The `reference` of its last step is the (primary channels,) mean spectrum.

    References
    ----------
    Geladi, MacDougall and Martens, Applied Spectroscopy 39, 1985.
    """

    min_standards = 0
    needs_calibration_set = True

    def compute_differences(self, secondary: Floats, primary: Floats) -> tuple[Floats, Floats]:
        """Return secondary − primary before and after both are scatter-corrected."""
        before, after = super().compute_differences(secondary, primary)
        return before, after + primary - self.steps_[-1](primary)

    def refit_standards(self, data: TransferData) -> Self:
        """Return this estimator, whose fit does not depend on the standards."""
        return self

    def _fit(self, secondary: Floats, primary: Floats, loss: Loss) -> tuple[Step, ...]:
        reference = primary.mean(axis=0)
        if np.ptp(reference) == 0:
            raise InputError("MSC needs a non-constant mean spectrum, but the primary's is flat")
        return (Msc(reference),)

    def _adapt(self, data: TransferData) -> Regression:
        self.axes_ = (data.secondary_axis, data.primary_axis)
        correction = self._fit(data.unlabelled, data.spectra, compute_spectral_loss)
        self.steps_ = (*self.alignment_, *correction)
        steps = (*correction, *data.preprocessing)
        x = apply_steps(steps, data.spectra)
        components = cross_validate(x, data.values).select_components()
        return Regression.from_steps(steps, *fit_pls(x, data.values, components))
