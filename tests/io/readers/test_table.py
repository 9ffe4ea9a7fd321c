import csv
import io

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from calibd.errors import InputError
from calibd.io.files import MAX_FILE_BYTES
from calibd.io.readers import ReadOptions, read_spectra

NM = np.arange(1100, 1124, 2)
IDS = ("a1", "b 2", "Pérez", "d")
OIL = [3.5, 4.25, 10.0, 0.125]
VALUES = np.round(0.4 + np.outer([1, 3, 2, 4], np.sin(NM / 20)) / 20, 5)
FRAME = pd.DataFrame(VALUES, columns=NM, index=pd.Index(IDS, name="id"))
LABELLED = FRAME.assign(oil=OIL)[["oil", *NM]]
CANONICAL_CSV = LABELLED.to_csv(lineterminator="\n")
HEADER, BODY = CANONICAL_CSV.split("\n", 1)


@pytest.fixture
def read_text(tmp_path):
    def write_and_read(text, encoding="utf-8", name="scan.csv", **options):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return read_spectra(tmp_path / name, ReadOptions(**options))

    return write_and_read


def assert_expected_spectra(spectra, ids=IDS):
    assert spectra.ids == ids
    assert spectra.axis.values.tolist() == NM.tolist()
    assert spectra.values.tolist() == VALUES[: len(ids)].tolist()


def label_channels(template):
    return LABELLED.rename(columns={nm: template.format(nm) for nm in NM})


TABLE_VARIANTS = {
    "semicolons and decimal commas": LABELLED.to_csv(sep=";", decimal=","),
    "quoted decimal commas": LABELLED.to_csv(decimal=","),
    "tabs": LABELLED.to_csv(sep="\t"),
    "spaces": LABELLED.to_csv(sep=" "),
    "all quoted": LABELLED.to_csv(quoting=csv.QUOTE_ALL),
    "CR": CANONICAL_CSV.replace("\n", "\r"),
    "padded": CANONICAL_CSV.replace(",", " ;  "),
    "trailing separators": CANONICAL_CSV.replace("\n", ",\r\n"),
    "trailing separators below the header": HEADER + "\n" + BODY.replace("\n", ",\n"),
    "titles": "Corn, 2020\nOperator:,Ann\nRange,1100,1122\n,,\n" + CANONICAL_CSV,
    "units row": HEADER + "\n,%" + ",AU" * len(NM) + "\n" + BODY,
    "pixel numbers above": "pixel,," + ",".join(map(str, range(len(NM)))) + "\n" + CANONICAL_CSV,
    "summary and remark": CANONICAL_CSV + "Mean,4" + ",0.4" * len(NM) + "\nEnd of report\n",
    "a total that includes the header": CANONICAL_CSV
    + "Total,18,"
    + ",".join(map(str, NM + VALUES.sum(0))),
    "joined exports": CANONICAL_CSV.replace("Pérez", HEADER + "\nPérez"),
    "X1100": label_channels("X{}").to_csv(),
    "1100 nm": label_channels("{} nm").to_csv(),
    "spc.1100": label_channels("spc.{}").to_csv(),
    "1100,0": label_channels("{},0").to_csv(sep=";", decimal=","),
    "1100.0 over decimal commas": label_channels("{}.0").to_csv(sep=";", decimal=","),
    "row counter": LABELLED.reset_index().to_csv(),
    "row counter saved twice": LABELLED.reset_index().rename_axis("Unnamed: 0").to_csv(),
    "shuffled index": LABELLED.reset_index().set_axis([7, 2, 9, 4]).to_csv(),
    "R's write.table": LABELLED.to_csv(sep="\t", index_label=False),
    "lab values last": LABELLED[[*NM, "oil"]].to_csv(),
    "a note among the channels": LABELLED.assign(note="x")[
        ["oil", *NM[:5], "note", *NM[5:]]
    ].to_csv(),
    "id last": LABELLED.reset_index()[["oil", *NM, "id"]].to_csv(index=False),
    "channels out of order": LABELLED[["oil", *NM[6:], *NM[:6]]].to_csv(),
    "lab values named like channels": LABELLED.assign(C16=1, C18=2).to_csv(),
    "a long name": LABELLED.assign(
        **{"Trockensubstanzgehaltsbestimmungsverfahren des Labors": "x"}
    ).to_csv(),
    "no leading zeros": CANONICAL_CSV.replace(",0.", ",."),
    "joined exports with byte order marks": CANONICAL_CSV.replace(
        "Pérez", f"\ufeff{HEADER}\nPérez"
    ),
    "joined exports, X1100": label_channels("X{}")[:2].to_csv()
    + label_channels("X{}")[2:].to_csv(),
    "merged cells over the header": f"id,Lab,Spectrum\n{HEADER.removeprefix('id')}\n{BODY}",
    "pandas' header of two levels": pd.concat(
        {"lab": LABELLED[["oil"]], "nir": FRAME}, axis=1
    ).to_csv(),
    "a column named by a year": LABELLED.assign(**{"2024": 1}).to_csv(),
    "a position in the tray": LABELLED.reset_index(names="Lot").rename_axis("Pos").to_csv(),
    "a shared date first": LABELLED.reset_index(names="Lot")
    .set_axis(pd.Index(["2024-01-01"] * 4, name="Date"))
    .to_csv(),
    "a note of many lines": LABELLED.assign(note="a;\nb;\nc;\nd").to_csv(),
    "in columns, lab values last": LABELLED[[*NM, "oil"]].T.to_csv(),
    "in columns, with a margin": "".join(
        f",,{line}\n" for line in LABELLED.T.to_csv().splitlines()
    ),
    "in columns": LABELLED.T.rename_axis("id").to_csv(),
    "in columns, X1100": label_channels("X{}").T.to_csv(),
    "in columns, decimal commas": "Title\n\n" + LABELLED.T.to_csv(sep=";", decimal=","),
}


