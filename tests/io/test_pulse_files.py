"""Text files, indexes and dotTHz files of THz pulses."""

import sys

import numpy as np
import pytest

from calibd.errors import InputError
from calibd.io.pulse_files import read_dotthz, read_pulse
from calibd.io.readers import read_spectra
from calibd.sim.thz import ThzInstrument, draw_slabs, measure_slabs, write_index
from tests.support.requirements import requires_dotthz

PULSE = ThzInstrument(points=400).measure_pulse(np.random.default_rng(0))


@pytest.mark.parametrize(
    ("header", "format_row"),
    [
        ("", lambda i, t, e: f"{t:.6f}\t{e:.9g}"),
        ("", lambda i, t, e: f"{t * 1e-12:.9e} {e:.9g}"),
        ("Time_abs/ps, Signal/nA\n", lambda i, t, e: f"  {t:.3f},  {e:.9f}"),
        ("# averaged 100 times\n# delay (fs)\tE\n", lambda i, t, e: f"{t * 1e3:.1f}\t{e:.9g}"),
        ("Zeit;Feld\n", lambda i, t, e: f"{t:.3f};{e:.9f}".replace(".", ",")),
        (",time [ns],x,y\n", lambda i, t, e: f"{i},{t / 1e3:.8f},{e:.9g},0"),
    ],
)
@pytest.mark.parametrize("direction", [1, -1])
def test_time_units_and_dialects_give_the_same_pulse(tmp_path, header, format_row, direction):
    points = zip(PULSE.time_ps[::direction], PULSE.signal[::direction], strict=True)
    (tmp_path / "p.txt").write_text(
        header + "\n".join(format_row(i, *point) for i, point in enumerate(points))
    )
    pulse = read_pulse(tmp_path / "p.txt")
    np.testing.assert_allclose(pulse.time_ps, PULSE.time_ps, atol=1e-6)
    np.testing.assert_allclose(pulse.signal, PULSE.signal, atol=1e-8)


def test_single_column_is_rejected(tmp_path):
    np.savetxt(tmp_path / "p.txt", PULSE.signal)
    with pytest.raises(InputError, match=r"p\.txt: expected two columns"):
        read_pulse(tmp_path / "p.txt")


def test_index_gives_the_spectra_of_its_pulses(tmp_path):
    rng = np.random.default_rng(0)
    table = measure_slabs(ThzInstrument(), draw_slabs(rng, 4), rng)
    index = write_index(tmp_path, table)
    spectra = read_spectra(index)
    assert (spectra.ids, spectra.get_text("material")) == (table.ids, table.get_text("material"))
    np.testing.assert_allclose(spectra.values, table.values, atol=1e-5)

    (tmp_path / "PET-2.csv").unlink()
    with pytest.raises(InputError, match=r"line 3: no file 'PET-2\.csv'"):
        read_spectra(index)


@requires_dotthz
def test_dotthz_gives_each_measurement_with_its_thickness(data):
    measurements = read_dotthz(data / "thz_pulses" / "pvdf_520um.thz")
    assert {name: m.thickness_mm for name, m in measurements.items()} == {
        "1:PVDF_T01": 0.52,
        "2:PVDF_T02": 0.52,
    }
    assert all(m.sample.signal.max() < m.reference.signal.max() for m in measurements.values())


@requires_dotthz
def test_missing_extra_is_named(tmp_path, monkeypatch):
    (tmp_path / "a.thz").write_bytes(b"not HDF5")
    with pytest.raises(InputError, match="damaged"):
        read_dotthz(tmp_path / "a.thz")
    monkeypatch.setitem(sys.modules, "pydotthz", None)
    with pytest.raises(InputError, match=r"calibd\[thz\]"):
        read_dotthz(tmp_path / "a.thz")


def test_error_on_python_3_15_names_h5py(tmp_path, monkeypatch):
    (tmp_path / "a.thz").write_bytes(b"")
    monkeypatch.setitem(sys.modules, "pydotthz", None)
    monkeypatch.setattr(sys, "version_info", (3, 15, 0))
    with pytest.raises(InputError, match=r"h5py, which has no build for Python 3\.15"):
        read_dotthz(tmp_path / "a.thz")
