"""Building blocks of a calibration: PLS, preprocessing, control limits and prediction intervals."""
