"""`calibd send`."""

import argparse
import asyncio
import hashlib
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from calibd.cli.options import add_config_options, add_read_options, read_input
from calibd.config.file import load_config
from calibd.config.models import load_configured_models
from calibd.config.settings import Config, InstrumentSettings
from calibd.connectors.mqtt import client
from calibd.errors import InputError
from calibd.io.watcher import DirectoryWatcher
from calibd.messages.codec import to_utc_datetime
from calibd.messages.scans import build_scan_messages
from calibd.spectra.axis import Axis
from calibd.spectra.table import Spectra

_POLL_S = 0.25
_RETRY_S = 2.0


def configure_send(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `calibd send`."""
    add_config_options(parser)
    add = parser.add_argument
    add("spectra", type=Path, nargs="*", metavar="SPECTRA")
    add("--watch", type=Path, metavar="DIR", help="send each new file, once")
    add("--standards", action="store_true", help="each row is the standard of its id")
    add("--product", help="the product of every scan")
    add_read_options(parser)


def execute_send(args: argparse.Namespace) -> None:
    """Run `calibd send`."""
    config = load_config(args.config)
    instrument = config.get_instrument(args.instrument)
    if bool(args.spectra) == bool(args.watch):
        raise InputError("name either the files of spectra to send, or a directory with --watch")
    if args.spectra:
        tables = [read_input(args, path) for path in args.spectra]
        client.run(_send_tables(args, config, instrument, tables))
        return
    key = hashlib.sha256(f"{instrument.name}/{args.watch.resolve()}".encode()).hexdigest()[:16]
    config.state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
    index_path = config.state_dir / f"watch-{key}.db"
    read, axis = partial(read_input, args), _get_required_axis(instrument)
    with DirectoryWatcher(args.watch, index_path, read=read, required_axis=axis) as watcher:
        client.run(_watch_directory(args, config, instrument, watcher))


async def _send_tables(
    args: argparse.Namespace, config: Config, instrument: InstrumentSettings, tables: list[Spectra]
) -> None:
    async with client.open_scan_sender(config, instrument) as send:
        for spectra in tables:
            await send(_build_messages(args, spectra, time.time()))
            print(f"{spectra.source}: sent {len(spectra)} to {instrument.name}", file=sys.stderr)


async def _watch_directory(
    args: argparse.Namespace,
    config: Config,
    instrument: InstrumentSettings,
    watcher: DirectoryWatcher,
) -> None:
    print(f"watching {args.watch} for {instrument.name}", file=sys.stderr)
    last_error = ""
    while True:
        try:
            async with client.open_scan_sender(config, instrument) as send:
                while True:
                    for arrival in watcher.poll():
                        # The modification time makes a resend after a crash a duplicate.
                        timestamp = arrival.record.signature.modified_ns / 1e9
                        await send(_build_messages(args, arrival.spectra, timestamp))
                        watcher.mark_sent(arrival)
                        last_error = ""
                        print(f"{arrival.path}: sent {len(arrival.spectra)}", file=sys.stderr)
                    await asyncio.sleep(_POLL_S)
        except client.BrokerError as error:
            if str(error) != last_error:
                print(f"calibd: {error}. New files are sent after reconnecting.", file=sys.stderr)
            last_error = str(error)
            await asyncio.sleep(_RETRY_S)


def _get_required_axis(instrument: InstrumentSettings) -> Axis | None:
    """Return the axis that a complete file covers, if the instrument's one model is local."""
    if instrument.model is None or not instrument.model.exists():
        return None
    model = load_configured_models(instrument)[""]
    return None if model.pulse else model.used_axis


def _build_messages(
    args: argparse.Namespace, spectra: Spectra, timestamp: float
) -> Iterator[dict[str, object]]:
    for row, message in enumerate(build_scan_messages(spectra, as_standards=args.standards)):
        # A microsecond apart, so that equal rows are not deduplicated as one scan.
        time_field = {"time": to_utc_datetime(timestamp + row * 1e-6).isoformat()}
        yield time_field | message | ({"product": args.product} if args.product else {})
