"""`calibd export` and `calibd audit`, and the options and output that `replay` shares."""

import argparse
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from pathlib import Path

from tqdm import tqdm

from calibd.cli.options import add_config_options
from calibd.config.file import load_config
from calibd.errors import InputError
from calibd.history.labelled import LabelledScans
from calibd.history.selection import Selection
from calibd.io.csv_writer import write_csv, write_spectra_csv
from calibd.messages.codec import format_time
from calibd.messages.outbound import RESULT_FIELDS
from calibd.spectra.pulse import Pulse
from calibd.store.journal import Journal
from calibd.store.rows import AUDIT_COLUMNS
from calibd.store.store import Store, open_for_reading

_INDEX_FILE = "index.csv"


def configure_export(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `calibd export`."""
    add_config_options(parser)
    add = parser.add_mutually_exclusive_group().add_argument
    add("--scans", action="store_true", help="the scans that have lab values, ready for `fit`")
    summary = f"the same for raw THz pulses: a new directory of files, with an {_INDEX_FILE}"
    add("--pulses", type=Path, metavar="DIR", help=summary)
    add_selection_options(parser)


def execute_export(args: argparse.Namespace) -> None:
    """Run `calibd export`."""
    config = load_config(args.config)
    instrument = config.get_instrument(args.instrument)
    with open_for_reading(config.state_dir) as store:
        selection = select_scans(store, instrument.name, args)
        if args.pulses:
            _write_pulses(args.pulses, LabelledScans(selection, instrument.drift))
        elif args.scans:
            for page, table in enumerate(LabelledScans(selection, instrument.drift).iter_tables()):
                write_spectra_csv(sys.stdout, table, header=not page)
        else:
            print_results(selection.read_results(), selection.list_fields())


def _write_pulses(directory: Path, scans: LabelledScans) -> None:
    if directory.exists() and any(directory.iterdir()):
        raise InputError(f"{directory} is not empty; name a new directory")
    index_columns = ["id", "file", "reference", "thickness_mm"]
    # A lab may measure the thickness too.
    header = index_columns + [
        f"lab {name}" if name.casefold() in index_columns else name for name in scans.columns
    ]
    rows = list(_write_pulse_files(directory, scans))
    with (directory / _INDEX_FILE).open("w", encoding="utf-8", newline="") as file:
        write_csv(file, header, rows)
    print(f"Wrote {directory / _INDEX_FILE}; pulses: {len(rows):,}", file=sys.stderr)


def _write_pulse_files(directory: Path, scans: LabelledScans) -> Iterator[list[object]]:
    reference, reference_file = None, ""
    for seq, label, measurement in scans.iter_pulses():
        if measurement.reference is not reference:
            reference = measurement.reference
            reference_file = _write_pulse(directory / f"reference-before-{seq}.csv", reference)
        file = _write_pulse(directory / f"scan-{seq}.csv", measurement.sample)
        yield [label.id, file, reference_file, measurement.thickness_mm, *scans.format_cells(label)]


def _write_pulse(path: Path, pulse: Pulse) -> str:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", encoding="utf-8", newline="") as file:
        write_csv(file, ["time (ps)", "field"], zip(pulse.time_ps, pulse.signal, strict=True))
    return path.name


def configure_audit(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `calibd audit`."""
    parser.add_argument("config", type=Path, metavar="CONFIG")
    parser.add_argument("--instrument", metavar="NAME", help="default: all of this daemon's")


def execute_audit(args: argparse.Namespace) -> None:
    """Run `calibd audit`."""
    with open_for_reading(load_config(args.config).state_dir) as store:
        if args.instrument:
            store.check_instrument(args.instrument)
        rows = ((format_time(row.time), *row[1:]) for row in store.read_audit_log(args.instrument))
        write_csv(sys.stdout, AUDIT_COLUMNS.split(", "), rows)


def add_selection_options(parser: argparse.ArgumentParser) -> None:
    """Add the options that `select_scans` reads."""
    parser.add_argument("--product", help="only this product")
    summary = "ISO 8601; local time if it has no offset"
    for option in ("--since", "--until"):
        parser.add_argument(option, type=_parse_time, metavar="TIME", help=summary)


def _parse_time(text: str) -> float:
    try:
        return datetime.fromisoformat(text).timestamp()
    except ValueError, OverflowError, OSError:
        raise argparse.ArgumentTypeError(f"{text!r} is not like 2027-01-02T08:00") from None


def select_scans(store: Store, instrument: str, args: argparse.Namespace) -> Selection:
    """Return the stored scans of `instrument` that the options select."""
    store.check_instrument(instrument)
    since = -sys.float_info.max if args.since is None else args.since
    until = sys.float_info.max if args.until is None else args.until
    if since > until:
        raise InputError("--since is after --until")
    return Selection(Journal(store, instrument), since, until, args.product)


def print_results(results: Iterable[Mapping[str, object]], fields: Sequence[str]) -> None:
    """Stream `results` as CSV, with an empty cell for a missing field."""
    fields = fields or RESULT_FIELDS
    # On one terminal, the progress bar would interleave with the rows.
    hidden = sys.stdout.isatty() or None
    progress = tqdm(results, unit=" scans", delay=2, disable=hidden, leave=False)
    write_csv(sys.stdout, fields, (map(result.get, fields) for result in progress))