@pytest.mark.parametrize("variant", TABLE_VARIANTS)
def test_table_variant_gives_the_same_spectra(read_text, variant):
    spectra = read_text(TABLE_VARIANTS[variant])
    assert_expected_spectra(spectra)
    assert spectra.get_numbers("oil").tolist() == OIL


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_spreadsheet_encodings_are_read(read_text, encoding):
    assert_expected_spectra(read_text(CANONICAL_CSV, encoding))


@pytest.mark.parametrize(
    "text", [FRAME.T.reset_index(names="nm").to_csv(), FRAME.T.assign(nm=NM).to_csv(index=False)]
)
def test_axis_may_be_a_later_column(read_text, text):
    assert_expected_spectra(read_text(text))


def test_axis_may_be_repeated_beside_each_spectrum(read_text):
    lines = [",,".join(IDS) + ",,", "Wavelength (nm),Abs," * 4]
    lines += ["".join(f"{nm},{v}," for v in VALUES[:, index]) for index, nm in enumerate(NM)]
    spectra = read_text("\n".join([*lines, "", "Collection time,12:00"]))
    assert_expected_spectra(spectra)
    assert (spectra.axis.unit, spectra.unit) == ("nm", "absorbance")


@pytest.mark.parametrize(
    ("titles", "line", "units"),
    [
        ("", "{},{}", ("", "")),
        ("", "{}  {}", ("", "")),
        ("x,y\n", "{},{}", ("", "")),
        ("Wavenumber;%T\n", "{};{}", ("cm-1", "percent_transmittance")),
        ("Wavelength (nm)\tReflectance\n", "{}\t{}", ("nm", "reflectance")),
        (
            "XUNITS,NANOMETERS\nYUNITS,ABSORBANCE\nNPOINTS,12\nXYDATA\n",
            "{},{}",
            ("nm", "absorbance"),
        ),
        ("Transmission cell, 4 cm-1 resolution\n\n", "{},{}", ("", "")),
    ],
)
def test_two_columns_are_one_spectrum_named_after_the_file(read_text, titles, line, units):
    spectra = read_text(titles + "\n".join(map(line.format, NM, VALUES[0], strict=False)))
    assert_expected_spectra(spectra, ("scan",))
    assert (spectra.axis.unit, spectra.unit) == units


