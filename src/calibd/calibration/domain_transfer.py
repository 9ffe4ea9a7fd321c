"""Transfer of the applicability domain: the calibration set as the secondary would measure it."""

import numpy as np
from msgspec import Struct, structs

from calibd.arrays import Floats, Ints
from calibd.calibration.limits import compute_lognormal_limit, compute_min_scale, cross_validate_pca
from calibd.model.domain import Domain
from calibd.numerics.pca import fit_pca, project_out

# Ridge penalties, relative to the total variance of the calibration spectra.
_RIDGE_PENALTIES = 10.0 ** np.arange(3, -5, -1)
# One standard cannot show how the difference between the instruments varies between samples.
# On public NIR pairs it varies by up to about this fraction of its size.
_SINGLE_STANDARD_VARIATION = 0.25
# The calibration set's variance of log Q has the weight of this many standards.
_PRIOR_WEIGHT = 6
# The fraction of a typical sample's squared residual that is proportional to its squared distance.
_DISTANCE_FRACTION = 0.3
# Components are added until the residual variance is below this fraction of the mean Q. Each
# one costs scoring time.
_NEGLIGIBLE_Q_FRACTION = 0.25
_MAX_EXTRA_COMPONENTS = 10
# Relative to the largest distance of a calibration spectrum from the mean.
_DIFFERENT_MATERIAL_DISTANCE = 2.0
# After baseline removal, two instruments' spectra correlate at 0.99, even across manufacturers.
MIN_BAND_CORRELATION = 0.7
# Optics change band heights by less than this factor; more implies another unit or path length.
_MAX_OPTICAL_SCALE = 1.5
_MIN_CHANNELS_FOR_SCALE = 8


class TransferredCalibrationSet(Struct, frozen=True, eq=False):
    """A calibration set and its forecast on the secondary, all on the secondary's channels.

    Attributes
    ----------
    spectra : (samples, channels)
        As measured on the primary.
    expected_spectra : (samples, channels)
        As the secondary is expected to measure them.
    loo_scans : (scans, channels)
        Measured secondary scans, each minus its leave-one-out predicted instrument difference.
    loo_residuals : (scans, channels)
        The errors of those predictions. There are no rows for unpaired scans.
    loo_standards : (standards, channels)
        The leave-one-out prediction of each standard's secondary spectrum.
    """

    spectra: Floats
    expected_spectra: Floats
    loo_scans: Floats
    loo_residuals: Floats
    loo_standards: Floats

    @property
    def offset(self) -> Floats:
        """The (channels,) mean difference between the instruments."""
        return self.expected_spectra.mean(axis=0) - self.spectra.mean(axis=0)

    def build_domain(self, groups: Ints) -> Domain:
        """Build T² and Q limits for the secondary that allow for the error of the forecast.

        The subspace is the primary's, extended by the directions in which `expected_spectra`
        leave it. Their own subspace would lack the directions of instrument-specific noise.

        Parameters
        ----------
        groups : (samples,)
            As in `cross_validate_pca`.
        """
        primary = cross_validate_pca(self.spectra, groups)
        mean = self.expected_spectra.mean(axis=0)
        measured, expected = self.spectra - primary.mean, self.expected_spectra - mean
        outside = project_out(expected - measured, primary.loadings)
        extra_loadings, residual_variance = _fit_extra_components(outside, primary.q.mean())
        loadings = np.hstack([primary.loadings, extra_loadings])

        def compute_variances(rows: Floats) -> Floats:
            return np.mean((rows @ loadings) ** 2, axis=0)

        scans, inflation = self.loo_scans - primary.mean, 1 + 1 / len(self.loo_scans)
        variances = np.maximum(compute_variances(measured), compute_variances(expected))
        if len(self.loo_residuals):
            variances += compute_variances(self.loo_residuals)
        else:
            variances = np.maximum(variances * inflation, compute_variances(scans))
        shared = slice(len(primary.variances))
        variances[shared] = np.maximum(variances[shared], primary.variances)
        secondary = structs.replace(primary, mean=mean, loadings=loadings, variances=variances)

        # The extra components were fitted to these scans, so they must not lower their Q.
        q = np.sum(project_out(scans, primary.loadings) ** 2, axis=1) + residual_variance
        t2 = (scans @ loadings) ** 2 @ (1 / variances)
        log_q = np.log(secondary.normalize_q(t2, np.maximum(q, primary.q.min())))
        prior_variance = np.log(primary.normalize_q(primary.t2, primary.q)).var()
        dof = len(q) - 1 + _PRIOR_WEIGHT
        pooled_sd = np.sqrt((len(q) * log_q.var() + _PRIOR_WEIGHT * prior_variance) / dof)
        measured_limit = compute_lognormal_limit(log_q.mean(), pooled_sd, len(q), dof)
        domain = secondary.build_domain()
        q_limit = max(domain.q_limit * inflation, measured_limit)
        min_scale = compute_min_scale(self.expected_spectra)
        return structs.replace(domain, q_limit=q_limit, min_signal_scale=min_scale)


