"""Control limits for Hotelling's T² and the Q residual, from a cross-validated PCA.

SciPy is imported on first use, because the daemon imports this module and starts without it.
"""

from functools import cached_property

import numpy as np
from msgspec import Struct

from calibd.arrays import Floats, Ints
from calibd.model.domain import Domain, compute_scale_weights
from calibd.numerics.pca import fit_pca
from calibd.numerics.splits import assign_folds, split_by_fold

# The fraction of in-control scans that exceeds each limit.
FALSE_ALARM_RATE = 0.01
_MAX_COMPONENTS = 15
# Each variance needs several samples, and Q needs residual channels.
_DIMENSIONS_PER_COMPONENT = 4
# A component is kept if it lowers the cross-validated Q by this fraction.
_MIN_Q_REDUCTION = 0.05
# With more, another instrument's scans, which raise both T² and Q, would pass as a process shift.
_MAX_Q_GROWTH = 0.3
_FOLD_COUNT = 5
# More training rows no longer change the cross-validated Q, and their cost is cubic.
_MAX_TRAINING_ROWS = 400
# No spectrometer's noise is below this fraction of its signal; a smaller Q is rounding error.
_MIN_RELATIVE_NOISE = 1e-6
# Scatter scales a spectrum, so an empty scan can lie in the model's subspace and pass as a process
# shift. The minimum signal scale is the lower of these fractions of the mean and the weakest scan.
_MIN_SCALE_OF_MEAN, _MIN_SCALE_OF_WEAKEST = 0.25, 0.4


class CrossValidatedPca(Struct, frozen=True, eq=False, dict=True):
    """A PCA of in-control spectra, with each sample's cross-validated T² and Q.

    Attributes
    ----------
    mean, loadings, variances, min_scale
        As in `Domain`.
    t2, q : (samples,)
        Not divided by any limit.
    group_count : int
        The number of independent samples; replicates count once.
    """

    mean: Floats
    loadings: Floats
    variances: Floats
    t2: Floats
    q: Floats
    group_count: int
    min_scale: float

    @cached_property
    def t2_limit(self) -> float:
        """Hotelling's limit for a new sample, or the empirical one if the tails are heavier."""
        from scipy.special import fdtri

        n, k = self.group_count, len(self.variances)
        dof = max(n - k, 2)
        parametric = k * (n * n - 1) / (n * dof) * fdtri(k, dof, 1 - FALSE_ALARM_RATE)
        return float(max(parametric, np.quantile(self.t2, 1 - 2 * FALSE_ALARM_RATE)))

    @property
    def q_growth(self) -> float:
        """The relative increase T²/n in Q that errors in the loadings cause at the T² limit."""
        return min(self.t2_limit / self.group_count, _MAX_Q_GROWTH)

    def normalize_q(self, t2: Floats, q: Floats) -> Floats:
        """Return Q as it would be at T² = 0."""
        return q / (1 + self.q_growth * t2 / self.t2_limit)

    def compute_ratios(self, domain: Domain) -> tuple[Floats, Floats]:
        """Return the cross-validated T² and Q over the limits of `domain`, each (samples,)."""
        return self.t2 / domain.t2_limit, self.normalize_q(self.t2, self.q) / domain.q_limit

    def build_domain(self) -> Domain:
        """Build the limits that `FALSE_ALARM_RATE` of such spectra exceed."""
        n = self.group_count
        log_q = np.log(self.normalize_q(self.t2, self.q))
        q_limit = compute_lognormal_limit(log_q.mean(), log_q.std(ddof=1), n, n - 1)
        limits = self.t2_limit, q_limit, self.q_growth, self.min_scale
        return Domain(self.mean, self.loadings, self.variances, *limits)


def cross_validate_pca(spectra: Floats, groups: Ints | None = None) -> CrossValidatedPca:
    """Fit a PCA whose number of components is selected by the cross-validated Q.

    Parameters
    ----------
    spectra : (samples, channels)
    groups : (samples,), optional
        Rows with equal values are replicates, and share a fold.
    """
    keys = range(len(spectra)) if groups is None else groups.tolist()
    group_count, channel_count = len(set(keys)), spectra.shape[1]
    max_count = min(group_count, channel_count) // _DIMENSIONS_PER_COMPONENT
    max_count = max(1, min(_MAX_COMPONENTS, max_count))
    mean = spectra.mean(axis=0)
    centered = spectra - mean
    floor = _MIN_RELATIVE_NOISE**2 * float(np.vecdot(spectra, spectra).mean())

    t2, q = np.empty((2, len(spectra), max_count))
    for train_rows, test_rows in split_by_fold(assign_folds(keys, _FOLD_COUNT)):
        train = centered[train_rows[:: -(-len(train_rows) // _MAX_TRAINING_ROWS)]]
        train_mean = train.mean(axis=0)
        loadings, variances = fit_pca(train - train_mean, max_count)
        test = centered[test_rows] - train_mean
        squared_scores = (test @ loadings) ** 2
        t2[test_rows] = np.cumsum(squared_scores / (variances + floor), axis=1)
        q[test_rows] = np.vecdot(test, test)[:, None] - np.cumsum(squared_scores, axis=1)
    q = np.maximum(q, floor)

    # Any direction removes 1/channels of white noise, so a component must remove more.
    is_useful = -np.diff(np.log(q).mean(axis=0)) > _MIN_Q_REDUCTION + 2 / channel_count
    count = 2 + int(np.flatnonzero(is_useful).max(initial=-1))
    loadings, variances = fit_pca(centered, count)
    t2, q, min_scale = t2[:, count - 1], q[:, count - 1], compute_min_scale(spectra)
    return CrossValidatedPca(mean, loadings, variances + floor, t2, q, group_count, min_scale)


def compute_min_scale(spectra: Floats) -> float:
    """Return the signal scale below which a scan is empty; −∞ if a valid one can be that low."""
    weakest = float((spectra @ compute_scale_weights(spectra.mean(axis=0))).min())
    return min(_MIN_SCALE_OF_MEAN, _MIN_SCALE_OF_WEAKEST * weakest) if weakest > 0 else -np.inf


def compute_lognormal_limit(log_mean: float, log_sd: float, count: float, dof: float) -> float:
    """Return the prediction limit that a new log-normal value exceeds at `FALSE_ALARM_RATE`.

    `log_mean` is estimated from `count` values, and `log_sd` with `dof` degrees of freedom.
    """
    from scipy.special import stdtrit

    factor = stdtrit(max(dof, 2), 1 - FALSE_ALARM_RATE) * np.sqrt(1 + 1 / count)
    return float(np.exp(log_mean + factor * log_sd))
