"""The SQLite schema, its migrations, and the classification of database errors."""

import sqlite3
from collections.abc import Sequence
from pathlib import Path

from calibd.errors import CalibdError

FILE_NAME = "calibd.db"

# The offsets of schema 1, whose only sink was the MQTT broker, as rows of `sink_offsets`.
SCHEMA_1_OFFSETS = """SELECT name AS instrument, 'mqtt' AS sink, results_published AS result_seq,
                             events_published AS event_number FROM instruments"""

# Script n migrates the schema from version n to n + 1. Append scripts; never edit a released one.
MIGRATIONS = (
    """
    CREATE TABLE instruments (
        name TEXT PRIMARY KEY,
        results_published INTEGER NOT NULL,
        events_published INTEGER NOT NULL
    ) WITHOUT ROWID;

    -- `record` comes last, so that reading a result does not walk its overflow pages.
    CREATE TABLE scans (
        instrument TEXT NOT NULL,
        seq INTEGER NOT NULL,
        received REAL NOT NULL,
        time REAL NOT NULL,
        sample TEXT,
        product TEXT NOT NULL,
        digest INTEGER,
        result BLOB NOT NULL,
        record BLOB NOT NULL,
        UNIQUE (instrument, seq)
    );
    CREATE INDEX scans_by_time ON scans (instrument, time);
    CREATE INDEX scans_by_sample ON scans (instrument, sample) WHERE sample IS NOT NULL;
    CREATE INDEX scans_by_digest ON scans (digest) WHERE digest IS NOT NULL;

    -- Every input but scans, and snapshots of the monitor. Each follows the scan `after_seq`.
    CREATE TABLE entries (
        id INTEGER PRIMARY KEY,
        instrument TEXT NOT NULL,
        after_seq INTEGER NOT NULL,
        time REAL NOT NULL,
        kind TEXT NOT NULL,
        body BLOB NOT NULL
    );
    CREATE INDEX entries_by_kind ON entries (instrument, kind, id, after_seq, time);
    CREATE INDEX labs_by_sample ON entries (instrument, coalesce(
        nullif(json_extract(CAST(body AS TEXT), '$.sample'), ''),
        json_extract(CAST(body AS TEXT), '$.time')
    )) WHERE kind = 'lab';

    CREATE TABLE events (
        instrument TEXT NOT NULL,
        number INTEGER NOT NULL,
        after_seq INTEGER NOT NULL,
        message BLOB NOT NULL,
        UNIQUE (instrument, number)
    );

    CREATE TABLE audit (
        id INTEGER PRIMARY KEY,
        time REAL NOT NULL,
        instrument TEXT NOT NULL,
        action TEXT NOT NULL,
        who TEXT NOT NULL,
        why TEXT NOT NULL,
        product TEXT NOT NULL,
        model TEXT NOT NULL,
        message TEXT NOT NULL,
        order_id TEXT NOT NULL
    );
    CREATE INDEX audit_by_instrument ON audit (instrument, order_id);
    CREATE TRIGGER audit_is_never_changed BEFORE UPDATE ON audit
        BEGIN SELECT RAISE(ABORT, 'the audit log is append-only'); END;
    CREATE TRIGGER audit_is_never_cut BEFORE DELETE ON audit
        BEGIN SELECT RAISE(ABORT, 'the audit log is append-only'); END;
    -- REPLACE deletes a row without firing the trigger above.
    CREATE TRIGGER audit_is_never_replaced BEFORE INSERT ON audit
        WHEN EXISTS (SELECT 1 FROM audit WHERE id = NEW.id)
        BEGIN SELECT RAISE(ABORT, 'the audit log is append-only'); END;
    """,
    f"""
    CREATE TABLE sink_offsets (
        instrument TEXT NOT NULL,
        sink TEXT NOT NULL,
        result_seq INTEGER NOT NULL,
        event_number INTEGER NOT NULL,
        PRIMARY KEY (instrument, sink)
    ) WITHOUT ROWID;
    INSERT INTO sink_offsets {SCHEMA_1_OFFSETS};
    DROP TABLE instruments;
    """,
)


class StoreError(CalibdError):
    """The store cannot be read or written."""


class DamagedStoreError(StoreError):
    """The database is corrupt: a retry cannot succeed, and further writes could lose data."""


def is_corruption(error: sqlite3.Error) -> bool:
    """Return whether the file is corrupt, rather than full, busy or read-only."""
    primary_code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    return primary_code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


def to_store_error(path: Path, error: sqlite3.Error | str) -> StoreError:
    """Convert a SQLite error, or a description of corruption, to an error with advice."""
    if isinstance(error, sqlite3.Error) and not is_corruption(error):
        return StoreError(
            f"{path}: {error}; check the disk's space and the directory's permissions"
        )
    return DamagedStoreError(
        f"{path} is damaged ({error}). Restore a backup, salvage it with sqlite3's .recover, or "
        "move the file aside to start a new store with the configured models"
    )


def open_connection(path: Path, *, create: bool = False) -> sqlite3.Connection:
    """Open an autocommit connection that may be passed between threads."""
    uri = f"{path.absolute().as_uri()}?mode={'rwc' if create else 'rw'}"
    return sqlite3.connect(uri, uri=True, isolation_level=None, check_same_thread=False)


def migrate_schema(
    connection: sqlite3.Connection, path: Path, scripts: Sequence[str] = MIGRATIONS
) -> None:
    """Run the pending migrations, each in one transaction. Raise StoreError for a newer schema."""
    version, latest = connection.execute("PRAGMA user_version").fetchone()[0], len(scripts)
    if version > latest:
        raise StoreError(f"{path} has schema {version}, and this calibd knows {latest}; upgrade it")
    for step in range(version, latest):
        with connection:
            connection.executescript(f"BEGIN; {scripts[step]}; PRAGMA user_version = {step + 1};")
