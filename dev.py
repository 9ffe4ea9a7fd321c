"""Development tasks. Each one first sets up `.venv` at the versions in requirements.lock.

python3 dev.py demo [OPTIONS]          run the demonstration
python3 dev.py test [OPTIONS]          run the tests; options go to pytest
python3 dev.py lint                    run ruff, mypy and the import contracts
python3 dev.py benchmark NAME DATA     run one module of benchmarks/
"""

import hashlib
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
SCRIPTS = VENV / ("Scripts" if sys.platform == "win32" else "bin")
LOCK_FILE = ROOT / "requirements.lock"
EXTRAS = {"demo": "", "test": "all,dev", "lint": "all,dev", "benchmark": "benchmarks"}


def run_program(program: str, *arguments: str, cwd: Path | None = ROOT) -> None:
    """Run a program from the virtual environment, and exit with its status if it fails."""
    if exit_status := subprocess.call([str(SCRIPTS / program), *arguments], cwd=cwd):
        raise SystemExit(exit_status)


def create_environment() -> None:
    """Create `.venv`, replacing one that another minor version of Python created."""
    marker = VENV / f"created-by-{sys.implementation.cache_tag}"
    if not marker.exists():
        venv.create(VENV, clear=True, symlinks=sys.platform != "win32", with_pip=True)
        marker.touch()


def install_project(extras: str) -> None:
    """Install the project with `extras`, unless the same requirements are already installed."""
    requirements = LOCK_FILE.read_bytes() + (ROOT / "pyproject.toml").read_bytes() + extras.encode()
    marker = VENV / f"installed-{hashlib.sha256(requirements).hexdigest()[:16]}"
    if marker.exists():
        return
    print(f"Setting up {VENV}; this takes a minute or two.", file=sys.stderr)
    project = f".[{extras}]" if extras else "."
    run_program("python", "-m", "pip", "install", "-q", "-c", LOCK_FILE.name, "-e", project)
    marker.touch()


def main(task: str = "", *options: str) -> None:
    """Run `task`, one of the keys of `EXTRAS`."""
    if task not in EXTRAS:
        raise SystemExit(__doc__)
    create_environment()
    install_project(EXTRAS[task])
    if task == "demo":
        run_program("calibd", "demo", *options, cwd=None)
    elif task == "test":
        run_program("pytest", "--numprocesses", "auto", "--maxprocesses", "4", *options)
    elif task == "benchmark":
        run_program("python", "-m", f"benchmarks.{''.join(options[:1])}", *options[1:])
    else:
        run_program("ruff", "check")
        run_program("ruff", "format", "--check")
        run_program("mypy")
        run_program("lint-imports")


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except KeyboardInterrupt:
        raise SystemExit(130) from None
