import io
import json
import os
import subprocess
import sys
import zipfile
from contextlib import suppress
from functools import cache
from pathlib import Path

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import structs
from numpy.testing import assert_allclose, assert_array_equal

import calibd
from calibd import InputError
from calibd.model import file, packing
from calibd.model.model import decode_model
from calibd.model.records import Provenance
from calibd.model.steps import Snv
from calibd.sim.process import SimulatedProcess
from tests.support.transfer_fixture import get_transfer_fixture, get_transferred_model

# Written once from simulated spectra, with a step of every kind. Never regenerate it: it stands
# for users' files of this format.
FORMAT_1 = Path(__file__).with_name("format-1.calib")


@cache
def read_members():
    with zipfile.ZipFile(FORMAT_1) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def create_zip(contents, compression=zipfile.ZIP_STORED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", compression) as archive:
        for name, data in contents.items():
            archive.writestr(name, data)
    return buffer.getvalue()


def edit_record(mutate_record):
    """The file with its record changed, and its hash made to match."""
    record = json.loads(read_members()["record.json"])
    mutate_record(record)
    canonical = json.dumps(record, sort_keys=True, separators=(",", ":"))
    contents = read_members() | {"record.json": canonical.encode()}
    manifest = json.dumps({"format_version": 1, "id": packing.compute_digest(contents)})
    return create_zip(contents | {"manifest.json": manifest})


def test_save_and_load_round_trip(tmp_path):
    model, scans = get_transferred_model(), get_transfer_fixture().secondary_test
    model.save(tmp_path / "a.calib")
    loaded = calibd.load(tmp_path / "a.calib")
    assert (loaded.id, loaded.provenance.parent) == (model.id, get_transfer_fixture().model.id)
    assert_allclose(loaded.predict(scans).values, model.predict(scans).values, rtol=1e-12)
    assert_array_equal(loaded.standards.secondary, model.standards.secondary)
    assert os.listdir(tmp_path) == ["a.calib"]  # noqa: PTH208


def test_format_1_keeps_its_id_and_predictions():
    model = calibd.load(FORMAT_1)
    assert model.id == "213192388178"
    (row,) = model.predict(model.expected_spectra[0]).to_rows()
    assert list(row.values()) == pytest.approx(
        [10.1101551, 9.6992527, 10.5210576, 0.0735591, 0.0147991], abs=1e-6
    )
    assert decode_model(file.encode_model(model)).id == model.id


def test_id_is_a_content_hash():
    model = get_transfer_fixture().model
    assert calibd.fit(get_transfer_fixture().calibration, model.targets).id == model.id
    assert structs.replace(model, instrument="line1").id != model.id
    assert structs.replace(model, expected_spectra=model.expected_spectra + 1e-12).id != model.id


def test_new_field_at_its_default_keeps_the_id():
    class ExtendedProvenance(Provenance, frozen=True):
        approver: str = ""
        weights: dict[str, float] = {}  # noqa: RUF012

    def compute_id(record):
        return packing.compute_digest(packing.pack_record(record))

    assert compute_id(ExtendedProvenance("fit", "pls")) == compute_id(Provenance("fit", "pls"))
    assert compute_id(ExtendedProvenance("fit", "pls", approver="x")) != compute_id(
        Provenance("fit", "pls")
    )


def test_non_finite_metrics_round_trip():
    metrics = {"r2": {"a": float("-inf"), "b": 2, "c": np.float64(0.5)}}
    model = structs.replace(
        get_transfer_fixture().model, provenance=Provenance("fit", "pls", metrics=metrics)
    )
    assert decode_model(file.encode_model(model)).provenance.metrics == metrics


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (lambda: b"", "not a calibd model"),
        (lambda: b"id,1100,1102\n", "not a calibd model"),
        (lambda: create_zip({"xl/workbook.xml": "<a/>"}), "not a calibd model"),
        (lambda: FORMAT_1.read_bytes()[:-40], "damaged"),
        (lambda: create_zip(read_members(), zipfile.ZIP_BZIP2), "unsupported compression method"),
        (
            lambda: create_zip(read_members() | {"manifest.json": '{"format_version": 2}'}),
            "format 2.*upgrade",
        ),
        (
            lambda: create_zip(
                read_members() | {"manifest.json": '{"format_version": 1, "id": "0"}'}
            ),
            "hash",
        ),
        (
            lambda: create_zip({k: v for k, v in read_members().items() if "self" not in k}),
            "is missing",
        ),
        (lambda: edit_record(lambda r: r.update(gadget=1)), "feature that this calibd lacks"),
        (lambda: edit_record(lambda r: r.update(window=[0, 10**9])), "window lies outside"),
        (
            lambda: edit_record(lambda r: r["domain"]["loadings"]["shape"].reverse()),
            "shape of the loadings",
        ),
        (lambda: edit_record(lambda r: r["domain"]["mean"].update(dtype="O")), "not allowed"),
        (lambda: edit_record(lambda r: r["domain"].update(q_limit=0)), "not a positive number"),
        (lambda: edit_record(lambda r: r["domain"].update(t2_limit=1)), "test spectra"),
        (
            lambda: edit_record(lambda r: r.update(correction=[{"type": "snv"}] * 999)),
            "too many steps",
        ),
        (
            lambda: edit_record(lambda r: r.update(targets=[*map(str, range(101))])),
            "too many targets",
        ),
        (
            lambda: create_zip(read_members() | {f"{index}": b"" for index in range(4096)}),
            "members, where",
        ),
        (lambda: create_zip(read_members() | {"record.json": b" " * (2**24 + 1)}), "over 16 MB"),
    ],
)
def test_invalid_file_error_names_the_cause(data, message):
    with pytest.raises(InputError, match=f"^a.calib: .*{message}"):
        decode_model(data(), "a.calib")


