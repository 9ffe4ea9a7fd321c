"""`calibd run` and `calibd check`."""

import argparse
import asyncio
import logging
import os
import sys
from pathlib import Path

from calibd.config.connection import load_command_key, load_connection_parameters
from calibd.config.file import load_config
from calibd.config.models import load_configured_models
from calibd.config.settings import Config
from calibd.connectors.mqtt import client
from calibd.errors import InputError


def configure_run(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `calibd run`."""
    parser.add_argument("config", type=Path, metavar="CONFIG")


def execute_run(args: argparse.Namespace) -> None:
    """Run `calibd run`."""
    # Deferred, so that `check` does not load the daemon.
    from calibd.service import run_daemon

    # systemd's journal adds its own timestamps.
    timestamp = "" if "JOURNAL_STREAM" in os.environ else "%(asctime)s "
    logging.basicConfig(level=logging.INFO, format=f"{timestamp}%(levelname)s %(message)s")
    asyncio.run(run_daemon(args.config))


def configure_check(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `calibd check`."""
    parser.add_argument("config", type=Path, metavar="CONFIG")
    parser.add_argument("--connect", action="store_true", help="also log in to the broker")


def execute_check(args: argparse.Namespace) -> None:
    """Run `calibd check`."""
    config = load_config(args.config)
    if load_command_key(config.commands) is None and not config.instruments:
        raise InputError(f"{args.config}: there is no [[instrument]]")
    parameters = load_connection_parameters(config.mqtt)
    if config.state_dir.exists() and not config.state_dir.is_dir():
        raise InputError(f"{args.config}: state_dir {config.state_dir} is not a directory")
    for instrument in config.instruments:
        load_connection_parameters(config.mqtt, instrument.login)
        print(f"{instrument.name}: scans on {config.get_scan_topic(instrument)}")
        for product, model in load_configured_models(instrument).items():
            label = f"{product}: " if product else ""
            provenance, targets = model.provenance, ", ".join(model.targets)
            print(f"  {label}model {model.id} ({provenance.method}), {targets}, {model.axis}")
            if provenance.origin == "fit":
                print(f"  {label}it has not been transferred to this instrument", file=sys.stderr)
    if args.connect and not config.mqtt.embedded:
        client.run(_test_login(config))
    kind = "embedded broker" if config.mqtt.embedded else "broker"
    print(f"{kind} {parameters}, MQTT {parameters.version}{', TLS' if parameters.tls else ''}")
    print(f"{args.config} is usable")


async def _test_login(config: Config) -> None:
    async with client.open_client(config.mqtt):
        pass
