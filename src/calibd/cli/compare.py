"""`calibd compare`."""

import argparse
import sys

from calibd.cli import options
from calibd.io.csv_writer import write_csv
from calibd.model.model import load
from calibd.report import comparison as report
from calibd.report.page import check_report_path
from calibd.transfer.registry import METHODS
from calibd.workflows.compare import compare


def configure_compare(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `calibd compare`."""
    options.add_standards_options(parser, "the standards on the secondary, with the same ids")
    summary = f"compare only this; may be repeated (default: all of {', '.join(METHODS)})"
    parser.add_argument("--method", action="append", metavar="NAME", help=summary)
    options.add_table_options(parser)
    options.add_read_options(parser)


def execute_compare(args: argparse.Namespace) -> None:
    """Run `calibd compare`."""
    if args.report:
        check_report_path(args.report)
    model = load(args.model)
    primary = options.read_optional_input(args, args.primary)
    secondary = options.read_labelled_input(args, args.secondary)
    comparison = compare(model, secondary, primary, methods=args.method)
    if args.csv:
        records = report.build_ranking_records(comparison)
        write_csv(sys.stdout, records.header, records.rows)
    else:
        print(*report.build_ranking_tables(comparison), sep="\n\n")
    skipped = (f"left out {name}: {reason}" for name, reason in comparison.skipped.items())
    scheme, summary = f"{comparison.evaluation_scheme}.", report.summarize_comparison(comparison)
    print(*comparison.inputs.notes, *skipped, scheme, summary, sep="\n", file=sys.stderr)
    if args.report:
        options.write_report(args, report.render_comparison_report, comparison)
