"""`export`, `replay` and `audit` on a long history: time and memory, each in its own process.

The store is filled by the daemon's event-sourced monitor. The spectra are simulated, so
the data directory is not read.
"""

import sys
import tempfile
import time
from pathlib import Path

import psutil
from tqdm import trange

import calibd
from benchmarks import load
from benchmarks.harness import create_parser, print_table
from calibd.messages.codec import format_time
from calibd.messages.inbound import Command, Lab
from calibd.messages.kinds import Action
from tests.support.history import open_history

# A lab value and a command follow each round.
SCANS_PER_ROUND = 1000


def fill_store(history, workload, scan_count):
    for _ in trange(0, scan_count, SCANS_PER_ROUND, disable=None, leave=False):
        payloads = list(
            load.encode_payloads(workload.draw(SCANS_PER_ROUND), True, history.recorder.seq)
        )
        history.send_messages(payloads, batch_size=250)
        last, history.published = history.published[-1], []
        history.send_input(Lab(time=history.now, values={"moisture": last["moisture"]}))
        history.send_input(Command(action=Action.APPROVE, actor="benchmark"))


def measure_command(argv, directory):
    """Return the row count, CPU seconds, peak resident MB and the last line of stderr."""
    command, peak = [sys.executable, "-m", "calibd", *map(str, argv)], 0
    with (directory / "out").open("w+b") as out, (directory / "err").open("w+") as err:
        process = psutil.Popen(command, stdout=out, stderr=err)
        # A zombie process reports its CPU times until it is reaped.
        while process.status() != psutil.STATUS_ZOMBIE:
            peak = max(peak, process.memory_info().rss)
            time.sleep(0.02)
        seconds = sum(process.cpu_times()[:2])
        out.seek(0)
        err.seek(0)
        if process.wait():
            raise RuntimeError(err.read())
        return sum(1 for _ in out) - 1, seconds, peak / 1e6, err.read().splitlines()[-1:]


def main():
    parser = create_parser(__doc__)
    parser.add_argument("--scans", type=int, default=100_000)
    parser.add_argument("--channels", type=int, default=700)
    args = parser.parse_args()
    workload = load.simulate_workload(args.channels)
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        calibd.save(workload.model, directory / "line1.calib")
        settings = "model = 'line1.calib'\nscan.format = 'msgpack'\ndrift.lab_window_s = 0.5"
        with open_history(directory, settings) as history:
            fill_store(history, workload, args.scans)
            size_mb = history.store.get_used_bytes() / 1e6
        hour = ["--since", format_time(history.now - 3599)]
        measurements = {}
        for command, *options in (
            ["audit"],
            ["export"],
            ["export", *hour],
            ["export", "--scans"],
            ["replay"],
            ["replay", *hour],
            ["replay", "--policy", "locked"],
        ):
            title = " ".join([command, *options]).replace(hour[1], "(the last hour)")
            measurements[title] = measure_command([command, history.config, *options], directory)
    print_table(
        f"A store of {args.scans:,} scans ({args.channels} channels, {size_mb:,.0f} MB)",
        ["command", "rows", "processor, s", "peak memory, MB"],
        [(f"`{title}`", f"{rows:,}", *costs) for title, (rows, *costs, _) in measurements.items()],
    )
    print("\n`replay`:", *measurements["replay"][-1])


if __name__ == "__main__":
    main()
