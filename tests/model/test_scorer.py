import pickle

import numpy as np
import pandas as pd
import pytest
from msgspec import structs
from numpy.testing import assert_allclose, assert_array_equal
from scipy.interpolate import CubicSpline

import calibd
from calibd import Axis, InputError
from calibd.calibration.preprocessing import PreprocessingConfig, SavitzkyGolay
from calibd.model.regression import Regression, average_regressions
from calibd.model.steps import Banded, LowRank, Msc, Normalise, Snv
from calibd.sim.instrument import SimulatedInstrument
from calibd.sim.process import SimulatedProcess
from calibd.spectra.pulse import PulseRecipe
from tests.support.transfer_fixture import (
    compute_rmsep,
    get_transfer_fixture,
    get_transferred_model,
    replace_values,
    write_spectra,
)

FIXTURE = get_transfer_fixture()
RNG = np.random.default_rng(0)
UNUSABLE = {
    "zeros": lambda x: 0 * x,
    "constant": lambda x: 0 * x + x.mean(),
    "saturated": lambda x: np.minimum(x, np.quantile(x, 0.9, axis=1, keepdims=True)),
    "1e308": lambda x: np.where(np.arange(x.shape[1]) == 9, 1e308, x),
    "all 1e308": lambda x: 0 * x + 1e308,
    "NaN": lambda x: np.where(np.arange(x.shape[1]) == 9, np.nan, x),
    "infinite": lambda x: np.where(np.arange(x.shape[1]) == 9, -np.inf, x),
}
OUT_OF_DOMAIN = {
    "noise": lambda x: RNG.normal(x.mean(), x.std(), x.shape),
    "dark noise": lambda x: RNG.normal(0, 1e-6, x.shape),
    "reversed": lambda x: x[:, ::-1],
    "transmittance": lambda x: 10**-x,
    "percent": lambda x: 100 * 10**-x,
    "times 100": lambda x: 100 * x,
}


@pytest.fixture(params=[None, ("auto", 10), ("auto", 1), ("ds", 10)], ids=str)
def model_and_scans(request):
    """A model, and good scans for it."""
    if request.param is None:
        return FIXTURE.model, FIXTURE.test.values
    return get_transferred_model(*request.param), FIXTURE.secondary_test.values


@pytest.mark.parametrize("kind", UNUSABLE | OUT_OF_DOMAIN)
def test_invalid_scan_gets_no_value_and_does_not_affect_its_batch(model_and_scans, kind):
    model, valid = model_and_scans
    mixed = valid[:40].copy()
    mixed[::2] = (UNUSABLE | OUT_OF_DOMAIN)[kind](mixed[::2])
    prediction = model.predict(mixed)
    assert set(prediction.status[::2]) == {"failure" if kind in UNUSABLE else "out_of_spec"}
    assert all(prediction.reason[::2])
    assert np.isnan(prediction.values[::2]).all()
    assert np.isnan(prediction["moisture_low"][::2]).all()
    assert_allclose(prediction.values[1::2], model.predict(valid[1:40:2]).values)
    assert model.predict(mixed[0]).status == prediction.status[:1]


@pytest.mark.parametrize(
    ("directory", "names", "target"),
    [
        ("corn", ("m5", "mp5"), "oil"),
        ("wheat", ("a1", "a4"), "protein"),
        ("tablet", ("instrument1", "instrument2"), "assay"),
    ],
)
def test_invalid_scans_get_no_value_on_real_instruments(data, directory, names, target):
    primary_scans, secondary_scans = (
        calibd.read_spectra(data / directory / f"{name}.csv").take(range(80)) for name in names
    )
    primary = calibd.fit(primary_scans.take(range(60)), target)
    for model, scans in (
        (primary, primary_scans),
        (calibd.transfer_model(primary, secondary_scans.take(range(5))), secondary_scans),
    ):
        valid = scans.values[60:]
        assert np.isfinite(model.predict(valid)[target]).mean() >= 0.9
        for kind, corrupt in (UNUSABLE | OUT_OF_DOMAIN).items():
            if kind != "saturated":
                assert np.isnan(model.predict(corrupt(valid))[target]).all(), kind
        clipped = np.minimum(valid, np.quantile(valid, 0.7, axis=1, keepdims=True))
        assert set(model.predict(clipped).status) == {"failure"}


def test_result_is_independent_of_batch_size(model_and_scans):
    model, valid = model_and_scans
    batch_scans = np.tile(valid, (6, 1))
    batch, singles = model.predict(batch_scans), [model.predict(scan) for scan in batch_scans[-30:]]
    for field in ("moisture", "protein_high", "t2", "q"):
        assert_allclose([single[field][0] for single in singles], batch[field][-30:], rtol=1e-7)
    assert [single.status[0] for single in singles] == batch.status[-30:]


