"""`calibd standards`."""

import argparse
from pathlib import Path

from calibd.io.csv_writer import escape_formula
from calibd.model.model import load
from calibd.workflows.transfer.standards import select_standards


def configure_standards(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `calibd standards`."""
    parser.add_argument("model", type=Path, metavar="MODEL")
    parser.add_argument("-n", type=int, default=10, help="how many (default: %(default)s)")


def execute_standards(args: argparse.Namespace) -> None:
    """Run `calibd standards`."""
    ids = select_standards(load(args.model), args.n)
    print(*map(escape_formula, ids), sep="\n")
