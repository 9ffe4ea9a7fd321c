"""`calibd replay`."""

import argparse
import math
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import msgspec
from tqdm import tqdm

from calibd.cli.history import add_selection_options, print_results, select_scans
from calibd.cli.options import add_config_options, add_read_options, read_input
from calibd.config.file import load_config
from calibd.config.models import load_configured_models
from calibd.config.settings import InstrumentSettings
from calibd.errors import InputError
from calibd.history import replay
from calibd.history.selection import Selection, StoredResult
from calibd.messages.codec import format_time
from calibd.messages.outbound import RESULT_FIELDS, Event, encode_result
from calibd.model.model import Model, load
from calibd.monitor.settings import Policy
from calibd.store.journal import ReplayOutput
from calibd.store.store import open_for_reading

# A batch and a single scan are summed in different orders.
_RELATIVE_TOLERANCE = 1e-6


def configure_replay(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `calibd replay`."""
    add_config_options(parser)
    add = parser.add_argument
    add("spectra", type=Path, nargs="?", metavar="SPECTRA", help="default: the stored scans")
    add("--model", type=Path, help="in place of the configured model")
    add("--policy", choices=list(map(str, Policy)), help="in place of the configured one")
    add_selection_options(parser)
    add("--lab-column", action="append", default=[], metavar="NAME", help="of SPECTRA: a lab value")
    add_read_options(parser)


def execute_replay(args: argparse.Namespace) -> None:
    """Run `calibd replay`."""
    config = load_config(args.config)
    instrument = config.get_instrument(args.instrument)
    name, drift = instrument.name, instrument.drift
    drift = msgspec.structs.replace(drift, policy=Policy(args.policy or drift.policy))
    if args.spectra:
        if (args.since, args.until) != (None, None):
            raise InputError("--since and --until are for stored scans; leave them out")
        models, spectra = _load_models(instrument, args), read_input(args, args.spectra)
        inputs = replay.build_file_inputs(
            spectra, instrument.scan, args.lab_column, args.product or "", time.time()
        )
        outputs = replay.replay_counterfactual(name, inputs, models, drift)
        print_results(_encode_results(name, outputs), _list_fields(models))
        return
    if args.lab_column:
        raise InputError("--lab-column is for a file of spectra; stored scans have their own")

    with open_for_reading(config.state_dir) as store:
        selection = select_scans(store, name, args)
        if args.model or args.policy:
            models = _load_models(instrument, args)
            archive = replay.JournalArchive(selection.journal)
            inputs, fields = replay.read_plant_inputs(selection), _list_fields(models)
            outputs = replay.replay_counterfactual(name, inputs, models, drift, archive)
        else:
            outputs, fields = replay.replay_journal(selection), selection.list_fields()
        results = _encode_results(name, outputs, selection)
        print_results(_compare_with_stored(results, selection), fields)


def _load_models(instrument: InstrumentSettings, args: argparse.Namespace) -> dict[str, Model]:
    products = list(instrument.model_files)
    if products == [""]:
        return {"": load(args.model)} if args.model else load_configured_models(instrument)
    if args.product not in products and (args.product or (args.model and len(products) > 1)):
        raise InputError(f"choose one of the products with --product: {', '.join(products)}")
    replaced = {args.product or products[0]: load(args.model)} if args.model else {}
    return load_configured_models(instrument) | replaced


def _list_fields(models: Mapping[str, Model]) -> list[str]:
    names = [name for name in RESULT_FIELDS if name not in ("t2", "q")]
    for model in models.values():
        names += model.result_fields
    return list(dict.fromkeys(names))


def _encode_results(
    name: str, outputs: Iterable[ReplayOutput], selection: Selection | None = None
) -> Iterator[StoredResult]:
    """Yield the results as they would be published, and print the events on standard error."""
    for output in outputs:
        if isinstance(output, Event):
            tqdm.write(f"{format_time(output.time)} {output.type}: {output.message}", sys.stderr)
            continue
        scan, result = output
        if selection is None or selection.contains_scan(scan.seq, scan.time, result.product):
            yield msgspec.json.decode(encode_result(name, scan, result))


def _compare_with_stored(
    results: Iterable[StoredResult], selection: Selection
) -> Iterator[StoredResult]:
    """Yield `results`, and then print how many differ from the published ones."""
    published = selection.read_results()
    stored = next(published, None)
    count = status_changes = value_changes = 0
    for count, result in enumerate(results, 1):  # noqa: B007
        while stored and stored["seq"] < result["seq"]:
            stored = next(published, None)
        if stored and stored["seq"] == result["seq"]:
            status_changes += stored["status"] != result["status"]
            value_changes += any(
                _values_differ(stored[key], result[key])
                for key in stored.keys() & result.keys() - set(RESULT_FIELDS)
            )
        yield result
    tqdm.write(
        f"Scans replayed: {count:,}. Unlike what was published: {status_changes:,} in their "
        f"status, {value_changes:,} in their values.",
        sys.stderr,
    )


def _values_differ(first: object, second: object) -> bool:
    if isinstance(first, float) and isinstance(second, float):
        return not math.isclose(first, second, rel_tol=_RELATIVE_TOLERANCE)
    return first != second
