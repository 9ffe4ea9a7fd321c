"""A calibration for the secondary, fitted on the primary's calibration set and the standards."""

import numpy as np
from numpy.polynomial.legendre import legvander
from scipy.fft import idct
from scipy.linalg import cho_factor, cho_solve
from scipy.special import softmax

from calibd.arrays import Bools, Floats, Ints
from calibd.calibration.domain_transfer import estimate_scale_mismatch
from calibd.model.regression import Regression, Term
from calibd.model.steps import LowRank, Msc, Snv, Step, apply_steps
from calibd.numerics.pca import RANK_TOLERANCE, project_out
from calibd.numerics.scale import compute_rms, estimate_robust_sd
from calibd.transfer import priors, response
from calibd.transfer.algebra import center_columns
from calibd.transfer.axes import build_coarsening, find_overlap, restrict_steps
from calibd.transfer.data import TransferData
from calibd.transfer.priors import Prior, PriorMixture, compute_dct

# The constants were tuned on the accuracy benchmark; halving or doubling one matters little.
DEFAULT_STRENGTH = 0.5
# The weight of the lab values in the offset. The primary's scans, which set the rest, have no lab
# error, and share the model's sample-specific error with the secondary's scans.
LAB_OFFSET_WEIGHT = 0.3
# The maximum-likelihood ridge suits the primary. The secondary also differs in directions that
# the standards do not span.
_RIDGE_INFLATION = 2.0
# A difference holds both instruments' noise, and the calibration set already has the primary's.
_NOISE_FRACTION = 0.5
# The Gaussian width, in cosines, that smooths the logarithm of the noise power.
_NOISE_SMOOTHING = 4.0
# Degrees 4 to 6 did equally well, and much better than degree 0, which is ordinary SNV.
_BASELINE_DEGREE = 5
# A detrended spectrum below this fraction of the original is rounding error.
_DETREND_TOLERANCE = 1e-9

# Two points lie on a line regardless of their errors.
_MIN_STANDARDS_FOR_SLOPE = 3
# The slope's prior is Student's t with 2 degrees of freedom and this scale: within one make the
# slope is close to 1, and across makers it can be a third off. A wider prior loses accuracy with
# five standards.
_SLOPE_PRIOR_SCALE = 0.04
_SLOPE_GRID = np.linspace(0.4, 1.6, 2401)
_SLOPE_LOG_PRIOR = -1.5 * np.log1p(((_SLOPE_GRID - 1) / _SLOPE_PRIOR_SCALE) ** 2 / 2)


