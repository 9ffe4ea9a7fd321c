"""Input handling that the workflows share: tables of spectra, target names and usable samples."""

from collections.abc import Mapping, Sequence
from copy import replace
from itertools import compress
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np
from msgspec import Struct

from calibd.arrays import Bools, Floats, Ints
from calibd.calibration.channels import find_finite_window
from calibd.calibration.preprocessing import find_crop_window
from calibd.errors import InputError
from calibd.messages.outbound import RESULT_FIELDS
from calibd.model.inputs import extract_channels, parse_position, to_matrix
from calibd.model.records import Primary
from calibd.model.shapes import MAX_TARGETS
from calibd.numerics.splits import assign_folds
from calibd.spectra.axis import Axis
from calibd.spectra.pairing import format_ids
from calibd.spectra.table import Spectra

# `Any` stands for pandas.DataFrame, as pandas is not a dependency.
type SpectraLike = Spectra | str | PathLike[str] | Any

# The smallest calibration set that can be cross-validated.
MIN_SAMPLES = 5
_MAX_LISTED_IDS = 12
# A sum of squares over channels and samples is squared again, which overflows for larger values.
_MAX_MAGNITUDE = 1e50


def load_spectra(table: SpectraLike) -> Spectra:
    """Convert a path or a DataFrame to `Spectra`; return `Spectra` unchanged.

    The numeric column labels of a DataFrame are the axis. Its ids are the index, unless that is
    an unnamed integer index and the first other column is not floating-point: then that column.
    """
    if isinstance(table, Spectra):
        return table
    if isinstance(table, str | PathLike):
        from calibd.io.readers import read_spectra

        return read_spectra(Path(table))
    values, axis = extract_channels(table)
    if axis is None or table.ndim != 2:
        raise InputError(
            f"a {type(table).__name__} without an axis was given; pass a file's path, what "
            "`read_spectra` returns, or a DataFrame whose numeric column labels are the axis"
        )
    metadata = {str(name): column for name, column in table.items() if parse_position(name) is None}
    ids, first = table.index, next(iter(metadata), None)
    if ids.name is None and ids.dtype.kind == "i" and first and metadata[first].dtype.kind != "f":
        ids = metadata.pop(first)
    cells = {
        name: tuple(map(str, column.astype(object).where(column.notna(), "")))
        for name, column in metadata.items()
    }
    return Spectra(
        tuple(map(str, ids)), Axis.from_values(axis), to_matrix(values), "", cells, "the DataFrame"
    )


def resolve_target_names(
    columns: Sequence[str], rename: Mapping[str, str] | None = None
) -> tuple[str, ...]:
    """Return the name under which results publish each of `columns`.

    Raises
    ------
    InputError
        If a name is empty or repeated, or if two fields of a result would have the same name.
    """
    rename = rename or {}
    if not columns:
        raise InputError("no target was named; name the column of lab values with --target")
    if len(columns) > MAX_TARGETS:
        raise InputError(f"{len(columns)} targets exceed the limit of {MAX_TARGETS} for one model")
    if duplicates := [column for column in columns if columns.count(column) > 1]:
        raise InputError(f"the target {duplicates[0]!r} is named twice; name it once")
    if unknown := [column for column in rename if column not in columns]:
        raise InputError(f"cannot rename {unknown[0]!r}: the targets are {', '.join(columns)}")
    names = tuple(rename.get(column, column) for column in columns)
    # Case-insensitive, as the column names of spreadsheets and many databases are.
    reserved = dict.fromkeys(RESULT_FIELDS, "a field of every result")
    for column, name in zip(columns, names, strict=True):
        hint = f"rename it with --rename {column}=NEW_NAME (in Python, rename=)"
        if not name.strip():
            raise InputError(f"a target needs a name; {hint}")
        for field in name, f"{name}_low", f"{name}_high":
            if conflict := reserved.get(field.casefold()):
                raise InputError(
                    f"the target {name!r} would publish {field!r}, which is already "
                    f"{conflict}; {hint}"
                )
            reserved[field.casefold()] = f"a field of the target {name!r}"
    return names


def label_metrics(targets: Sequence[str], **metrics: Floats) -> dict[str, dict[str, float]]:
    """Convert (targets,) arrays to `Provenance.metrics`, keyed by metric and then by target."""
    return {key: dict(zip(targets, row.tolist(), strict=True)) for key, row in metrics.items()}


def list_disabled_features(primary: Primary) -> tuple[str, ...]:
    """Return a note on the features that a missing calibration set or its lab values disable."""
    if primary.calibration is None:
        return (
            "no calibration set, so these are off: T² and Q (a wrong spectrum can get a number), "
            "intervals, drift detection, `standards`, and the transfer methods that recalibrate",
        )
    if primary.interval is None:
        return (
            "no lab values, so these are off: intervals, and the transfer methods that recalibrate",
        )
    return ()


