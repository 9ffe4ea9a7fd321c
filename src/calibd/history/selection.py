"""Selecting an instrument's stored results by time and product, for `export` and `replay`."""

from collections.abc import Iterator, Sequence
from typing import Any

from msgspec import json

from calibd.store.journal import Journal, to_json_array
from calibd.store.store import PAGE_ROWS

StoredResult = dict[str, Any]

# The unary plus makes SQLite use the index on `seq`, not the one on `time`.
_FROM_SELECTED = """FROM scans WHERE instrument = ?1 AND +time BETWEEN ?2 AND ?3
                    AND (?4 IS NULL OR product = ?4) AND seq BETWEEN ?5 AND ?6"""
# Rows grouped by one query of `list_fields`: a fraction of a second's work.
_GROUPED_ROWS = 50_000


class Selection:
    """The stored scans with a measurement time in [since, until].

    Parameters
    ----------
    journal : Journal
    since, until : float
        Epoch seconds.
    product : str or None
        None selects every product.

    Attributes
    ----------
    first_seq, last_seq : int
        Inclusive bounds, fixed at construction: scans that a running daemon adds are excluded.
    """

    def __init__(self, journal: Journal, since: float, until: float, product: str | None) -> None:
        self.journal = journal
        self._since, self._until, self._product = since, until, product
        # `rowid` increases with `seq`, and unlike `seq` it can be read from the index alone.
        sql = """WITH bounds(low, high) AS (
                     SELECT min(rowid), max(rowid) FROM scans INDEXED BY scans_by_time
                     WHERE instrument = ? AND time BETWEEN ? AND ?)
                 SELECT min(seq), max(seq)
                 FROM bounds CROSS JOIN scans ON scans.rowid IN (low, high)"""
        ((first_seq, last_seq),) = journal.fetch_rows(sql, since, until)
        self.first_seq: int = first_seq or 1
        self.last_seq: int = last_seq or 0

    def _fetch_rows(self, sql: str, *parameters: object) -> list[Any]:
        return self.journal.fetch_rows(sql, self._since, self._until, self._product, *parameters)

    def contains_scan(self, seq: int, time: float, product: str) -> bool:
        """Return whether a scan with these properties is selected."""
        in_range = self._since <= time <= self._until and self.first_seq <= seq <= self.last_seq
        return in_range and self._product in (None, product)

    def read_results(self) -> Iterator[StoredResult]:
        """Yield the results as they were published, in order of `seq`."""
        sql = f"SELECT seq, result {_FROM_SELECTED} ORDER BY seq LIMIT {PAGE_ROWS}"
        start = self.first_seq
        while rows := self._fetch_rows(sql, start, self.last_seq):
            yield from (json.decode(result) for _, result in rows)
            start = rows[-1][0] + 1

    def find_results(self, seqs: Sequence[int]) -> list[StoredResult]:
        """Return the results of the selected scans among `seqs`, which must be ascending."""
        if not seqs:
            return []
        sql = f"""SELECT result {_FROM_SELECTED}
                  AND +seq IN (SELECT value FROM json_each(?7)) ORDER BY seq"""
        bounds = max(seqs[0], self.first_seq), min(seqs[-1], self.last_seq)
        rows = self._fetch_rows(sql, *bounds, to_json_array(seqs))
        return [json.decode(result) for (result,) in rows]

    def list_fields(self) -> list[str]:
        """Return the union of the results' field names, from one result of each model."""
        sql = f"""SELECT min(seq), result {_FROM_SELECTED}
                  GROUP BY json_extract(CAST(result AS TEXT), '$.model') ORDER BY 1"""
        fields: StoredResult = {}
        for start in range(self.first_seq, self.last_seq + 1, _GROUPED_ROWS):
            stop = min(start + _GROUPED_ROWS - 1, self.last_seq)
            for _, result in self._fetch_rows(sql, start, stop):
                fields |= json.decode(result)
        return list(fields)
