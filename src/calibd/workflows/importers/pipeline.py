"""Import of a fitted scikit-learn estimator or pipeline, with chemotools steps.

A linear step is identified by its impulse response instead of being reimplemented, which holds for
any of its options and any version of its library. Only listed classes are probed, since no finite
set of probes proves that an unknown class is linear.
"""

import logging
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import replace
from functools import partial
from itertools import takewhile
from os import PathLike
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.utils.validation import check_is_fitted

from calibd.arrays import Floats, Ints
from calibd.calibration.preprocessing import build_linear_step
from calibd.errors import InputError
from calibd.model.file import estimate_rounding_error
from calibd.model.inputs import extract_channels, to_axis, to_matrix
from calibd.model.model import Model
from calibd.model.regression import Regression
from calibd.model.steps import (
    Banded,
    LowRank,
    Msc,
    Normalise,
    Snv,
    Step,
    apply_steps,
    build_selection_step,
)
from calibd.spectra.axis import Axis
from calibd.spectra.table import Spectra
from calibd.spectra.units import parse_signal_unit
from calibd.workflows.importers.base import attach_calibration, build_imported_model
from calibd.workflows.inputs import SpectraLike, load_spectra, resolve_target_names

_log = logging.getLogger(__name__)

# Far above rounding error, even in an ill-conditioned chain, and far below any real difference.
_PREDICTION_RTOL = 1e-7
# Large, so that an offset costs the matrix no precision; a power of two, so that division is exact.
_IMPULSE = 2.0**20
_IMPULSE_BATCH_SIZE = 512

_SCALERS = ("StandardScaler", "RobustScaler", "MinMaxScaler", "MaxAbsScaler")
_LINEAR_TRANSFORMERS = {
    "sklearn": {
        *_SCALERS,
        *("PCA", "IncrementalPCA", "TruncatedSVD", "FastICA", "FactorAnalysis"),
        *("PLSRegression", "PLSCanonical", "PLSSVD", "CCA"),
    },
    "chemotools": {
        *("SavitzkyGolay", "NorrisWilliams", "SavitzkyGolayFilter", "MeanFilter"),
        *("ModifiedSincFilter", "WhittakerSmooth", "ParetoScaler", "SubtractReference"),
        *("LinearCorrection", "PolynomialCorrection", "ConstantBaselineCorrection"),
        *("CubicSplineCorrection", "DirectOrthogonalization", "OrthogonalPLS"),
        *("ExternalParameterOrthogonalization", "OrthogonalSignalCorrection", "PLSRegression"),
        *("DirectStandardization", "PiecewiseDirectStandardization", "SpectralSpaceTransform"),
    },
}
_LINEAR_REGRESSORS = {"PLSRegression", "PLSCanonical", "CCA", "LinearSVR", "PLS"}
# Generalised linear models, whose link function is nonlinear.
_GLM_REGRESSORS = {"PoissonRegressor", "GammaRegressor", "TweedieRegressor"}
_SKLEARN_NORMS: dict[Any, Any] = {"l1": "l1", "l2": "l2", "max": "max_abs"}
_CHEMOTOOLS_NORMS: dict[Any, Any] = {1: "l1", 2: "l2", np.inf: "max_abs"}


