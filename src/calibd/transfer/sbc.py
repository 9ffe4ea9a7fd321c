"""Slope and bias correction."""

import numpy as np

from calibd.arrays import Floats
from calibd.model.regression import Regression, average_regressions
from calibd.numerics.splits import split_interleaved
from calibd.transfer.algebra import fit_lines
from calibd.transfer.base import ModelMethod
from calibd.transfer.data import TransferData
from calibd.transfer.selection import broadcast_param

# With fewer, a line fitted without one standard interpolates the rest regardless of their noise.
_MIN_STANDARDS_FOR_SLOPE = 4


class SBC(ModelMethod):
    """Slope and bias correction: regress the primary's predictions on the secondary's.

    Both are the primary model's predictions of the standards, so no lab value is needed.

    Parameters
    ----------
    fit_slope : bool or tuple of bool, optional
        One value, or one per target. False corrects only the bias. By default a slope is fitted
        where it lowers the cross-validated error, which requires four standards.

    Attributes
    ----------
    fit_slope_ : tuple of bool
        The value in effect for each target.
    slope_, bias_ : (targets,)
        A corrected prediction is `slope_` · prediction + `bias_`.

    References
    ----------
    Bouveresse et al., Analytical Chemistry 68, 1996.
    """

    def __init__(self, fit_slope: bool | tuple[bool, ...] | None = None) -> None:
        self.fit_slope = fit_slope

    def _adapt(self, data: TransferData) -> Regression:
        ys, yp = data.regression(data.secondary), data.regression(data.primary)
        if self.fit_slope is None:
            self.fit_slope_ = _tune_fit_slope(ys, yp)
        else:
            self.fit_slope_ = broadcast_param(self.fit_slope, ys.shape[1])
        has_slope = np.array(self.fit_slope_) & (np.ptp(ys, axis=0) > 0)
        self.slope_ = np.where(has_slope, fit_lines(ys, yp)[0], 1.0)
        self.bias_ = (yp - self.slope_ * ys).mean(axis=0)
        scaled = average_regressions([data.regression], [self.slope_])
        return Regression(scaled.terms, scaled.intercept + self.bias_)


def _tune_fit_slope(ys: Floats, yp: Floats) -> tuple[bool, ...]:
    """Return for each target whether a line has a lower cross-validated error than a bias."""
    improvement = np.zeros(ys.shape[1])
    for train, test in split_interleaved(len(ys)) if len(ys) >= _MIN_STANDARDS_FOR_SLOPE else ():
        slope, intercept = fit_lines(ys[train], yp[train])
        bias_errors = ys[test] + (yp[train] - ys[train]).mean(axis=0) - yp[test]
        line_errors = slope * ys[test] + intercept - yp[test]
        improvement += np.sum(bias_errors**2 - line_errors**2, axis=0)
    return tuple((improvement > 0).tolist())
