"""Time and peak memory of each offline command, beside the script that a user would write for it.

Each is a fresh process, so imports count. The scripts are in commands_peer.py, and do less: they
give no limits, intervals or checks, and `compare` tries two methods.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from msgspec import structs

from benchmarks.harness import create_parser, print_table
from calibd.io.csv_writer import write_spectra_csv
from calibd.numerics.splits import select_kennard_stone
from calibd.sim.instrument import SimulatedInstrument, make_secondary
from calibd.sim.process import SimulatedProcess

# Calibration samples, channels, standards and scans.
SIZES = {"small": (80, 700, 10, 80), "large": (1000, 2000, 20, 2000), "long": (200, 6349, 10, 200)}
COMMANDS = {
    "fit": "primary.csv --target moisture -o primary.calib",
    "standards": "primary.calib",
    "transfer": "primary.calib --secondary standards.csv -o line.calib",
    "predict": "line.calib scans.csv",
    "validate": "line.calib scans.csv",
    "compare": "primary.calib --secondary standards.csv",
    "inspect": "scans.csv",
    "convert": "scans.csv",
}
PEER = Path(__file__).with_name("commands_peer.py")
# A child's peak RSS starts at its parent's size, so a small launcher process spawns it.
LAUNCHER = """
import os, sys
pid = os.posix_spawn(sys.executable, [sys.executable, *sys.argv[1:]], os.environ)
_, status, usage = os.wait4(pid, 0)
print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024, file=sys.stderr)
sys.exit(bool(status))
"""


def write_inputs(directory: Path, samples: int, channels: int, standards: int, scans: int) -> None:
    population = SimulatedProcess(11, channels=channels).collect_samples(samples + scans)
    primary = SimulatedInstrument(seed=11).scan_table(population).take(range(samples))
    secondary = make_secondary(12).scan_table(population)
    for name, spectra in {
        "primary": primary,
        "standards": secondary.take(select_kennard_stone(primary.values, standards)),
        "scans": secondary.take(range(samples, samples + scans)),
    }.items():
        with (directory / f"{name}.csv").open("w", encoding="utf-8", newline="") as file:
            write_spectra_csv(file, structs.replace(spectra, values=spectra.values.round(6)))


def measure_process(directory: Path, *arguments: str) -> tuple[float, float, float]:
    """Wall seconds, CPU seconds and peak resident MB of a Python process."""
    start = time.perf_counter()
    completed = subprocess.run(
        [sys.executable, "-S", "-c", LAUNCHER, *arguments],
        cwd=directory,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        check=False,
    )
    if completed.returncode:
        raise SystemExit(f"{' '.join(arguments)} failed: {completed.stderr}")
    cpu, peak = map(float, completed.stderr.split()[-2:])
    return time.perf_counter() - start, cpu, peak


def measure_commands(directory: Path, commands: list[str], peer_compares: bool):
    for name in commands:
        wall, cpu, peak = measure_process(directory, "-m", "calibd", name, *COMMANDS[name].split())
        if name == "compare" and not peer_compares:
            yield name, wall, cpu, round(peak), "", "", "", ""
            continue
        peer_wall, peer_cpu, peer_peak = measure_process(directory, os.fspath(PEER), name)
        yield name, wall, cpu, round(peak), peer_wall, peer_cpu, round(peer_peak), peer_cpu / cpu


def main():
    parser = create_parser(__doc__)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=["small", "large"])
    parser.add_argument("--compare", action="store_true", help="at every size; it takes a minute")
    args = parser.parse_args()
    for size in args.sizes:
        samples, channels, standards, scans = SIZES[size]
        commands = [
            name for name in COMMANDS if name != "compare" or size == "small" or args.compare
        ]
        with tempfile.TemporaryDirectory() as directory:
            write_inputs(Path(directory), *SIZES[size])
            print_table(
                f"{samples:,} samples of {channels:,} channels, {standards} standards, "
                f"{scans:,} scans",
                ["command", "s", "CPU s", "MB", "script: s", "CPU s", "MB", "times less CPU"],
                # The script's DS solves for a square matrix of the channels, once per standard.
                measure_commands(Path(directory), commands, peer_compares=size == "small"),
            )


if __name__ == "__main__":
    main()
