import numpy as np
import pytest

from calibd.sim.process import RealProcess, SimulatedProcess


def make_real_process(**options):
    pool = SimulatedProcess(channels=40, autocorrelation=0).draw_samples(50)
    return RealProcess(pool.spectra, pool.values, **options)


PROCESS_FACTORIES = [
    lambda: SimulatedProcess(channels=40),
    make_real_process,
    lambda: make_real_process(blend=True),
]


@pytest.mark.parametrize("make_process", PROCESS_FACTORIES)
def test_stream_does_not_depend_on_the_draw_sizes(make_process):
    expected, process = make_process().draw_samples(30), make_process()
    chunks = [process.draw_samples(count).spectra for count in (1, 9, 20)]
    np.testing.assert_allclose(np.vstack(chunks), expected.spectra)


@pytest.mark.parametrize("make_process", PROCESS_FACTORIES)
def test_stream_has_the_configured_autocorrelation_and_shift(make_process):
    in_control, process = make_process().draw_samples(5000).values[:, 0], make_process()
    process.shift_sd = 2.0
    assert np.corrcoef(in_control[1:], in_control[:-1])[0, 1] == pytest.approx(0.9, abs=0.03)
    shift = process.draw_samples(5000).values[:, 0] - in_control
    assert shift == pytest.approx(2 * in_control.std(), rel=0.15)
