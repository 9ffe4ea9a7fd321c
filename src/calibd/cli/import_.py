"""`calibd import`."""

import argparse
from pathlib import Path

from calibd.cli import options
from calibd.cli.fit import add_preprocessing_options, get_preprocessing
from calibd.errors import InputError
from calibd.model.file import is_model_file
from calibd.model.model import load
from calibd.workflows.importers.coefficients import import_coefficients

_COEFFICIENT_OPTIONS = ("target", "intercept", "calibration", "rename", "scatter", "savgol")
_MATRIX_OPTIONS = ("transpose", "secondary", "primary", "instrument")


def configure_import(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `calibd import`."""
    add = parser.add_argument
    add("source", type=Path, metavar="FILE", help="coefficients; with --matrix, may be a model")
    options.add_output_option(parser)
    add("--target", action="append", default=[], metavar="NAME", help="if the file names none")
    add("--intercept", type=float, action="append", default=[], help="if the file has none")
    add("--calibration", type=Path, metavar="SPECTRA", help="gives limits and intervals")
    add("--axis-from", type=Path, metavar="SPECTRA", help="if the file has no positions")
    options.add_lab_option(parser)
    options.add_rename_option(parser)
    add_preprocessing_options(parser)

    matrix = parser.add_argument_group("a transfer matrix made elsewhere")
    add = matrix.add_argument
    add("--matrix", type=Path, metavar="FILE", help="primary = secondary · matrix + offset")
    add("--transpose", action="store_true", help="its rows are the primary's")
    add("--secondary", type=Path, metavar="SPECTRA", help="standards, for limits")
    add("--primary", type=Path, metavar="SPECTRA", help="the same on the primary")
    options.add_instrument_option(matrix)
    options.add_read_options(parser)


def execute_import(args: argparse.Namespace) -> None:
    """Run `calibd import`."""
    options.check_output_path(args.output)
    if not args.matrix:
        _reject_options(args, _MATRIX_OPTIONS, "without --matrix")
    axis = options.read_input(args, args.axis_from).axis if args.axis_from else None
    if is_model_file(args.source):
        if not args.matrix:
            raise InputError(f"{args.source} is a model already; give --matrix, or coefficients")
        _reject_options(args, _COEFFICIENT_OPTIONS, "on a model file")
        model = load(args.source)
    else:
        model = import_coefficients(
            args.source,
            targets=args.target,
            intercepts=args.intercept,
            preprocessing=get_preprocessing(args),
            calibration=args.calibration and options.read_labelled_input(args, args.calibration),
            axis=axis,
            axis_unit=args.axis_unit,
            unit=args.unit,
            rename=dict(args.rename),
            decimal=options.get_decimal_separator(args),
        )
    if args.matrix:
        from calibd.workflows.importers.matrix import import_matrix

        model = import_matrix(
            model,
            args.matrix,
            transpose=args.transpose,
            axis=axis,
            secondary=options.read_optional_input(args, args.secondary),
            primary=options.read_optional_input(args, args.primary),
            instrument=args.instrument,
            decimal=options.get_decimal_separator(args),
        )
    options.save_model(model, args.output)


def _reject_options(args: argparse.Namespace, option_names: tuple[str, ...], context: str) -> None:
    for option in option_names:
        if getattr(args, option):
            name = args.scatter if option == "scatter" else option
            raise InputError(f"--{name} has no effect {context}; leave it out")
