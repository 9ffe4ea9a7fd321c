"""A state directory: the database, the model repository, and the single-writer lock."""

import os
import re
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import Any

from calibd.errors import InputError
from calibd.model.file import save
from calibd.model.model import Model, load
from calibd.store import schema
from calibd.store.rows import AUDIT_COLUMNS, AuditRow, WriteBatch
from calibd.store.schema import DamagedStoreError, StoreError

# Long reads are paginated, so that they use little memory and never block a checkpoint.
PAGE_ROWS = 256
# Sizes of the multi-row INSERT statements. `executemany` would release the GIL at every row, and
# then wait for a busy event loop to release it again.
_ROWS_PER_STATEMENT = (128, 32, 8, 4, 2, 1)
# Checkpoints normally run concurrently with commits. Above this WAL size, a commit runs one too.
_AUTOCHECKPOINT_PAGES = 16_000
_WRITER_PRAGMAS = f"""
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = FULL;
    PRAGMA fullfsync = ON; -- Without it, macOS leaves a commit in the drive's cache.
    PRAGMA secure_delete = OFF; -- Some builds zero deleted rows, which doubles retention's cost.
    PRAGMA wal_autocheckpoint = {_AUTOCHECKPOINT_PAGES};
    PRAGMA journal_size_limit = {_AUTOCHECKPOINT_PAGES * 8192};"""
# Monitors hold their active models; the cache avoids loading a model that they share again.
_MODEL_CACHE_SIZE = 8


class ModelRepository:
    """A directory with every model that the daemon was given or has fitted, as `<id>.calib`.

    Models are never deleted. `load_model(model_id)` is cached, and raises InputError if the file is
    missing or damaged.
    """

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self.load_model = lru_cache(_MODEL_CACHE_SIZE)(self._read_model)

    def add_model(self, model: Model) -> None:
        """Save `model`, unless an intact copy exists."""
        try:
            self.load_model(model.id)
        except InputError:
            self._directory.mkdir(exist_ok=True)
            save(model, self._directory / f"{model.id}.calib")

    def _read_model(self, model_id: str) -> Model:
        path = self._directory / f"{model_id}.calib"
        if not re.fullmatch("[0-9a-f]+", model_id) or not path.exists():
            raise InputError(f"there is no model {model_id!r} in {self._directory}")
        model = load(path)
        if model.id != model_id:
            raise InputError(f"{path} holds the model {model.id}; restore the right file")
        return model


class Store:
    """Thread-safe read access. It takes no lock, so it can be used while a daemon is running.

    Attributes
    ----------
    path : Path
        The database file.
    models : ModelRepository
    offsets_table : str
        The SQL table expression for `SinkOffset` rows, which depends on the schema version.
    """

    def __init__(self, state_dir: Path) -> None:
        self.path = state_dir / schema.FILE_NAME
        self.models = ModelRepository(state_dir / "models")
        self.offsets_table = "sink_offsets"
        # Each query has exclusive use of a connection. On a shared one, a long read would hide
        # newer commits, and closing it under another thread could crash the process.
        self._pool: list[sqlite3.Connection] = []
        self._closed = False

    def fetch_rows(self, sql: str, *parameters: object) -> list[Any]:
        """Run a query and return all its rows. Raise StoreError if it fails."""
        connection = self._pop_connection()
        try:
            if connection is None:
                connection = schema.open_connection(self.path)
                connection.execute("PRAGMA cache_size = -512")
            return connection.execute(sql, parameters).fetchall()
        except sqlite3.Error as error:
            raise schema.to_store_error(self.path, error) from error
        finally:
            if connection:
                self._pool.append(connection)
            if self._closed:
                self.close()

    def _pop_connection(self) -> sqlite3.Connection | None:
        try:
            return self._pool.pop()
        except IndexError:
            return None

    def check_instrument(self, instrument: str) -> None:
        """Raise InputError if `instrument` has no journal in this store."""
        names = [name for (name,) in self.fetch_rows("SELECT DISTINCT instrument FROM entries")]
        if instrument not in names:
            stored_names = ", ".join(names)
            raise InputError(f"{self.path} has no instrument {instrument!r}, only {stored_names}")

    def read_audit_log(self, instrument: str | None = None) -> Iterator[AuditRow]:
        """Yield the audit rows of one instrument, or of all, oldest first."""
        sql = f"""SELECT id, {AUDIT_COLUMNS} FROM audit
                  WHERE id > ?1 AND (?2 IS NULL OR instrument = ?2) ORDER BY id LIMIT ?3"""
        last_id = 0
        while rows := self.fetch_rows(sql, last_id, instrument, PAGE_ROWS):
            yield from (AuditRow(*row[1:]) for row in rows)
            last_id = rows[-1][0]

    def close(self) -> None:
        """Close the pooled connections. A running query closes its own when it ends."""
        self._closed = True
        while connection := self._pop_connection():
            connection.close()


