"""The covariance of a product's spectra, for generalised least-squares (GLS) fits of faults."""

from collections.abc import Callable
from functools import cached_property
from typing import Self

import numpy as np

from calibd.arrays import Floats
from calibd.calibration.domain_transfer import build_contrasts, transfer_paired
from calibd.model.model import Model
from calibd.numerics.pca import decompose_symmetric, project_out
from calibd.numerics.splits import split_by_fold
from calibd.spectra.axis import Axis
from calibd.spectra.resample import convert_positions

# On public NIR sets, the errors of fitted faults barely changed between 20 and 80 components, or
# with a floor of 1 to 100 times the residual variance. These are the middles of those ranges.
_COMPONENT_COUNT = 40
_FLOOR_FACTOR = 10.0
# A channel's noise is the residual of this many components, averaged over this many channels.
_NOISE_COMPONENT_COUNT = 12
_NOISE_WINDOW = 15
# A relative variance that prevents division by zero for noise-free spectra, such as simulated ones.
_VARIANCE_TOLERANCE = 1e-10
# An axis shift moves signal past a detector's ends, so this fraction of each end is ignored.
_EDGE_FRACTION = 0.012
# With fewer, too little can be held out to estimate the variation between samples.
_MIN_SAMPLES, _MIN_CHANNELS = 10, 16
_FOLD_COUNT = 5
# Enough for `_COMPONENT_COUNT`, and few enough to fit between two scans.
_MAX_SAMPLES = 160


class LowRankCovariance:
    """Σ = V·Λ·Vᵀ + floor·I, on channels that are smoothed and scaled to equal noise.

    Parameters
    ----------
    spectra : (samples, channels)
    channel_weights : (channels,)
        The inverse noise level, or 0 to ignore a channel.

    Attributes
    ----------
    mean : (channels,)
    components : (channels, k)
        (x − mean)·components are the principal component scores of x, each of unit variance.
    """

    def __init__(self, spectra: Floats, channel_weights: Floats) -> None:
        self.mean: Floats = spectra.mean(axis=0)
        scaled = _smooth_channels(spectra - self.mean) * channel_weights
        variances, self._loadings, residual = _fit_components(scaled, _COMPONENT_COUNT)
        floor = max(_FLOOR_FACTOR * residual, _VARIANCE_TOLERANCE * variances[0]) / len(self.mean)
        self._scale = channel_weights / np.sqrt(floor)
        self._damping = 1 - np.sqrt(floor / (variances + floor))
        weights = _smooth_channels(channel_weights * self._loadings.T).T
        self.components: Floats = weights / np.sqrt(variances + floor)

    def whiten_rows(self, differences: Floats) -> Floats:
        """Apply Σ^(−1/2) to (rows, channels), which suppresses the product's own variation."""
        return self._damp_components(_smooth_channels(differences) * self._scale)

    def pull_back(self, weights: Floats) -> Floats:
        """Convert (rows, channels) weights on whitened spectra to weights on raw spectra."""
        return _smooth_channels(self._damp_components(weights) * self._scale)

    def compute_distances(self, differences: Floats) -> Floats:
        """Return the (rows,) Mahalanobis norms of (rows, channels) `differences`."""
        return np.linalg.norm(self.whiten_rows(differences), axis=1)

    def fit_gls_coefficients(self, basis: Floats, differences: Floats) -> Floats:
        """Fit (terms, channels) `basis` to each row of `differences`, and return (rows, terms)."""
        design = self.whiten_rows(basis)
        norms = np.linalg.norm(design, axis=1)
        return np.linalg.lstsq(design.T / norms, self.whiten_rows(differences).T)[0].T / norms

    def compute_residual_distances(self, basis: Floats, differences: Floats) -> Floats:
        """Return the (rows,) Mahalanobis norms of the residuals of `fit_gls_coefficients`."""
        fitted = self.fit_gls_coefficients(basis, differences) @ basis
        return self.compute_distances(differences - fitted)

    def _damp_components(self, rows: Floats) -> Floats:
        return rows - (rows @ self._loadings * self._damping) @ self._loadings.T


