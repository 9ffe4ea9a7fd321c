"""Generalised least-squares (GLS) estimation of an instrument fault from a mean spectrum.

A distance is a Mahalanobis norm under the covariance of the product's spectra.
"""

from functools import lru_cache, partial
from itertools import combinations, pairwise

import numpy as np

from calibd.arrays import Floats
from calibd.drift import fault_basis
from calibd.drift.covariance import CalibrationCovariance, fit_calibration_covariance
from calibd.drift.fault_basis import CURVE, FAULT_TERMS, SHIFT, build_correction_step
from calibd.drift.projection import SCORE_COUNT, compute_sample_change
from calibd.model.model import Model

# Each term must lower a single sample's χ² by this much (two standard deviations), as in AIC. An
# absent term only adds its estimation error, and an offset is barely separable from scatter.
TERM_PENALTY = 4.0
ALL_TERMS = np.eye(len(FAULT_TERMS))
_ITERATION_COUNT = 12
_MAX_EXTRA_SAMPLES = 64
# Below this fraction of the calibration set's score variance, a window counts as one sample.
_MIN_SCORE_VARIANCE = 0.2
# The widths of the single band that an alternative hypothesis shifts, as fractions of the axis.
# The centres are spaced by half a width.
_BAND_WIDTHS = (0.012, 0.025, 0.05, 0.1, 0.17)
# The fraction of a linear baseline's squared residual that a gain must explain to indicate
# scatter. On corn, a gain explains less than a third after a true fault.
_MIN_GAIN_FRACTION = 0.4


