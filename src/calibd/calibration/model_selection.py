"""Selection of the channel window and the preprocessing by cross-validated PLS."""

from functools import cache

import numpy as np

from calibd.arrays import Floats, Ints
from calibd.calibration.channels import HIGH_NOISE_RATIO, SEVERE_NOISE_RATIO, find_low_noise_window
from calibd.calibration.pls import CrossValidation, cross_validate
from calibd.calibration.preprocessing import PreprocessingConfig, SavitzkyGolay
from calibd.model.steps import apply_steps
from calibd.spectra.axis import Axis

# Preprocessing must lower the RMSECV by this fraction, and by this many standard errors of the
# paired difference: the best of several candidates gains a few percent by chance.
_MIN_RMSECV_REDUCTION = 0.1
_MIN_STANDARD_ERRORS = 2.0
# With fewer samples, some candidate passes both tests by chance.
_MIN_SAMPLES = 20
# No selection may raise any target's RMSECV by more than this factor.
_MAX_RMSECV_RATIO = 1.05
# Pairs of a noise ratio and the RMSECV ratio allowed for trimming such ends. One severely noisy
# channel dominates Q, so it is trimmed if that costs little; high noise only if that helps.
_TRIM_RULES = ((SEVERE_NOISE_RATIO, _MAX_RMSECV_RATIO), (HIGH_NOISE_RATIO, 0.95))
# A filter spans about a fiftieth of the axis, the width of a narrow NIR band.
_MIN_FILTER_WINDOW, _MAX_FILTER_WINDOW = 5, 51
_CHANNELS_PER_TAP = 50


def select_window(spectra: Floats, values: Floats, folds: Ints) -> tuple[int, int]:
    """Return the (start, stop) channels without noisy or clipped ends, unless a target needs them.

    The parameters are those of `cross_validate`.
    """

    @cache
    def compute_msecv(window: tuple[int, int]) -> Floats:
        validation = cross_validate(spectra[:, slice(*window)], values, folds)
        return np.nanmean(validation.get_residuals() ** 2, axis=0)

    best = 0, spectra.shape[1]
    for noise_ratio, ratio in _TRIM_RULES:
        window = find_low_noise_window(spectra, noise_ratio)
        if window != best and (compute_msecv(window) <= ratio**2 * compute_msecv(best)).all():
            best = window
    return best


def select_preprocessing(
    axis: Axis, spectra: Floats, values: Floats, folds: Ints
) -> tuple[PreprocessingConfig, CrossValidation]:
    """Select SNV or a derivative if it is significantly better than no preprocessing.

    Parameters
    ----------
    axis : Axis
        Of `spectra`.
    spectra, values, folds
        As in `cross_validate`.

    Returns
    -------
    config : PreprocessingConfig
    validation : CrossValidation
        Of PLS on the spectra after that preprocessing.
    """
    best = PreprocessingConfig(), cross_validate(spectra, values, folds)
    raw_squares = best[1].get_residuals() ** 2
    raw_msecv = np.nanmean(raw_squares, axis=0)
    if len(axis) < 4 * _MIN_FILTER_WINDOW or len(spectra) < _MIN_SAMPLES or not raw_msecv.all():
        return best
    best_ratio = (1 - _MIN_RMSECV_REDUCTION) ** 2
    window = min(max(len(axis) // _CHANNELS_PER_TAP | 1, _MIN_FILTER_WINDOW), _MAX_FILTER_WINDOW)
    slope, curvature = SavitzkyGolay(window, 2, 1), SavitzkyGolay(window + 4, 2, 2)
    for settings in ("", slope), ("", curvature), ("snv", None), ("snv", slope):
        config = PreprocessingConfig(*settings)
        preprocessed = apply_steps(config.build_steps(axis, spectra), spectra)
        validation = cross_validate(preprocessed, values, folds)
        squares = validation.get_residuals() ** 2
        ratios = np.nanmean(squares, axis=0) / raw_msecv
        gains = np.nansum((raw_squares - squares) / raw_msecv, axis=1)
        is_significant = gains.mean() > _MIN_STANDARD_ERRORS * gains.std() / np.sqrt(len(gains) - 1)
        if is_significant and ratios.max() <= _MAX_RMSECV_RATIO**2 and ratios.mean() < best_ratio:
            best, best_ratio = (config, validation), ratios.mean()
    return best
