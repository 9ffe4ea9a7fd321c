from collections import Counter
from copy import replace

import numpy as np
import pytest
from scipy import stats

from calibd import InputError, transfer_model, validate
from calibd.report.validation import build_confusion_table
from calibd.workflows.validate import ConfusionMatrix, compute_metrics
from tests.support.instruments import fit_primary_model, simulate_pair

RNG = np.random.default_rng(0)
LAB = RNG.normal(10, 1, 25)
PREDICTED = 0.8 * LAB + 2.3 + RNG.normal(0, 0.1, 25)


@pytest.fixture(scope="module")
def model():
    return transfer_model(fit_primary_model(), simulate_pair().standards, method="sst")


def replace_moisture(cells):
    unseen = simulate_pair().unseen
    return replace(unseen, columns={"moisture": tuple(map(str, cells))})


def test_shifted_lab_values_give_bias_and_low_coverage(model):
    unseen = simulate_pair().unseen
    baseline = validate(model, unseen)
    shifted = validate(model, replace_moisture(unseen.get_numbers("moisture") - 0.5))
    assert shifted["moisture"].bias == pytest.approx(baseline["moisture"].bias + 0.5)
    assert shifted["moisture"].sep == pytest.approx(baseline["moisture"].sep)
    assert baseline.published[0].coverage > 0.85 and shifted.published[0].coverage == 0
    assert shifted.list_findings()[0].startswith("moisture: the bias of +0.")
    assert shifted.published[0].has_low_coverage and not baseline.published[0].has_low_coverage
    assert "protein has no column, so it was not checked" in shifted.notes


def test_missing_lab_values_are_reported_and_excluded(model):
    cells = ["NA", "<0.1", "", *simulate_pair().unseen.get_numbers("moisture")[3:]]
    validation = validate(model, replace_moisture(cells))
    assert validation["moisture"].rmsep < 0.1
    assert "no lab value of moisture for 's061', 's062', 's063'" in validation.notes


def test_lab_outlier_is_reported(model):
    values = simulate_pair().unseen.get_numbers("moisture")
    values[5] *= 10
    assert validate(model, replace_moisture(values)).published[0].outliers[0] == "s066"


def test_scans_without_prediction_are_reported_and_excluded(model):
    unseen = simulate_pair().unseen
    values = unseen.values.copy()
    values[0] = 0
    validation = validate(model, replace(unseen, values=values))
    assert "s061" not in validation.published[0].ids
    assert "have no prediction" in validation.notes[0] and "'s061'" in validation.notes[0]


def test_withheld_predictions_show_the_bias_of_an_untransferred_model():
    unseen = simulate_pair().unseen
    validation = validate(fit_primary_model(), unseen)
    errors = fit_primary_model().predictor(unseen.values)[:, 0] - unseen.get_numbers("moisture")
    assert validation["moisture"].count == 0
    assert validation.withheld[0].metrics.bias == pytest.approx(errors.mean())


def test_training_samples_are_reported(model):
    notes = validate(model, simulate_pair().standards).notes
    assert "built with 12 of these samples" in " ".join(notes)


def test_unmatched_column_is_rejected_unless_renamed(model):
    unseen = replace(
        simulate_pair().unseen, columns={"H2O": simulate_pair().unseen.get_text("moisture")}
    )
    with pytest.raises(InputError, match=r"no column for 'moisture', 'protein'.*'H2O'.*--lab"):
        validate(model, unseen)
    assert validate(model, unseen, rename={"H2O": "moisture"})["moisture"].rmsep < 0.1


def test_input_without_lab_values_is_rejected(model):
    with pytest.raises(InputError, match="no scan has both"):
        validate(model, replace_moisture([np.nan] * 40))


def test_confusion_matrix_gives_rates_and_table():
    counts = {("PE", "PE"): 6, ("PE", "PP"): 1, ("PP", "unknown"): 3}
    confusion = ConfusionMatrix("material", Counter(counts))
    assert confusion.compute_rates() == pytest.approx({"right": 0.6, "unknown": 0.3, "wrong": 0.1})
    assert build_confusion_table(confusion).rows == [["PE", 6, 1, 0], ["PP", 0, 0, 3]]


@pytest.mark.parametrize("unit", [1e-6, 1, 1e6])
def test_metrics_and_confidence_limits_match_scipy(unit):
    metrics = compute_metrics(np.r_[PREDICTED, np.nan, 1] * unit, np.r_[LAB, 1, np.nan] * unit)
    errors, line = PREDICTED - LAB, stats.linregress(PREDICTED, LAB)
    assert metrics.count == 25
    assert metrics.rmsep / unit == pytest.approx(np.linalg.norm(errors) / 5)
    assert metrics.sep / unit == pytest.approx(stats.tstd(errors))
    assert metrics.rpd == pytest.approx(stats.tstd(LAB) / stats.tstd(errors))
    assert (metrics.slope, metrics.intercept / unit) == pytest.approx((line.slope, line.intercept))
    assert metrics.r2 == pytest.approx(line.rvalue**2)
    assert metrics.slope_limit == pytest.approx(stats.t.ppf(0.975, 23) * line.stderr)
    interval = stats.ttest_1samp(errors, 0).confidence_interval()
    assert (metrics.bias - metrics.bias_limit) / unit == pytest.approx(interval.low)
    assert metrics.has_bias and metrics.has_slope_error


def test_replicates_do_not_narrow_the_confidence_limits():
    once = compute_metrics(PREDICTED, LAB)
    repeated = compute_metrics(PREDICTED.repeat(4), LAB.repeat(4), 25)
    assert repeated.bias_limit == pytest.approx(once.bias_limit, rel=0.02)
    assert repeated.slope_limit == pytest.approx(once.slope_limit)


def test_single_pair_has_an_error_but_no_significance():
    metrics = compute_metrics(np.array([3.0]), np.array([5.0]))
    assert (metrics.rmsep, metrics.bias) == (2, -2)
    assert np.isnan([metrics.sep, metrics.slope]).all()
    assert not metrics.has_bias and not metrics.has_slope_error
