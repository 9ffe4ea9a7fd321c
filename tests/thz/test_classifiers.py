"""SpectralClassifier, SpectralLibrary and their cross-validation."""

import numpy as np
import pytest
from sklearn.model_selection import cross_val_score

from calibd.thz import SpectralClassifier, SpectralLibrary
from calibd.thz.base import split_groups

X = np.linspace(0, 1, 120)


def simulate_nir(rng, centers, per_class=20, height=0.01):
    """Return spectra with one small band under a much larger random baseline, and labels."""
    labels = np.repeat([f"at {center}" for center in centers], per_class)
    bands = height * np.exp(-(((X - np.repeat(centers, per_class)[:, None]) / 0.04) ** 2))
    baseline = rng.normal(0, 1, (labels.size, 3)) @ X ** np.arange(3)[:, None]
    return bands + baseline + rng.normal(0, 1e-4, bands.shape), labels


def test_selection_replaces_a_default_that_is_significantly_worse():
    rng = np.random.default_rng(0)
    model = SpectralClassifier().fit(*simulate_nir(rng, [0.2, 0.5, 0.8], height=0.03))
    assert next(iter(model.accuracies_.values())) < 0.7
    assert model.score(*simulate_nir(rng, [0.2, 0.5, 0.8], height=0.03)) > 0.95


def test_small_new_band_under_a_variable_baseline_is_unknown():
    rng = np.random.default_rng(0)
    model = SpectralClassifier("whitened").fit(*simulate_nir(rng, [0.2, 0.5], height=0.3))
    assert set(model.predict(simulate_nir(rng, [0.8], height=0.6)[0])) == {"unknown"}
    assert model.score(*simulate_nir(rng, [0.2, 0.5], per_class=100, height=0.3)) > 0.98


def test_training_spectrum_has_zero_distance_at_any_batch_size():
    spectra, labels = simulate_nir(np.random.default_rng(0), [0.2, 0.5], height=3)
    model = SpectralClassifier("whitened").fit(spectra, labels)
    for batch in (spectra, *spectra[:, None]):
        assert not model.identify(batch)["_distance"].any()


def test_mean_confidence_matches_the_accuracy():
    rng = np.random.default_rng(0)
    labels = np.resize(["a", "b"], 2300)
    spectra = rng.normal(size=(2300, 6)) + 1.2 * (labels == "a")[:, None] * np.eye(6)[0]
    fields = SpectralClassifier("whitened").fit(spectra[:300], labels[:300]).identify(spectra[300:])
    accuracy = np.mean(np.array(fields[""]) == labels[300:])
    assert 0.6 < accuracy < 0.8
    assert fields["_confidence"].mean() == pytest.approx(accuracy, abs=0.06)


def test_classifier_supports_cross_val_score_with_numeric_labels():
    spectra, labels = simulate_nir(np.random.default_rng(0), [0.2, 0.5], height=3)
    scores = cross_val_score(SpectralClassifier("whitened"), spectra, labels == "at 0.2", cv=2)
    assert scores.min() == 1


def test_splits_keep_groups_whole_and_test_only_trained_classes():
    labels, groups = np.repeat([0, 1, 0, 1, 2], 4), np.repeat([0, 1, 2, 3, 3], 4)
    splits = split_groups(labels, groups)
    assert sorted(row for _, test in splits for row in test) == list(range(16))
    assert all(not {*groups[train]} & {*groups[test]} for train, test in splits)


def test_variation_between_groups_widens_the_acceptance_radius():
    rng = np.random.default_rng(0)
    labels, days = np.resize(["a", "b"], 140), np.repeat(np.arange(7), 20)
    spectra = rng.normal(0, 0.01, (140, 30)) + rng.normal(0, 0.5, (7, 30))[days]
    spectra += 5 * (labels == "a")[:, None] * np.sin(np.arange(30))
    model = SpectralClassifier("whitened").fit(spectra[:120], labels[:120], groups=days[:120])
    assert model.score(spectra[120:], labels[120:]) == 1


def test_library_ignores_gain_and_slope_and_rejects_other_lines():
    rng = np.random.default_rng(0)

    def simulate_lines(*centers):
        lines = 1 / (1 + ((X - np.array(centers)[:, None]) / 0.03) ** 2)
        return lines + rng.normal(0, 0.01, lines.shape)

    library = SpectralLibrary(X).fit(simulate_lines(0.2, 0.5, 0.8), ["a", "b", "c"])
    names = library.predict(3 * simulate_lines(0.8, 0.2, 0.65) + X)
    assert names.tolist() == ["c", "a", "unknown"]
