"""`calibd thz optics` and `calibd thz features`."""

import argparse
import sys
from pathlib import Path

import numpy as np
from msgspec import structs
from tqdm import tqdm

from calibd.cli.options import add_read_options, add_report_option, read_input, write_report
from calibd.errors import InputError, prefix_errors
from calibd.io.csv_writer import write_csv
from calibd.io.pulse_files import DOTTHZ_SUFFIX, is_pulse_index, read_dotthz, read_pulse
from calibd.numerics.rvm.gaussians import compute_similarity
from calibd.numerics.rvm.solver import RvmFit, fit_rvm
from calibd.spectra.optics.analysis import optics
from calibd.spectra.optics.recipes import apply_calibration_recipe
from calibd.spectra.pulse import Measurement
from calibd.spectra.table import Spectra

# Finer than a model's resolution, so that absorption lines are resolved.
_FEATURES_RESOLUTION_THZ = 0.02


def configure_thz(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `calibd thz`."""
    jobs = parser.add_subparsers(metavar="JOB", required=True)
    summary = "the refractive index and absorption coefficient of one sample, as CSV"
    job = jobs.add_parser("optics", help=summary, description=summary)
    job.set_defaults(job=_print_optics)
    add = job.add_argument
    add("sample", type=Path, metavar="SAMPLE", help="a pulse as two columns, or a dotTHz file")
    add("--reference", type=Path, metavar="FILE", help="the pulse through the empty beam")
    add("--thickness-mm", type=float, metavar="D", help="needed unless a dotTHz file has it")
    add("--measurement", metavar="NAME", help="of a dotTHz file; by default the first")
    add("--no-echoes", action="store_true", help="for a wedged or rough sample")
    add("--transmission", action="store_true", help="print transmittance, absorbance and delay")
    add_report_option(job)

    summary = "each spectrum as a few Gaussians (KO-RVM), as CSV"
    job = jobs.add_parser("features", help=summary, description=summary)
    job.set_defaults(job=_print_features)
    add = job.add_argument
    add("spectra", type=Path, metavar="SPECTRA", help="spectra, a pulse index or a dotTHz file")
    add("--width", type=float, metavar="B", help="the widths' geometric mean; by default fitted")
    add("--max-vectors", type=int, metavar="N", help="by default 1.5%% of a long spectrum's points")
    add("--similarity", action="store_true", help="print the similarity matrix instead")
    add_report_option(job)
    add_read_options(job)


def execute_thz(args: argparse.Namespace) -> None:
    """Run `calibd thz`."""
    if args.report:
        from calibd.report.page import check_report_path

        check_report_path(args.report)
    args.job(args)


def _print_optics(args: argparse.Namespace) -> None:
    measurement = _load_measurement(args)
    if measurement.thickness_mm is None and not args.transmission:
        raise InputError(
            f"{args.sample}: n and α need the sample's thickness; give --thickness-mm, "
            "or --transmission to do without"
        )
    with prefix_errors(args.sample):
        result = optics(measurement, echoes=not args.no_echoes)
    band = result.frequency_thz
    names = ["transmittance", "absorbance", "delay_ps"]
    names = ["frequency_thz", *(names if args.transmission else ["n", "absorption_per_cm"])]
    write_csv(sys.stdout, names, np.column_stack([getattr(result, n) for n in names]).tolist())
    print(f"usable band: {band[0]:.2f}–{band[-1]:.2f} THz", file=sys.stderr)
    if result.echo_thickness_mm:
        print(
            f"the echoes suggest a thickness of {result.echo_thickness_mm:.4g} mm; n and α are for "
            f"{measurement.thickness_mm:g} mm",
            file=sys.stderr,
        )
    if args.report:
        from calibd.report.thz import render_optics_report

        write_report(args, render_optics_report, measurement, result)


def _load_measurement(args: argparse.Namespace) -> Measurement:
    if args.sample.suffix.lower() == DOTTHZ_SUFFIX:
        measurements = read_dotthz(args.sample)
        name = args.measurement or next(iter(measurements))
        if name not in measurements:
            raise InputError(
                f"{args.sample}: no measurement {name!r}; it has {', '.join(measurements)}"
            )
        if len(measurements) > 1 and not args.measurement:
            print(f"{name} is the first of {len(measurements)}; see --measurement", file=sys.stderr)
        measurement = measurements[name]
    elif is_pulse_index(args.sample):
        raise InputError(
            f"{args.sample}: this is an index of pulses; name one of them, or use `calibd convert`"
        )
    else:
        pulse = read_pulse(args.sample)
        measurement = Measurement(pulse, pulse)
    if args.reference:
        reference = read_pulse(args.reference, reference=True)
        measurement = structs.replace(measurement, reference=reference)
    if measurement.reference is measurement.sample:
        raise InputError(f"{args.sample}: no reference pulse; give one with --reference FILE")
    if args.thickness_mm is not None:
        measurement = structs.replace(measurement, thickness_mm=args.thickness_mm)
    return measurement


def _print_features(args: argparse.Namespace) -> None:
    spectra = read_input(args, args.spectra)
    if spectra.axis.unit == "ps":
        raise InputError(
            f"{args.spectra}: this is a pulse, not a spectrum; name it with its reference in an "
            "index with the columns file, reference and thickness_mm"
        )
    if spectra.pulses:
        spectra = apply_calibration_recipe(spectra, (), resolution_thz=_FEATURES_RESOLUTION_THZ)
        print(*spectra.notes, sep="\n", file=sys.stderr)
    spectra, fits = _fit_spectra(spectra, args.width, args.max_vectors)
    curves = [fit.curve for fit in fits]
    if args.similarity:
        x = spectra.axis.values
        similarities = compute_similarity(curves, curves, (float(x.min()), float(x.max()))).tolist()
        rows = ([name, *row] for name, row in zip(spectra.ids, similarities, strict=True))
        write_csv(sys.stdout, ["id", *spectra.ids], rows)
    else:
        rows = (
            [name, *row]
            for name, curve in zip(spectra.ids, curves, strict=True)
            for row in np.column_stack(structs.astuple(curve)).tolist()
        )
        write_csv(sys.stdout, ["id", "center", "width", "weight"], rows)
    if args.report:
        from calibd.report.thz import render_features_report

        write_report(args, render_features_report, spectra, fits)


def _fit_spectra(
    spectra: Spectra, width: float | None, max_vectors: int | None
) -> tuple[Spectra, list[RvmFit]]:
    """Fit KO-RVM to the finite values of each spectrum; return the fitted spectra and fits."""
    rows, fits, error = [], [], "no spectrum"
    progress = tqdm(spectra.values, unit="spectra", delay=2, leave=False, disable=None)
    for row, values in enumerate(progress):
        finite = np.isfinite(values)
        x = spectra.axis.values[finite]
        try:
            fits.append(fit_rvm(x, values[finite], width=width, max_vectors=max_vectors))
            rows.append(row)
        except InputError as fit_error:
            error = str(fit_error)
    if not fits:
        raise InputError(f"{spectra.source}: {error}")
    for row in sorted({*range(len(spectra))} - {*rows}):
        print(f"left out {spectra.ids[row]}: too few of its values are numbers", file=sys.stderr)
    return spectra.take(rows), fits
