"""Vendor formats, checked against each file's own header or an independent reader."""

import re
import struct
import sys

import jcamp
import numpy as np
import openpyxl
import pandas as pd
import pytest

from calibd.errors import InputError
from calibd.io.readers import ReadOptions, read_spectra

OPUS = ["BF_lo_01_soil_cal.1", "brukeropus_file.0", "icr_087266_B2.0"]
EXTRAS = {
    "brukeropus_file.0": ("brukeropus", "opus"),
    "nir.spc": ("spc_io.low_level", "spc"),
    "PE1800.DX": ("jcamp", "jcamp"),
    "2-BaSO4_0.SPA": ("spectrochempy_omnic", "omnic"),
    "micronir_forensic_T_avg.xlsx": ("python_calamine", "excel"),
}


def get_units(spectra):
    return spectra.axis.unit, spectra.unit


@pytest.mark.parametrize("name", OPUS)
def test_opus_absorbance_block_matches_its_parameters(data, name):
    content = (data / "formats" / name).read_bytes()
    spectra = read_spectra(data / "formats" / name)

    def unpack_parameter(key, struct_format):
        matches = re.findall(key + rb"\0.{4}(?=(.{8}))", content, re.S)
        return [struct.unpack_from(struct_format, value)[0] for value in matches]

    keys = [(b"NPT", "<i"), (b"FXV", "<d"), (b"LXV", "<d"), (b"MNY", "<d"), (b"MXY", "<d")]
    blocks = list(zip(*(unpack_parameter(*key) for key in keys), strict=True))
    axis, values = spectra.axis.values, spectra.values[0]
    assert (len(axis), axis[0], axis[-1], values.min(), values.max()) in blocks
    assert values.astype("<f4").tobytes() in content
    # The single beams of these files stay below 0.8.
    assert values.max() > 1.4
    assert get_units(spectra) == ("cm-1", "absorbance")
    assert "block a (Absorbance)" in spectra.notes[0]


def test_opus_absorbance_is_the_ratio_of_the_single_beam_blocks(data):
    path = data / "formats" / "icr_087266_B2.0"
    sample, reference = (read_spectra(path, ReadOptions(block=key)).values for key in ("sm", "rf"))
    np.testing.assert_allclose(read_spectra(path).values, -np.log10(sample / reference), atol=1e-5)
    with pytest.raises(InputError, match=r"no block 'x'.*--block.*sm \(Sample"):
        read_spectra(path, ReadOptions(block="x"))


@pytest.mark.parametrize(
    ("name", "expected_units"),
    [
        ("Ft-ir.spc", ("cm-1", "percent_transmittance")),
        ("nir.spc", ("nm", "kubelka_munk")),
        ("s_xy.spc", ("", "")),
    ],
)
def test_spc_gives_every_subfile_scaled(data, name, expected_units):
    content = (data / "formats" / name).read_bytes()
    flags, _, _, exponent, points, first, last, count = struct.unpack_from("<BBBbiddi", content)
    spectra = read_spectra(data / "formats" / name)
    assert (spectra.values.shape, get_units(spectra)) == ((count, points), expected_units)
    np.testing.assert_allclose(spectra.axis.values[[0, -1]], [first, last], rtol=1e-6)
    offset = 512 + (4 * points if flags & 0x80 else 0)
    for values in spectra.values:
        subfile_exponent = (
            struct.unpack_from("b", content, offset + 1)[0] if count > 1 else exponent
        )
        raw = np.frombuffer(
            content, "<f4" if subfile_exponent == -128 else "<i4", points, offset + 32
        )
        np.testing.assert_equal(
            values, raw if subfile_exponent == -128 else raw * 2.0 ** (subfile_exponent - 32)
        )
        offset += 32 + 4 * points


def test_omnic_values_match_the_stored_bytes(data):
    path = data / "formats" / "2-BaSO4_0.SPA"
    spectra, content = read_spectra(path), path.read_bytes()
    assert get_units(spectra) == ("cm-1", "absorbance")
    assert spectra.values.astype("<f4").tobytes() in content
    assert struct.pack("<ff", *spectra.axis.values[[0, -1]]) in content
    assert spectra.values.shape == (1, 11098)


@pytest.mark.parametrize(
    ("name", "expected_units"),
    [
        ("PE1800.DX", ("cm-1", "transmittance")),
        ("SPECFILE.DX", ("cm-1", "percent_transmittance")),
        ("nist_ethanol_nist_ir.jdx", ("um", "transmittance")),
    ],
)
def test_jcamp_matches_its_header(data, name, expected_units):
    path = data / "formats" / name
    header = {
        k: float(v) for k, v in re.findall(r"##(\w+)= *([\d.]+)\s*\n", path.read_text("latin-1"))
    }
    spectra = read_spectra(path)
    axis, values = spectra.axis.values, spectra.values[0]
    assert get_units(spectra) == expected_units
    assert (len(axis), axis[0], axis[-1]) == (header["NPOINTS"], header["FIRSTX"], header["LASTX"])
    np.testing.assert_allclose([values[0], values.max()], [header["FIRSTY"], header["MAXY"]], 1e-4)
    np.testing.assert_equal(values, jcamp.readfile(path)["y"])


def format_jcamp_block(table, title="t"):
    return (
        f"##TITLE={title}\n##JCAMP-DX=4.24 $$ a comment\n##XUNITS=NANOMETERS\n##YUNITS=ABSORBANCE\n"
        f"##XFACTOR=2\n##YFACTOR=0.5\n##FIRSTX=1000\n##LASTX=1018\n##NPOINTS=10\n{table}\n##END=\n"
    )


