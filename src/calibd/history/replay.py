"""Running stored scans or a file through a monitor offline. Nothing is stored or published."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import batched, pairwise
from math import isnan

import msgspec
from msgspec.structs import replace

from calibd.history.selection import Selection
from calibd.messages.inbound import Command, Context, Lab, Scan
from calibd.messages.kinds import Action
from calibd.messages.scans import ScanFormat, ScanParser, build_scan_messages
from calibd.model.model import Model
from calibd.monitor.archive import MemoryArchive
from calibd.monitor.settings import MonitorSettings
from calibd.monitor.snapshot import decode_snapshot
from calibd.spectra.table import Spectra
from calibd.store.journal import Entry, Journal, JournalError, ReplayOutput, Snapshot

type ReplayInputs = Iterable[list[Scan] | Entry]

# A refit runs after the batch that triggers it, so this sets a delay like that of a live run.
_BATCH_SIZE = 10
# Commands that report the state of the plant. The others refer to the original run's models.
_PLANT_ACTIONS = (Action.SERVICE_ON, Action.SERVICE_OFF, Action.MEASURE)


def replay_journal(selection: Selection) -> Iterator[ReplayOutput]:
    """Replay the selected part of a journal with its recorded models, settings and refits.

    The monitor is restored from each snapshot, as at a restart: a lab value may have matched a scan
    that retention has since deleted, and only the next snapshot records its effect. A damaged
    snapshot other than the first is skipped.
    """
    journal, monitor = selection.journal, None
    for start, stop in _list_segments(selection):
        try:
            monitor = journal.load_monitor(start)
        except JournalError:
            if monitor is None:
                raise
        yield from journal.replay_inputs(monitor, start, stop)


def _list_segments(selection: Selection) -> list[tuple[Snapshot, Snapshot | None]]:
    """Return the pairs of consecutive snapshots that cover the selected scans."""
    return [
        (start, stop)
        for start, stop in pairwise([*selection.journal.list_snapshots(), None])
        if start
        and start.after_seq <= selection.last_seq
        and (stop is None or stop.after_seq >= selection.first_seq)
    ]


class JournalArchive(Journal, MemoryArchive):
    """An archive for `replay_counterfactual` with scans in the journal and models in memory."""

    get_model = MemoryArchive.get_model

    def __init__(self, journal: Journal) -> None:
        Journal.__init__(self, journal.store, journal.instrument)
        MemoryArchive.__init__(self)
        self.max_visible_seq = 0

    def add(self, scans: Iterable[Scan]) -> None:
        """Make `scans`, which the journal already holds, visible."""
        self.max_visible_seq = max((scan.seq for scan in scans), default=self.max_visible_seq)


def replay_counterfactual(
    name: str,
    inputs: ReplayInputs,
    models: Mapping[str, Model],
    settings: MonitorSettings,
    archive: MemoryArchive | None = None,
) -> Iterator[ReplayOutput]:
    """Run `inputs` through a new monitor, and fit the refits that it requests.

    Parameters
    ----------
    name : str
        The instrument.
    inputs : iterable
        From `read_plant_inputs` or `build_file_inputs`.
    models : mapping
        The initial model of each product.
    settings : MonitorSettings
    archive : MemoryArchive, optional
        By default, recent scans are kept in memory.
    """
    from calibd.refit.inline import InlineMonitor

    monitor = None
    for item in inputs:
        now = item.time if isinstance(item, Entry) else item[0].received
        monitor = monitor or InlineMonitor(models, settings, name=name, now=now, archive=archive)
        if isinstance(item, Entry):
            monitor.handle_input(item.input, now)
        else:
            for scans in batched(item, _BATCH_SIZE, strict=False):
                yield from zip(scans, monitor.score_scans(scans), strict=True)
        yield from monitor.events
        monitor.events.clear()


def read_plant_inputs(selection: Selection) -> ReplayInputs:
    """Yield the stored scans, lab values, contexts and service commands, without model changes."""
    if not (segments := _list_segments(selection)):
        return
    start, stop = segments[0][0], segments[-1][1]
    yield from _get_initial_inputs(selection.journal, start)
    for item in selection.journal.read_inputs(start, stop):
        match item:
            case list() | Entry(input=Lab() | Context()):
                yield item
            case Entry(input=Command(action=action)) if action in _PLANT_ACTIONS:
                yield item


def _get_initial_inputs(journal: Journal, start: Snapshot) -> ReplayInputs:
    """Yield inputs that recreate the context, THz reference and service state at `start`."""
    if not (snapshot := journal.read_snapshot(start)):
        return
    state = decode_snapshot(snapshot)
    yield Entry(start.time, state.classifier.context)
    if reference := state.references.current:
        pulse = reference.to_pulse()
        scan = Scan(pulse.signal, seq=reference.seq, received=start.time, time=reference.time)
        yield [replace(scan, axis=pulse.time_ps, axis_unit="ps", reference=True)]
    if state.classifier.in_service:
        yield Entry(start.time, Command(action=Action.SERVICE_ON))
    if standard := state.classifier.next_standard:
        yield Entry(start.time, Command(action=Action.MEASURE, standard=standard))


def build_file_inputs(
    spectra: Spectra, scan_format: ScanFormat, lab_columns: Iterable[str], product: str, now: float
) -> ReplayInputs:
    """Convert each row of `spectra` to a scan, followed by its values in `lab_columns`.

    Rows without a `time` are one second apart from `now`; rows without a product get `product`.

    Raises
    ------
    InputError
        If a lab column is missing. It is raised by this call, not during iteration.
    """
    parse = ScanParser(replace(scan_format, format="msgpack", fields={}))
    columns = [(name, spectra.get_numbers(name).tolist()) for name in lab_columns]

    def generate_inputs() -> ReplayInputs:
        rows = iter(range(len(spectra)))
        for seq, message in enumerate(build_scan_messages(spectra), 1):
            record = parse(msgspec.msgpack.encode({"product": product} | message))
            scan = record.to_scan(seq, now + seq)
            yield [replace(scan, received=scan.time)]
            if not scan.reference:
                row = next(rows)
                if values := {key: cells[row] for key, cells in columns if not isnan(cells[row])}:
                    yield Entry(scan.time, Lab(values=values, sample=scan.sample))

    return generate_inputs()
