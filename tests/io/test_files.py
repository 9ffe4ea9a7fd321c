"""Decoding of text files."""

import pytest

from calibd.errors import InputError
from calibd.io.files import read_text_lines

SPREADSHEET_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "cp1252"]
HEADER = "id," + ",".join(map(str, range(1100, 1500, 2))) + "\n"
VALUES = ",0.123456" * 200 + "\n"


@pytest.fixture
def assert_round_trip(tmp_path):
    def write_and_compare(lines, encoding):
        path = tmp_path / "table.csv"
        path.write_text("".join(lines), encoding=encoding, newline="\r\n")
        assert read_text_lines(path) == lines

    return write_and_compare


@pytest.mark.parametrize("encoding", SPREADSHEET_ENCODINGS)
@pytest.mark.parametrize("digit_count", [2**19 - 3, 2**19 - 2, 2**20])
def test_accent_at_a_buffer_boundary_is_decoded(assert_round_trip, encoding, digit_count):
    assert_round_trip(["1" * digit_count + "\n", "étalon,0.5\n", "2" * 2**19 + "\n"], encoding)


# In cp1252, each of these is also valid Shift-JIS.
@pytest.mark.parametrize("text", ["5 µm", "20 °C", "Pérez"])
@pytest.mark.parametrize("encoding", SPREADSHEET_ENCODINGS)
# charset-normalizer handles payloads from 10 MB differently.
@pytest.mark.parametrize("row_count", [2, 6000])
@pytest.mark.parametrize("is_in_header", [True, False])
def test_single_non_ascii_character_in_a_table_is_decoded(
    assert_round_trip, text, encoding, row_count, is_in_header
):
    rows = ["s" + VALUES] * row_count
    lines = [text + HEADER, *rows] if is_in_header else [HEADER, *rows, text + VALUES]
    assert_round_trip(lines, encoding)


@pytest.mark.parametrize("encoding", SPREADSHEET_ENCODINGS)
@pytest.mark.parametrize(
    "header", ["id,T (°C),µg/g,±,cm²", "Échantillon;Humidité (%);Größe", "€,€,€", "*****,-----"]
)
def test_header_dense_with_symbols_is_decoded(assert_round_trip, encoding, header):
    assert_round_trip([header + "\n", *["1,20.5,3.25,0.1,12\n"] * 3], encoding)


@pytest.mark.parametrize("encoding", ["shift_jis", "utf-8"])
@pytest.mark.parametrize(
    ("corner", "sample_id"), [("試料名,水分", "s1,10"), ("サンプル名", "s1"), ("id", "小麦1")]
)
def test_japanese_table_is_decoded(assert_round_trip, encoding, corner, sample_id):
    assert_round_trip([corner + HEADER.removeprefix("id"), sample_id + VALUES], encoding)


@pytest.mark.parametrize("content", [b"\x81 \x81 ", b"1,2\n" * 500 + b"\0" * 100])
def test_binary_content_is_rejected(tmp_path, content):
    (tmp_path / "table.csv").write_bytes(content)
    with pytest.raises(InputError, match="neither text"):
        read_text_lines(tmp_path / "table.csv")
