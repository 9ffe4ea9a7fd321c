"""`calibd predict`."""

import argparse
import sys
from itertools import chain, repeat
from pathlib import Path

from calibd.cli.options import add_read_options, read_input
from calibd.io.csv_writer import write_csv
from calibd.model.model import load
from calibd.spectra.pairing import format_ids
from calibd.status import Status


def configure_predict(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `calibd predict`."""
    parser.add_argument("model", type=Path, metavar="MODEL")
    parser.add_argument("spectra", type=Path, nargs="+", metavar="SPECTRA")
    add_read_options(parser)


def execute_predict(args: argparse.Namespace) -> None:
    """Run `calibd predict`."""
    model = load(args.model)
    # Every file is scored before anything is printed, so that an error leaves no partial table.
    tables, rejected_paths = [], []
    for path in args.spectra:
        spectra = read_input(args, path)
        prediction = model.predict(spectra)
        if (prediction.status_code == Status.OUT_OF_SPEC).all():
            rejected_paths.append(str(path))
        columns = {
            "id": spectra.ids,
            "model": repeat(model.id),
            "status": prediction.status,
            "status_code": prediction.status_code.tolist(),
            "reason": prediction.reason,
            "provisional": repeat(model.provenance.provisional),
        }
        tables.append(columns | prediction.to_columns())
    rows = chain.from_iterable(zip(*table.values(), strict=False) for table in tables)
    write_csv(sys.stdout, list(tables[0]), rows)
    if rejected_paths:
        print(
            f"no spectrum of {format_ids(rejected_paths)} is in the model's domain. If they are "
            "from another instrument, use `calibd transfer`; if in another unit, give --unit",
            file=sys.stderr,
        )