class Recalibration:
    """The `TransferSolver` of `Rebuild`, which documents the formula and the parameters.

    Attributes
    ----------
    data : TransferData
    overlap : Overlap
        The range on which the regression is fitted.
    chains : list of tuple of Step
        The candidate preprocessings.
    mixtures : list of PriorMixture
        The weighted priors of each target.
    values : (samples, targets)
        The lab values in use, with NaN for an outlier.
    """

    def __init__(
        self, data: TransferData, strength: float, response_map: bool, smooth: bool
    ) -> None:
        self.data, self._strength = data, strength
        self.overlap = overlap = find_overlap(data.primary_axis, data.secondary_axis, binned=True)
        coarsening = build_coarsening(overlap, data.secondary_axis)
        spectra = apply_steps(coarsening, data.spectra[:, overlap.channels])
        primary = apply_steps(coarsening, data.primary[:, overlap.channels])
        secondary = apply_steps(overlap.steps, data.secondary)
        if (scale := estimate_scale_mismatch(primary, secondary)) != 1:
            spectra, primary = scale * spectra, scale * primary
        self.chains = self._list_chains(np.vstack([spectra, primary, secondary]), smooth)
        self.values, self.mixtures = self._select_priors(spectra, smooth)
        self._secondary, self._is_new = secondary, _find_new_standards(data)
        self._response = None
        # The response map's terms of the calibration spectra and the standards; first, x itself.
        self._terms = [np.vstack([spectra, primary])]
        if response_map and len(overlap.axis) >= response.MIN_DERIVATIVE_CHANNELS:
            cosine_count = self._count_cosines()
            self._response = response.ResponseMap(overlap.axis, primary, secondary, cosine_count)
            self._terms = self._response.compute_terms(self._terms[0])

    def fit_regression(self, rows: Ints) -> Regression:
        """Fit the regression on the secondary's own axis, using only the standards in `rows`."""
        sample_count, target_count = self.values.shape
        mapped, secondary = self._terms[0], self._secondary[rows]
        if self._response:
            # One standard cannot separate a nonlinearity from a gain.
            curves = self._response.fit_curves(rows, linear=len(rows) == 1)
            mapped = response.apply_response(self._terms, curves)
        mapped = mapped[np.concatenate([np.arange(sample_count), sample_count + rows])]
        mapped += (secondary - mapped[sample_count:]).mean(axis=0)
        terms, intercept = [], np.zeros(target_count)
        for index in sorted({p.chain_index for mixture in self.mixtures for _, p in mixture}):
            steps = self.chains[index]
            cosines, observed = (compute_dct(apply_steps(steps, x)) for x in (mapped, secondary))
            weights = np.zeros((cosines.shape[1], target_count))
            for target, mixture in enumerate(self.mixtures):
                for weight, prior in mixture:
                    if prior.chain_index == index:
                        b, b0 = self._fit_target(prior, target, rows, cosines, observed)
                        weights[: len(b), target] += weight * b
                        intercept[target] += weight * b0
            terms.append(Term(steps, idct(weights, axis=0, norm="ortho")))
        return Regression(tuple(terms), intercept).prepend_steps(self.overlap.steps)

    def compute_rmsecv(self) -> Floats:
        """Return the (targets,) leave-one-out RMSE of the prior mixtures on the primary."""
        residuals = [np.sum([w * p.residuals for w, p in mix], axis=0) for mix in self.mixtures]
        return compute_rms(np.array(residuals), axis=1, skip_nan=True)

    def get_notes(self) -> tuple[str, ...]:
        """Report a reduced range, the weight of scatter correction and excluded lab values."""
        notes = []
        if len(self.overlap.axis) < len(self.data.primary_axis):
            notes.append(f"recalibrated on {self.overlap.axis.span}, which both instruments cover")
        if len(self.chains) > 1:
            weights = (sum(w for w, p in mixture if p.chain_index) for mixture in self.mixtures)
            percentages = ", ".join(f"{weight:.0%}" for weight in weights)
            notes.append(f"weight of the scatter-corrected models, by target: {percentages}")
        if count := np.isnan(self.values).sum() - np.isnan(self.data.values).sum():
            notes.append(f"excluded {count} of the calibration set's lab values as outliers")
        return tuple(notes)

    def _list_chains(self, spectra: Floats, smooth: bool) -> list[tuple[Step, ...]]:
        """List the candidate preprocessings that are defined for all of `spectra`."""
        if self.data.preprocessing_given or not smooth:
            mask = np.zeros(len(self.data.primary_axis), dtype=bool)
            mask[self.overlap.channels] = True
            return [restrict_steps(self.data.preprocessing, mask)]
        # The priors replace any smoothing or derivative, but not scatter correction.
        if spectra.shape[1] < response.MIN_DERIVATIVE_CHANNELS:
            return [()]
        detrend = _build_detrend(spectra.shape[1])
        has_bands = detrend(spectra).std(axis=1) > _DETREND_TOLERANCE * np.abs(spectra).max(axis=1)
        return [(), (detrend, Snv())] if has_bands.all() else [()]

    def _select_priors(self, spectra: Floats, smooth: bool) -> tuple[Floats, list[PriorMixture]]:
        """Return the lab values without outliers, and the priors selected on those values."""
        chains = [compute_dct(apply_steps(steps, spectra)) for steps in self.chains]
        values = self.data.values
        mixtures = priors.select_priors(chains, values, smooth=smooth)
        residuals = np.column_stack([mixture[0][1].studentized for mixture in mixtures])
        outliers = priors.find_outliers(residuals)
        if not outliers.any():
            return values, mixtures
        values = np.where(outliers, np.nan, values)
        return values, priors.select_priors(chains, values, smooth=smooth)

    def _count_cosines(self) -> int:
        """Return twice the priors' geometric mean cutoff: narrow lines need a finer map."""
        max_count = len(self.overlap.axis) / 2
        log_counts = [
            sum(weight * np.log(min(2 * prior.cutoff, max_count)) for weight, prior in mixture)
            for mixture in self.mixtures
        ]
        return max(response.DEFAULT_COSINE_COUNT, round(np.exp(np.mean(log_counts))))

    def _needs_slope(self, prior: Prior) -> bool:
        """Return whether a slope must follow the response map, as after scatter correction.

        Scatter correction divides by the height of the bands, which turns the map's error in that
        height into a slope. No penalty can remove a difference that is proportional to the target.
        """
        steps = self.chains[prior.chain_index]
        return self._response is not None and any(isinstance(step, Snv | Msc) for step in steps)

    def _fit_target(
        self, prior: Prior, target: int, rows: Ints, mapped: Floats, observed: Floats
    ) -> tuple[Floats, float]:
        """Solve b = (XᵀX + g·N·C + N·noise + λ/scales²)⁻¹ Xᵀy in the cosine basis.

        Parameters
        ----------
        prior : Prior
        target : int
        rows : (standards,)
        mapped : (samples + standards, cosines)
            The calibration spectra, then the primary's standards, both mapped to the secondary.
        observed : (standards, cosines)
            The secondary's scans of the standards.

        Returns
        -------
        weights : (len(prior.scales),)
        intercept : float
        """
        labelled, cosines = np.isfinite(self.values[:, target]), slice(len(prior.scales))
        spectra, expected = np.split(mapped[:, cosines], [len(labelled)])
        x, y = spectra[labelled] * prior.scales, self.values[labelled, target]
        observed, expected = observed[:, cosines] * prior.scales, expected * prior.scales
        if self._needs_slope(prior) and len(rows) >= _MIN_STANDARDS_FOR_SLOPE:
            _, penalty = _compute_penalties(prior, observed - expected, len(y))
            b, _ = _fit_ridge(x, y, x[:0], penalty)
            slope = estimate_slope(expected @ b, observed @ b)
            x, expected = slope * x, slope * expected
        differences = observed - expected
        x += differences.mean(axis=0)
        deviations, penalty = _compute_penalties(prior, differences, len(y))
        nuisance = np.sqrt(self._strength) * deviations
        b, b0 = _fit_ridge(x, y, nuisance, penalty)

        lab = self.data.standard_values[rows, target]
        sd = np.hypot(estimate_robust_sd(prior.residuals, center=0), (differences @ b).std())
        inliers = np.abs(lab - observed @ b - b0) < priors.OUTLIER_THRESHOLD * sd
        if (added := inliers & self._is_new[rows]).any():
            x, y = np.vstack([x, observed[added]]), np.concatenate([y, lab[added]])
            b, b0 = _fit_ridge(x, y, nuisance, penalty)
        b0 += LAB_OFFSET_WEIGHT * np.sum((lab - observed @ b - b0)[inliers]) / len(lab)
        return b * prior.scales, b0