def from_sklearn(
    pipeline: Any,
    axis: Axis | ArrayLike,
    *,
    axis_unit: str = "",
    unit: str = "",
    targets: str | Sequence[str] | None = None,
    spectra: SpectraLike | None = None,
    values: ArrayLike | None = None,
    rename: Mapping[str, str] | None = None,
) -> Model:
    """Convert a fitted scikit-learn estimator to a model with the same predictions.

    Parameters
    ----------
    pipeline : estimator
        A fitted linear regressor or PLS, a Pipeline that ends in one, or a search over either.
        docs/calibration.md lists the supported steps.
    axis : Axis or (channels,) array-like
        The positions of the pipeline's input channels.
    axis_unit, unit : str, optional
        The units of the positions, such as "nm", and of the signal, such as "absorbance".
    targets : str or sequence of str, optional
        The names of the outputs; by default "y", or "y1", "y2" and so on.
    spectra : Spectra, path, DataFrame or (samples, channels) array-like, optional
        The calibration set. Without it, the model has no limits, interval or drift detection.
    values : (samples,) or (samples, targets) array-like, optional
        Its lab values, which the interval needs; by default the columns named after the targets.
    rename : mapping of str to str, optional
        From a name in `targets` to the name that results give it.

    Returns
    -------
    Model
        It has been checked against the pipeline's predictions. Its notes are logged as warnings.

    Raises
    ------
    InputError
        If a step is unsupported or not fitted, the shapes disagree, or the predictions differ.
    """
    axis = to_axis(axis, axis_unit)
    chain = list(_flatten_pipeline(pipeline, type(pipeline).__name__))
    # The probes have no feature names and are not spectra; the estimators may warn of either.
    with warnings.catch_warnings(action="ignore"):
        steps, weights, intercept = _convert_chain(chain, axis)
        window, steps = _split_leading_crop(steps, len(axis))
        columns = _resolve_columns(targets, len(intercept))
        regression = Regression.from_steps(steps, weights, intercept)
        preprocessing = list(takewhile(_preserves_channels, steps))
        names, method = resolve_target_names(columns, rename), type(chain[-1][1]).__name__
        model = build_imported_model(
            regression, preprocessing, names, axis, parse_signal_unit(unit), method, window
        )
        if spectra is not None:
            table = _load_calibration(spectra, values, axis, columns)
            template = make_pipeline(*(step for _, step in chain))
            validator = partial(_cross_val_predict, template, model)
            model = attach_calibration(model, table, columns, validator)
        elif values is not None:
            raise InputError("values were given without their spectra; pass spectra= too")
        model = _verify_predictions(pipeline, model)
    for note in model.provenance.notes:
        _log.warning("%s", note)
    return model


def _flatten_pipeline(estimator: Any, name: str) -> Iterator[tuple[str, Any]]:
    """Yield the named steps inside nested pipelines and fitted searches."""
    if isinstance(estimator, Pipeline):
        for step_name, step in estimator.steps:
            yield from _flatten_pipeline(step, step_name)
    elif hasattr(estimator, "best_estimator_"):
        yield from _flatten_pipeline(estimator.best_estimator_, name)
    elif estimator is not None and not isinstance(estimator, str):
        yield name, estimator


def _convert_chain(chain: list[tuple[str, Any]], axis: Axis) -> tuple[list[Step], Floats, Floats]:
    """Return the transformers as steps, and the final regressor's weights and intercept."""
    if not chain:
        raise InputError("the pipeline has no steps; pass a fitted regressor")
    label, regressor = _format_step(*chain[-1]), chain[-1][1]
    try:
        check_is_fitted(regressor)
    except NotFittedError, TypeError:
        raise InputError(f"{label} is not a fitted estimator; fit it first") from None
    channel_count = len(axis)
    if (expected := getattr(chain[0][1], "n_features_in_", channel_count)) != channel_count:
        raise InputError(f"the axis has {axis}, but the pipeline was fitted on {expected}")

    steps: list[Step] = []
    for name, transformer in chain[:-1]:
        converted = _convert_transformer(transformer, channel_count)
        if converted is None:
            raise InputError(
                f"{_format_step(name, transformer)} is not supported; docs/calibration.md lists "
                "the steps that are. Fit the pipeline without it, or use `calibd fit`"
            )
        steps += converted
        channel_count = apply_steps(converted, np.arange(1.0, channel_count + 1)[None]).shape[1]
    if not _is_linear_regressor(regressor):
        raise InputError(
            f"{label} is not supported: the last step must be a linear regressor, such as "
            "PLSRegression, LinearRegression or Ridge"
        )
    return steps, *_measure_impulse_response(regressor.predict, channel_count)


def _format_step(name: str, step: Any) -> str:
    class_name = type(step).__name__
    return name if name == class_name else f"the step {name!r} ({class_name})"


def _identify_class(estimator: Any) -> tuple[str, str]:
    """Return the library and class name. A user's subclass, which may do anything, matches none."""
    return type(estimator).__module__.partition(".")[0], type(estimator).__name__


