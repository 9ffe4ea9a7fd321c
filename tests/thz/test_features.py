"""The fitted stages against their scikit-learn equivalents."""

import numpy as np
import pytest
from scipy.ndimage import uniform_filter1d
from sklearn.datasets import make_blobs
from sklearn.decomposition import PCA, KernelPCA
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from sklearn.utils.estimator_checks import parametrize_with_checks

from calibd.thz import RadialBasisKPCA, class_separation
from calibd.thz.classifier import SvmConfig
from calibd.thz.stages import make_moving_average

SPECTRA = np.random.default_rng(0).normal(1, 0.3, (60, 25)).cumsum(axis=1)
TRAIN, TEST = SPECTRA[:45], SPECTRA[45:]


@parametrize_with_checks([RadialBasisKPCA(2)])
def test_transformer_passes_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("kernel", [True, False])
def test_features_match_scikit_learn_pca_of_the_mapped_spectra(kernel):
    kpca = RadialBasisKPCA(5, window=1, kernel=kernel, sigma=9.0, gamma=0.02).fit(TRAIN)
    scaler = StandardScaler().fit(np.exp(-(TRAIN**2) / 162))
    train, test = (scaler.transform(np.exp(-(rows**2) / 162)) for rows in (TRAIN, TEST))
    reference = (KernelPCA(5, kernel="rbf", gamma=0.02) if kernel else PCA(5)).fit(train)
    np.testing.assert_allclose(abs(kpca.transform(TEST)), abs(reference.transform(test)), atol=1e-8)


def test_moving_average_does_not_cross_a_join():
    smooth = make_moving_average(25, 5)(SPECTRA)
    np.testing.assert_allclose(smooth[:, 2:-2], uniform_filter1d(SPECTRA, 5)[:, 2:-2])
    step = np.repeat([[1.0, 50.0]], [10, 15], axis=1)
    np.testing.assert_allclose(make_moving_average(25, 5, [10])(step), step)


@pytest.mark.parametrize("class_count", [2, 5])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("quadratic", {"kernel": "poly", "degree": 2, "gamma": 1, "coef0": 1}),
        ("coarse-gaussian", {"kernel": "rbf", "gamma": 1 / 16}),
    ],
)
def test_svm_decisions_match_libsvm(class_count, name, options):
    features, labels = make_blobs(80, 3, centers=class_count, center_box=(-2, 2), random_state=0)
    reference = SVC(C=1, decision_function_shape="ovo", **options).fit(features, labels)
    stage = SvmConfig("pca", name, penalty=1).fit_svm(features, labels)
    sign = -1 if class_count == 2 else 1
    expected = sign * reference.decision_function(features).reshape(80, -1)
    np.testing.assert_allclose(stage(features), expected, atol=0.02)


def test_class_separation_scales_features_to_plus_minus_one():
    separation = class_separation([[0], [10], [30], [40]], ["a", "a", "b", "b"])
    assert (separation.within, separation.between) == ({"a": 0.5, "b": 0.5}, {("a", "b"): 1.5})
