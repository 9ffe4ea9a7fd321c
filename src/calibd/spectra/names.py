"""Matching and classification of column names."""

import re
import unicodedata
from collections.abc import Collection, Sequence

_UNIT_SUFFIX = re.compile(r"\s*[(\[].*[)\]]$|\s*%$")
_ID_NAME = re.compile(
    r"(?:sample|specimen|probe|proben|échantillon|echantillon|muestra)(?:id|name|no|nr|number|code)?"
    r"|ids?|name|samples|identifier|idsample"
)
_PLACEHOLDER_NAME = re.compile(r"|Unnamed: \d+(?:_level_\d)?|\.\.\.\d+|column \d+|X")
_UNIT = re.compile(
    r"|-|units?|[(\[][^\d]*[^\s]*[)\]]|[\w. ]{0,6}%[\w/. ]{0,6}|[mµμkn]?g(?:/\w+)?|[mnµμu]m|ppm|"
    r"°C|a\.?u\.?|abs|cm-1|THz|ps",
    re.I,
)


def find_name(query: str, names: Collection[str]) -> str | None:
    """Return `query` if it is in `names`, else the only name that matches it loosely, else None.

    A loose match ignores case, spacing and punctuation, and then a unit suffix such as "(%)".
    """
    if query in names:
        return query
    for get_key in (_normalize_name, _normalize_without_unit):
        if matches := [name for name in names if get_key(name) == _normalize_name(query)]:
            return matches[0] if len(matches) == 1 else None
    return None


def is_id_name(name: str) -> bool:
    """Return whether `name` denotes a column of sample ids, such as "Sample ID"."""
    return bool(_ID_NAME.fullmatch(_normalize_without_unit(name)))


def is_unnamed(name: str) -> bool:
    """Return whether `name` is empty, or a placeholder that pandas, R or calibd generated."""
    return bool(_PLACEHOLDER_NAME.fullmatch(name))


def is_units_row(row: Sequence[str]) -> bool:
    """Return whether every cell of `row` is empty or a unit, as in `, %, g/kg`."""
    return all(map(_UNIT.fullmatch, row))


def _normalize_name(name: str) -> str:
    return re.sub(r"[\s_.#:-]", "", unicodedata.normalize("NFKC", name).casefold())


def _normalize_without_unit(name: str) -> str:
    return _normalize_name(_UNIT_SUFFIX.sub("", name))
