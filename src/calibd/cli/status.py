"""`calibd status`."""

import argparse
import sys

from calibd.cli.options import add_config_options
from calibd.config.file import load_config
from calibd.config.settings import Config
from calibd.connectors.mqtt import client
from calibd.errors import CalibdError, InputError
from calibd.messages.codec import encode_json, format_time
from calibd.messages.commands import ControlRequest
from calibd.messages.outbound import StatusMessage
from calibd.report.tables import Table
from calibd.web import control

_HEADER = ("INSTRUMENT", "ONLINE", "STATUS", "MODEL", "STAGE", "LAST SCAN", "ADVICE")


def configure_status(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `calibd status`."""
    add_config_options(parser, repeatable=True)
    parser.add_argument("--json", action="store_true", help="one status message to a line")


def execute_status(args: argparse.Namespace) -> None:
    """Run `calibd status`."""
    statuses = client.run(_fetch_statuses(load_config(args.config)))
    for name in args.instrument or ():
        if name not in statuses:
            raise InputError(f"there is no instrument {name!r}; found {', '.join(statuses)}")
    selected = [statuses[name] for name in args.instrument or sorted(statuses)]
    if args.json:
        sys.stdout.writelines(encode_json(status).decode() + "\n" for status in selected)
        return
    print(Table(_HEADER, [_format_row(status) for status in selected]))


async def _fetch_statuses(config: Config) -> dict[str, StatusMessage]:
    """Return the broker's retained statuses, overridden by those of this machine's daemon."""
    local: list[StatusMessage] = []
    if config.instruments:
        try:
            local = (await control.send_request(config.state_dir, ControlRequest())).statuses
        except (CalibdError, PermissionError) as error:
            print(f"calibd: {error}", file=sys.stderr)
    statuses = {
        instrument.name: StatusMessage(
            instrument=instrument.name, online=False, advice="It is not running."
        )
        for instrument in config.instruments
    }
    try:
        async with client.open_client(config.mqtt) as broker:
            statuses |= await client.fetch_statuses(broker, config.mqtt)
    except CalibdError as error:
        if not local:
            raise
        print(f"calibd: only this machine's instruments are shown: {error}", file=sys.stderr)
    return statuses | {status.instrument: status for status in local}


def _format_row(status: StatusMessage) -> tuple[str, ...]:
    cells = (
        status.instrument,
        "yes" if status.online else "no",
        status.status,
        status.model + (" (provisional)" if status.provisional else ""),
        status.stage,
        format_time(status.last_scan.timestamp()) if status.last_scan else "",
        status.advice,
    )
    # Anyone on the broker may have written these, and a terminal interprets control codes.
    return tuple("".join(c if c.isprintable() else " " for c in cell) or "-" for cell in cells)
