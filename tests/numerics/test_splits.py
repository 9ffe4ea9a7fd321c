import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.model_selection import LeaveOneOut, PredefinedSplit

from calibd.numerics.splits import (
    assign_folds,
    select_kennard_stone,
    split_by_fold,
    split_interleaved,
)


def test_groups_are_assigned_round_robin_and_never_split():
    assert assign_folds("bbacdab", 3).tolist() == [0, 0, 1, 2, 0, 1, 0]


def test_splits_match_scikit_learn():
    folds = np.array([4, 0, 4, 2, 0])
    np.testing.assert_equal(split_by_fold(folds), list(PredefinedSplit(folds).split()))


def test_interleaved_folds_take_every_nth_row():
    assert [test.tolist() for _, test in split_interleaved(7, 3)] == [[0, 3, 6], [1, 4], [2, 5]]


def test_interleaved_folds_of_few_rows_are_leave_one_out():
    np.testing.assert_equal(split_interleaved(4), list(LeaveOneOut().split(range(4))))


@pytest.mark.parametrize(("sample_count", "count"), [(30, 12), (700, 12), (5, 9)])
def test_kennard_stone_matches_brute_force(sample_count, count):
    spectra = np.random.default_rng(0).normal(size=(sample_count, 6))
    distances = cdist(spectra, spectra)
    expected = sorted(np.unravel_index(distances.argmax(), distances.shape))
    while len(expected) < min(count, sample_count):
        expected.append(distances[expected].min(axis=0).argmax())
    assert select_kennard_stone(spectra, count).tolist() == expected


def test_kennard_stone_selects_identical_rows_once_each():
    assert sorted(select_kennard_stone(np.ones((4, 3)), 9)) == [0, 1, 2, 3]
