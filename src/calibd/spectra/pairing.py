"""Matching of samples by id. Row order is never used."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from copy import replace

import numpy as np
from msgspec import Struct

from calibd.arrays import Ints
from calibd.errors import InputError
from calibd.spectra.table import Spectra

_INTEGER = re.compile(r"0*(\d+)(?:\.0)?")


def normalize_id(sample_id: str) -> str:
    """Remove the differences that spreadsheets and manual entry introduce into an id.

    These are case, whitespace, Unicode form, NUL padding and integer formatting: `007`, `7` and
    `7.0` all become `7`.
    """
    text = " ".join(unicodedata.normalize("NFKC", sample_id).casefold().rstrip("\0").split())
    integer = _INTEGER.fullmatch(text)
    return integer[1] if integer else text


class IdIndex:
    """A set of sample ids that is searched by exact match first, then by `normalize_id`.

    Parameters
    ----------
    ids : iterable of str
    source : str
        The origin of `ids`, for error messages.
    """

    def __init__(self, ids: Iterable[str], source: str = "the known ids") -> None:
        self._source = source
        self._spellings: dict[str, list[str]] = {}
        for sample_id in dict.fromkeys(ids):
            self._spellings.setdefault(normalize_id(sample_id), []).append(sample_id)

    def __contains__(self, sample_id: str) -> bool:
        return normalize_id(sample_id) in self._spellings

    def find_id(self, sample_id: str) -> str | None:
        """Return the indexed id that matches `sample_id`, or None.

        Raises
        ------
        InputError
            If there is no exact match, and several ids match after normalisation.
        """
        spellings = self._spellings.get(normalize_id(sample_id), [])
        if sample_id in spellings:
            return sample_id
        if len(spellings) > 1:
            raise InputError(
                f"the id {sample_id!r} is ambiguous: {self._source} has {format_ids(spellings)}; "
                "write it exactly as one of them"
            )
        return spellings[0] if spellings else None

    def match_ids(self, ids: Iterable[str], source: str) -> dict[str, str]:
        """Map `ids` one-to-one to indexed ids, omitting those without a match.

        Raises
        ------
        InputError
            If an id is ambiguous, or two match the same indexed id. It names `source` as the
            origin of `ids`.
        """
        inverse: dict[str, str] = {}
        for sample_id in dict.fromkeys(ids):
            match = self.find_id(sample_id)
            if match is not None and inverse.setdefault(match, sample_id) != sample_id:
                raise InputError(
                    f"{source}: the ids {inverse[match]!r} and {sample_id!r} are ambiguous: both "
                    f"could be {match!r} of {self._source}; give replicates of a sample the same "
                    "id, and rename different samples"
                )
        return {sample_id: match for match, sample_id in inverse.items()}


def group_rows_by_id(ids: Sequence[str]) -> dict[str, Ints]:
    """Return the row indices of each distinct id, in order of first appearance."""
    groups: dict[str, list[int]] = {}
    for row, sample_id in enumerate(ids):
        groups.setdefault(sample_id, []).append(row)
    return {sample_id: np.array(rows, dtype=np.intp) for sample_id, rows in groups.items()}


def average_replicates(spectra: Spectra) -> Spectra:
    """Reduce each id to one row: the mean spectrum, and the first non-empty cell of each column."""
    groups = group_rows_by_id(spectra.ids)
    if len(groups) == len(spectra):
        return spectra
    values = np.array([spectra.values[rows].mean(axis=0) for rows in groups.values()])
    columns = {
        name: tuple(next((cells[i] for i in rows if cells[i]), "") for rows in groups.values())
        for name, cells in spectra.columns.items()
    }
    return replace(spectra, ids=tuple(groups), values=values, columns=columns, pulses=())


class PairedSpectra(Struct, frozen=True, eq=False):
    """The samples that two instruments both measured, in the primary's order.

    Attributes
    ----------
    primary, secondary : Spectra
        Row i of each is the same sample, with its replicates averaged. Both have the primary's
        ids.
    unmatched : tuple of str
        The secondary's ids that have no match in the primary.
    """

    primary: Spectra
    secondary: Spectra
    unmatched: tuple[str, ...]


def pair_spectra(primary: Spectra, secondary: Spectra) -> PairedSpectra:
    """Join two tables on their sample ids.

    Raises
    ------
    InputError
        If an id is ambiguous, or the tables have no id in common.
    """
    primary, secondary = average_replicates(primary), average_replicates(secondary)
    matches = IdIndex(primary.ids, primary.source).match_ids(secondary.ids, secondary.source)
    if not matches:
        raise InputError(
            f"{secondary.source} ({format_ids(secondary.ids)}) shares no id with {primary.source} "
            f"({format_ids(primary.ids)}). Standards are paired by id: give a sample the same id "
            "in both, or choose the column of ids with --id-column"
        )
    secondary_rows = {matches[key]: row for row, key in enumerate(secondary.ids) if key in matches}
    primary = primary.take([row for row, key in enumerate(primary.ids) if key in secondary_rows])
    paired = replace(secondary.take([secondary_rows[key] for key in primary.ids]), ids=primary.ids)
    return PairedSpectra(primary, paired, tuple(key for key in secondary.ids if key not in matches))


def format_ids(ids: Sequence[str], max_count: int = 4) -> str:
    """Format the first `max_count` ids for a message, such as "'a', 'b' and 7 more"."""
    text = ", ".join(map(repr, ids[:max_count]))
    return f"{text} and {len(ids) - max_count} more" if len(ids) > max_count else text