@pytest.mark.parametrize("name", ["manifest.json", "record.json", "self-test.json"])
@pytest.mark.parametrize("opening", [b"[", b'{"a":'])
def test_deep_json_nesting_is_rejected(name, opening):
    contents = read_members() | {name: b'{"deep":' + opening * 1_000_000}
    if name == "record.json":
        contents["manifest.json"] = json.dumps(
            {"format_version": 1, "id": packing.compute_digest(contents)}
        )
    with pytest.raises(InputError, match="damaged"):
        decode_model(create_zip(contents))


def test_self_test_tolerates_another_blas_kernel(tmp_path):
    process = SimulatedProcess(0, channels=300)
    noise_free = calibd.fit(process.collect_samples(60), "moisture")
    paths = [FORMAT_1, tmp_path / "noise-free.calib", tmp_path / "transferred.calib"]
    noise_free.save(paths[1])
    get_transferred_model().save(paths[2])
    # Kernels without fused multiply-add, where OpenBLAS has them.
    subprocess.run(
        [sys.executable, "-c", "import calibd, sys; [*map(calibd.load, sys.argv[1:])]", *paths],
        env=os.environ | {"OPENBLAS_CORETYPE": "Nehalem"},
        check=True,
    )


def test_modified_array_fails_its_hash():
    name = json.loads(read_members()["record.json"])["domain"]["mean"]["member"]
    with pytest.raises(InputError, match="array does not match its hash"):
        decode_model(create_zip(read_members() | {name: bytes(len(read_members()[name]))}))


def test_changed_arithmetic_fails_the_self_test(monkeypatch):
    data = file.encode_model(calibd.load(FORMAT_1))
    original = Snv.__call__
    monkeypatch.setattr(Snv, "__call__", lambda step, spectra: 1.01 * original(step, spectra))
    with pytest.raises(InputError, match="test spectra"):
        decode_model(data)


def test_a_repacked_file_opens():
    assert (
        decode_model(create_zip(read_members(), zipfile.ZIP_DEFLATED)).id
        == calibd.load(FORMAT_1).id
    )


def test_oversize_file_is_rejected_before_reading(tmp_path, monkeypatch):
    monkeypatch.setattr(file, "MAX_MODEL_BYTES", 2**20)
    bomb = create_zip(read_members() | {"arrays/0": bytes(2**22)}, zipfile.ZIP_DEFLATED)
    with pytest.raises(InputError, match="unpacked, it takes 4 MB, but a model may take 1 MB"):
        decode_model(bomb)
    (tmp_path / "big.calib").write_bytes(bytes(2**21))
    with pytest.raises(InputError, match="takes 2 MB"):
        calibd.load(tmp_path / "big.calib")


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def raise_disk_full(_):
        raise OSError(28, "No space left on device")

    path = tmp_path / "a.calib"
    path.write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match=r"a\.calib"):
        calibd.save(get_transfer_fixture().model, path)
    assert [(item.name, item.read_bytes()) for item in tmp_path.iterdir()] == [("a.calib", b"old")]


@given(st.lists(st.tuples(st.integers(-3000, 3000), st.integers(0, 255)), min_size=1, max_size=4))
def test_damaged_bytes_give_the_same_model_or_an_error(changes):
    data = bytearray(FORMAT_1.read_bytes())
    for index, byte in changes:
        data[index] = byte
    with suppress(InputError):
        assert decode_model(bytes(data)).id == calibd.load(FORMAT_1).id


VALUES = st.none() | st.integers(-(2**63), 2**63) | st.integers(-2, 50) | st.text(max_size=3)


@given(st.data())
def test_any_edit_of_the_record_gives_a_working_model_or_an_error(data):
    def mutate_record(node):
        key = data.draw(
            st.sampled_from(sorted(node) if isinstance(node, dict) else range(len(node)))
        )
        if isinstance(node[key], dict | list) and node[key] and data.draw(st.integers(0, 5)):
            mutate_record(node[key])
        else:
            node[key] = data.draw(VALUES | st.lists(VALUES, max_size=3))

    with suppress(InputError):
        model = decode_model(edit_record(mutate_record))
        assert len(model.predict(np.ones(len(model.axis)))) == 1


def test_renamed_field_keeps_its_stored_key_and_value():
    class Original(msgspec.Struct):
        limit: float = 1.0

    class Renamed(msgspec.Struct):
        max_ratio: float = msgspec.field(default=1.0, name="limit")

    for value in (1.0, 2.5):
        stored = packing.pack_record(Original(value))
        assert packing.pack_record(Renamed(value)) == stored
        assert packing.unpack_record(stored, Renamed).max_ratio == value
