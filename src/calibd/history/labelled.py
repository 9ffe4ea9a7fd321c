"""Exporting the stored scans that have lab values, in the formats that `calibd fit` reads."""

from collections.abc import Iterator
from itertools import batched
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from calibd.errors import InputError
from calibd.history.selection import Selection
from calibd.messages.inbound import Lab, Scan
from calibd.model.model import Model
from calibd.monitor.lab_values import find_lab_scans
from calibd.monitor.references import build_pulse, is_raw_pulse
from calibd.monitor.scoring import conform_scans
from calibd.monitor.settings import MonitorSettings
from calibd.monitor.snapshot import decode_snapshot
from calibd.spectra.axis import Axis
from calibd.spectra.optics.recipes import compute_pulse_spectra
from calibd.spectra.pulse import Measurement, Pulse
from calibd.spectra.table import Spectra
from calibd.spectra.units import parse_signal_unit
from calibd.status import Status
from calibd.store.journal import Journal
from calibd.store.store import PAGE_ROWS

# A scan with one of these statuses is not a valid measurement of a sample.
_EXCLUDED_STATUSES = (Status.FAILURE, Status.CHECK)


class Label(NamedTuple):
    """A scan's lab values, with its product and the id of the model that scored it.

    Scans of one sample have the same `id`, which keeps them in one cross-validation fold.
    """

    id: str
    values: dict[str, float | None]
    product: str
    model: str


class LabelledScans:
    """The selected scans that have lab values, with every lab correction applied.

    Only the labels are held in memory; spectra are read in pages.

    Attributes
    ----------
    columns : list of str
        The column names of the lab values.

    Raises
    ------
    InputError
        If no selected scan has a lab value, or those that do are of several products.
    """

    def __init__(self, selection: Selection, settings: MonitorSettings) -> None:
        self._journal = journal = selection.journal
        self._labels = labels = _match_labels(selection, settings)
        if not labels:
            raise InputError(f"no selected scan of {journal.instrument} has a lab value")
        if len(products := {label.product for label in labels.values()}) > 1:
            names = ", ".join(map(repr, sorted(products)))
            raise InputError(f"choose one of the products with --product: {names}")
        self._model = journal.get_model(labels[max(labels)].model)
        self._keys = list(dict.fromkeys(key for label in labels.values() for key in label.values))
        targets = {target.casefold(): target for target in self._model.targets}
        # A numeric header would be read back as a channel.
        self.columns = [
            targets.get(key.casefold()) or (key if key[:1].isalpha() else f"lab {key}")
            for key in self._keys
        ]

    def format_cells(self, label: Label) -> list[str]:
        """Return the CSV cell of `label` for each of `columns`."""
        return ["" if value is None else repr(value) for value in map(label.values.get, self._keys)]

    def iter_tables(self) -> Iterator[Spectra]:
        """Yield the spectra in pages, uncorrected and uncropped, with the last one's axis and unit.

        A model fitted to them therefore accepts the instrument's scans as they are sent.
        """
        (last_scan,) = self._journal.get_scans([max(self._labels)])
        template = _make_template_model(self._model, self._fill_defaults(last_scan))
        for page in batched(self._iter_scans(), PAGE_ROWS, strict=False):
            scans = [self._fill_defaults(self._convert_pulse(*pair)) for pair in page]
            spectra, errors = conform_scans(template, scans)
            for row, error in errors.items():
                raise _make_scan_error(scans[row], error)
            labels = [self._labels[scan.seq] for scan in scans]
            cells = zip(*map(self.format_cells, labels), strict=True)
            yield Spectra(
                ids=tuple(label.id for label in labels),
                axis=template.axis,
                values=spectra,
                unit=template.unit,
                columns=dict(zip(self.columns, cells, strict=True)),
            )

    def iter_pulses(self) -> Iterator[tuple[int, Label, Measurement]]:
        """Yield (seq, label, measurement) for each raw THz pulse, with the reference in force."""
        for scan, measurement in self._iter_scans():
            if measurement is None:
                raise InputError(f"scan {scan.seq} is not a raw THz pulse; omit --pulses")
            yield scan.seq, self._labels[scan.seq], measurement

    def _iter_scans(self) -> Iterator[tuple[Scan, Measurement | None]]:
        """Yield each labelled scan in order, with its measurement if it is a raw THz pulse."""
        journal, recipe, previous_seq = self._journal, self._model.pulse, 0
        reference = _load_initial_reference(journal) if recipe else None
        for seqs in batched(sorted(self._labels), PAGE_ROWS, strict=False):
            for scan in journal.get_scans(seqs):
                if not (recipe and is_raw_pulse(scan, recipe)):
                    yield scan, None
                    continue
                if newer := journal.find_last_reference(previous_seq, scan.seq):
                    reference = build_pulse(newer, recipe, reference)
                if reference is None:
                    raise _make_scan_error(scan, "its reference is no longer stored")
                previous_seq, sample = scan.seq, build_pulse(scan, recipe, reference)
                yield scan, Measurement(sample, reference, scan.thickness_mm)

    def _convert_pulse(self, scan: Scan, measurement: Measurement | None) -> Scan:
        """Convert a raw pulse to the model's spectrum; return any other scan unchanged."""
        if not (measurement and (recipe := self._model.pulse)):
            return scan
        (values,), (error,) = compute_pulse_spectra(recipe, [measurement])
        axis = recipe.axis
        return replace(scan, values=values, axis=axis.values, axis_unit=axis.unit, error=error)

    def _fill_defaults(self, scan: Scan) -> Scan:
        """Take a missing axis or unit from the model that scored `scan`."""
        model = self._journal.get_model(self._labels[scan.seq].model)
        if scan.axis is None:
            scan = replace(scan, axis=model.axis.values, axis_unit=model.axis.unit)
        return replace(scan, unit=scan.unit or model.unit)