class FaultEstimator:
    """Fits `FAULT_TERMS`, and knows the fit's distribution on single in-control samples.

    Attributes
    ----------
    mean : (channels,)
    covariance : LowRankCovariance
        Of the calibration spectra.
    basis : (terms, channels)
    gain_basis : (2, channels)
    fault_covariance : (terms, terms)
        Of the coefficients fitted to held-out calibration samples.
    typical_distance : float
        The median residual distance of those samples.
    """

    def __init__(self, calibration: CalibrationCovariance) -> None:
        self._calibration = calibration
        self.mean, self.covariance = calibration.mean, calibration.covariance
        build_basis = partial(fault_basis.build_fault_basis, axis=calibration.axis)
        self.basis = build_basis(self.mean)
        self.gain_basis = fault_basis.build_gain_basis(self.mean)
        self.fault_covariance = calibration.estimate_coefficient_covariance(build_basis, ALL_TERMS)
        distances = [
            covariance.compute_residual_distances(build_basis(covariance.mean), spectra)
            for covariance, spectra in calibration.held_out_spectra
        ]
        self.typical_distance = float(np.median(np.concatenate(distances)))

    def fit_linearized(self, differences: Floats) -> Floats:
        """Return the first-order (rows, terms) coefficients of (rows, channels) `differences`."""
        return self.covariance.fit_gls_coefficients(self.basis, differences)

    def fit_fault(
        self, mean: Floats, reference: Floats, projection: Floats, deviations: Floats | None = None
    ) -> Floats:
        """Fit the (terms,) coefficients by alternating correction and linearised fits.

        Parameters
        ----------
        mean : (1, channels)
        reference : (channels,)
            The mean spectrum with and without the fault.
        projection : (terms, terms)
            From `select_terms`, or `ALL_TERMS`.
        deviations : (scans, channels), optional
            Centred spectra of further samples, which sharpen the covariance.
        """
        covariance = self.covariance
        if deviations is not None:
            step = -(-len(deviations) // _MAX_EXTRA_SAMPLES)
            covariance = self._calibration.augment_covariance(deviations[::step])
        coefficients, limit = np.zeros(len(FAULT_TERMS)), len(reference) / 10
        for _ in range(_ITERATION_COUNT):
            residual = self.remove_fault(coefficients, mean) - reference
            update = covariance.fit_gls_coefficients(self.basis, residual)[0]
            coefficients = projection @ (coefficients + update)
            # A diverging fit is bounded here, and later rejected for its residual.
            coefficients[SHIFT:] = coefficients[SHIFT:].clip(-limit, limit)
        return coefficients

    def remove_fault(self, coefficients: Floats, spectra: Floats) -> Floats:
        """Correct (scans, channels) `spectra` for the fault with these (terms,) coefficients."""
        return build_correction_step(coefficients, self.mean, self._calibration.axis)(spectra)

    def count_effective_samples(self, spectra: Floats) -> float:
        """Estimate the number of distinct samples in consecutive (scans, channels) `spectra`."""
        components = self.covariance.components[:, :SCORE_COUNT]
        scores = np.pad(spectra @ components, ((0, 0), (0, SCORE_COUNT - components.shape[1])))
        count = sum(compute_sample_change(*pair) for pair in pairwise(scores.tolist()))
        # Noise also accumulates in that sum, but it leaves the variance of the scores small.
        return count if scores.var(axis=0).mean() >= _MIN_SCORE_VARIANCE else 1.0

    def resembles_scatter(self, difference: Floats, coefficients: Floats) -> bool:
        """Test whether the fault is a linear baseline that came with a change of gain.

        Scatter causes both. A model has learned that they compensate each other, so removing the
        baseline alone can increase its error. `difference` is (1, channels).
        """
        if coefficients[CURVE:].any():
            return False
        baseline = self.basis[coefficients != 0]
        without_gain, with_gain = (
            float(self.covariance.compute_residual_distances(basis, difference)[0]) ** 2
            for basis in (baseline, np.vstack([baseline, self.gain_basis]))
        )
        scale = max(without_gain, self.typical_distance**2 / 4)
        return without_gain - with_gain > _MIN_GAIN_FRACTION * scale

    def fit_alternative_hypothesis(self, difference: Floats) -> tuple[str, float]:
        """Explain a (1, channels) `difference` by the sample: one shifted band, or a gain.

        Returns
        -------
        description : str
        distance : float
            The residual distance of the better of the two.
        """
        u, covariance = fault_basis.get_normalized_axis(len(self.mean)), self.covariance
        bands = [
            np.exp(-0.5 * ((u - center) / (2 * width)) ** 2)
            for width in _BAND_WIDTHS
            for center in np.arange(-1, 1, width)
        ]
        shifts = covariance.whiten_rows(np.array(bands) * self.basis[SHIFT])
        whitened = covariance.whiten_rows(difference)[0]
        explained = (shifts @ whitened) ** 2 / np.maximum(np.vecdot(shifts, shifts), 1e-300)
        band_distance = float(np.sqrt(max(whitened @ whitened - explained.max(), 0)))
        gain_distance = covariance.compute_residual_distances(self.gain_basis, difference).item()
        if band_distance < gain_distance:
            return "the shift of a single band, as with sample temperature", band_distance
        return "a change of gain, path length or scatter", gain_distance


# A persistent fault is refitted repeatedly against the same model.
@lru_cache(maxsize=1)
def get_fault_estimator(model: Model) -> FaultEstimator | None:
    """Return the estimator for the model's corrected scans; None without enough samples."""
    calibration = fit_calibration_covariance(model)
    return FaultEstimator(calibration) if calibration else None


def select_terms(coefficients: Floats, covariance: Floats) -> tuple[Floats, float]:
    """Select the subset of terms that maximises χ² minus `TERM_PENALTY` for each term.

    Parameters
    ----------
    coefficients : (terms,)
    covariance : (terms, terms)
        Of the coefficients of one in-control sample.

    Returns
    -------
    projection : (terms, terms)
        Maps the coefficients of all terms to those of the subset; zero if the subset is empty.
    z_score : float
        The root of the subset's χ², with a penalty for each term after the first.
    """
    sd = np.sqrt(np.diag(covariance))
    scale = np.outer(sd, sd)
    precision = np.linalg.inv(covariance / scale) / scale
    best_score, best_projection = 0.0, np.zeros_like(precision)
    for count in range(1, len(sd) + 1):
        for terms in map(list, combinations(range(len(sd)), count)):
            projection = np.zeros_like(precision)
            projection[terms] = np.linalg.solve(precision[np.ix_(terms, terms)], precision[terms])
            score = coefficients @ precision @ projection @ coefficients - TERM_PENALTY * count
            if score > best_score:
                best_score, best_projection = score, projection
    return best_projection, float(np.sqrt(best_score + TERM_PENALTY)) if best_score else 0.0
