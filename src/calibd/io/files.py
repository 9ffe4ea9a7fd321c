"""File access shared by all readers: name filter, size limit, text decoding, optional libraries."""

import io
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

import charset_normalizer

from calibd.errors import InputError

# 50,000 spectra of 1,000 channels as text. Reading takes about three times this in memory.
MAX_FILE_BYTES = 512 * 2**20
# What spreadsheets save as "CSV UTF-8", "Unicode text", and "CSV" in Western and Japanese locales.
_ENCODINGS = ["utf_8", "utf_16", "cp1252", "cp932"]
# Hidden files, Office lock files, incomplete copies and downloads, and documents.
_IGNORED_FILENAME = re.compile(
    r"^[.~]|~$|^(?:thumbs\.db|desktop\.ini)$|\.(?:te?mp|part|partial|filepart|crdownload|swp|lock"
    r"|bak|log|ini|md|pdf|docx?|png|jpe?g|bmp|zip|calib|toml|json|xml|html)$",
    re.I,
)


def is_spectra_filename(name: str) -> bool:
    """Return whether a file called `name` in an instrument's output directory may hold spectra."""
    return not _IGNORED_FILENAME.search(name)


def check_file_size(path: Path) -> None:
    """Raise InputError if the file is larger than `MAX_FILE_BYTES`."""
    size = path.stat().st_size
    if size > MAX_FILE_BYTES:
        raise InputError(
            f"{path}: {size / 2**20:,.0f} MB is more than the limit of "
            f"{MAX_FILE_BYTES // 2**20} MB; split the file"
        )


def read_file_header(path: Path) -> bytes:
    """Read the first 4 KiB of a file, which hold the signature of its format."""
    with path.open("rb") as file:
        return file.read(4096)


def read_text_lines(path: Path) -> list[str]:
    """Decode a text file into lines with "\\n" terminators; InputError if it is binary."""
    # A table of numbers is not prose, so no `threshold` of chaos may rule an encoding out.
    matches = charset_normalizer.from_path(
        path, cp_isolation=_ENCODINGS, threshold=10, steps=1, chunk_size=64
    )
    # `matches.best()` breaks ties in favour of cp932, which reads cp1252's "µm" as "ｵm".
    ranking = sorted((m.encoding != "utf_8", m.chaos, m.encoding) for m in matches)
    del matches  # Holds the whole file twice, as bytes and as text.
    if not ranking or b"\0\0\0" in read_file_header(path):
        raise InputError(f"{path}: neither text nor a format that calibd knows; save it as CSV")
    encoding = ranking[0][-1].replace("utf_8", "utf_8_sig")
    # Decoding can fail only if the file has grown since, and the watcher then reads it again.
    with path.open(buffering=2**18, encoding=encoding, errors="replace") as file:
        return file.readlines()


@contextmanager
def guard_extra(extra: str, path: Path, description: str) -> Iterator[None]:
    """Guard a block that imports an optional library and parses a file with it.

    Such libraries print, warn and raise arbitrary exceptions on a damaged file. Their output is
    suppressed inside the block.

    Parameters
    ----------
    extra : str
        The package extra that installs the library.
    path : Path
        The file being read.
    description : str
        The expected format, for messages: "an OPUS file".

    Raises
    ------
    InputError
        In place of any exception from the block. For an ImportError, it names `extra`.
    """
    with redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
        try:
            yield
        except InputError:
            raise
        except ImportError:
            raise InputError(
                f"{path}: reading {description} needs the extra {extra!r}: "
                f"pip install 'calibd[{extra}]'"
            ) from None
        except Exception as error:
            raise InputError(
                f"{path}: cannot be read as {description}; it may be damaged or incomplete "
                f"({type(error).__name__}: {str(error)[:200]}). Export it again"
            ) from error
