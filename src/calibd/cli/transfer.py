"""`calibd transfer`."""

import argparse

from calibd.cli import options
from calibd.model.model import load
from calibd.transfer.registry import METHODS
from calibd.workflows.transfer.adapt import transfer_model


def configure_transfer(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `calibd transfer`."""
    summary = "the standards on the secondary; for jsda, msc and tcr, any typical samples"
    options.add_standards_options(parser, summary)
    summary = f"one of {', '.join(METHODS)} (default: %(default)s)"
    parser.add_argument("--method", default="auto", help=summary)
    options.add_instrument_option(parser)
    options.add_output_option(parser)
    options.add_read_options(parser)


def execute_transfer(args: argparse.Namespace) -> None:
    """Run `calibd transfer`."""
    options.check_output_path(args.output)
    model, secondary = load(args.model), options.read_labelled_input(args, args.secondary)
    primary = options.read_optional_input(args, args.primary)
    model = transfer_model(
        model, secondary, primary, method=args.method, instrument=args.instrument
    )
    options.save_model(model, args.output)
