"""The registry of file formats, and `read_spectra`, which dispatches on it."""

import logging
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec import structs

from calibd.errors import InputError
from calibd.io.files import check_file_size, is_spectra_filename, read_file_header
from calibd.io.pulse_files import DOTTHZ_SUFFIX
from calibd.io.readers import dotthz, jcamp, omnic, opus, spc
from calibd.io.readers.base import NoSpectraError, ReadOptions, concatenate_spectra
from calibd.io.readers.table.reader import read_table
from calibd.spectra.axis import parse_axis_unit
from calibd.spectra.pairing import format_ids
from calibd.spectra.table import Spectra
from calibd.spectra.units import parse_signal_unit

_log = logging.getLogger(__name__)
# A fractional transmittance or reflectance exceeds 1 through noise or a dark reference, but only
# slightly.
_MAX_FRACTIONAL_VALUE = 2.0
_PROGRESS_BAR_THRESHOLD = 200

type Reader = Callable[[Path, ReadOptions], Spectra]


class FileFormat(NamedTuple):
    """How to recognize and read one file format.

    Attributes
    ----------
    signature : bytes or None
        A regular expression that matches at the start of the file. It takes precedence over the
        suffixes of all formats.
    suffixes : tuple of str
        In lower case, with the dot.
    reader : callable
        From a path and `ReadOptions` to `Spectra`, with the units that the file states.
    """

    signature: bytes | None
    suffixes: tuple[str, ...]
    reader: Reader


# A file that matches none of these is read as a table: delimited text or a workbook.
FILE_FORMATS = (
    FileFormat(None, (DOTTHZ_SUFFIX,), dotthz.read_dotthz_spectra),
    FileFormat(jcamp.SIGNATURE, (".dx", ".jdx"), jcamp.read_jcamp),
    FileFormat(omnic.SIGNATURE, (".spa", ".spg"), omnic.read_omnic),
    FileFormat(opus.SIGNATURE, (), opus.read_opus),
    FileFormat(None, (".spc",), spc.read_spc),
)


def read_spectra(path: str | Path, options: ReadOptions | None = None) -> Spectra:
    """Read the spectra in a file of any supported format, or in a directory of such files.

    Parameters
    ----------
    path : str or Path
        A table (delimited text or a workbook), a JCAMP-DX, OPUS, SPC, OMNIC or dotTHz file, or an
        index of THz pulses. The files of a directory are read in natural order, `s2` before `s10`.
    options : ReadOptions, optional
        What the file does not state itself, such as its units.

    Returns
    -------
    Spectra
        One row per spectrum. Its `notes` describe how the file was interpreted.

    Raises
    ------
    InputError
        If the file is unreadable, ambiguous or too large, or its reader's extra is not installed.
    """
    path = Path(path)
    read = _read_directory if path.is_dir() else _read_file
    return read(path, options or ReadOptions())


def _read_file(path: Path, options: ReadOptions) -> Spectra:
    try:
        check_file_size(path)
        spectra = _select_reader(path)(path, options)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror or error}") from error
    return _resolve_units(spectra, options)


def _select_reader(path: Path) -> Reader:
    header = read_file_header(path)
    matches = [f for f in FILE_FORMATS if f.signature and re.match(f.signature, header)]
    matches += [f for f in FILE_FORMATS if path.suffix.lower() in f.suffixes]
    return matches[0].reader if matches else read_table


def _resolve_units(spectra: Spectra, options: ReadOptions) -> Spectra:
    """Fill in from `options` the units that the file does not state.

    The file takes precedence, since one command may read files with and without stated units.
    """
    given_axis_unit, given_unit = (
        parse_axis_unit(options.axis_unit),
        parse_signal_unit(options.unit),
    )
    axis = spectra.axis.to_unit(spectra.axis.unit or given_axis_unit)
    unit, notes = spectra.unit, spectra.notes
    if given_unit and unit.removeprefix("percent_") in ("", given_unit.removeprefix("percent_")):
        unit = given_unit
    # Over a tenth of the values must be too large, so that a few noisy channels do not count.
    elif unit in ("transmittance", "reflectance") and (
        np.mean(spectra.values > _MAX_FRACTIONAL_VALUE) > 0.1
    ):
        notes += (f"{unit} taken to be in percent, since values exceed {_MAX_FRACTIONAL_VALUE:g}",)
        unit = f"percent_{unit}"
    for option, given, stated in (
        ("--axis-unit", given_axis_unit, axis.unit),
        ("--unit", given_unit, unit),
    ):
        if given and given != stated:
            _log.warning("%s states %s, so %s does not apply to it", spectra.source, stated, option)
    return structs.replace(spectra, axis=axis, unit=unit, notes=notes)


def _read_directory(directory: Path, options: ReadOptions) -> Spectra:
    paths = [p for p in directory.iterdir() if is_spectra_filename(p.name) and p.is_file()]
    paths.sort(key=_get_natural_sort_key)
    if len(paths) > _PROGRESS_BAR_THRESHOLD:
        from tqdm import tqdm

        paths = tqdm(paths, unit="file", delay=1, leave=False, disable=None)
    parts, skipped = [], []
    for path in paths:
        try:
            parts.append(_read_file(path, options))
        except NoSpectraError:
            skipped.append(path.name)
    if not parts:
        detail = f"; {format_ids(skipped)} hold something else" if skipped else ""
        raise InputError(f"{directory}: no file of spectra directly in the directory{detail}")
    notes = [f"a directory of {len(parts)} files"]
    if skipped:
        notes.append(f"left out {format_ids(skipped)}: no spectra in them")
        _log.warning("%s: %s", directory, notes[-1])
    spectra = concatenate_spectra(parts, str(directory))
    return structs.replace(spectra, source=str(directory), notes=(*notes, *spectra.notes))


def _get_natural_sort_key(path: Path) -> list[str | int]:
    pieces = re.split(r"(\d+)", path.name.casefold())
    return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)]