def transfer_paired(
    spectra: Floats, primary: Floats, secondary: Floats
) -> TransferredCalibrationSet:
    """Forecast a calibration set on the secondary from standards scanned on both instruments.

    The instrument difference D is a kernel ridge regression on the primary's spectrum. With A the
    inverse of the centred kernel plus the penalty, the leave-one-out residual of standard i is
    (A·D)ᵢ / Aᵢᵢ. The penalty minimises the sum of the residuals' norms.

    Parameters
    ----------
    spectra : (samples, channels)
        The calibration set on the primary.
    primary, secondary : (standards, channels)
    """
    differences = secondary - primary
    shifted = spectra + differences.mean(axis=0)
    if len(primary) == 1:
        errors = _SINGLE_STANDARD_VARIATION * differences
        return TransferredCalibrationSet(spectra, shifted, primary + errors, errors, secondary)

    center = primary.mean(axis=0)
    # Regression on the contrasts leaves the offset unpenalised.
    contrasts = build_contrasts(len(primary))
    features = contrasts.T @ (primary - center)
    eigenvalues, eigenvectors = np.linalg.eigh(features @ features.T)
    basis = contrasts @ eigenvectors
    projected = basis.T @ differences
    total_variance = spectra.var(axis=0).sum()

    def fit_ridge(penalty: float) -> tuple[Floats, Floats]:
        shrunk = basis / (np.maximum(eigenvalues, 0) + penalty * total_variance)
        duals = shrunk @ projected
        return duals, duals / np.vecdot(shrunk, basis)[:, None]

    fits = map(fit_ridge, _RIDGE_PENALTIES)
    duals, errors = min(fits, key=lambda fit: np.linalg.norm(fit[1], axis=1).sum())
    standards = secondary - errors
    # Residuals grow with the distance from the mean, and standards are the most distant samples.
    distances = np.sum((primary - spectra.mean(axis=0)) ** 2, axis=1) / total_variance
    errors = errors / np.sqrt(1 + _DISTANCE_FRACTION * np.maximum(distances - 1, 0))[:, None]
    expected = shifted + (spectra - center) @ (primary - center).T @ duals
    return TransferredCalibrationSet(spectra, expected, primary + errors, errors, standards)


def transfer_offset_only(
    spectra: Floats, primary: Floats, secondary: Floats
) -> TransferredCalibrationSet:
    """As `transfer_paired`, for standards of a different material, which show only an offset."""
    offset = (secondary - primary).mean(axis=0)
    typical = spectra[[np.linalg.norm(spectra - spectra.mean(axis=0), axis=1).argmin()]]
    transferred = transfer_paired(spectra, typical, typical + offset)
    return structs.replace(transferred, loo_standards=primary + offset)


def transfer_unpaired(spectra: Floats, scans: Floats) -> TransferredCalibrationSet:
    """As `transfer_paired`, from secondary `scans` of other samples of the same population."""
    count, mean, empty = len(scans), spectra.mean(axis=0), scans[:0]
    if count == 1:
        return structs.replace(transfer_paired(spectra, mean[None], scans), loo_standards=empty)
    center = scans.mean(axis=0)
    loo_scans = mean + (scans - center) * count / (count - 1)
    return TransferredCalibrationSet(spectra, spectra + (center - mean), loo_scans, empty, empty)


def is_different_material(spectra: Floats, standards: Floats) -> bool:
    """Test whether all `standards` lie far outside the calibration `spectra`, as glass does."""
    mean = spectra.mean(axis=0)
    radius = np.linalg.norm(spectra - mean, axis=1).max()
    distance = np.linalg.norm(standards - mean, axis=1).min()
    return bool(distance > _DIFFERENT_MATERIAL_DISTANCE * radius)


def estimate_scale_mismatch(primary: Floats, secondary: Floats) -> float:
    """Return the secondary's band height over the primary's if optics cannot explain it, else 1.

    Every model of the instrument difference assumes that it is small, so callers apply this
    factor first. Both arguments are (standards, channels) on one axis.
    """
    if primary.shape[1] < _MIN_CHANNELS_FOR_SCALE:
        return 1.0
    bands = remove_quadratic_baseline(primary), remove_quadratic_baseline(secondary)
    norms = [np.linalg.norm(rows) for rows in bands]
    is_correlated = np.vdot(*bands) > MIN_BAND_CORRELATION * norms[0] * norms[1]
    is_mismatch = is_correlated and max(norms) > _MAX_OPTICAL_SCALE * min(norms)
    return float(norms[1] / norms[0]) if is_mismatch else 1.0


def remove_quadratic_baseline(spectra: Floats) -> Floats:
    """Subtract from each row of (scans, channels) `spectra` its least-squares parabola."""
    polynomials = np.vander(np.linspace(-1, 1, spectra.shape[1]), 3)
    return project_out(spectra, np.linalg.qr(polynomials)[0])


def build_contrasts(count: int) -> Floats:
    """Return a (count, count − 1) orthonormal basis of the vectors that sum to zero."""
    return np.linalg.qr(np.ones((count, 1)), "complete")[0][:, 1:]


def _fit_extra_components(centered: Floats, mean_q: float) -> tuple[Floats, float]:
    """Return the loadings that would contribute noticeably to Q, and the residual variance."""
    max_count = min(_MAX_EXTRA_COMPONENTS, len(centered) - 1, centered.shape[1] // 4)
    total_variance = float(np.sum(centered**2)) / (len(centered) - 1)
    tolerance = _NEGLIGIBLE_Q_FRACTION * mean_q
    if total_variance <= tolerance or not max_count:
        return np.empty((centered.shape[1], 0)), total_variance
    loadings, variances = fit_pca(centered, max_count)
    remaining = total_variance - np.cumsum(variances)
    count = min(max_count, 1 + int(np.sum(remaining > tolerance)))
    return loadings[:, :count], max(float(remaining[count - 1]), 0.0)
