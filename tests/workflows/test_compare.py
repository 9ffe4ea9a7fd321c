from copy import replace

import numpy as np
import pytest

from calibd import InputError, compare
from calibd.transfer import METHODS, Auto
from calibd.workflows.compare import compute_arms, compute_correction_rate
from tests.support.instruments import (
    fit_primary_model,
    get_lab_values,
    interpolate_spectra,
    simulate_pair,
)


def get_primary_scans(scans):
    calibration = simulate_pair().calibration
    return calibration.take([calibration.ids.index(name) for name in scans.ids])


def test_metrics_match_closed_form_leave_one_out():
    model, scans = fit_primary_model(), simulate_pair().standards
    comparison = compare(model, scans, methods=["offset"])
    (result,), primary = comparison.ranking, get_primary_scans(scans)
    order = [scans.ids.index(name) for name in comparison.inputs.ids]

    differences = scans.values - primary.values
    residuals = (differences - differences.mean(axis=0)) * 12 / 11
    errors = model.predictor(primary.values + residuals) - get_lab_values(primary)
    np.testing.assert_allclose(result.predicted - comparison.reference, errors[order], atol=1e-9)
    assert [metrics.rmsep for metrics in result.metrics] == pytest.approx(
        np.sqrt((errors**2).mean(axis=0))
    )
    before, after = (np.sqrt((d**2).mean(axis=1)).mean() for d in (differences, residuals))
    assert (comparison.untransferred.arms, result.arms) == pytest.approx((before, after))
    assert result.correction_rate == pytest.approx(1 - after**2 / before**2)
    assert comparison.evaluation_scheme == "Leave-one-out on 12 standards, against lab values"


def test_auto_is_evaluated_by_leave_one_out():
    comparison = compare(fit_primary_model(), simulate_pair().standards, methods=["auto"])
    data = comparison.inputs.data
    regression = Auto().adapt(data.with_standards(np.arange(1, 12)))
    expected = regression(data.secondary[:1])[0]
    assert comparison.ranking[0].predicted[0] == pytest.approx(expected, abs=2e-4)


def test_every_method_is_ranked_or_skipped_with_three_standards():
    comparison = compare(fit_primary_model(), simulate_pair().standards.take(range(3)))
    ranked = [result.method for result in comparison.ranking]
    assert sorted([*ranked, *comparison.skipped]) == sorted(METHODS)
    assert {"auto", "rebuild", "sst", "offset"} <= set(ranked)
    assert "needs 4 standards" in comparison.skipped["pds"]
    errors = [result.error for result in comparison.ranking]
    assert errors == sorted(errors)
    assert comparison.ranking[0].ties_best and not comparison.ranking[-1].ties_best


def test_standards_without_lab_values_are_compared_with_primary_predictions():
    names = tuple(f"glass {row}" for row in range(12))
    secondary, primary = (
        replace(scans, ids=names, columns={})
        for scans in (simulate_pair().standards, get_primary_scans(simulate_pair().standards))
    )
    comparison = compare(fit_primary_model(), secondary, primary, methods=["sst"])
    order = [names.index(name) for name in comparison.inputs.ids]
    np.testing.assert_allclose(
        comparison.reference, fit_primary_model().predictor(primary.values[order])
    )
    assert comparison.evaluation_scheme.endswith("against the model's predictions on the primary")


def test_many_standards_are_evaluated_by_k_fold():
    comparison = compare(fit_primary_model(), simulate_pair().population, methods=["ds", "jsda"])
    assert comparison.evaluation_scheme.startswith("20-fold cross-validation on 60 standards")
    assert all(result.error < 0.15 for result in comparison.ranking)


def test_methods_that_need_the_full_range_are_skipped_for_a_short_secondary():
    scans = interpolate_spectra(simulate_pair().standards, np.linspace(1300, 2200, 70))
    comparison = compare(fit_primary_model(), scans, methods=["auto", "ds", "pds"])
    assert {result.method for result in comparison.ranking} == {"auto", "ds"}
    assert "the model needs 1100–2498 nm" in comparison.skipped["pds"]
    assert comparison.untransferred is None


def test_learning_curve_decreases_with_more_standards():
    comparison = compare(fit_primary_model(), simulate_pair().standards, methods=["ds"])
    curve = comparison.compute_learning_curves(comparison.ranking)["ds"]
    assert curve[:, 0].tolist() == [2, 3, 5, 8, 9]
    assert curve[-1, 1] < curve[0, 1] / 3


def test_single_standard_is_rejected():
    with pytest.raises(InputError, match="compare needs 2 or more"):
        compare(fit_primary_model(), simulate_pair().standards.take([0]))


def test_arms_is_the_mean_of_each_scans_rms():
    assert compute_arms(np.array([[1.0, -1.0], [3.0, 3.0]])) == 2
    assert compute_correction_rate(0.2, 0.05) == pytest.approx(15 / 16)