def test_spectra_with_separate_axes_are_resampled_onto_the_first(read_text):
    lines = [f"{nm},{nm / 2000},{nm + 0.3},{(nm + 0.3) / 1000}" for nm in NM]
    spectra = read_text("\n".join(["nm,a,nm,b", *lines]))
    assert (spectra.ids, spectra.axis.values.tolist()) == (("a", "b"), NM[1:].tolist())
    np.testing.assert_allclose(spectra.values, [NM[1:] / 2000, NM[1:] / 1000])


def test_secondary_axis_column_is_not_a_spectrum(read_text):
    axis_columns = {"Pixel": range(len(NM)), "Wavelength": NM, "Wavenumber (cm-1)": 1e7 / NM}
    frame = pd.DataFrame(axis_columns | dict(zip(IDS, VALUES, strict=True)))
    assert_expected_spectra(read_text(frame.to_csv(index=False)))


@pytest.mark.parametrize("transposed", [False, True])
def test_zero_in_the_corner_is_not_a_channel(read_text, transposed):
    frame = FRAME.set_axis([1, 2, 3, 4])
    assert_expected_spectra(
        read_text("0" + (frame.T if transposed else frame).to_csv()), ("1", "2", "3", "4")
    )


@pytest.mark.parametrize(
    ("axis_prefix", "values_prefix", "unit"),
    [("", "", ""), ("# ", "", ""), ("Wavelength,", "%T,", "percent_transmittance")],
)
def test_two_rows_are_one_spectrum_named_after_the_file(
    read_text, axis_prefix, values_prefix, unit
):
    spectra = read_text(
        f"{axis_prefix}{','.join(map(str, NM))}\n{values_prefix}{','.join(map(str, VALUES[0]))}\n"
    )
    assert_expected_spectra(spectra, ("scan",))
    assert spectra.unit == unit


def test_sample_id_column_is_preferred_to_timestamps(read_text):
    frame = FRAME.iloc[[0] * 5 + [1] * 5].reset_index(names="Sample ID")
    times = pd.date_range("2024-01-01", periods=10, freq="min", name="Timestamp")
    assert read_text(frame.set_axis(times).to_csv()).ids == (IDS[0],) * 5 + (IDS[1],) * 5


def test_space_delimiter_with_decimal_commas_is_read(read_text):
    text = "\n".join(map("{:.1f} {}".format, NM, VALUES[0], strict=False)).replace(".", ",")
    assert_expected_spectra(read_text(text), ("scan",))


@pytest.mark.parametrize(
    "ids", [(100, 101, 102, 103), (1001, 1002, 1003, 1004), (7693, 7736, 7800, 7803)]
)
@pytest.mark.parametrize("transposed", [False, True])
def test_numeric_ids_are_distinguished_from_the_axis(read_text, ids, transposed):
    frame = FRAME.set_axis(ids)
    assert_expected_spectra(
        read_text((frame.T if transposed else frame).to_csv()), tuple(map(str, ids))
    )


def test_ambiguous_layout_requires_the_layout_option(read_text):
    noise = np.random.default_rng(0).random((12, 12))
    text = pd.DataFrame(noise, index=NM + 500, columns=NM).to_csv()
    with pytest.raises(InputError, match="--layout rows or --layout columns"):
        read_text(text)
    assert read_text(text, layout="rows").values.tolist() == noise.tolist()
    assert read_text(text, layout="columns").values.tolist() == noise.T.tolist()


@pytest.mark.parametrize("transposed", [False, True])
def test_uneven_axis_of_a_filter_instrument_is_read(read_text, transposed):
    frame = FRAME.iloc[:, [0, 1, 6, 7, 11]]
    spectra = read_text((frame.T if transposed else frame).to_csv().removeprefix("id"))
    assert (spectra.ids, spectra.values.tolist()) == (IDS, frame.to_numpy().tolist())


