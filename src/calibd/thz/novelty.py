"""Novelty detection: the radius around each training spectrum within which its class is accepted.

A spectrum's neighbour distance is the distance to the nearest other sample of its class, and the
spacing of a class is the RMS of its neighbour distances.
"""

from copy import replace

import numpy as np

from calibd.arrays import Floats, Ints
from calibd.model.classifiers import Neighbourhood
from calibd.model.kernels import Stage, compute_squared_distances
from calibd.model.steps import apply_steps
from calibd.numerics.scale import compute_rms
from calibd.numerics.splits import Split
from calibd.thz.stages import fit_standardization, fit_whitening

# The radius in class spacings or, where the class is sparse, in the spectrum's neighbour distances.
# Both were tuned on the public polymer pulses: larger values accept untrained plastics, and smaller
# ones reject thin films from another day.
_RADIUS_SPACINGS, _RADIUS_NEIGHBOUR_DISTANCES = 4.0, 2.4
# The whitened space detects a small new band where the training spectra did not vary. It also
# magnifies ordinary variation, so its radii are doubled.
_SHRINKAGE, _WHITENED_RADIUS_FACTOR = 1e-2, 2.0
# The radius is at least this multiple of the distance of held-out spectra, such as another day's.
_DRIFT_SAFETY_FACTOR = 3.0
# Replicates are closer together than new samples will be, so the radius is at least these fractions
# of the class's standard deviation and of the distance to the nearest other centroid.
_MIN_SD_FRACTION, _MIN_CENTROID_FRACTION = 0.5, 0.1


def fit_neighbourhoods(
    spectra: Floats, labels: Ints, sample_indices: Ints, splits: list[Split]
) -> tuple[Neighbourhood, ...]:
    """Fit the acceptance radii in the standardised space and in the whitened space.

    Parameters
    ----------
    spectra : (samples, channels)
    labels : (samples,)
        Class indices.
    sample_indices : (samples,)
        Equal for replicate scans, which do not count as each other's neighbours.
    splits : list of (training rows, test rows)
        For estimating the drift between groups.
    """
    neighbourhoods = []
    for whiten, factor in (False, 1.0), (True, _WHITENED_RADIUS_FACTOR):
        ratios = np.full(labels.size, np.nan)
        for train, test in splits:
            fold, _ = _fit_spacings(spectra[train], labels[train], sample_indices[train], whiten)
            ratios[test] = fold.compute_ratios(spectra[test], labels[test])
        drift = _estimate_drift(ratios, labels)
        space, distances = _fit_spacings(spectra, labels, sample_indices, whiten)
        spacing_count = max(factor * _RADIUS_SPACINGS, _DRIFT_SAFETY_FACTOR * drift)
        local_radii = factor * _RADIUS_NEIGHBOUR_DISTANCES * distances
        bounds = spacing_count * space.radii, local_radii, _compute_min_radii(space.points, labels)
        neighbourhoods.append(replace(space, radii=np.max(bounds, axis=0)))
    return tuple(neighbourhoods)


def _fit_spacings(
    spectra: Floats, labels: Ints, sample_indices: Ints, whiten: bool
) -> tuple[Neighbourhood, Floats]:
    """Return a neighbourhood whose radii are the class spacings, and the neighbour distances."""
    chain: tuple[Stage, ...] = (fit_standardization(spectra),)
    if whiten:
        chain += (fit_whitening(apply_steps(chain, spectra), labels, _SHRINKAGE),)
    points = apply_steps(chain, spectra)
    distances, spacings = np.zeros((2, labels.size))
    for label in np.unique(labels):
        rows = labels == label
        is_other_sample = sample_indices[rows] != sample_indices[rows, None]
        if is_other_sample.any():
            squares = compute_squared_distances(points[rows], points[rows])
            distances[rows] = np.sqrt(squares.min(axis=1, where=is_other_sample, initial=np.inf))
            spacings[rows] = compute_rms(distances[rows])
    # A class with a single sample gets the median spacing of the others.
    is_known = spacings > 0
    spacings[~is_known] = np.median(spacings[is_known]) if is_known.any() else np.finfo(float).eps
    return Neighbourhood(chain, points, labels, spacings), distances


def _estimate_drift(ratios: Floats, labels: Ints) -> float:
    """Return the lowest class median of the (samples,) held-out distances, in spacings.

    Instrument drift affects every class, so any excess in one class is a change of its material.
    """
    # This excludes untested rows (NaN), and folds that had no spacing but the machine epsilon.
    valid = ratios < 1 / np.sqrt(np.finfo(float).eps)
    medians = [np.median(ratios[valid & (labels == label)]) for label in np.unique(labels[valid])]
    return float(min(medians, default=0))


def _compute_min_radii(points: Floats, labels: Ints) -> Floats:
    """Compute the (samples,) lower bounds from the classes' variances and centroids."""
    members = [points[labels == label] for label in np.unique(labels)]
    centroids = np.array([rows.mean(axis=0) for rows in members])
    distances = np.sqrt(compute_squared_distances(centroids, centroids))
    np.fill_diagonal(distances, np.inf)
    sds = np.sqrt([rows.var(axis=0).sum() for rows in members])
    return np.maximum(_MIN_SD_FRACTION * sds, _MIN_CENTROID_FRACTION * distances.min(1))[labels]
