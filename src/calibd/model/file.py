"""The `.calib` file: a ZIP archive of JSON and arrays that is verified on every load.

docs/model-file.md specifies the format.
"""

import io
import os
import uuid
import zipfile
import zlib
from collections.abc import Callable
from os import PathLike
from pathlib import Path
from typing import Protocol

import msgspec
import numpy as np

from calibd.arrays import Floats
from calibd.errors import InputError
from calibd.model.packing import compute_digest, get_member_name, pack_record, unpack_record

FORMAT_VERSION = 1
# Enough for 5,000 calibration spectra of 6,000 channels, on both instruments.
MAX_MODEL_BYTES = 512 * 2**20
_MAX_JSON_BYTES = 16 * 2**20
_MAX_MEMBERS = 4096
_MANIFEST = "manifest.json"
_SELF_TEST = "self-test.json"
_ZIP_SIGNATURE = b"PK\x03\x04"
# What zipfile, msgspec and NumPy raise on malformed bytes.
_ARCHIVE_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError)
_DECODE_ERRORS = (*_ARCHIVE_ERRORS, ValueError, LookupError, TypeError, OverflowError)
# Relative tolerance of the self-test. Other processors and BLAS builds round differently by less,
# and a real fault is larger by orders of magnitude.
_TOLERANCE = 1e-6
# An ill-conditioned model, such as one of noise-free spectra, has larger rounding errors. It is
# also allowed this multiple of `estimate_rounding_error`.
_ROUNDING_MULTIPLE = 4.0
_PERTURBED_COPIES = 16
_RELATIVE_PERTURBATION = 1e-14


class StorableModel(Protocol):
    """What the file format needs of `Model`, which documents these members."""

    @property
    def id(self) -> str: ...
    def check_shapes(self) -> None: ...
    def select_test_spectra(self) -> Floats: ...
    def compute_test_outputs(self, spectra: Floats) -> Floats: ...


class _Version(msgspec.Struct, frozen=True):
    format_version: int


class _Manifest(_Version, frozen=True):
    id: str


class _SelfTest(msgspec.Struct, frozen=True, eq=False):
    """(scans, used channels) `spectra`, and the outputs that they gave when the file was saved."""

    spectra: Floats
    outputs: Floats = msgspec.field(name="answers")


class _UnsupportedFileError(InputError):
    """The file is unusable for a reason other than corruption; the message gives the remedy."""


def encode_model(model: StorableModel) -> bytes:
    """Return the bytes of a model file. They are reproducible, up to rounding in the self-test."""
    model.check_shapes()
    members, spectra = pack_record(model), model.select_test_spectra()
    manifest = msgspec.json.encode(_Manifest(FORMAT_VERSION, compute_digest(members)))
    self_test = pack_record(_SelfTest(spectra, model.compute_test_outputs(spectra)), _SELF_TEST)
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, data in ({_MANIFEST: manifest} | members | self_test).items():
            archive.writestr(zipfile.ZipInfo(name), data)
    check_model_size(buffer.tell(), "the model")
    return buffer.getvalue()


def decode_file[M: StorableModel](data: bytes, model_type: type[M], source: str) -> M:
    """Decode and verify the model file `data`; an InputError names it as `source`."""
    try:
        return _verify_members(_read_members(data), model_type)
    except _UnsupportedFileError as error:
        raise InputError(f"{source}: {error}") from None
    except _DECODE_ERRORS as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        raise InputError(
            f"{source}: the model file is damaged ({cause}); copy it again, or rebuild it"
        ) from None


