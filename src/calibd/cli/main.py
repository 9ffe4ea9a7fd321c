"""The entry point. It imports only the module of the requested command, to start quickly.

That module defines `configure_<command>(parser)` and `execute_<command>(args)`.
"""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from calibd.errors import CalibdError

# By command: its module in this package, and its summary.
COMMANDS = {
    "demo": ("demo", "demonstrate transfer and drift correction; needs no broker and no data"),
    "fit": ("fit", "build a model from spectra and their lab values or labels"),
    "standards": ("standards", "choose which samples to scan on the secondary instrument"),
    "transfer": ("transfer", "adapt a model to a secondary instrument"),
    "predict": ("predict", "print a result for each spectrum, as CSV"),
    "compare": ("compare", "rank the transfer methods on your standards"),
    "validate": ("validate", "check a model against lab values"),
    "inspect": ("files", "describe a model or a file of spectra"),
    "convert": ("files", "print any readable file of spectra as a plain table"),
    "import": ("import_", "make a model from a vendor's coefficients"),
    "thz": ("thz", "optical constants and KO-RVM features of THz measurements"),
    "run": ("daemon", "run the daemon"),
    "check": ("daemon", "check a configuration and its models"),
    "send": ("send", "publish spectra as scans, or watch a directory for new files"),
    "status": ("status", "show each instrument's status and advice"),
    "refit": ("control", "refit an instrument's model now"),
    "approve": ("control", "activate the candidate model that awaits approval"),
    "rollback": ("control", "return to an earlier model"),
    "deploy": ("control", "send a model to one or many instruments"),
    "service": ("control", "mark the start or the end of a service visit"),
    "measure": ("control", "declare that the next scan is a standard"),
    "replay": ("replay", "run stored scans, or a file, through the monitor again"),
    "audit": ("history", "print every model change, command and lab correction"),
    "export": ("history", "print stored results, or scans with their lab values"),
}
_EXIT_USER_ERROR = 2
_EXIT_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv`, by default `sys.argv[1:]`, and return its exit status."""
    arguments = list(sys.argv[1:] if argv is None else argv)
    # Spectral matrices are too small to gain from BLAS threads, which stall on a busy PC.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Units and ids may be outside the code page that Windows uses for a pipe.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    args = _parse_arguments(arguments)
    try:
        args.handler(args)
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader, such as `head`, closed the pipe. The flush at exit would raise again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except CalibdError as error:
        return _report_error(str(error))
    except OSError as error:
        message = f"{error.filename}: {error.strerror}" if error.filename else str(error)
        return _report_error(message)
    except KeyboardInterrupt:
        return _EXIT_INTERRUPTED
    return 0


def _parse_arguments(arguments: list[str]) -> argparse.Namespace:
    if arguments and (name := arguments[0]) in COMMANDS:
        module_name, summary = COMMANDS[name]
        module = import_module(f"calibd.cli.{module_name}")
        parser = argparse.ArgumentParser(prog=f"calibd {name}", description=summary)
        getattr(module, f"configure_{name}")(parser)
        parser.set_defaults(handler=getattr(module, f"execute_{name}"))
        # Options may be mixed with positional arguments, but argparse forbids that with subparsers.
        return (parser.parse_args if name == "thz" else parser.parse_intermixed_args)(arguments[1:])
    parser = argparse.ArgumentParser(
        prog="calibd", description="Calibration transfer for NIR and THz spectrometers."
    )
    parser.add_argument("--version", action="version", version=_get_version(arguments))
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, (_, summary) in COMMANDS.items():
        commands.add_parser(name, help=summary)
    parser.parse_args(arguments)
    parser.error("the command comes first")


def _get_version(arguments: list[str]) -> str:
    if "--version" not in arguments:
        return ""
    from importlib.metadata import version

    return f"calibd {version('calibd')}"


def _report_error(message: str) -> int:
    print(f"calibd: {message}", file=sys.stderr)
    return _EXIT_USER_ERROR
