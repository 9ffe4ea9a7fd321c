"""The result of scoring a batch of spectra."""

from typing import Any

import numpy as np
from msgspec import Struct

from calibd.arrays import Floats, Ints
from calibd.status import LABELS

Field = float | str | None


class Prediction(Struct, frozen=True, eq=False):
    """Predictions and statuses, indexed by result field: `prediction["moisture_low"]`.

    Attributes
    ----------
    targets : tuple of str
    status_code : ndarray of shape (scans,)
        Values of `Status`.
    reason : list of str
        Why each scan is not `normal`; "" if it is.
    t2, q : ndarray of shape (scans,)
        Ratios to their limits; NaN for a `failure`, and if the model has no limits.
    values, half_width : ndarray of shape (scans, targets)
        NaN where the status allows no value. For a classifier they have no columns.
    features : dict
        A classifier's fields by name, each a (scans,) array or a list of strings.
    """

    targets: tuple[str, ...]
    status_code: Ints
    reason: list[str]
    t2: Floats
    q: Floats
    values: Floats
    half_width: Floats
    features: dict[str, Any] = {}

    def __len__(self) -> int:
        return len(self.reason)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Floats:
        return np.array(self.values, dtype=dtype, copy=copy)

    def __getitem__(self, name: str) -> Any:
        if name in ("status", "status_code", "reason"):
            return getattr(self, name)
        return self.to_columns()[name]

    @property
    def status(self) -> list[str]:
        """The label of each scan's status."""
        return [LABELS[code] for code in self.status_code.tolist()]

    def to_columns(self) -> dict[str, Any]:
        """Return the model's result fields by name, in the order in which they are published."""
        columns: dict[str, Any] = {}
        for name, value, half in zip(self.targets, self.values.T, self.half_width.T, strict=False):
            columns |= {name: value, f"{name}_low": value - half, f"{name}_high": value + half}
        return columns | self.features | {"t2": self.t2, "q": self.q}

    def to_rows(self) -> list[dict[str, Field]]:
        """Return the fields of `to_columns` for each scan, with None in place of NaN."""
        rows: list[dict[str, Field]] = [{} for _ in self.reason]
        for name, column in self.to_columns().items():
            cells = column if isinstance(column, list) else column.tolist()
            for row, cell in zip(rows, cells, strict=True):
                row[name] = cell if cell == cell else None
        return rows
