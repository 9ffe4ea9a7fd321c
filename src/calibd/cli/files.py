"""`calibd inspect` and `calibd convert`, which describe and reformat files."""

import argparse
import sys
from pathlib import Path

import numpy as np
from msgspec import structs

from calibd.cli.options import add_lab_option, add_read_options, join_lab_option, read_input
from calibd.errors import InputError
from calibd.io.csv_writer import write_spectra_csv
from calibd.io.readers.base import concatenate_spectra
from calibd.model.description import describe_model, format_fit_summary
from calibd.model.file import is_model_file
from calibd.model.model import load
from calibd.spectra.axis import Axis, parse_axis_unit
from calibd.spectra.pairing import format_ids
from calibd.spectra.table import Spectra
from calibd.spectra.units import convert_signal, parse_signal_unit


def configure_inspect(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `calibd inspect`."""
    parser.add_argument("file", type=Path, metavar="FILE", help="a model, or spectra")
    add_read_options(parser)


def execute_inspect(args: argparse.Namespace) -> None:
    """Run `calibd inspect`."""
    if is_model_file(args.file):
        model = load(args.file)
        properties, notes = describe_model(model), format_fit_summary(model)
    else:
        spectra = read_input(args, args.file)
        properties, notes = _describe_spectra(spectra), list(spectra.notes)
    for label, text in properties:
        print(f"{label + ':':<13}{text}")
    for note in notes:
        print(f"- {note}")


def _describe_spectra(spectra: Spectra) -> list[tuple[str, str]]:
    axis, finite = spectra.axis, np.isfinite(spectra.values)
    direction = "ascending" if axis.values[0] < axis.values[1] else "descending"
    incomplete_ids = [spectra.ids[row] for row in np.flatnonzero(~finite.all(axis=1))]
    values = spectra.values[finite]
    id_count = len(set(spectra.ids))
    properties = {
        "file": spectra.source,
        "spectra": f"{len(spectra)}" + (f", of {id_count} ids" if id_count < len(spectra) else ""),
        "ids": format_ids(spectra.ids),
        "axis": f"{axis}, {direction}" + ("" if axis.unit else ", unit not stated"),
        "unit": spectra.unit or "not stated",
        "values": f"{values.min():.6g} to {values.max():.6g}" if values.size else "none",
        "gaps in": format_ids(incomplete_ids),
    }
    columns = [("column", _describe_column(spectra, name)) for name in spectra.columns]
    return [(label, text) for label, text in properties.items() if text] + columns


def _describe_column(spectra: Spectra, name: str) -> str:
    numbers = spectra.get_numbers(name)
    finite = numbers[np.isfinite(numbers)]
    if finite.size:
        return f"{name}: {finite.size} numbers, {finite.min():g} to {finite.max():g}"
    labels = list(dict.fromkeys(filter(None, spectra.get_text(name))))
    return f"{name}: {format_ids(labels) or 'empty'}"


def configure_convert(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `calibd convert`."""
    add = parser.add_argument
    add("spectra", type=Path, nargs="+", metavar="SPECTRA", help="files or directories")
    add("-o", "--output", type=Path, metavar="FILE", help="in place of stdout")
    add("--to-axis-unit", metavar="UNIT", help="convert the axis, such as to nm")
    add("--to-unit", metavar="UNIT", help="convert the values, as to absorbance")
    add_lab_option(parser)
    add_read_options(parser)


def execute_convert(args: argparse.Namespace) -> None:
    """Run `calibd convert`."""
    if args.output and args.output.resolve() in [path.resolve() for path in args.spectra]:
        raise InputError(f"{args.output} is also an input; write to another file")
    parts = [_convert_units(read_input(args, path), args) for path in args.spectra]
    source = ", ".join(part.source for part in parts[:3])
    spectra = join_lab_option(args, concatenate_spectra(parts, source))
    if args.output is None:
        write_spectra_csv(sys.stdout, spectra)
    else:
        with args.output.open("w", encoding="utf-8", newline="") as file:
            write_spectra_csv(file, spectra)


def _convert_units(spectra: Spectra, args: argparse.Namespace) -> Spectra:
    axis, unit = spectra.axis, spectra.unit
    if args.to_axis_unit:
        _require_unit(axis.unit, spectra, "--axis-unit")
        axis = axis.to_unit(parse_axis_unit(args.to_axis_unit))
        axis = Axis.from_values(axis.values, axis.unit)
    if not args.to_unit:
        return structs.replace(spectra, axis=axis)
    _require_unit(unit, spectra, "--unit")
    unit = parse_signal_unit(args.to_unit)
    values = convert_signal(spectra.values, spectra.unit, unit)
    return structs.replace(spectra, axis=axis, unit=unit, values=values)


def _require_unit(unit: str, spectra: Spectra, option: str) -> None:
    if not unit:
        raise InputError(f"{spectra.source} states no unit to convert from; give it with {option}")
