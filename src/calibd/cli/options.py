"""Options and output that several commands share."""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Literal

from calibd.errors import InputError
from calibd.io.lab import join_lab
from calibd.io.readers import ReadOptions, read_spectra
from calibd.model.description import format_fit_summary
from calibd.model.file import is_model_file, save
from calibd.model.model import Model
from calibd.spectra.table import Spectra
from calibd.spectra.units import SIGNAL_UNITS

_DECIMAL_SEPARATORS: dict[str, Literal[".", ","]] = {"point": ".", "comma": ","}
# The arguments that name input files, in the order of a report's header.
_REPORT_INPUTS = ("model", "primary", "secondary", "spectra", "lab", "sample", "reference")


def add_read_options(parser: argparse.ArgumentParser) -> None:
    """Add the options that resolve an ambiguous file of spectra."""
    add = parser.add_argument_group("for files that do not state these").add_argument
    add("--axis-unit", default="", metavar="UNIT", help="nm, um, cm-1 or THz")
    add("--unit", default="", metavar="UNIT", help=f"of the values: {', '.join(SIGNAL_UNITS)}")
    add("--layout", choices=("rows", "columns"), help="the orientation of each spectrum")
    add("--id-column", metavar="NAME", help="the column of sample ids (its position, if unnamed)")
    add("--decimal", choices=_DECIMAL_SEPARATORS, help="the decimal separator")
    add("--sheet", metavar="NAME", help="the sheet of a workbook")
    add("--block", metavar="KEY", help="the data block of an OPUS file, as `inspect` lists them")


def add_lab_option(parser: argparse.ArgumentParser) -> None:
    """Add `--lab` and `--lab-sheet`."""
    parser.add_argument("--lab", type=Path, metavar="FILE", help="lab values by sample id")
    parser.add_argument("--lab-sheet", metavar="NAME", help="the sheet, if --lab is a workbook")


def add_standards_options(parser: argparse.ArgumentParser, secondary_help: str) -> None:
    """Add MODEL, and the options that name the standards' spectra and lab values."""
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL")
    add("--secondary", type=Path, required=True, metavar="SPECTRA", help=secondary_help)
    primary_help = "the standards on the primary (default: the model's calibration set)"
    add("--primary", type=Path, metavar="SPECTRA", help=primary_help)
    add_lab_option(parser)


def get_decimal_separator(args: argparse.Namespace) -> Literal[".", ","] | None:
    """Return the separator that `--decimal` names, if it was given."""
    return _DECIMAL_SEPARATORS.get(args.decimal)


def read_input(args: argparse.Namespace, path: Path) -> Spectra:
    """Read the spectra at `path` with the options of `add_read_options`."""
    fields = {name: getattr(args, name) for name in ReadOptions.__struct_fields__}
    fields["decimal"] = get_decimal_separator(args)
    return read_spectra(path, ReadOptions(**fields))


def read_optional_input(args: argparse.Namespace, path: Path | None) -> Spectra | None:
    """Return `read_input` of `path`, or None if its option was not given."""
    return read_input(args, path) if path else None


def read_labelled_input(args: argparse.Namespace, path: Path) -> Spectra:
    """Return `read_input` of `path`, joined with the values of any `--lab`."""
    return join_lab_option(args, read_input(args, path))


def join_lab_option(args: argparse.Namespace, spectra: Spectra) -> Spectra:
    """Return `spectra` joined with the values of `--lab`, if that was given."""
    if args.lab is None:
        return spectra
    return join_lab(spectra, args.lab, sheet=args.lab_sheet, decimal=get_decimal_separator(args))


def add_table_options(parser: argparse.ArgumentParser) -> None:
    """Add `--csv` and `--report`."""
    parser.add_argument("--csv", action="store_true", help="print CSV, with every digit")
    add_report_option(parser)


def add_report_option(parser: argparse._ActionsContainer) -> None:
    """Add `--report`."""
    parser.add_argument("--report", type=Path, metavar="FILE.html", help="also write a report")


def write_report(args: argparse.Namespace, render: Callable[..., str], *results: object) -> None:
    """Write the HTML of `render(*results, input paths by label)` to `--report`."""
    paths = {name.capitalize(): vars(args).get(name) for name in _REPORT_INPUTS}
    page = render(*results, {label: str(path) for label, path in paths.items() if path})
    args.report.write_text(page, encoding="utf-8")
    print(f"wrote {args.report}", file=sys.stderr)


def add_output_option(parser: argparse.ArgumentParser) -> None:
    """Add `-o`."""
    parser.add_argument(
        "-o", "--output", type=Path, required=True, metavar="MODEL", help="the model file to write"
    )


def add_rename_option(parser: argparse.ArgumentParser) -> None:
    """Add `--rename`, which gives (old, new) pairs."""
    parser.add_argument(
        "--rename",
        type=_parse_rename,
        action="append",
        default=[],
        metavar="TARGET=NAME",
        help="publish a target under another name",
    )


def add_instrument_option(parser: argparse._ActionsContainer) -> None:
    """Add `--instrument`, which restricts a new model to one instrument."""
    parser.add_argument(
        "--instrument",
        type=_parse_instrument_name,
        default="",
        metavar="NAME",
        help="let only this instrument run the model",
    )


def check_output_path(path: Path) -> None:
    """Raise InputError if writing a model to `path` would overwrite another kind of file."""
    if path.exists() and not is_model_file(path) and (path.is_dir() or path.stat().st_size):
        raise InputError(f"{path} exists and is not a model file; choose another name for -o")


def save_model(model: Model, path: Path) -> None:
    """Save `model` to `path`, and print its summary on standard error."""
    save(model, path)
    print(*format_fit_summary(model), f"wrote {path} (model {model.id})", sep="\n", file=sys.stderr)


def _parse_instrument_name(name: str) -> str:
    if name:
        # Deferred: the configuration package loads the monitor.
        from calibd.config.validation import check_instrument_name

        try:
            check_instrument_name(name)
        except InputError as error:
            raise argparse.ArgumentTypeError(str(error)) from None
    return name


def _parse_rename(text: str) -> tuple[str, str]:
    old, _, new = text.rpartition("=")
    if not old or not new:
        raise argparse.ArgumentTypeError(f"{text!r} is not like q=quality")
    return old, new


def add_config_options(parser: argparse.ArgumentParser, *, repeatable: bool = False) -> None:
    """Add CONFIG and `--instrument`, which gives a list if `repeatable`."""
    parser.add_argument("config", type=Path, metavar="CONFIG")
    action, summary = "append" if repeatable else "store", "needed if the configuration has several"
    parser.add_argument("--instrument", action=action, metavar="NAME", help=summary)