Y = [1, 2, 3, 3, 2, 1, 0, -1, -2, -3]
XYDATA_HEADER = "##XYDATA= (X++(Y..Y))\n"


@pytest.mark.parametrize(
    "table",
    [
        XYDATA_HEADER + "500 1 2 3 3 2\n505 1,0,-1,-2,-0.3E+01 $$ end",
        XYDATA_HEADER + "500+1+2+3+3+2+1+0-1-2-3",
        XYDATA_HEADER + "500ABCCBA@abc",
        XYDATA_HEADER + "500ABCTBA@abc",
        XYDATA_HEADER + "500AJJ%jjjjjj\n509c",
        XYDATA_HEADER + "500AJT%jX\n509c",
        XYDATA_HEADER + "500AJJC\n504Bj\n505Aj\n506@aj c",
        "##XYPOINTS=(XY..XY)\n" + "; ".join(f"{500 + n}, {y}" for n, y in enumerate(Y)),
    ],
)
def test_jcamp_is_scaled_in_every_compression(tmp_path, table):
    (tmp_path / "a.jdx").write_text(format_jcamp_block(table))
    spectra = read_spectra(tmp_path / "a.jdx")
    assert spectra.axis.values.tolist() == list(range(1000, 1020, 2))
    assert (2 * spectra.values[0]).tolist() == Y


def test_jcamp_gives_every_linked_block(tmp_path):
    blocks = format_jcamp_block(XYDATA_HEADER + "500AS0") + format_jcamp_block(
        XYDATA_HEADER + "500BS0"
    )
    (tmp_path / "a.txt").write_text(f"##TITLE=all\n##DATA TYPE=LINK\n{blocks}##END=\n")
    spectra = read_spectra(tmp_path / "a.txt")
    assert (spectra.ids, spectra.values.tolist()) == (("a#1", "a#2"), [[0.5] * 10, [1] * 10])


@pytest.mark.parametrize("lines", ["500AJJ%\n503Djjjjjj", "500ABC", "500As99999999999"])
def test_inconsistent_jcamp_is_rejected(tmp_path, lines):
    (tmp_path / "a.jdx").write_text(format_jcamp_block(XYDATA_HEADER + lines))
    with pytest.raises(InputError, match="damaged"):
        read_spectra(tmp_path / "a.jdx")


@pytest.mark.parametrize(
    ("name", "separator", "first"),
    [
        ("formats/auroranir_handheld_barley_sensAIfood.csv", ",", 8),
        ("formats/foss_xds_barleyground_sensAIfood.csv", ",", 8),
        ("sugarcane/Micronir1700rep1.CSV", ";", 1),
        ("sugarcane/Micronir1700rep2.CSV", ";", 1),
        ("sugarcane/Nirscan_nano.CSV", ";", 1),
    ],
)
def test_exported_tables_match_pandas(data, name, separator, first):
    frame = pd.read_csv(data / name, sep=separator)
    spectra = read_spectra(data / name)
    assert spectra.ids == tuple(map(str, frame.iloc[:, 0]))
    assert list(spectra.columns) == list(frame.columns[1:first])
    np.testing.assert_equal(spectra.axis.values, [float(label) for label in frame.columns[first:]])
    np.testing.assert_allclose(spectra.values, frame.iloc[:, first:].to_numpy(), rtol=1e-14)


def test_innospectra_gives_absorbance_and_not_the_raw_signals(data):
    path = data / "formats" / "innospectra_export.csv"
    nm, absorbance, reference, sample = np.loadtxt(
        path, delimiter=",", skiprows=29, encoding="utf-8"
    ).T
    spectra = read_spectra(path)
    assert get_units(spectra) == ("nm", "absorbance")
    np.testing.assert_equal(spectra.axis.values, nm)
    np.testing.assert_equal(spectra.values[0], absorbance)
    has_signal = sample > 0
    np.testing.assert_allclose(
        spectra.values[0, has_signal], np.log10(reference[has_signal] / sample[has_signal])
    )


def test_micronir_workbook_matches_openpyxl(data):
    path = data / "formats" / "micronir_forensic_T_avg.xlsx"
    header, *rows = openpyxl.load_workbook(path).active.values
    spectra = read_spectra(path)
    assert (spectra.ids, get_units(spectra)) == (
        tuple(row[0] for row in rows),
        ("nm", "absorbance"),
    )
    assert spectra.axis.values.tolist() == list(header[1:])
    assert spectra.values.tolist() == [list(row[1:]) for row in rows]


@pytest.mark.parametrize("name", EXTRAS)
def test_missing_extra_is_named(data, monkeypatch, name):
    module, extra = EXTRAS[name]
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(InputError, match=rf"calibd\[{extra}\]"):
        read_spectra(data / "formats" / name)


@pytest.mark.parametrize("name", [*EXTRAS, "Ft-ir.spc", "s_xy.spc"])
def test_truncated_file_is_rejected_without_output_unless_its_spectra_are_complete(
    data, tmp_path, capfd, name
):
    content, complete = (
        (data / "formats" / name).read_bytes(),
        read_spectra(data / "formats" / name),
    )
    for fraction in [0, 0.001, *np.arange(0.05, 1, 0.1), 0.99]:
        (tmp_path / name).write_bytes(content[: int(fraction * len(content))])
        try:
            spectra = read_spectra(tmp_path / name)
        except InputError as error:
            assert name in str(error)
        else:
            np.testing.assert_equal(spectra.values, complete.values)
    assert capfd.readouterr().out == ""