def test_fused_kernel_matches_direct_computation():
    model, scans = FIXTURE.model, FIXTURE.test.values
    low_rank = LowRank(
        RNG.normal(size=(120, 3)) / 50, RNG.normal(size=(3, 120)), RNG.normal(size=120), True
    )
    chains = [(), (Snv(),), (low_rank, Snv()), (Msc(scans[0]),), (Normalise("l1"), low_rank)]
    parts = [
        Regression.from_steps(steps, RNG.normal(size=(120, 2)), RNG.normal(size=2))
        for steps in chains
    ]
    regression = average_regressions(parts, [0.2] * 5)
    prediction = structs.replace(model, predictor=regression).predict(scans)
    t2, q = model.domain.compute_ratios(scans)
    has_value = prediction.status_code != 3
    assert_allclose(prediction.values[has_value], regression(scans)[has_value], rtol=1e-9)
    assert_allclose([prediction.t2, prediction.q], [t2, q], rtol=1e-7)
    assert_allclose(
        prediction.half_width[has_value],
        model.interval.compute_half_width(t2, q)[has_value],
        rtol=1e-7,
    )


@pytest.mark.parametrize(("half_width", "count"), [(0, 1), (3, 5), (400, 2)])
def test_banded_step_matches_its_dense_matrix(half_width, count):
    taps = np.clip(
        np.arange(300)[:, None] + RNG.integers(-half_width, half_width + 1, (300, count)), 0, 299
    )
    band, scans = (
        Banded(300, taps, RNG.normal(size=taps.shape), np.ones(300)),
        RNG.random((40, 300)),
    )
    matrix = np.zeros((300, 300))
    np.add.at(matrix, (taps, np.arange(300)[:, None]), band.weights)
    for rows in (1, 40, 30):
        assert_allclose(band(scans[:rows]), scans[:rows] @ matrix + 1, atol=1e-12)


def test_saturation_is_detected_in_a_batch_with_nan():
    scans = FIXTURE.test.values[:20].copy()
    scans[:5, 3] = np.nan
    scans[5] = np.minimum(scans[5], np.sort(scans[5])[-6])
    assert FIXTURE.model.predict(scans).reason[5] == "the spectrum is saturated in 6 channels"


def test_an_empty_scan_gets_no_number_even_inside_the_limits():
    model, scans = FIXTURE.model, FIXTURE.test.values[:20]
    unlimited = structs.replace(
        model, domain=structs.replace(model.domain, t2_limit=1e12, q_limit=1e12)
    )
    assert np.isfinite(unlimited.predict(0.7 * scans).values).all()
    for empty in (0.1 * scans, -scans, 0.1 * scans[0]):
        assert all("too faint" in reason for reason in unlimited.predict(empty).reason)


def test_a_process_upset_keeps_its_number_with_a_wider_interval():
    process = SimulatedProcess(0, channels=120)
    process.shift_sd = 8.0
    upset = process.draw_samples(200)
    prediction = FIXTURE.model.predict(SimulatedInstrument().scan(upset.spectra))
    assert np.mean(np.array(prediction.status) == "maintenance") > 0.95
    assert np.median(prediction.t2) > 1
    typical_half_width = np.nanmedian(FIXTURE.model.predict(FIXTURE.test).half_width[:, 0])
    assert np.nanmedian(prediction.half_width[:, 0]) > 1.2 * typical_half_width
    assert (
        np.mean(np.abs(prediction["moisture"] - upset.values[:, 0]) < prediction.half_width[:, 0])
        > 0.9
    )


def test_untransferred_model_rejects_secondary_scans():
    assert set(FIXTURE.model.predict(FIXTURE.secondary_test).status) == {"out_of_spec"}


def test_axis_direction_and_units_do_not_change_predictions():
    model, scans = FIXTURE.model, FIXTURE.test.take(range(5))
    nm, x, expected = scans.axis.values, scans.values, model.predict(scans).values
    longer = np.append(nm, 2600.0)
    for values, options in [
        (x[:, ::-1], {"axis": nm[::-1]}),
        (x, {"axis": 1e7 / nm, "axis_unit": "cm-1"}),
        (x, {"axis": Axis.from_values(nm / 1000, "um")}),
        (np.column_stack([x, np.full(5, np.nan)]), {"axis": longer}),
        (10**-x, {"unit": "transmittance"}),
        (100 * 10**-x, {"unit": "%R"}),
    ]:
        assert_allclose(model.predict(values, **options).values, expected, rtol=1e-8)


def test_another_grid_gives_the_prediction_of_the_clean_scan():
    model, scans = FIXTURE.model, FIXTURE.test.take(range(20))
    grid = np.linspace(1100, 2498, 401)
    prediction = model.predict(
        CubicSpline(scans.axis.values, scans.values, axis=1)(grid), axis=grid
    )
    assert (
        np.nanmax(np.abs(prediction.values - model.predict(scans).values) / prediction.half_width)
        < 0.05
    )
    assert np.isfinite(prediction.values).all()


