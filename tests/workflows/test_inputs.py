import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.cross_decomposition import PLSRegression

import calibd
from calibd import InputError
from tests.support.transfer_fixture import (
    TARGETS,
    get_transfer_fixture,
    get_transferred_model,
    join_notes,
    write_spectra,
)

FIXTURE = get_transfer_fixture()
LOADERS = {
    "path": str,
    "frame": pd.read_csv,
    "indexed frame": lambda path: pd.read_csv(path, index_col=0),
}


@pytest.mark.parametrize("load", LOADERS.values(), ids=LOADERS)
def test_paths_and_data_frames_are_accepted_by_fit_transfer_and_import(tmp_path, load):
    samples = load(write_spectra(FIXTURE.calibration, tmp_path / "primary.csv"))
    standards = load(write_spectra(FIXTURE.get_standards(10), tmp_path / "standards.csv"))
    model = calibd.transfer_model(calibd.fit(samples, TARGETS), standards)
    scans = FIXTURE.secondary_test
    assert model.standards.ids == get_transferred_model().standards.ids
    assert_allclose(
        model.predict(scans).values, get_transferred_model().predict(scans).values, rtol=1e-6
    )

    pls = PLSRegression(6).fit(FIXTURE.calibration.values, FIXTURE.calibration.get_numbers("oil"))
    imported = calibd.from_sklearn(pls, scans.axis, targets="oil", spectra=samples)
    assert imported.primary.calibration.ids == FIXTURE.calibration.ids
    assert imported.interval


def test_data_frame_without_ids_keeps_lab_values_and_nans():
    frame = pd.DataFrame(FIXTURE.calibration.values, columns=FIXTURE.calibration.axis.values)
    frame.insert(
        0, "oil", np.where(np.arange(80) == 3, np.nan, FIXTURE.calibration.get_numbers("oil"))
    )
    assert "no number for oil: '3'" in join_notes(calibd.fit(frame, "oil"))


def test_array_without_axis_is_rejected():
    with pytest.raises(InputError, match="without an axis"):
        calibd.fit(FIXTURE.calibration.values, "oil")