def _make_template_model(model: Model, scan: Scan) -> Model:
    """Return a model, valid only for `conform_scans`, with the full axis and the unit of `scan`."""
    unit = parse_signal_unit(scan.unit)
    axis = model.axis if model.pulse else Axis.from_values(np.asarray(scan.axis), scan.axis_unit)
    primary = replace(model.primary, unit=unit)
    return replace(model, axis=axis, window=(0, len(axis)), unit=unit, primary=primary)


def _make_scan_error(scan: Scan, error: str) -> InputError:
    return InputError(f"scan {scan.seq}: {error}; exclude it with --since or --until")


def _match_labels(selection: Selection, settings: MonitorSettings) -> dict[int, Label]:
    """Return the label of each selected scan that has a numeric lab value, by `seq`."""
    labels: dict[int, Label] = {}
    for lab in _merge_labs(selection.journal):
        seqs = [scan.seq for scan in find_lab_scans(lab, selection.journal, settings).scans]
        for result in selection.find_results(seqs):
            if result["status_code"] not in _EXCLUDED_STATUSES:
                earlier = labels.get(seq := result["seq"])
                values = earlier.values | lab.values if earlier else lab.values
                sample_id = lab.sample or result["sample"] or f"scan{seqs[0]}"
                labels[seq] = Label(sample_id, values, result["product"], result["model"])
    return {seq: label for seq, label in labels.items() if set(label.values.values()) - {None}}


def _merge_labs(journal: Journal) -> list[Lab]:
    """Merge the lab messages of each sample. As in the monitor, names are case-insensitive."""
    labs: dict[object, Lab] = {}
    first_spellings: dict[str, str] = {}
    for _, (_, lab) in journal.read_entries():
        if isinstance(lab, Lab):
            values = {first_spellings.setdefault(k.casefold(), k): v for k, v in lab.values.items()}
            earlier = labs.pop(key := lab.sample or lab.time, None)
            labs[key] = replace(lab, values=earlier.values | values if earlier else values)
    return list(labs.values())


def _load_initial_reference(journal: Journal) -> Pulse | None:
    """Return the reference in the oldest snapshot, whose scan retention has deleted."""
    snapshot = journal.read_snapshot(journal.list_snapshots()[0])
    reference = decode_snapshot(snapshot).references.current if snapshot else None
    return reference.to_pulse() if reference else None
