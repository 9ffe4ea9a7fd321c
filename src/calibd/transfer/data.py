"""The input of a transfer method, and its construction from validated arrays."""

from functools import lru_cache

import numpy as np
from msgspec import Struct, structs
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_array, validate_data

from calibd.arrays import Floats, Ints
from calibd.calibration.pls import cross_validate, fit_pls
from calibd.errors import InputError
from calibd.model.regression import Regression
from calibd.model.steps import Step, apply_steps
from calibd.spectra.axis import Axis
from calibd.transfer.axes import build_alignment, convert_axis_unit

type AxisLike = Axis | ArrayLike | None

# Fewer lab values than this cannot be cross-validated.
MIN_CALIBRATION_SAMPLES = 5


class TransferData(Struct, frozen=True, eq=False, kw_only=True):
    """The primary's calibration and the scans of a secondary. No spectrum is preprocessed.

    Attributes
    ----------
    primary_axis, secondary_axis : Axis
        They share a unit, and may differ in length and direction.
    preprocessing : tuple of Step
        The primary model's preprocessing of spectra on `primary_axis`.
    regression : Regression
        The primary model on `primary_axis`, preprocessing included.
    components : tuple of int
        Its number of PLS components per target; empty for an imported model.
    spectra, values : (samples, primary channels), (samples, targets)
        The calibration set, with NaN for a missing lab value. An imported model may have no rows.
    primary, secondary : (standards, primary channels), (standards, secondary channels)
        The same standards on both instruments. There may be no rows.
    standard_values : (standards, targets)
        The standards' lab values, with NaN for a missing one.
    unlabelled : (scans, secondary channels)
        All secondary spectra, paired or not, for the methods that need no standards.
    preprocessing_given : bool
        Whether the user prescribed `preprocessing`. If not, a method that recalibrates may
        select its own.
    """

    primary_axis: Axis
    secondary_axis: Axis
    preprocessing: tuple[Step, ...]
    regression: Regression
    components: tuple[int, ...]
    spectra: Floats
    values: Floats
    primary: Floats
    secondary: Floats
    standard_values: Floats
    unlabelled: Floats
    preprocessing_given: bool = False

    def with_standards(self, rows: Ints) -> TransferData:
        """Return a copy with only these standards. The others also leave `unlabelled`."""
        removed = {scan.tobytes() for scan in np.delete(self.secondary, rows, axis=0)}
        removed -= {scan.tobytes() for scan in self.secondary[rows]}
        return structs.replace(
            self,
            primary=self.primary[rows],
            secondary=self.secondary[rows],
            standard_values=self.standard_values[rows],
            unlabelled=self.unlabelled[[scan.tobytes() not in removed for scan in self.unlabelled]],
        )

    def align_secondary(self) -> tuple[tuple[Step, ...], TransferData]:
        """Resample the secondary's spectra onto the primary's axis.

        Returns
        -------
        steps : tuple of Step
            The resampling. Prepend it to a regression that is fitted on `aligned`.
        aligned : TransferData
        """
        steps = build_alignment(self.secondary_axis, self.primary_axis)
        secondary, unlabelled = (apply_steps(steps, x) for x in (self.secondary, self.unlabelled))
        return steps, structs.replace(
            self, secondary_axis=self.primary_axis, secondary=secondary, unlabelled=unlabelled
        )


def count_lab_values(values: Floats) -> int:
    """Count the finite values in the sparsest column of (samples, targets) `values`."""
    return int(np.isfinite(values).sum(axis=0).min())


