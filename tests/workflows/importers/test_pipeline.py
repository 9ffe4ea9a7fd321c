import warnings

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn import linear_model, preprocessing
from sklearn.compose import TransformedTargetRegressor
from sklearn.cross_decomposition import PLSRegression
from sklearn.decomposition import PCA
from sklearn.feature_selection import SelectKBest, f_regression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVR

import calibd
from calibd import InputError
from calibd.model import file
from calibd.model.model import decode_model
from tests.support.transfer_fixture import compute_rmsep, get_transfer_fixture, join_notes

# Python warns of the backslashes in its docstrings.
with warnings.catch_warnings(action="ignore"):
    from chemotools import baseline, derivative, regression, scale, scatter, smooth
    from chemotools.feature_selection import RangeCut

FIXTURE = get_transfer_fixture()
STEPS = [
    "passthrough",
    preprocessing.StandardScaler(),
    preprocessing.RobustScaler(),
    preprocessing.MinMaxScaler(),
    preprocessing.Normalizer("max"),
    PCA(8, whiten=True),
    SelectKBest(f_regression, k=30),
    RangeCut(10, 100),
    scatter.StandardNormalVariate(),
    scatter.MultiplicativeScatterCorrection(method="median"),
    scatter.MultiplicativeScatterCorrection(weights=np.linspace(0.2, 1, 120)),
    scatter.ExtendedMultiplicativeScatterCorrection(),
    derivative.SavitzkyGolay(11, 2, 1),
    derivative.NorrisWilliams(),
    smooth.SavitzkyGolayFilter(7, 2),
    smooth.MeanFilter(5),
    smooth.ModifiedSincFilter(),
    smooth.WhittakerSmooth(lam=10),
    make_pipeline(baseline.LinearCorrection(), RangeCut(1, 118)),
    baseline.PolynomialCorrection(2),
    baseline.ConstantBaselineCorrection(0, 9),
    scale.NormScaler(1),
    scale.MinMaxScaler(),
    scale.PointScaler(50),
    scale.ParetoScaler(),
    make_pipeline(
        RangeCut(5, 110), baseline.PolynomialCorrection(2), scatter.StandardNormalVariate()
    ),
]
REGRESSORS = [
    linear_model.LinearRegression(),
    linear_model.RidgeCV(),
    linear_model.BayesianRidge(),
    SVR(kernel="linear"),
    regression.PLSRegression(4),
    TransformedTargetRegressor(PLSRegression(4), transformer=preprocessing.StandardScaler()),
    GridSearchCV(make_pipeline(PCA(), linear_model.Ridge(1e-6)), {"pca__n_components": [2, 6]}),
]


def fit_pipeline(*steps, target="moisture"):
    return make_pipeline(*steps).fit(
        FIXTURE.calibration.values, FIXTURE.calibration.get_numbers(target)
    )


def assert_same_predictions(pipeline):
    scans = FIXTURE.test.values[:20]
    model = decode_model(
        file.encode_model(calibd.from_sklearn(pipeline, axis=FIXTURE.test.axis.values))
    )
    assert_allclose(model.predict(scans)["y"], np.ravel(pipeline.predict(scans)), rtol=0, atol=1e-9)


@pytest.mark.parametrize("step", STEPS, ids=lambda step: type(step).__name__)
def test_preprocessing_before_scaled_pls_is_imported_exactly(step):
    assert_same_predictions(fit_pipeline(step, PLSRegression(5, scale=True)))


@pytest.mark.parametrize("regressor", REGRESSORS, ids=lambda step: type(step).__name__)
def test_linear_regressors_are_imported_exactly(regressor):
    assert_same_predictions(fit_pipeline(regressor))


def test_amplified_rounding_error_is_reported_and_not_reproduced():
    # The correction leaves about 1e-17 in the last channel, and PLS scales that to variance 1.
    pipeline = fit_pipeline(baseline.LinearCorrection(), PLSRegression(5, scale=True))
    model, scans = (calibd.from_sklearn(pipeline, FIXTURE.test.axis), FIXTURE.test.values)
    assert "only rounding error" in join_notes(model)
    corrected = pipeline[0].transform(scans)
    corrected[:, -1] = 0
    assert_allclose(model.predict(scans)["y"], pipeline[1].predict(corrected), rtol=0, atol=1e-9)


def test_multi_target_pipeline_fitted_on_data_frame_is_imported():
    samples = FIXTURE.calibration
    frame = pd.DataFrame(samples.values, columns=map(str, samples.axis.values))
    lab_values = np.column_stack([samples.get_numbers("oil"), samples.get_numbers("protein")])
    pipeline = make_pipeline(preprocessing.StandardScaler(), PLSRegression(5)).fit(
        frame, lab_values
    )
    model = calibd.from_sklearn(
        pipeline, samples.axis, targets=["oil", "protein"], spectra=frame, values=lab_values
    )
    assert_allclose(model.predict(frame).values, pipeline.predict(frame), rtol=0, atol=1e-9)


