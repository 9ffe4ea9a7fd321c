"""The commands that act on a running instrument, from `refit` to `measure`."""

import argparse
import asyncio
import getpass
import os
import sys
from functools import partial
from pathlib import Path
from typing import Any

from calibd.cli.options import add_config_options
from calibd.config.connection import load_command_key
from calibd.config.file import load_config
from calibd.config.settings import Config
from calibd.config.validation import check_instrument_name
from calibd.connectors.mqtt import client
from calibd.errors import CalibdError, InputError
from calibd.messages.commands import ControlRequest
from calibd.messages.inbound import Command
from calibd.messages.kinds import Action, RefitKind
from calibd.messages.outbound import Reply
from calibd.model import file
from calibd.model.model import load
from calibd.web import control


def configure_refit(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `calibd refit`."""
    _add_command_options(parser)
    add = parser.add_mutually_exclusive_group().add_argument
    summary = "the evidence to use (default: the strongest available)"
    add("--from", dest="kind", choices=("standards", "lab", "explained"), help=summary)
    summary = "you state that the product has not changed, so JSDA may align the recent scans"
    add("--product-unchanged", dest="kind", action="store_const", const="jsda", help=summary)


def execute_refit(args: argparse.Namespace) -> None:
    """Run `calibd refit`."""
    _send_command(args, Action.REFIT, kind=RefitKind(args.kind or RefitKind.AUTO))


def configure_approve(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `calibd approve`."""
    _add_command_options(parser)


def execute_approve(args: argparse.Namespace) -> None:
    """Run `calibd approve`."""
    _send_command(args, Action.APPROVE)


def configure_rollback(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `calibd rollback`."""
    _add_command_options(parser)
    parser.add_argument("--to", default="", metavar="ID", help="default: the model before this one")


def execute_rollback(args: argparse.Namespace) -> None:
    """Run `calibd rollback`."""
    _send_command(args, Action.ROLLBACK, model=args.to)


def configure_deploy(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `calibd deploy`."""
    _add_command_options(parser)
    parser.add_argument("model", type=Path, metavar="MODEL")


def execute_deploy(args: argparse.Namespace) -> None:
    """Run `calibd deploy`."""
    model = load(args.model)
    _send_command(args, Action.DEPLOY, file.encode_model(model), model=model.id)


def configure_service(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `calibd service`."""
    _add_command_options(parser, product=False)
    parser.add_argument("state", choices=("on", "off"), help="`off` starts the warm-up")


def execute_service(args: argparse.Namespace) -> None:
    """Run `calibd service`."""
    _send_command(args, Action.SERVICE_ON if args.state == "on" else Action.SERVICE_OFF)


def configure_measure(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `calibd measure`."""
    _add_command_options(parser, product=False)
    parser.add_argument("--standard", required=True, metavar="ID", help="the standard in the beam")


def execute_measure(args: argparse.Namespace) -> None:
    """Run `calibd measure`."""
    _send_command(args, Action.MEASURE, standard=args.standard)


def _add_command_options(parser: argparse.ArgumentParser, *, product: bool = True) -> None:
    """Add the options of every control command, with `--product` if `product`."""
    add_config_options(parser, repeatable=True)
    add = parser.add_argument
    add("--all", action="store_true", help="every instrument on the broker")
    if product:
        add("--product", default="", help="needed if there are several models")
    add("--why", default="", metavar="TEXT", help="the reason, for the audit log")
    add("--who", metavar="NAME", help="for the audit log (default: your login)")
    add("--timeout", type=float, default=600, metavar="SECONDS", help="to wait for replies")


def _send_command(
    args: argparse.Namespace, action: Action, model_file: bytes = b"", **fields: Any
) -> None:
    """Send a command, print each instrument's reply, and raise CalibdError if any failed."""
    config = load_config(args.config)
    command = Command(
        action=action,
        actor=args.who or os.environ.get("SUDO_USER") or getpass.getuser(),
        reason=args.why,
        product=getattr(args, "product", ""),
        **fields,
    )
    replies = client.run(_dispatch_command(config, args, command, model_file))
    for name, reply in replies.items():
        print(f"{name}: {reply.message}", file=sys.stdout if reply.ok else sys.stderr)
    if failed := [name for name, reply in replies.items() if not reply.ok]:
        raise CalibdError(f"{action.replace('_', ' ')} was not carried out on {', '.join(failed)}")


async def _dispatch_command(
    config: Config, args: argparse.Namespace, command: Command, model_file: bytes
) -> dict[str, Reply]:
    """Reach this machine's instruments through the control channel, and others over MQTT."""
    names = await _list_all_instruments(config) if args.all else args.instrument
    names = dict.fromkeys(names or [config.get_instrument(None).name])
    replies: dict[str, Reply] = {}
    not_running: CalibdError | None = None
    for name in names:
        check_instrument_name(name)
        if any(instrument.name == name for instrument in config.instruments):
            request = ControlRequest(name, command, model_file)
            try:
                response = control.send_request(config.state_dir, request)
                replies[name] = (await asyncio.wait_for(response, args.timeout)).reply
            except control.NotRunningError as error:
                not_running = error
            except TimeoutError:
                replies[name] = Reply(False, f"no reply in {args.timeout:g} s; see `calibd status`")
    if remote := [name for name in names if name not in replies]:
        if (key := load_command_key(config.commands)) is None:
            raise not_running or InputError(
                f"{args.config} has no instrument {remote[0]!r}; to reach another daemon's, "
                "set key_file under [commands]"
            )
        replies |= dict.fromkeys(remote, Reply(False, "it is not online"))
        async with client.open_client(config.mqtt) as broker:
            statuses = await client.fetch_statuses(broker, config.mqtt)
            # A command queued in the broker for an offline daemon could run later, unsupervised.
            if online := [name for name in remote if name in statuses and statuses[name].online]:
                send = partial(client.send_command, broker, config.mqtt, online, command)
                replies |= await send(key=key, model_file=model_file, timeout_s=args.timeout)
    return replies


async def _list_all_instruments(config: Config) -> list[str]:
    async with client.open_client(config.mqtt) as broker:
        names = set(await client.fetch_statuses(broker, config.mqtt))
    names.update(instrument.name for instrument in config.instruments)
    if not names:
        raise InputError(f"the broker has no instrument under {config.mqtt.prefix}/")
    return sorted(names)
