"""Screening rejects corrupt and swapped standards, and accepts valid ones."""

import numpy as np
import pytest

from benchmarks.accuracy_pairs import CORRUPT_WHEAT, load_confirmation_pairs, load_protocol_pairs
from calibd.io.readers import read_spectra
from calibd.numerics.splits import select_kennard_stone
from calibd.transfer.screening import screen_standards
from tests.support.instruments import interpolate_spectra, simulate_pair

CORRUPTIONS = {
    "flat": lambda x: 0 * x + 0.5,
    "gap": lambda x: np.where(np.arange(len(x)) == 30, np.nan, x),
    "overflow": lambda x: np.where(np.arange(len(x)) == 30, 1e308, x),
    "spike": lambda x: x + 0.2 * (np.arange(len(x)) == 30),
    "reversed": lambda x: x[::-1],
    "saturated": lambda x: np.minimum(x, np.median(x)),
    "reflectance": lambda x: 10**-x,
    "noisy": lambda x: x + 0.02 * np.random.default_rng(0).normal(size=len(x)),
}


def make_arguments(count):
    """Return mutable arguments of `screen_standards`, with different axes."""
    rows = select_kennard_stone(simulate_pair().calibration.values, count)
    primary = simulate_pair().calibration.take(rows)
    secondary = interpolate_spectra(
        simulate_pair().population.take(rows), np.linspace(2400, 1150, 130)
    )
    return [primary.axis, primary.values.copy(), secondary.axis, secondary.values.copy()]


@pytest.mark.parametrize("count", [1, 2, 3, 5, 60])
@pytest.mark.parametrize("scale", [1, 1000])
def test_valid_standards_pass_in_any_unit(count, scale):
    arguments = make_arguments(count)
    arguments[3] *= scale
    assert screen_standards(*arguments) == ()
    assert screen_standards(*arguments[:2], *arguments[:2]) == ()


@pytest.mark.parametrize("kind", CORRUPTIONS)
@pytest.mark.parametrize("count", [3, 10])
@pytest.mark.parametrize(("index", "name"), [(1, "primary"), (3, "secondary")])
def test_corrupt_scan_is_reported_with_its_instrument(kind, count, index, name):
    arguments = make_arguments(count)
    arguments[index][2] = CORRUPTIONS[kind](arguments[index][2])
    [rejected] = screen_standards(*arguments)
    assert (rejected.row, rejected.matched_row) == (2, None)
    assert f"on the {name}" in rejected.reason


@pytest.mark.parametrize("order", [[1, 0, 2], [0, 3, 2, 1, 4], [1, 2, 0, 3, 4, 5], [4, 0, 1, 2, 3]])
def test_swapped_standards_are_reported_with_matched_rows(order):
    arguments = make_arguments(len(order))
    arguments[3] = arguments[3][order]
    matches = {rejected.row: rejected.matched_row for rejected in screen_standards(*arguments)}
    assert matches == {
        row: matched_row for row, matched_row in enumerate(order) if row != matched_row
    }


def test_swap_is_detected_among_corrupt_scans():
    arguments = make_arguments(10)
    arguments[3][[4, 7]] = arguments[3][[7, 4]]
    for row, kind in (0, "flat"), (2, "reversed"), (5, "spike"):
        arguments[3][row] = CORRUPTIONS[kind](arguments[3][row])
    matches = {rejected.row: rejected.matched_row for rejected in screen_standards(*arguments)}
    assert matches == {0: None, 2: None, 4: 7, 5: None, 7: 4}


@pytest.mark.parametrize("valid_count", [2, 9, 247])
def test_only_corrupt_wheat_scan_is_rejected(data, valid_count):
    a1, a2 = (read_spectra(data / "wheat" / name) for name in ("a1.csv", "a2.csv"))
    corrupt_row = a2.ids.index(CORRUPT_WHEAT)
    rows = [corrupt_row, *np.delete(np.arange(len(a2)), corrupt_row)[:valid_count]]
    [rejected] = screen_standards(a1.axis, a1.values[rows], a2.axis, a2.values[rows])
    assert rejected.row == 0
    assert "on the secondary" in rejected.reason


def test_real_standards_pass_and_swap_rejects_only_swapped_rows(data):
    rng = np.random.default_rng(1)
    pairs = [pair for group in load_protocol_pairs(data).values() for pair in group]
    pairs += load_confirmation_pairs(data)["sugarcane, across makers"]
    for primary, secondary, _ in pairs:
        selected = select_kennard_stone(primary.values, 10)
        draws = [rng.choice(len(primary), count, replace=False) for count in (3, 3, 4, 5, 20)]
        for rows in selected[:3], selected, *draws:
            xp, xs = primary.values[rows], secondary.values[rows]
            assert screen_standards(primary.axis, xp, secondary.axis, xs) == ()
        swapped = secondary.values[selected[[1, 0, *range(2, 10)]]]
        rejections = screen_standards(
            primary.axis, primary.values[selected], secondary.axis, swapped
        )
        assert [(rejected.row, rejected.matched_row) for rejected in rejections] == [(0, 1), (1, 0)]