def _convert_transformer(step: Any, channel_count: int) -> tuple[Step, ...] | None:
    """Return the steps that equal a fitted transformer, or None if it is unsupported."""
    library, name = _identify_class(step)
    if hasattr(step, "get_support") and library in _LINEAR_TRANSFORMERS:
        return (build_selection_step(channel_count, step.get_support(indices=True)),)
    if name in _LINEAR_TRANSFORMERS.get(library, ()) and not getattr(step, "clip", False):
        return (build_linear_step(*_measure_impulse_response(step.transform, channel_count)),)
    match library, name:
        case "sklearn", "FunctionTransformer" if step.func is None:
            return ()
        case "sklearn", "Normalizer":
            return (Normalise(_SKLEARN_NORMS[step.norm]),)
        case "chemotools", "NormScaler" if step.l_norm in _CHEMOTOOLS_NORMS:
            return (Normalise(_CHEMOTOOLS_NORMS[step.l_norm]),)
        case "chemotools", "MinMaxScaler":
            return (Normalise("range" if step.use_min else "max"),)
        case "chemotools", "PointScaler":
            return (Normalise("weights", np.eye(1, channel_count, step.point_index_)[0]),)
        case "chemotools", "StandardNormalVariate":
            return (Snv(),)
        case "chemotools", "MultiplicativeScatterCorrection":
            if np.ptp(step.weights_) == 0:
                return (Msc(np.asarray(step.reference_, np.float64)),)
            design = np.column_stack([step.reference_, np.ones(channel_count)])
            return _build_emsc(design, step.weights_, reference_index=0)
        case "chemotools", "ExtendedMultiplicativeScatterCorrection":
            return _build_emsc(step.A_, step.weights_.ravel(), reference_index=step.order + 1)
    return None


def _build_emsc(design: Floats, weights: Floats, reference_index: int) -> tuple[Step, ...]:
    """Build a scatter correction from its (channels, terms) `design` and (channels,) `weights`.

    It fits the terms by weighted least squares, subtracts all but the reference spectrum's, and
    divides by the reference's coefficient.
    """
    projection = np.linalg.pinv(design * weights[:, None]) * weights
    others = np.arange(design.shape[1]) != reference_index
    removal = LowRank(projection[others].T, -design.T[others], np.zeros(len(design)), identity=True)
    return removal, Normalise("weights", projection[reference_index])


def _is_linear_regressor(estimator: Any) -> bool:
    """Return whether a fitted estimator's prediction is an affine function of its input."""
    library, name = _identify_class(estimator)
    match name:
        case "MultiOutputRegressor":
            return all(map(_is_linear_regressor, estimator.estimators_))
        case "TransformedTargetRegressor":
            library, name = _identify_class(estimator.transformer_)
            is_scaled = library == "sklearn" and name in _SCALERS
            return is_scaled and _is_linear_regressor(estimator.regressor_)
        case "RANSACRegressor":
            return _is_linear_regressor(estimator.estimator_)
        case "SVR" | "NuSVR" | "KernelRidge":
            return bool(estimator.kernel == "linear")
    if type(estimator).__module__.startswith("sklearn.linear_model"):
        return name not in _GLM_REGRESSORS and not hasattr(estimator, "classes_")
    return library in (*_LINEAR_TRANSFORMERS, "calibd", "ikpls") and name in _LINEAR_REGRESSORS


def _evaluate_rows(function: Callable[[Floats], Any], rows: Floats) -> Floats:
    """Return the output of a `predict` or `transform` method as a (rows, outputs) array."""
    return np.asarray(function(rows), np.float64).reshape(len(rows), -1)


def _measure_impulse_response(
    function: Callable[[Floats], Any], size: int
) -> tuple[Floats, Floats]:
    """Return the (size, outputs) matrix and the (outputs,) offset of an affine `function`."""
    offset = _evaluate_rows(function, np.zeros((1, size)))[0]
    responses = [
        _evaluate_rows(function, _IMPULSE * np.eye(min(_IMPULSE_BATCH_SIZE, size - i), size, i))
        for i in range(0, size, _IMPULSE_BATCH_SIZE)
    ]
    return (np.vstack(responses) - offset) / _IMPULSE, offset


def _split_leading_crop(steps: list[Step], size: int) -> tuple[tuple[int, int], list[Step]]:
    """Turn a first step that only crops into the window, so that the limits ignore the rest."""
    if steps and isinstance(first := steps[0], Banded) and first.taps.shape[1] == 1:
        indices = first.taps[:, 0]
        is_selection = (first.weights == 1).all() and not first.offset.any()
        if is_selection and len(indices) > 1 and (np.diff(indices) == 1).all():
            return (int(indices[0]), int(indices[-1]) + 1), steps[1:]
    return (0, size), steps


