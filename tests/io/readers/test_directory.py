import numpy as np
import pytest

from calibd.errors import InputError
from calibd.io.readers import read_spectra

NM = np.arange(1100.0, 1200, 2)


def save_spectrum(path, axis, values, header=""):
    np.savetxt(path, np.c_[axis, values], delimiter=",", header=header, comments="")


def test_directory_is_one_table_in_natural_order(tmp_path, caplog):
    for number in (10, 2, 1):
        save_spectrum(tmp_path / f"s{number}.csv", NM, NM * 0 + number)
    (tmp_path / "lab.csv").write_text("id,oil\ns1,2.5\ns2,3.5\n")
    (tmp_path / ".DS_Store").write_bytes(b"\0\0\0")
    spectra = read_spectra(tmp_path)
    assert (spectra.ids, spectra.values[:, 0].tolist()) == (("s1", "s2", "s10"), [1, 2, 10])
    assert "lab.csv" in caplog.text


def test_files_are_converted_to_the_units_and_axis_of_the_first(tmp_path):
    wavenumbers = np.arange(8340.0, 9080, 4)
    save_spectrum(tmp_path / "a.csv", NM, NM / 1000, "nm,absorbance")
    save_spectrum(tmp_path / "b.csv", wavenumbers, 100 * 10 ** (-1e4 / wavenumbers), "cm-1,%T")
    spectra = read_spectra(tmp_path)
    assert spectra.axis.values.tolist() == NM[1:].tolist()
    np.testing.assert_allclose(spectra.values, [NM[1:] / 1000] * 2, rtol=1e-9)


@pytest.mark.parametrize(
    ("axis", "header", "message"),
    [(NM[:20], "nm,absorbance", r"b\.csv has 20 channels"), (NM, "", r"b\.csv states no unit")],
)
def test_incompatible_file_is_named(tmp_path, axis, header, message):
    save_spectrum(tmp_path / "a.csv", NM, NM / 1000, "nm,absorbance")
    save_spectrum(tmp_path / "b.csv", axis, axis / 1000, header)
    with pytest.raises(InputError, match=message):
        read_spectra(tmp_path)


def test_empty_directory_is_rejected(tmp_path):
    with pytest.raises(InputError, match="no file of spectra"):
        read_spectra(tmp_path)