class WritableStore(Store):
    """The daemon's store. Only one thread at a time may write."""

    def __init__(self, state_dir: Path, writer: sqlite3.Connection) -> None:
        super().__init__(state_dir)
        self._writer = writer
        self._initial_stat = self.path.stat()

    def check_file_identity(self) -> None:
        """Raise DamagedStoreError if the database file was deleted or replaced.

        SQLite would keep writing to the unlinked file, and those commits would be lost.
        """
        if not self.path.exists() or not os.path.samestat(self.path.stat(), self._initial_stat):
            raise DamagedStoreError(
                f"{self.path} was removed or replaced while in use; stop calibd before doing that"
            )

    def commit(self, batches: Sequence[WriteBatch]) -> None:
        """Write `batches` in one transaction, which is durable on return."""
        with self.begin_transaction() as connection:
            for table in WriteBatch.__struct_fields__:
                if rows := [row for batch in batches for row in getattr(batch, table)]:
                    _insert_rows(connection, table, rows)

    @contextmanager
    def begin_transaction(self) -> Iterator[sqlite3.Connection]:
        """Yield the write connection in a transaction that commits when the context exits."""
        with self._writer:
            self._writer.execute("BEGIN IMMEDIATE")
            yield self._writer

    def checkpoint_wal(self) -> None:
        """Copy the write-ahead log to the database without blocking commits. Thread-safe."""
        self.fetch_rows("PRAGMA wal_checkpoint(PASSIVE)")

    def get_used_bytes(self) -> int:
        """Return the size of the database without its free pages."""
        sql = """SELECT (page_count - freelist_count) * page_size
                 FROM pragma_page_count(), pragma_freelist_count(), pragma_page_size()"""
        return self.fetch_rows(sql)[0][0]


def _insert_rows(connection: sqlite3.Connection, table: str, rows: list[Any]) -> None:
    verb = "REPLACE" if table == "sink_offsets" else "INSERT"
    columns = AUDIT_COLUMNS if table == "audit" else ", ".join(rows[0]._fields)
    placeholders = f"({','.join('?' * len(rows[0]))})"
    start = 0
    for size in _ROWS_PER_STATEMENT:
        while len(rows) - start >= size:
            sql = f"{verb} INTO {table} ({columns}) VALUES {','.join([placeholders] * size)}"
            connection.execute(sql, list(chain.from_iterable(rows[start : start + size])))
            start += size


@contextmanager
def open_for_reading(state_dir: Path) -> Iterator[Store]:
    """Open an existing store without locking or migrating it.

    Raises
    ------
    StoreError
        If the database is missing or unreadable, or has an unknown schema version.
    """
    with closing(Store(state_dir)) as store:
        if not store.path.exists():
            raise StoreError(f"{store.path} does not exist: the daemon has not run here yet")
        ((version,),) = store.fetch_rows("PRAGMA user_version")
        if version == 1:
            store.offsets_table = f"({schema.SCHEMA_1_OFFSETS})"
        elif version != len(schema.MIGRATIONS):
            raise StoreError(
                f"{store.path} has schema {version}, from another version of calibd; "
                "start the daemon first"
            )
        yield store


@contextmanager
def open_for_writing(state_dir: Path) -> Iterator[WritableStore]:
    """Lock `state_dir`, and create or migrate its store.

    Raises
    ------
    StoreError
        If another daemon holds the lock, or the database is unusable or has a newer schema.
    """
    from filelock import FileLock, Timeout

    state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
    path = state_dir / schema.FILE_NAME
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(state_dir / "lock", blocking=False))
        except Timeout:
            raise StoreError(
                f"{state_dir} is in use by another calibd; stop it, or set another state_dir"
            ) from None
        # SQLite would treat a truncated file as a new database, and `seq` would restart at 1.
        if path.exists() and not path.stat().st_size and (state_dir / "models").exists():
            raise schema.to_store_error(path, "it is empty")
        try:
            writer = stack.enter_context(closing(schema.open_connection(path, create=True)))
            writer.executescript(_WRITER_PRAGMAS)
            schema.migrate_schema(writer, path)
        except sqlite3.Error as error:
            raise schema.to_store_error(path, error) from error
        yield stack.enter_context(closing(WritableStore(state_dir, writer)))
