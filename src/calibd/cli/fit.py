"""`calibd fit`, and the preprocessing options that `calibd import` shares."""

import argparse
from pathlib import Path

from calibd.calibration.preprocessing import PreprocessingConfig, SavitzkyGolay
from calibd.cli import options
from calibd.errors import InputError
from calibd.workflows.fit import check_classifier_options, fit, is_text_column
from calibd.workflows.inputs import resolve_target_names

_CLASSIFIER_OPTIONS = ("features", "kernel", "group", "publish_features")
_SCATTER_OPTIONS = {
    "snv": "standard normal variate",
    "msc": "multiplicative scatter correction",
    "raw": "no scatter correction, and no filter but --savgol",
}


def configure_fit(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `calibd fit`."""
    add = parser.add_argument
    add("spectra", type=Path, metavar="SPECTRA", help="the calibration set")
    summary = "a column of lab values, or of text for a classifier; may be repeated"
    add("--target", action="append", required=True, metavar="NAME", help=summary)
    options.add_lab_option(parser)
    options.add_output_option(parser)
    options.add_rename_option(parser)

    add("--crop", type=_parse_range, metavar="LOW:HIGH", help="in the axis's unit")
    add_preprocessing_options(parser)
    add("--components", type=int, metavar="N", help="PLS components (default: by cross-validation)")
    add("--keep-outliers", action="store_true", help="also fit on outlying scans and lab values")
    add("--resolution-thz", type=float, metavar="STEP", help="of the spectra made from THz pulses")

    group = parser.add_argument_group("for a target that holds text")
    add = group.add_argument
    add("--features", help="auto, whitened, rbf-kpca, kpca, pca or ko-rvm")
    add("--kernel", help="of the SVM (default: by cross-validation)")
    add("--group", metavar="COLUMN", help="cross-validate by leaving out groups, such as days")
    add("--publish-features", action="store_true", help="put KO-RVM features in every result")
    options.add_report_option(group)
    options.add_read_options(parser)


def execute_fit(args: argparse.Namespace) -> None:
    """Run `calibd fit`."""
    options.check_output_path(args.output)
    spectra, columns = options.read_labelled_input(args, args.spectra), args.target
    keywords = {name: getattr(args, name) for name in _CLASSIFIER_OPTIONS if getattr(args, name)}
    has_labels = any(is_text_column(spectra, column) for column in columns)
    if not has_labels and (keywords or args.report):
        option = next(iter(keywords), "report").replace("_", "-")
        raise InputError(f"--{option} is for a target that holds text; leave it out")
    keywords.update(
        crop=args.crop, preprocessing=get_preprocessing(args), resolution_thz=args.resolution_thz
    )
    rename = dict(args.rename)
    if not args.report:
        keywords.update(components=args.components, keep_outliers=args.keep_outliers)
        options.save_model(fit(spectra, columns, rename=rename, **keywords), args.output)
        return

    # Deferred: only a classifier needs scikit-learn.
    from calibd.report.classification import render_classification_report
    from calibd.workflows.classify import fit_classifier

    check_classifier_options(columns, args.components, args.keep_outliers)
    (name,) = resolve_target_names(columns, rename)
    classification = fit_classifier(spectra, columns[0], name, **keywords)
    options.save_model(classification.model, args.output)
    options.write_report(args, render_classification_report, classification)


def _parse_range(text: str) -> tuple[float, float]:
    try:
        low, high = text.split(":")
        return float(low), float(high)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not like 1100:2400") from None


def add_preprocessing_options(parser: argparse.ArgumentParser) -> None:
    """Add `--snv`, `--msc`, `--raw` and `--savgol`."""
    add = parser.add_mutually_exclusive_group().add_argument
    for name, summary in _SCATTER_OPTIONS.items():
        add(f"--{name}", dest="scatter", action="store_const", const=name, help=summary)
    metavar = "WINDOW[,ORDER[,DERIVATIVE]]"
    summary = "Savitzky–Golay filter after any scatter correction, such as 15,2,1"
    parser.add_argument("--savgol", type=_parse_savgol, metavar=metavar, help=summary)


def get_preprocessing(args: argparse.Namespace) -> PreprocessingConfig | None:
    """Return the preprocessing that the options specify, or None if they specify none."""
    if not args.scatter and not args.savgol:
        return None
    return PreprocessingConfig("" if args.scatter in (None, "raw") else args.scatter, args.savgol)


def _parse_savgol(text: str) -> SavitzkyGolay:
    try:
        return SavitzkyGolay(*map(int, text.split(",")))
    except InputError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    except ValueError, TypeError:
        raise argparse.ArgumentTypeError(f"{text!r} is not like 15 or 15,2,1") from None
