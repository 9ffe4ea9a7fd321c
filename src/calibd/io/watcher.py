"""A polling directory watcher that yields each file of spectra once, when it is complete."""

import hashlib
import logging
import os
import signal
import sqlite3
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from stat import S_ISREG
from typing import NamedTuple, Self

from msgspec import Struct

from calibd.errors import InputError
from calibd.io.files import is_spectra_filename
from calibd.io.readers import read_spectra
from calibd.spectra.axis import Axis
from calibd.spectra.resample import build_resampler
from calibd.spectra.table import Spectra

_log = logging.getLogger(__name__)
# How long a file must stay unchanged, in multiples of `settle_s`. The short timeout applies if it
# is unreadable or its last line is unterminated; the long one if it is open for writing or its axis
# is truncated.
_SHORT_TIMEOUT, _LONG_TIMEOUT = 5, 60
# New names change the directory's mtime, but FAT rounds it to 2 s and network shares cache it.
_RELIST_AFTER_CHANGE_S, _RELIST_INTERVAL_S = 2.0, 10.0
# Overwriting a file does not change the directory's mtime, so each poll stats the most recent files
# and a slice of the others, which takes a few milliseconds.
_RECENT_FILE_COUNT, _SWEEP_BATCH_SIZE = 32, 1000
_ERROR_SHARING_VIOLATION = 32
_SCHEMA = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = FULL;
CREATE TABLE IF NOT EXISTS sent (
    name BLOB PRIMARY KEY, modified_ns INTEGER, size INTEGER, rows INTEGER, digest BLOB
) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS by_stamp ON sent (modified_ns, size);
"""


class FileSignature(NamedTuple):
    """The file metadata that changes on a write."""

    modified_ns: int
    size: int


class SentRecord(NamedTuple):
    """A file's `signature` when its first `row_count` spectra, with this `digest`, were sent."""

    signature: FileSignature
    row_count: int
    digest: bytes


class Arrival(Struct, frozen=True, eq=False):
    """The unsent `spectra` of a file (all, or the appended rows), and the `record` to store."""

    path: Path
    spectra: Spectra
    record: SentRecord


class _PendingFile(Struct):
    signature: FileSignature
    changed_at: float
    due_at: float


class _SentFileIndex:
    """A SQLite table of `SentRecord` by file name.

    Records outlive their files, since a briefly unmounted share looks like an empty directory.
    """

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            self._db = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
            self._db.executescript(_SCHEMA)
        except sqlite3.Error as error:
            raise InputError(
                f"{path}: cannot open the index of sent files ({error}). If it is damaged, move "
                "the files that were sent out of the watched directory, and delete the index"
            ) from None

    def get_record(self, name: str) -> SentRecord | None:
        query = "SELECT modified_ns, size, rows, digest FROM sent WHERE name = ?"
        row = self._db.execute(query, (os.fsencode(name),)).fetchone()
        return None if row is None else SentRecord(FileSignature(*row[:2]), *row[2:])

    def find_names(self, record: SentRecord) -> list[str]:
        """Return the names under which a file with this signature and digest was sent."""
        query = "SELECT name FROM sent WHERE modified_ns = ? AND size = ? AND digest = ?"
        rows = self._db.execute(query, (*record.signature, record.digest))
        return [os.fsdecode(name) for (name,) in rows]

    def store_record(self, name: str, record: SentRecord) -> None:
        """Insert or replace a record. It is on disk when this returns."""
        row = os.fsencode(name), *record.signature, record.row_count, record.digest
        self._db.execute("INSERT OR REPLACE INTO sent VALUES (?, ?, ?, ?, ?)", row)

    def close(self) -> None:
        self._db.close()