def test_a_pulse_without_its_reference_is_explained():
    model = structs.replace(FIXTURE.model, pulse=PulseRecipe(np.ones(1), "optics", np.ones(1)))
    pulse = calibd.Spectra(("a",), Axis.from_values(np.arange(50), "ps"), np.eye(1, 50))
    with pytest.raises(InputError, match="without its reference"):
        model.predict(pulse)


def test_a_wrong_length_or_range_names_both():
    model, scan = FIXTURE.model, FIXTURE.test.values[0]
    with pytest.raises(InputError, match=r"119 values, but the model needs 120 channels"):
        model.predict(scan[1:])
    with pytest.raises(InputError, match=r"1100–2486.*needs 1100–2498 nm"):
        model.predict(scan[:-1], axis=model.axis.values[:-1], axis_unit="nm")


@pytest.mark.parametrize(
    "bad", [[[1, 2], [3]], ["a"] * 120, np.zeros((2, 2, 120)), 3.0, [10**400] * 120]
)
def test_malformed_input_is_rejected(bad):
    with pytest.raises(InputError, match="spectra must be"):
        FIXTURE.model.predict(bad)


def test_predict_accepts_lists_frames_and_paths(tmp_path):
    model, scans = FIXTURE.model, FIXTURE.test.take(range(3))
    expected, path = (
        model.predict(scans.values).values,
        write_spectra(scans, tmp_path / "scans.csv"),
    )
    frame = pd.DataFrame(scans.values, columns=scans.axis.values)
    for spectra in (
        scans.values.tolist(),
        path,
        str(path),
        pd.read_csv(path),
        frame.iloc[:, ::-1],
        pd.DataFrame(scans.values),
    ):
        assert_allclose(model.predict(spectra).values, expected, rtol=1e-9)
    assert_allclose(model.predict(frame.iloc[1]).values, expected[1:2], rtol=1e-9)
    assert model.predict([None, *scans.values[0, 1:]]).status == ["failure"]
    assert model.predict(np.ma.masked_equal(scans.values[0], scans.values[0, 9])).status_code == 1
    assert model.predict(np.empty((0, 120))).to_rows() == []


def test_a_row_has_the_fields_of_a_result_and_no_nan():
    valid, bad = FIXTURE.model.predict([FIXTURE.test.values[0], np.zeros(120)]).to_rows()
    assert list(valid)[:3] == ["moisture", "moisture_low", "moisture_high"]
    assert valid["moisture_low"] < valid["moisture"] < valid["moisture_high"]
    assert bad == dict.fromkeys(valid)


def test_filter_does_not_cross_a_detector_join():
    def add_detector_step(spectra):
        jump = np.random.default_rng(len(spectra)).normal(0.2, 0.02, (len(spectra), 1))
        return replace_values(spectra, spectra.values + jump * (np.arange(120) >= 70))

    recipe = PreprocessingConfig(savgol=SavitzkyGolay(7, 2, 1))
    model, scans = (
        calibd.fit(add_detector_step(FIXTURE.calibration), "moisture", preprocessing=recipe),
        add_detector_step(FIXTURE.test),
    )
    assert model.axis.joins == (70,)
    assert np.mean(model.predict(scans).status_code == 0) > 0.95
    assert_allclose(model.predictor(scans.values), model.predictor(FIXTURE.test.values))
    assert compute_rmsep(model, scans) < 1.5 * compute_rmsep(FIXTURE.model, FIXTURE.test)


def test_compiled_model_can_be_pickled():
    model, scans = get_transferred_model(), FIXTURE.secondary_test
    expected = model.predict(scans).values
    copy = pickle.loads(pickle.dumps(model))
    assert copy.id == model.id
    assert_array_equal(copy.predict(scans).values, expected)


@pytest.mark.parametrize("scan_count", [1, 30])
def test_predictor_without_a_linear_form_gets_values_intervals_and_statuses(scan_count):
    class SquaredPredictor:
        classes, predicts_numbers, linear_form = (), True, None

        def __call__(self, spectra):
            return FIXTURE.model.predictor(spectra) ** 2

    model = structs.replace(FIXTURE.model, predictor=SquaredPredictor(), calibration_range=None)
    scans = FIXTURE.test.values[:scan_count]
    prediction, linear = model.predict(scans), FIXTURE.model.predict(scans)
    assert_allclose(prediction.values, linear.values**2, rtol=1e-9)
    assert_allclose(prediction.half_width, linear.half_width, rtol=1e-9)
    assert model.predict(scans[0, ::-1]).status == ["out_of_spec"]
