"""Permutation importance and backward elimination in RF-DOSC."""

import numpy as np
import pytest
from sklearn.tree import DecisionTreeRegressor

from calibd import InputError
from calibd.transfer import RFDOSC
from calibd.transfer.rf_dosc import _permute_channels, compute_importances


@pytest.fixture(scope="module")
def sparse_data():
    """Return x and y, where y depends on only 2 of the 60 channels."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(80, 60))
    return x, x[:, 7] - x[:, 31] + 0.05 * rng.normal(size=80)


def test_error_increase_matches_scikit_learn_on_permuted_channel(sparse_data):
    x, y = sparse_data[0].astype(np.float32), sparse_data[1]
    tree, rows = DecisionTreeRegressor(random_state=0).fit(x[:50], y[:50]), np.arange(50, 80)
    channels, increases = _permute_channels(tree.tree_, x, y, rows, np.random.default_rng(5))

    rng = np.random.default_rng(5)
    rows = rng.permutation(rows)
    assert {7, 31} <= set(channels)
    for channel, increase, shift in zip(
        channels, increases, rng.integers(30, size=len(channels)), strict=True
    ):
        permuted = x[rows]
        permuted[:, channel] = x[np.roll(rows, -shift), channel]
        errors = [np.mean((tree.predict(z) - y[rows]) ** 2) for z in (permuted, x[rows])]
        assert increase == pytest.approx(errors[0] - errors[1], abs=1e-12)


def test_noise_channels_have_no_out_of_bag_importance(sparse_data):
    importances = compute_importances(*sparse_data, tree_count=150, seed=0)
    noise = np.delete(importances, [7, 31])
    assert importances[[7, 31]].min() > 2 * noise.max()
    # Importance by impurity, or on the training rows, would be positive for every channel.
    assert 0.25 < np.mean(noise < 0) < 0.75


def test_elimination_keeps_informative_channels(sparse_data):
    x, y = sparse_data
    method = RFDOSC(n_trees=40).fit(x, y, secondary=x[:10] + 1, primary=x[:10])
    ((selected,), (curve,)) = method.channels_, method.elimination_
    assert {7, 31} <= set(selected)
    assert curve[:, 0].tolist() == [11, 17, 26, 40, 60]
    assert len(selected) == curve[curve[:, 1].argmin(), 0] < 60


def test_out_of_range_channels_are_rejected(sparse_data):
    x, y = sparse_data
    with pytest.raises(InputError, match="from 0 to 59"):
        RFDOSC(channels=((7, 60),)).fit(x, y, secondary=x[:10], primary=x[:10])