def build_transfer_data(
    X: ArrayLike,
    y: ArrayLike,
    secondary: Floats,
    primary: ArrayLike | None = None,
    standard_values: ArrayLike | None = None,
    secondary_axis: AxisLike = None,
    primary_axis: AxisLike = None,
) -> TransferData:
    """Validate the arguments of `ModelMethod.fit`, and cross-validate a PLS model on `X`, `y`."""
    spectra = check_array(X, dtype=np.float64, ensure_min_samples=MIN_CALIBRATION_SAMPLES)
    values = _validate_lab_values(y, len(spectra), "y")
    if count_lab_values(values) < MIN_CALIBRATION_SAMPLES:
        raise InputError(f"y needs {MIN_CALIBRATION_SAMPLES} or more lab values for each target")
    source, target = validate_axes(secondary, spectra, secondary_axis, primary_axis)
    standards = spectra[:0] if primary is None else validate_primary(primary, len(secondary))
    if standards.shape[1] != len(target):
        raise InputError(f"primary has {standards.shape[1]} channels, but X has {len(target)}")
    lab_values = np.full((len(standards), values.shape[1]), np.nan)
    if standard_values is not None:
        lab_values = _validate_lab_values(standard_values, len(standards), "standard_values")
    if lab_values.shape[1] != values.shape[1]:
        raise InputError(
            f"standard_values has {lab_values.shape[1]} targets, but y has {values.shape[1]}"
        )
    components = cross_validate(spectra, values).select_components()
    return TransferData(
        primary_axis=target,
        secondary_axis=source,
        preprocessing=(),
        regression=Regression.from_steps((), *fit_pls(spectra, values, components)),
        components=components,
        spectra=spectra,
        values=values,
        primary=standards,
        secondary=secondary[: len(standards)],
        standard_values=lab_values,
        unlabelled=secondary,
    )


def validate_secondary(estimator: BaseEstimator, X: ArrayLike, *, reset: bool) -> Floats:
    """Validate `X` as scikit-learn does, and record (`reset`) or compare its channel count."""
    # Fast path: `validate_data` takes longer than a fit on a few standards.
    if (
        type(X) is np.ndarray
        and (X.dtype, X.ndim) == (np.float64, 2)
        and min(X.shape) > 1
        and np.isfinite(X).all()
        and not hasattr(estimator, "feature_names_in_")
        and (reset or X.shape[1] == estimator.n_features_in_)
    ):
        estimator.n_features_in_ = X.shape[1]
        return X
    min_count = 2 if reset else 1
    return validate_data(estimator, X, dtype=np.float64, reset=reset, ensure_min_features=min_count)


def validate_primary(primary: ArrayLike, row_count: int | None) -> Floats:
    """Validate the primary's spectra. `row_count` is that of the paired secondary spectra."""
    spectra = np.asarray(primary, dtype=np.float64)
    if spectra.ndim != 2 or spectra.shape[1] < 2 or not spectra.size:
        raise InputError(f"primary must have shape (spectra, channels ≥ 2), not {spectra.shape}")
    if not np.isfinite(spectra).all():
        raise InputError("the primary's spectra contain NaN or inf; remove those standards")
    if row_count is not None and len(spectra) != row_count:
        raise InputError(
            f"{row_count} secondary spectra, but {len(spectra)} primary ones; "
            "give the same standards in the same order"
        )
    return spectra


def validate_axes(
    secondary: Floats, primary: Floats, secondary_axis: AxisLike, primary_axis: AxisLike
) -> tuple[Axis, Axis]:
    """Return the secondary's and the primary's axis, checked against the spectra's shapes.

    Both axes may be omitted if the spectra have the same number of channels.
    """
    counts = secondary.shape[1], primary.shape[1]
    if secondary_axis is None and primary_axis is None and counts[0] == counts[1]:
        return make_default_axis(counts[0]), make_default_axis(counts[1])
    if secondary_axis is None or primary_axis is None:
        raise InputError(
            f"the secondary has {counts[0]} channels and the primary {counts[1]}; "
            "pass both secondary_axis= and primary_axis="
        )
    axes = secondary_axis, primary_axis
    source, target = (axis if isinstance(axis, Axis) else Axis.from_values(axis) for axis in axes)
    if (len(source), len(target)) != counts:
        raise InputError(
            f"the axes have {len(source)} and {len(target)} channels, but the secondary's and the "
            f"primary's spectra have {counts[0]} and {counts[1]}"
        )
    return convert_axis_unit(source, target), target


@lru_cache
def make_default_axis(channel_count: int) -> Axis:
    """Make a uniform axis from 0 to 1, for spectra that are passed without one."""
    return Axis.from_values(np.linspace(0, 1, channel_count))


def _validate_lab_values(y: ArrayLike | None, row_count: int, name: str) -> Floats:
    if y is None:
        raise InputError("a calibration requires y to be passed, but the target y is None")
    values = check_array(
        y, dtype=np.float64, ensure_2d=False, ensure_all_finite="allow-nan", input_name=name
    )
    if len(values) != row_count:
        raise InputError(f"{name} has {len(values)} rows, but there are {row_count} spectra")
    return values.reshape(row_count, -1)