def test_unnamed_row_counter_is_the_id_only_on_request(read_text):
    text = LABELLED.reset_index(drop=True).to_csv()
    assert_expected_spectra(read_text(text), ("scan#1", "scan#2", "scan#3", "scan#4"))
    assert_expected_spectra(read_text(text, id_column="1"), ("0", "1", "2", "3"))


def test_unit_of_the_first_column_is_not_the_axis_unit(read_text):
    spectra = read_text(FRAME.set_axis(pd.Index([5, 9, 20, 7], name="coating (µm)")).to_csv())
    assert spectra.axis.unit == ""


def test_unit_options_apply_only_where_the_file_states_none(read_text):
    spectra = read_text(label_channels("{} nm").to_csv(), axis_unit="cm-1", unit="%R")
    assert (spectra.axis.unit, spectra.unit) == ("nm", "percent_reflectance")


@pytest.mark.parametrize("cell", ["", "NA", "#N/A", "nan", "-"])
def test_missing_value_is_nan(read_text, cell):
    values = read_text(CANONICAL_CSV.replace(f",{VALUES[1, 3]},", f",{cell},")).values
    assert np.argwhere(values != VALUES).tolist() == [[1, 3]]
    assert np.isnan(values[1, 3])


def test_missing_values_and_comments_keep_the_row_order_across_batches(read_text):
    values = np.random.default_rng(0).random((100, len(NM)))
    values[[0, 31, 32, 99], 3] = np.nan
    frame = pd.DataFrame(values, columns=NM, index=[f"s{row}" for row in range(100)])
    spectra = read_text(frame.to_csv().replace("s70,", "# comment\ns70,"))
    assert spectra.ids == tuple(frame.index)
    np.testing.assert_equal(spectra.values, values)


def test_shift_jis_table_is_read(read_text):
    spectra = read_text(CANONICAL_CSV.replace("Pérez", "小麦").replace("oil", "油分"), "shift_jis")
    assert_expected_spectra(spectra, ("a1", "b 2", "小麦", "d"))
    assert list(spectra.columns) == ["油分"]


def test_sample_without_values_keeps_its_row(read_text):
    spectra = read_text(CANONICAL_CSV + "e,1.5" + "," * len(NM) + "\n")
    assert spectra.ids[-1] == "e"
    assert np.isnan(spectra.values[-1]).all()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "empty"),
        (HEADER, "only one row"),
        (CANONICAL_CSV[:-30], "line 5: 11 cells where the others have 14"),
        (CANONICAL_CSV.replace("b 2", "b,2"), "line 3: 15 cells"),
        (
            CANONICAL_CSV.replace(f",{VALUES[1, 3]},", ",0.4x,"),
            "line 3, column 6: '0.4x' is not a number",
        ),
        (CANONICAL_CSV.replace("1104", "1102"), "line 1: .* 1102 follows 1102"),
        (BODY, "no axis"),
        (CANONICAL_CSV + CANONICAL_CSV.replace(",1100,", ",1100.1,"), "line 6: a second header"),
        (
            label_channels("X{}").to_csv() + label_channels("X{}.5").to_csv(),
            "line 6: a second header",
        ),
        (FRAME.T.to_csv() + FRAME.T.to_csv(), "line 15: a second table"),
        (
            "".join(map("{},{}\n".format, NM, VALUES[0], strict=False)).replace(".", ","),
            "line 1: commas",
        ),
        (np.sin(40 * FRAME).to_csv(header=False, index=False), "no axis"),
        ("Sample,oil\n" + "".join(f"{100 + n},{n * 7 % 5}.5\n" for n in range(20)), "no axis"),
        (FRAME.T.to_csv().replace("1110", "11l0"), "line 7: values without a position"),
        ("\0" * 100, "neither text"),
    ],
)
def test_invalid_table_is_rejected_with_the_location(read_text, text, message):
    with pytest.raises(InputError, match=rf"scan\.csv.*{message}"):
        read_text(text)


def test_accent_late_in_a_large_file_is_decoded(read_text):
    spectra = read_text(
        CANONICAL_CSV.replace("Pérez", (" " * 2**20 + "\n") * 5 + "Pérez"), "cp1252"
    )
    assert_expected_spectra(spectra)