class DirectoryWatcher:
    """A context manager that yields the new spectra in a directory, at least once.

    Call `poll`, send each arrival, then call `mark_sent`. An unmarked arrival is yielded again.

    Parameters
    ----------
    directory : Path
    index_path : Path
        The database of sent files: one for each watched directory, and outside it.
    read : callable
        Reads the spectra at a path. A file that it rejects is logged once, and retried when it
        changes.
    required_axis : Axis, optional
        The model's axis. A file that does not cover it is treated as incomplete.
    settle_s : float
        How long a file must stay unchanged before it is read.
    clock : callable
        Returns monotonic time in seconds.
    """

    def __init__(
        self,
        directory: Path,
        index_path: Path,
        *,
        read: Callable[[Path], Spectra] = read_spectra,
        required_axis: Axis | None = None,
        settle_s: float = 1.0,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        if not directory.is_dir():
            raise InputError(f"{directory}: no such directory to watch")
        if index_path.resolve().parent == directory.resolve():
            raise InputError(f"{directory} holds calibd's own state; watch another directory")
        self._directory, self._read, self._required_axis = directory, read, required_axis
        self._settle_s, self._clock = settle_s, clock
        self._index = _SentFileIndex(index_path)
        self._listing: set[str] = set()
        self._processed: dict[str, FileSignature] = {}
        self._pending: dict[str, _PendingFile] = {}
        self._recent: deque[str] = deque(maxlen=_RECENT_FILE_COUNT)
        self._sweep_queue: list[str] = []
        self._directory_mtime_ns: int | None = None
        self._relist_at = clock()
        self._previous_axis: Axis | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._index.close()

    def poll(self) -> Iterator[Arrival]:
        """Yield the files that are complete now, oldest first. Each is read lazily."""
        self._sweep_queue = self._sweep_queue or list(self._processed)
        sweep_batch = self._sweep_queue[-_SWEEP_BATCH_SIZE:]
        del self._sweep_queue[-_SWEEP_BATCH_SIZE:]
        for name in {*self._list_new_names(), *self._pending, *self._recent, *sweep_batch}:
            self._detect_change(name)
        now = self._clock()
        due = [(file.signature, name) for name, file in self._pending.items() if file.due_at <= now]
        for signature, name in sorted(due):
            if arrival := self._read_if_complete(name, signature):
                yield arrival

    def mark_sent(self, arrival: Arrival) -> None:
        """Record durably that the broker has every spectrum of `arrival`."""
        self._index.store_record(arrival.path.name, arrival.record)
        self._mark_processed(arrival.path.name, arrival.record.signature)

    def _list_new_names(self) -> list[str]:
        now = self._clock()
        try:
            mtime_ns = self._directory.stat().st_mtime_ns
            has_changed = mtime_ns != self._directory_mtime_ns
            if not has_changed and now < self._relist_at:
                return []
            listing = set(os.listdir(self._directory))  # noqa: PTH208 (five times faster)
        except OSError as error:
            if self._directory_mtime_ns is not None:
                _log.warning("%s: %s; waiting for it to return", self._directory, error.strerror)
            self._directory_mtime_ns = None
            return []
        self._directory_mtime_ns = mtime_ns
        self._relist_at = now + (_RELIST_AFTER_CHANGE_S if has_changed else _RELIST_INTERVAL_S)
        new_names, self._listing = listing - self._listing, listing
        return list(filter(is_spectra_filename, new_names))

    def _read_signature(self, name: str) -> FileSignature | None:
        """Return the signature of a regular file; None for anything else."""
        try:
            stat = os.stat(f"{self._directory}{os.sep}{name}")  # noqa: PTH116
        except OSError:
            return None
        return FileSignature(stat.st_mtime_ns, stat.st_size) if S_ISREG(stat.st_mode) else None

    def _detect_change(self, name: str) -> None:
        """Start or restart the settle timer of a changed file, and forget a deleted one."""
        signature, pending = self._read_signature(name), self._pending.get(name)
        if signature is None:
            self._listing.discard(name)
            self._pending.pop(name, None)
            self._processed.pop(name, None)
        elif signature != (pending.signature if pending else self._processed.get(name)):
            record = None if pending else self._index.get_record(name)
            if record and record.signature == signature:
                self._processed[name] = signature
            else:
                now = self._clock()
                self._pending[name] = _PendingFile(signature, now, now + self._settle_s)

    def _mark_processed(self, name: str, signature: FileSignature) -> None:
        self._pending.pop(name, None)
        self._processed[name] = signature
        self._recent.append(name)

    def _defer_read(self, name: str, timeout: int) -> bool:
        """Schedule a retry; return whether the file changed within `timeout` times `settle_s`."""
        file, now = self._pending[name], self._clock()
        file.due_at = now + self._settle_s
        return now < file.changed_at + timeout * self._settle_s

    def _read_if_complete(self, name: str, signature: FileSignature) -> Arrival | None:
        path = self._directory / name
        if _is_open_for_writing(path) and self._defer_read(name, _LONG_TIMEOUT):
            return None
        try:
            spectra = self._read(path)
            is_unterminated = _ends_inside_number(path)
        except (InputError, OSError) as error:
            is_reported = self._processed.get(name) == signature
            if not self._defer_read(name, _SHORT_TIMEOUT) and not is_reported:
                _log.warning("not sent: %s", error)
                self._processed[name] = signature
                # After an OSError it stays pending: a lock or an outage ends without a change.
                if not (isinstance(error, OSError) or isinstance(error.__cause__, OSError)):
                    self._mark_processed(name, signature)
            return None
        if (
            self._read_signature(name) != signature
            or (is_unterminated and self._defer_read(name, _SHORT_TIMEOUT))
            or (self._is_truncated(spectra.axis) and self._defer_read(name, _LONG_TIMEOUT))
        ):
            return None
        self._previous_axis = spectra.axis
        return self._select_unsent(path, spectra, signature)

    def _is_truncated(self, axis: Axis) -> bool:
        """Return whether `axis` is a prefix of the previous file's, or misses the model's range."""
        previous = self._previous_axis
        if (
            previous
            and len(axis) < len(previous)
            and axis.is_close(previous.slice_channels(0, len(axis)))
        ):
            return True
        if self._required_axis is None or axis.unit == "ps":
            return False
        try:
            build_resampler(axis, self._required_axis)
        except InputError:
            return True
        return False

    def _select_unsent(
        self, path: Path, spectra: Spectra, signature: FileSignature
    ) -> Arrival | None:
        """Return the rows not yet sent; None for a file that was only touched or renamed."""
        record = SentRecord(signature, len(spectra), _compute_digest(spectra, len(spectra)))
        previous, start = self._index.get_record(path.name), 0
        if previous and previous.digest == _compute_digest(spectra, previous.row_count):
            start = previous.row_count
        is_renamed = None in map(self._read_signature, self._index.find_names(record))
        arrival = Arrival(path, spectra.take(range(start, len(spectra))), record)
        if is_renamed or not arrival.spectra:
            self.mark_sent(arrival)
            return None
        return arrival


def _compute_digest(spectra: Spectra, row_count: int) -> bytes:
    """Hash the first `row_count` spectra and their ids, except ids derived from the file name."""
    stem = Path(spectra.source).stem
    ids = [name for name in spectra.ids[:row_count] if name.partition("#")[0] != stem]
    return hashlib.sha256(repr(ids).encode() + spectra.values[:row_count].tobytes()).digest()[:16]


def _ends_inside_number(path: Path) -> bool:
    """Return whether a text file may be truncated inside its last cell."""
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - 16))
        tail = file.read()
    return tail.isascii() and b"\0" not in tail and tail[-1:] in b"0123456789.,;\t-"


def _is_open_for_writing(path: Path) -> bool:
    """Return whether a local process has the file open. Only Linux and Windows can report it."""
    if sys.platform == "linux":
        import fcntl

        # A read lease fails while the file is open for writing. A writer that opens it during the
        # lease raises a signal: SIGIO would terminate this process, but SIGURG is ignored.
        with suppress(OSError), path.open("rb") as file:
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
            try:
                fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
            except BlockingIOError:
                return True
    elif sys.platform == "win32":
        # Windows cannot rename an open file, even to its own name.
        try:
            path.rename(path)
        except OSError as error:
            return error.winerror == _ERROR_SHARING_VIOLATION
    return False