def estimate_slope(expected: Floats, observed: Floats) -> float:
    """Return the posterior mean of a in observed = a · expected + offset + noise.

    With the offset and the noise variance integrated out, the likelihood is RSS(a)^(−(n − 1)/2).

    Parameters
    ----------
    expected, observed : (standards,)
        The predictions from the two instruments.
    """
    x, y = expected - expected.mean(), observed - observed.mean()
    rss = np.sum((y - _SLOPE_GRID[:, None] * x) ** 2, axis=1)
    log_likelihood = -(len(x) - 1) / 2 * np.log(np.maximum(rss, np.finfo(float).tiny))
    return float(softmax(log_likelihood + _SLOPE_LOG_PRIOR) @ _SLOPE_GRID)


def _build_detrend(channel_count: int) -> LowRank:
    """Build the removal of a polynomial baseline, so that SNV divides by the band height alone."""
    basis, _ = np.linalg.qr(legvander(np.linspace(-1, 1, channel_count), _BASELINE_DEGREE))
    return LowRank(basis, -basis.T, np.zeros(channel_count), identity=True)


def _find_new_standards(data: TransferData) -> Bools:
    """Flag the standards outside the calibration set, so that no lab value counts twice."""
    squared_norms = np.sum(data.spectra**2, axis=1)
    nearest = (squared_norms - 2 * data.primary @ data.spectra.T).argmin(axis=1)
    return (data.values[nearest] != data.standard_values).all(axis=1)


def _compute_penalties(prior: Prior, differences: Floats, count: int) -> tuple[Floats, Floats]:
    """Compute the penalties from (standards, cosines) `differences`, for N = `count` samples.

    Returns
    -------
    deviations : (standards, cosines)
        Their Gram matrix is N·C.
    penalty : (cosines,)
        The ridge, plus the smoothed power of `deviations` outside the signal subspace.
    """
    deviations = center_columns(differences) * np.sqrt(count / max(len(differences) - 1, 1))
    noise = np.sum(project_out(deviations, prior.signal_basis) ** 2, axis=0)
    if noise.any():
        log_noise = np.log(np.maximum(noise, RANK_TOLERANCE * noise.max()))
        noise = np.exp(response.smooth_power(log_noise, _NOISE_SMOOTHING))
    return deviations, _RIDGE_INFLATION * prior.ridge + _NOISE_FRACTION * noise


def _fit_ridge(x: Floats, y: Floats, nuisance: Floats, penalty: Floats) -> tuple[Floats, float]:
    """Return the b and b₀ that minimise |y − x b − b₀|² + |nuisance b|² + Σ penalty b²."""
    scale = 1 / np.sqrt(penalty)
    design = np.vstack([center_columns(x), nuisance]) * scale
    rhs = np.concatenate([y - y.mean(), np.zeros(len(nuisance))])
    if len(design) < design.shape[1]:
        b = scale * (design.T @ _solve_shifted(design @ design.T, rhs))
    else:
        b = scale * _solve_shifted(design.T @ design, design.T @ rhs)
    return b, float(y.mean() - x.mean(axis=0) @ b)


def _solve_shifted(gram: Floats, rhs: Floats) -> Floats:
    """Solve (gram + I) x = rhs, overwriting `gram`. The shift grows if 1 is lost to rounding."""
    gram[np.diag_indices_from(gram)] += max(1.0, RANK_TOLERANCE * np.trace(gram))
    factor = cho_factor(gram.T, lower=True, overwrite_a=True, check_finite=False)
    return cho_solve(factor, rhs, check_finite=False)