def test_oversized_file_is_rejected_before_reading(tmp_path):
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(MAX_FILE_BYTES + 1)
    with pytest.raises(InputError, match="limit of 512 MB"):
        read_spectra(tmp_path / "huge.csv")


def test_only_sheet_with_spectra_is_selected(tmp_path):
    path, workbook = tmp_path / "workbook.xlsx", openpyxl.Workbook()
    for row in (["by", "Ann"], ["on", "Monday"]):
        workbook.active.append(row)
    sheet = workbook.create_sheet("NIR")
    for row in (["Corn"], [], ["id", *NM.tolist()], *([7 + n, *VALUES[n]] for n in range(4))):
        sheet.append(row)
    workbook.save(path)
    assert_expected_spectra(read_spectra(path), ("7", "8", "9", "10"))
    workbook.copy_worksheet(sheet)
    workbook.save(path)
    with pytest.raises(InputError, match=r"'NIR' and sheet 'NIR Copy'.*--sheet"):
        read_spectra(path)
    assert len(read_spectra(path, ReadOptions(sheet="NIR Copy"))) == 4


@settings(max_examples=150)
@given(
    seed=st.integers(0, 2**16),
    shape=st.tuples(st.integers(2, 9), st.integers(8, 70)),
    grid=st.sampled_from([(1100, 2), (908.1, 6.194), (9000, -7.7), (1.1, 0.004), (0.2, 0.01)]),
    style=st.sampled_from([",.", ";.", ";,", "\t.", "\t,", ",,", "|."]),
    scale=st.sampled_from([1e-6, 1, 100, 6e4]),
    number_format=st.sampled_from(["{!r}", "{:.5e}", "{:.7f}", "{:+.7f}"]),
    ids=st.sampled_from(["s{}", "corn {}", "00{}", "{}-B", "lot;{},x"]),
    title=st.sampled_from([[], [["Export"]], [["Date:", "2020-01-01"], []]]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    transposed=st.booleans(),
)
def test_any_combination_of_dialects_is_read_exactly(
    tmp_path_factory,
    seed,
    shape,
    grid,
    style,
    scale,
    number_format,
    ids,
    title,
    quoting,
    transposed,
):
    axis = np.round(grid[0] + grid[1] * np.arange(shape[1]), 4).tolist()
    walk = np.random.default_rng(seed).normal(size=shape).cumsum(axis=1) * scale / 10
    texts = [[number_format.format(value) for value in row] for row in walk.tolist()]
    names = tuple(ids.format(row + 1) for row in range(shape[0]))
    rows = [
        [name, *(str(cell).replace(".", style[1]) for cell in cells)]
        for name, cells in zip(["", *names], [axis, *texts], strict=True)
    ]
    stream = io.StringIO()
    writer = csv.writer(stream, delimiter=style[0], quoting=quoting)
    writer.writerows([*title, *(zip(*rows, strict=True) if transposed else rows)])
    path = tmp_path_factory.getbasetemp() / "mixture.csv"
    path.write_bytes(stream.getvalue().encode())
    spectra = read_spectra(path)
    assert (spectra.ids, spectra.axis.values.tolist()) == (names, axis)
    assert spectra.values.tolist() == [[float(text) for text in row] for row in texts]


@settings(max_examples=200)
@given(
    st.sampled_from(sorted(TABLE_VARIANTS)),
    st.lists(
        st.tuples(st.floats(0, 1), st.integers(0, 400), st.text(',;\t\n"0.-eX ', max_size=3)),
        max_size=3,
    ),
)
def test_corrupt_table_raises_only_input_error(tmp_path_factory, variant, edits):
    text = TABLE_VARIANTS[variant]
    for fraction, length, insert in edits:
        index = int(fraction * len(text))
        text = text[:index] + insert + text[index + length :]
    path = tmp_path_factory.getbasetemp() / "corrupt.csv"
    path.write_bytes(text.encode())
    try:
        spectra = read_spectra(path)
    except InputError as error:
        assert "corrupt.csv" in str(error)
    else:
        assert spectra.values.shape == (len(spectra.ids), len(spectra.axis))
