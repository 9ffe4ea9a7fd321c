"""`calibd validate`."""

import argparse
import sys
from pathlib import Path

from calibd.cli import options
from calibd.io.csv_writer import write_csv
from calibd.model.model import load
from calibd.report import validation as report
from calibd.report.page import check_report_path
from calibd.workflows.validate import validate


def configure_validate(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `calibd validate`."""
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL")
    add("spectra", type=Path, metavar="SPECTRA", help="scans of samples that have lab values")
    options.add_lab_option(parser)
    options.add_rename_option(parser)
    options.add_table_options(parser)
    options.add_read_options(parser)


def execute_validate(args: argparse.Namespace) -> None:
    """Run `calibd validate`."""
    if args.report:
        check_report_path(args.report)
    model, spectra = load(args.model), options.read_labelled_input(args, args.spectra)
    validation = validate(model, spectra, rename=dict(args.rename))
    table = report.build_validation_table(validation)
    if args.csv:
        header = table.header if validation.confusion else [name.lower() for name in table.header]
        write_csv(sys.stdout, header, table.rows)
    else:
        print(table)
    summary = report.summarize_validation(validation)
    print(*validation.notes, *validation.list_findings(), summary, sep="\n", file=sys.stderr)
    if args.report:
        options.write_report(args, report.render_validation_report, validation)