class SampleSet(Struct, frozen=True, eq=False):
    """The rows and channels of a table that remain for calibration, with notes on the rest.

    Attributes
    ----------
    source : str
        The table's name in messages.
    axis, window
        The table's full axis, and the (start, stop) of the channels in `spectra`.
    spectra : (samples, channels)
    values : (samples, targets)
        Lab values, NaN where missing.
    """

    source: str
    ids: tuple[str, ...]
    axis: Axis
    window: tuple[int, int]
    spectra: Floats
    values: Floats
    notes: tuple[str, ...] = ()

    @classmethod
    def from_table(cls, table: Spectra, values: Floats) -> Self:
        """Return all rows and channels of `table`, with any notes of its pulse conversion."""
        notes, axis = table.notes if table.pulses else (), table.axis
        return cls(table.source, table.ids, axis, (0, len(axis)), table.values, values, notes)

    @property
    def used_axis(self) -> Axis:
        """The channels inside `window`."""
        return self.axis.slice_channels(*self.window)

    @property
    def groups(self) -> Ints:
        """(samples,) group index, which the replicates of a sample share."""
        return assign_folds(self.ids, len(self.ids))

    def add_note(self, note: str) -> SampleSet:
        """Return a copy with `note` appended."""
        return replace(self, notes=(*self.notes, note))

    def flag_rows(self, mask: Bools, note: str) -> SampleSet:
        """Return a copy with `note` and the ids in `mask`, or `self` if `mask` selects none."""
        ids = format_selected_ids(self.ids, mask)
        return self.add_note(f"{note}: {ids}") if mask.any() else self

    def drop_rows(self, mask: Bools, reason: str) -> SampleSet:
        """Return a copy without the rows in `mask`, and with a note that gives `reason`."""
        if not mask.any():
            return self
        flagged, keep = self.flag_rows(mask, f"left out, as {reason}"), ~mask
        ids = tuple(compress(self.ids, keep))
        return replace(flagged, ids=ids, spectra=self.spectra[keep], values=self.values[keep])

    def drop_invalid_rows(self) -> SampleSet:
        """Drop the rows that `find_invalid_spectra` selects."""
        mask = find_invalid_spectra(self.spectra)
        return self.drop_rows(mask, "the spectrum is flat or has gaps")

    def crop_channels(self, start: int, stop: int, reason: str = "") -> SampleSet:
        """Keep the channels `start:stop` of `spectra`; add a note if there is a `reason`."""
        if stop - start == self.spectra.shape[1]:
            return self
        window = (self.window[0] + start, self.window[0] + stop)
        spectra = np.ascontiguousarray(self.spectra[:, start:stop])
        cropped = replace(self, window=window, spectra=spectra)
        note = f"only {cropped.used_axis.span} is used: the channels beyond are {reason}"
        return cropped.add_note(note) if reason else cropped

    def select_usable(self, crop: tuple[float, float] | None) -> SampleSet:
        """Crop to the axis range `crop`, then drop empty end channels and invalid spectra."""
        samples = self.crop_channels(*find_crop_window(self.axis, *crop)) if crop else self
        samples = samples.crop_channels(*find_finite_window(samples.spectra), "empty")
        return samples.drop_invalid_rows()

    def build_error(self, message: str) -> InputError:
        """Return an error with the source, `message`, and the notes on what was dropped."""
        return InputError("; ".join((f"{self.source}: {message}", *self.notes)))

    def check_sufficient(self, targets: Sequence[str]) -> None:
        """Raise InputError unless each target has `MIN_SAMPLES` lab values, and the data vary."""
        for name, lab_values in zip(targets, self.values.T, strict=True):
            known = np.isfinite(lab_values)
            if (count := len(np.unique(self.groups[known]))) < MIN_SAMPLES:
                raise self.build_error(
                    f"{count} samples have a usable spectrum and a value of {name!r}, "
                    f"but a model needs {MIN_SAMPLES} with different ids"
                )
            if np.ptp(lab_values[known]) == 0:
                raise InputError(
                    f"{self.source}: every value of {name!r} is {lab_values[known][0]:g}; "
                    "a model needs samples that differ in it"
                )
        if (self.spectra == self.spectra[0]).all():
            raise InputError(f"{self.source}: all the spectra are the same; check the export")


def find_invalid_spectra(spectra: Floats) -> Bools:
    """Return a (scans,) mask of the spectra that are constant, not finite, or would overflow."""
    low, high = spectra.min(axis=1), spectra.max(axis=1)
    return ~((low > -_MAX_MAGNITUDE) & (high < _MAX_MAGNITUDE) & (low < high))


def format_selected_ids(ids: Sequence[str], mask: Bools) -> str:
    """Format the distinct ids that `mask` selects, for a note."""
    return format_ids(list(dict.fromkeys(compress(ids, mask))), _MAX_LISTED_IDS)