class CalibrationCovariance:
    """The covariance of a calibration set, and its cross-validation.

    Parameters
    ----------
    spectra : (samples, channels)
    axis : Axis
    errors : (k, channels), optional
        If `spectra` are a forecast for a secondary, independent draws of the error of one row.
    primary : CalibrationCovariance, optional
        If they are a forecast, that of the primary's measured spectra on the same channels.

    Attributes
    ----------
    mean : (channels,)
    covariance : LowRankCovariance
        Of a subsample of at most 160 rows.
    """

    def __init__(
        self, spectra: Floats, axis: Axis, errors: Floats | None = None, primary: Self | None = None
    ) -> None:
        self._spectra = _subsample_rows(spectra)
        # Contiguous folds, because replicates are adjacent and would leak between folds.
        count = len(self._spectra)
        self._splits = split_by_fold(np.arange(count) * _FOLD_COUNT // count)
        if errors is not None:
            # Each error is added, with both signs, to one fold only, so that it is held out too.
            for fold, (_, rows) in enumerate(self._splits[: len(errors)]):
                signed = np.stack([errors, -errors], axis=1)[fold::_FOLD_COUNT]
                self._spectra[rows] += np.resize(signed, (len(rows), len(axis)))
        self._weights = _compute_channel_weights(self._spectra, axis)
        self.axis, self._primary = axis, primary
        self.covariance = LowRankCovariance(self._spectra, self._weights)
        self.mean: Floats = spectra.mean(axis=0)

    @cached_property
    def held_out_spectra(self) -> list[tuple[LowRankCovariance, Floats]]:
        """For each fold, the training covariance and the test spectra minus the training mean."""
        folds = []
        for train, test in self._splits:
            covariance = LowRankCovariance(self._spectra[train], self._weights)
            folds.append((covariance, self._spectra[test] - covariance.mean))
        return folds

    def augment_covariance(self, deviations: Floats) -> LowRankCovariance:
        """Fit the covariance with (rows, channels) deviations from the mean as extra samples."""
        spectra = np.vstack([self._spectra, self.covariance.mean + deviations])
        return LowRankCovariance(spectra, self._weights)

    def estimate_coefficient_covariance(
        self, build_basis: Callable[[Floats], Floats], mixing: Floats
    ) -> Floats:
        """Estimate the covariance about zero of the GLS coefficients of one in-control sample.

        Small forecast errors make a direction in which the product varies, such as the offset of
        scatter, appear new. The result is therefore never below that of the measured spectra.

        Parameters
        ----------
        build_basis : callable
            Maps a mean spectrum to a (terms, channels) basis.
        mixing : (terms, k)
            Maps the coefficients to the coordinates of the (k, k) result.
        """
        coefficients = [
            covariance.fit_gls_coefficients(build_basis(covariance.mean), test)
            for covariance, test in self.held_out_spectra
        ]
        coordinates = np.vstack(coefficients) @ mixing
        count, size = coordinates.shape
        moment = coordinates.T @ coordinates / count
        # Diagonal loading keeps the estimate invertible when the samples are few.
        sd = np.sqrt(np.diag(moment))
        moment += np.diag(np.maximum(sd, 1e-6 * sd.max()) ** 2) * size / count
        if self._primary is None:
            return moment
        lower_bound = self._primary.estimate_coefficient_covariance(build_basis, mixing)
        return compute_covariance_envelope(moment, lower_bound)


def fit_calibration_covariance(model: Model) -> CalibrationCovariance | None:
    """Fit the covariance of the product on the model's instrument; None without enough samples.

    On a secondary the spectra are a forecast from a few standards, whose leave-one-out residuals
    count as variation.
    """
    if model.expected_spectra is None or not has_enough_samples(model.expected_spectra):
        return None
    axis, standards, calibration = model.used_axis, model.standards, model.primary.calibration
    if not (standards and calibration):
        return CalibrationCovariance(model.expected_spectra, axis)
    source = model.primary.axis
    order, positions = source.values.argsort(), convert_positions(axis, source)

    def resample_rows(spectra: Floats) -> Floats:
        return np.array([np.interp(positions, source.values[order], row[order]) for row in spectra])

    spectra, errors = resample_rows(_subsample_rows(calibration.spectra)), None
    if len(standards.ids) > 1:
        forecast = transfer_paired(spectra, resample_rows(standards.primary), standards.secondary)
        # The residuals sum to nearly zero; their contrasts are independent.
        errors = build_contrasts(len(standards.ids)).T @ forecast.loo_residuals
    primary = CalibrationCovariance(spectra, axis)
    return CalibrationCovariance(model.expected_spectra, axis, errors, primary)


def has_enough_samples(spectra: Floats) -> bool:
    """Test whether `spectra` have the channels and distinct rows for a `CalibrationCovariance`."""
    return spectra.shape[1] >= _MIN_CHANNELS and len(np.unique(spectra.sum(axis=1))) >= _MIN_SAMPLES


def compute_covariance_envelope(prior: Floats, observed: Floats) -> Floats:
    """Raise (k, k) `prior` to `observed` in each generalised eigendirection where it is less."""
    root = np.linalg.cholesky(prior)
    relative = np.linalg.solve(root, np.linalg.solve(root, observed).T)
    ratios, eigenvectors = np.linalg.eigh(relative)
    directions = root @ eigenvectors
    return prior + directions * np.maximum(ratios - 1, 0) @ directions.T


def _subsample_rows(spectra: Floats) -> Floats:
    rows = np.linspace(0, len(spectra) - 1, min(len(spectra), _MAX_SAMPLES))
    return spectra[rows.round().astype(np.intp)]


def _smooth_channels(rows: Floats) -> Floats:
    """Apply a five-point binomial filter, whose matrix is symmetric.

    What alternates between channels is mostly noise, and interpolation cannot shift it accurately.
    """
    for _ in range(2):
        pairs = rows[:, :-1] + rows[:, 1:]
        ends = 2 * rows[:, [0, -1]] + pairs[:, [0, -1]]
        rows = np.empty(rows.shape)
        np.add(pairs[:, :-1], pairs[:, 1:], out=rows[:, 1:-1])
        rows[:, [0, -1]] = ends
    rows /= 16
    return rows


def _fit_components(centered: Floats, max_count: int) -> tuple[Floats, Floats, float]:
    """Return the leading (k,) variances, their (channels, k) loadings and the residual variance."""
    eigenvalues, eigenvectors = decompose_symmetric(centered @ centered.T)
    eigenvalues, row_count = np.maximum(eigenvalues, 0), len(centered)
    rank = int(np.sum(eigenvalues > _VARIANCE_TOLERANCE * eigenvalues[0]))
    count = min(max_count, min(centered.shape) // 2, rank)
    loadings = centered.T @ eigenvectors[:, :count] / np.sqrt(eigenvalues[:count])
    return eigenvalues[:count] / row_count, loadings, float(eigenvalues[count:].sum()) / row_count


def _compute_channel_weights(spectra: Floats, axis: Axis) -> Floats:
    """Return the (channels,) inverse noise level, and 0 near the ends of each detector."""
    centered = _smooth_channels(spectra - spectra.mean(axis=0))
    count = min(_NOISE_COMPONENT_COUNT, len(centered) // 3, len(axis) // 4)
    loadings = _fit_components(centered, count)[1]
    variance = np.mean(project_out(centered, loadings) ** 2, axis=0)
    kernel = np.ones(_NOISE_WINDOW)
    coverage = np.convolve(np.ones(len(axis)), kernel, "same")
    variance = np.convolve(variance, kernel, "same") / coverage
    # A constant channel is dead or clipped, not infinitely precise.
    variance += 0.01 * np.median(variance)
    noise = np.sqrt(variance + _VARIANCE_TOLERANCE * np.mean(centered**2))
    weights = np.zeros(len(axis))
    for detector in axis.get_segments():
        edge = 2 + int(np.ceil(_EDGE_FRACTION * len(axis)))
        edge = min(edge, (detector.stop - detector.start) // 4)
        weights[detector.start + edge : detector.stop - edge] = 1
    return weights / noise
