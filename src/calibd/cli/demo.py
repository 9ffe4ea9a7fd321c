"""`calibd demo`."""

import argparse
from pathlib import Path

from calibd.connectors.mqtt import client
from calibd.demo import nir, setups, thz
from calibd.errors import InputError


def configure_demo(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `calibd demo`."""
    add = parser.add_mutually_exclusive_group().add_argument
    add("--data", type=Path, metavar="DIR", help="holds a CSV table for each of two instruments")
    add("--thz", action="store_true", help="classify materials from raw THz pulses")
    add = parser.add_argument
    add("--seconds", type=float, default=55, metavar="N", help="roughly how long it streams")
    add("--http", metavar="HOST:PORT", help="default: a free port on loopback")
    add("--write-files", type=Path, metavar="DIR", help="only write the tutorial's two CSV files")


def execute_demo(args: argparse.Namespace) -> None:
    """Run `calibd demo`."""
    if not args.seconds > 0:
        raise InputError(f"--seconds is {args.seconds:g}; it must be more than 0")
    if args.write_files:
        setups.write_tutorial_files(args.write_files)
    elif args.thz:
        client.run(thz.run_thz_demo(seconds=args.seconds, listen=args.http))
    else:
        setup = setups.load_real_setup(args.data) if args.data else setups.create_simulated_setup()
        client.run(nir.run_nir_demo(setup, seconds=args.seconds, listen=args.http))