def _preserves_channels(step: Step) -> bool:
    """Return False for a projection such as PCA, where preprocessing ends and regression begins."""
    return not isinstance(step, LowRank) or len(step.left) == len(step.offset)


def _resolve_columns(targets: str | Sequence[str] | None, count: int) -> tuple[str, ...]:
    if targets is None:
        return ("y",) if count == 1 else tuple(f"y{i + 1}" for i in range(count))
    columns = (targets,) if isinstance(targets, str) else tuple(targets)
    if len(columns) != count:
        raise InputError(f"{len(columns)} targets are named, but the pipeline predicts {count}")
    return columns


def _load_calibration(
    spectra: SpectraLike, values: ArrayLike | None, axis: Axis, columns: Sequence[str]
) -> Spectra:
    """Return `spectra` as a table, whose `columns` are `values` if those are given."""
    if isinstance(spectra, Spectra | str | PathLike) or extract_channels(spectra)[1]:
        spectra = load_spectra(spectra)
    else:
        rows = to_matrix(spectra)
        spectra = Spectra(tuple(str(row + 1) for row in range(len(rows))), axis, rows)
    if values is None:
        return spectra
    try:
        values = np.asarray(values, np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"the lab values must be numbers: {error}") from None
    values = values[:, None] if values.ndim == 1 else values
    if values.shape != (expected := (len(spectra), len(columns))):
        raise InputError(f"the lab values have shape {values.shape}, but must be {expected}")
    cells = (tuple(map(repr, column)) for column in values.T.tolist())
    return replace(spectra, columns=dict(zip(columns, cells, strict=True)))


def _pad_to_axis(spectra: Floats, model: Model) -> Floats:
    """Zero-pad spectra from the model's window to the axis that the pipeline takes and crops."""
    start, stop = model.window
    return np.pad(spectra, ((0, 0), (start, len(model.axis) - stop)))


def _cross_val_predict(
    pipeline: Pipeline, model: Model, spectra: Floats, values: Floats, folds: Ints
) -> Floats:
    """Return (samples, targets) held-out predictions, with the settings that any search chose."""
    X, y = _pad_to_axis(spectra, model), values[:, 0] if values.shape[1] == 1 else values
    is_labelled, predicted = np.isfinite(values).all(axis=1), np.empty_like(values)
    for fold in np.unique(folds):
        train, test = is_labelled & (folds != fold), folds == fold
        try:
            fitted = clone(pipeline).fit(X[train], y[train])
            predicted[test] = _evaluate_rows(fitted.predict, X[test])
        except (ValueError, TypeError) as error:
            raise InputError(
                f"the pipeline cannot be cross-validated on this calibration set ({error}); "
                "give the whole set, or leave out the lab values to do without intervals"
            ) from None
    return predicted


def _verify_predictions(pipeline: Any, model: Model) -> Model:
    """Check that `model` matches the pipeline within the pipeline's own numerical noise.

    A baseline correction can leave only rounding error in a channel, which a scaler then amplifies.
    The predictions of such a pipeline change with the last bits of a scan, which gets a note.
    """

    def predict(spectra: Floats) -> Floats:
        return _evaluate_rows(pipeline.predict, _pad_to_axis(spectra, model))

    probes = model.select_test_spectra()
    actual, expected = model.predictor(probes), predict(probes)
    noise = estimate_rounding_error(predict, probes)
    differences = np.abs(actual - expected)
    tolerance = _PREDICTION_RTOL * np.abs(expected).max(axis=0)
    if not (differences <= tolerance + noise).all():
        worst = differences.argmax()
        raise InputError(
            f"the imported model predicts {actual.flat[worst]:g} where the pipeline predicts "
            f"{expected.flat[worst]:g}, so one of its steps has an option that is not supported"
        )
    if (noise <= tolerance).all():
        return model
    note = (
        f"the pipeline's predictions have numerical noise of up to {noise.max():.2g}, as it scales "
        "up a channel that holds only rounding error; the imported model's do not"
    )
    provenance = replace(model.provenance, notes=(*model.provenance.notes, note))
    return replace(model, provenance=provenance)