class SquaringScaler(preprocessing.StandardScaler):
    def transform(self, X):
        return super().transform(X) ** 2


@pytest.mark.parametrize(
    ("steps", "name"),
    [
        ((smooth.MedianFilter(), PLSRegression()), "MedianFilter"),
        ((baseline.NonNegative(), PLSRegression()), "NonNegative"),
        ((preprocessing.FunctionTransformer(np.sqrt), PLSRegression()), "FunctionTransformer"),
        ((preprocessing.MinMaxScaler(clip=True), PLSRegression()), "MinMaxScaler"),
        ((SquaringScaler(), PLSRegression()), "SquaringScaler"),
        ((SVR(),), "SVR"),
        ((TransformedTargetRegressor(func=np.log, inverse_func=np.exp),), "Transformed.*"),
        ((linear_model.PoissonRegressor(),), "PoissonRegressor"),
    ],
)
def test_unsupported_step_is_named_in_the_error(steps, name):
    with pytest.raises(InputError, match=rf"\({name}\) is not supported"):
        calibd.from_sklearn(fit_pipeline(*steps), FIXTURE.test.axis)


def test_invalid_arguments_raise_input_error():
    axis = FIXTURE.test.axis
    with pytest.raises(InputError, match="fit it first"):
        calibd.from_sklearn(PLSRegression(), axis)
    with pytest.raises(InputError, match=r"119 channels.*fitted on 120"):
        calibd.from_sklearn(fit_pipeline(PLSRegression()), axis.values[1:])
    with pytest.raises(InputError, match="a number for each channel"):
        calibd.from_sklearn(fit_pipeline(PLSRegression()), ["id", *axis.values[1:]])
    with pytest.raises(InputError, match="2 targets are named"):
        calibd.from_sklearn(fit_pipeline(PLSRegression()), axis, targets=["a", "b"])


@pytest.mark.parametrize("method", ["auto", "sst", "pds", "dtw", "sbc"])
def test_model_without_calibration_set_lists_disabled_features_and_transfers(method):
    model = calibd.from_sklearn(
        fit_pipeline(PLSRegression(6)), FIXTURE.test.axis, targets="moisture"
    )
    transferred = calibd.transfer_model(
        model, FIXTURE.get_standards(10), FIXTURE.calibration, method=method
    )
    assert "these are off: T² and Q" in join_notes(model)
    assert "these are off: T² and Q" in join_notes(transferred)
    baseline_rmsep = compute_rmsep(model, FIXTURE.test)
    assert compute_rmsep(transferred, FIXTURE.secondary_test) < 2 * baseline_rmsep
    valid, flat = transferred.predict([FIXTURE.secondary_test.values[0], np.ones(120)]).to_rows()
    assert [name for name, value in valid.items() if value is not None] == ["moisture"]
    assert flat["moisture"] is None


def test_operations_that_need_the_calibration_set_raise_input_error():
    model = calibd.from_sklearn(fit_pipeline(PLSRegression(6)), FIXTURE.test.axis)
    with pytest.raises(InputError, match="no calibration set"):
        calibd.transfer_model(model, FIXTURE.get_standards(5))
    with pytest.raises(InputError, match="calibration set"):
        calibd.transfer_model(
            model, FIXTURE.get_standards(5), FIXTURE.calibration, method="rebuild"
        )


@pytest.mark.parametrize(
    "steps",
    [
        (linear_model.LinearRegression(),),
        (
            RangeCut(5, 110),
            scatter.ExtendedMultiplicativeScatterCorrection(),
            PCA(6),
            linear_model.Ridge(1e-6),
        ),
    ],
)
def test_interval_estimates_test_error_despite_zero_training_error(steps):
    samples, test = FIXTURE.calibration, FIXTURE.test
    model = calibd.from_sklearn(
        fit_pipeline(*steps), samples.axis, targets="moisture", spectra=samples
    )
    assert model.interval.error[0] == pytest.approx(compute_rmsep(model, test), rel=0.35)
    assert model.predict(test.values[0, ::-1]).status == ["out_of_spec"]
    transferred = calibd.transfer_model(model, FIXTURE.get_standards(10))
    assert compute_rmsep(transferred, FIXTURE.secondary_test) < 1.5 * compute_rmsep(model, test)


def test_calibration_spectra_without_lab_values_give_limits():
    samples = FIXTURE.calibration
    model = calibd.from_sklearn(
        fit_pipeline(PLSRegression(6)), samples.axis, spectra=samples.values
    )
    assert "no lab values" in join_notes(model)
    assert model.predict(samples.values[0, ::-1]).status == ["out_of_spec"]
    transferred = calibd.transfer_model(model, FIXTURE.get_standards(10), samples)
    assert np.isfinite(transferred.predict(FIXTURE.secondary_test)["y"]).mean() > 0.97