def save(model: StorableModel, path: str | PathLike[str]) -> None:
    """Write a model file atomically: a crash or power cut leaves the old file or the new one.

    Parameters
    ----------
    model : Model
    path : str or path-like
        By convention it ends in `.calib`.
    """
    data, destination = encode_model(model), Path(path).resolve()
    temporary = destination.parent / f".{uuid.uuid4().hex}.partial"
    try:
        with temporary.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(destination)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        if temporary.exists():
            temporary.unlink()
    # The rename is durable once its directory is synced. Windows cannot open a directory.
    if os.name == "posix":
        descriptor = os.open(destination.parent, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def is_model_file(path: Path) -> bool:
    """Return whether `path` has the suffix or the signature of a model file, valid or not."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        header = file.read(64)
    has_signature = header.startswith(_ZIP_SIGNATURE) and _MANIFEST.encode() in header
    return path.suffix == ".calib" or has_signature


def check_model_size(byte_count: int, subject: str) -> None:
    """Raise an InputError about `subject` if `byte_count` exceeds `MAX_MODEL_BYTES`."""
    if byte_count > MAX_MODEL_BYTES:
        raise _UnsupportedFileError(
            f"{subject} takes {byte_count / 2**20:,.0f} MB, but a model may take "
            f"{MAX_MODEL_BYTES // 2**20} MB; fit on fewer samples, or crop the axis"
        )


@np.errstate(all="ignore")
def estimate_rounding_error(function: Callable[[Floats], Floats], spectra: Floats) -> Floats:
    """Return the largest range of each output of `function` under last-bit noise in `spectra`."""
    copies = np.repeat(spectra, _PERTURBED_COPIES, axis=0)
    noise = _RELATIVE_PERTURBATION * np.random.default_rng(0).normal(size=copies.shape)
    outputs = function(copies * (1 + noise))
    ranges = np.ptp(outputs.reshape(len(spectra), _PERTURBED_COPIES, -1), axis=1)
    return np.where(np.isfinite(ranges), ranges, 0).max(axis=0)


def _read_members(data: bytes) -> dict[str, bytes]:
    archive = zipfile.ZipFile(io.BytesIO(data)) if data.startswith(_ZIP_SIGNATURE) else None
    if archive is None or _MANIFEST not in archive.namelist():
        raise _UnsupportedFileError(
            "not a calibd model file; make one with `calibd fit` or `calibd import`"
        )
    entries, members = archive.infolist(), {}
    check_model_size(sum(entry.file_size for entry in entries), "unpacked, it")
    if len(entries) > _MAX_MEMBERS:
        raise ValueError(f"{len(entries):,} members, where a model has under {_MAX_MEMBERS:,}")
    for entry in entries:
        # Only these two methods stop decompressing at the requested size.
        if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError(f"{entry.filename} has an unsupported compression method")
        if entry.filename.endswith(".json") and entry.file_size > _MAX_JSON_BYTES:
            raise ValueError(f"{entry.filename} is over {_MAX_JSON_BYTES // 2**20} MB")
        with archive.open(entry) as member:
            members[entry.filename] = member.read(entry.file_size)
    return members


def _verify_members[M: StorableModel](members: dict[str, bytes], model_type: type[M]) -> M:
    version = msgspec.json.decode(members[_MANIFEST], type=_Version).format_version
    if version > FORMAT_VERSION:
        raise _UnsupportedFileError(
            f"the file has format {version}, but this calibd reads up to {FORMAT_VERSION}; "
            "upgrade calibd"
        )
    manifest = msgspec.json.decode(members[_MANIFEST], type=_Manifest)
    if compute_digest(members) != manifest.id:
        raise ValueError("its content does not match its hash")
    model = unpack_record(members, model_type)
    model.check_shapes()
    if model.id != manifest.id:
        array_names = (name for name in members if not name.endswith(".json"))
        if any(get_member_name(members[name]) != name for name in array_names):
            raise ValueError("an array does not match its hash")
        # Every member is intact, so decoding must have dropped an unknown field.
        raise _UnsupportedFileError(
            "the model uses a feature that this calibd lacks; upgrade calibd"
        )
    if not _passes_self_test(model, unpack_record(members, _SelfTest, _SELF_TEST)):
        raise _UnsupportedFileError(
            "the model does not reproduce the outputs stored with its test spectra; "
            "copy it again, and if that does not help, reinstall calibd and NumPy"
        )
    return model


def _passes_self_test(model: StorableModel, test: _SelfTest) -> bool:
    if test.spectra.shape != model.select_test_spectra().shape:
        return False
    outputs = model.compute_test_outputs(test.spectra)
    if outputs.shape != test.outputs.shape:
        return False
    scale = np.abs(np.where(np.isfinite(outputs), outputs, 0)).max(axis=0)
    # The first two outputs are ratios to a limit, and may themselves be only rounding error.
    scale[:2] += 1
    tolerance = _TOLERANCE * scale
    if np.allclose(outputs, test.outputs, 0, tolerance, equal_nan=True):
        return True
    rounding_error = estimate_rounding_error(model.compute_test_outputs, test.spectra)
    tolerance += _ROUNDING_MULTIPLE * rounding_error
    return np.allclose(outputs, test.outputs, 0, tolerance, equal_nan=True)
