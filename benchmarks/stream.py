"""The daemon over real Mosquitto, beside a do-it-yourself service and the client's floor.

Validity, drift monitoring, metrics and durable storage are all on. CALIBD_MOSQUITTO chooses the
broker's build.
"""

import asyncio
import contextlib
import itertools
import json
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil

import calibd
from benchmarks import load
from benchmarks.harness import create_parser, measure_time, print_table
from calibd.messages.commands import ControlRequest
from calibd.messages.inbound import Command
from calibd.messages.kinds import Action, RefitKind
from calibd.store.store import open_for_reading
from calibd.web import control
from tests.support.processes import ChildProcess, DaemonProcess, Mosquitto, wait_until
from tests.support.requirements import find_mosquitto

# As in deploy/mosquitto.
BROKER_SETTINGS = "max_inflight_messages 200"
RATE = 20
PEER_SCANS = 10_000


class Peer(ChildProcess):
    def __init__(self, kind, directory, port, topic):
        argv = [sys.executable, "-m", "benchmarks.diy", kind, port, topic, directory / "arrays.npz"]
        super().__init__(argv, directory / f"{kind}.log")

    def start(self):
        self.launch()
        wait_until(lambda: self.assert_running() and "subscribed" in self.log, "the peer")
        return self


@contextlib.contextmanager
def start_service(kind, workload, packed=False, instruments=1):
    """A fresh broker, a service that is online, and its scan topics."""
    names = [f"line{number + 1}" for number in range(instruments)]
    topics = [f"calibd/{name}/scan" + "/msgpack" * packed for name in names]
    with contextlib.ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        broker = stack.enter_context(
            Mosquitto(find_mosquitto(), directory, BROKER_SETTINGS)
        ).start()
        if kind == "calibd":
            calibd.save(workload.model, directory / "model.calib")
            service = DaemonProcess(directory, broker.port).configure(
                dict.fromkeys(names, "model.calib")
            )
        else:
            np.savez(directory / "arrays.npz", **workload.arrays)
            service = Peer(kind, directory, broker.port, "calibd/+/scan" + "/msgpack" * packed)
        yield directory, broker.port, stack.enter_context(service).start(), topics


def drain_backlog(kind, workload, messages, packed=False, instruments=1):
    """Scans a second from the first result to the last, and the peak of resident MB."""
    with start_service(kind, workload, packed, instruments) as (directory, port, service, topics):
        service.stop()
        load.publish_all(port, zip(itertools.cycle(topics), messages))
        with load.record_messages(
            port, "calibd/+/result", directory / "recording", len(messages)
        ) as listener:
            process, peak = psutil.Process(service.launch().process.pid), 0
            while service.assert_running() and listener.poll() is None:
                peak = max(peak, process.memory_info().rss)
                time.sleep(0.1)
        received = load.read_recording(directory / "recording")
        if kind == "calibd":
            check_results(service, [json.loads(payload) for _, payload in received])
    return (len(received) - 1) / (received[-1][0] - received[0][0]), peak / 1e6


def check_results(daemon, results):
    """A rate counts only if every scan was stored, and nearly all were given a number."""
    with open_for_reading(daemon.state_dir) as store:
        ((stored,),) = store.fetch_rows("SELECT count(*) FROM scans")
    assert stored == len({result["id"] for result in results}) == len(results)
    assert sum(result["moisture"] is not None for result in results) > 0.95 * stored


def measure_backlog(label, workload, count, repeats, instruments=1):
    spectra = workload.draw(count)
    text, packed = (
        list(load.encode_payloads(spectra)),
        list(load.encode_payloads(spectra, packed=True)),
    )
    # The peers store nothing, so a longer backlog would only make them take longer.
    services = [("diy", text[:PEER_SCANS], False), ("calibd", text, False)]
    services += [("floor", packed[:PEER_SCANS], True), ("calibd", packed, True)]
    runs = [
        [
            drain_backlog(kind, workload, messages, as_msgpack, instruments)
            for kind, messages, as_msgpack in services
        ]
        for _ in range(repeats)
    ]
    diy, json_rate, floor, msgpack_rate = (
        statistics.median(rate for rate, _ in column) for column in zip(*runs, strict=True)
    )
    peak = max(run[column][1] for run in runs for column in (1, 3))
    fraction = f"{msgpack_rate / floor:.0%}"
    return (
        label,
        f"{count:,}",
        diy,
        json_rate,
        f"{json_rate / diy:.1f}x",
        floor,
        msgpack_rate,
        fraction,
        peak,
    )


def measure_latency(kind, workload, duration_s):
    messages = list(load.encode_payloads(workload.draw(int(RATE * duration_s))))
    with start_service(kind, workload) as (_, port, _, topics):
        return 1e3 * np.percentile(
            load.measure_round_trips(port, topics[0], messages, RATE), [50, 99]
        )


def measure_latency_during_refits(workload, duration_s):
    """Measure the latency while a worker process repeatedly refits from ten standards."""
    messages = list(load.encode_payloads(workload.draw(int(RATE * duration_s))))
    standards = [
        json.dumps({"standard": name, "values": values.tolist()})
        for name, values in zip(workload.standards.ids, workload.standards.values, strict=True)
    ]
    request = ControlRequest("line1", Command(action=Action.REFIT, kind=RefitKind.STANDARDS))
    with (
        start_service("calibd", workload) as (_, port, daemon, topics),
        ThreadPoolExecutor(1) as thread,
    ):
        load.measure_round_trips(port, topics[0], standards, RATE)
        timing = thread.submit(load.measure_round_trips, port, topics[0], messages, RATE)
        while not timing.done():
            asyncio.run(control.send_request(daemon.state_dir, request))
        fits = int(daemon.get_metric("calibd_events_total", type="refit_started"))
    return f"calibd, through {fits} refits", *1e3 * np.percentile(timing.result(), [50, 99]), 20


def measure_startup(workload):
    def time_python(*argv):
        return measure_time(
            lambda: subprocess.run([sys.executable, *argv], capture_output=True, check=True), 1
        )

    with start_service("calibd", workload) as (_, _, daemon, _):
        times = []
        for _ in range(5):
            daemon.stop()
            times.append(measure_time(daemon.start, 0))
    return [
        (
            "`calibd --help`",
            time_python("-m", "calibd", "--help"),
            0.2,
            "python -c pass",
            time_python("-c", "pass"),
        ),
        (
            "`run` to online",
            statistics.median(times),
            1.5,
            "importing NumPy",
            time_python("-c", "import numpy"),
        ),
    ]


def main():
    parser = create_parser(__doc__)
    parser.add_argument("--scans", type=int, default=10_000, help="the size of the backlog")
    parser.add_argument("--repeats", type=int, default=3, help="runs of corn's backlog")
    parser.add_argument("--seconds", type=float, default=30, help="of each latency run")
    parser.add_argument("--corn-only", action="store_true", help="skip the other sizes")
    args = parser.parse_args()

    corn = load.load_corn(args.data)
    rows = [measure_backlog("corn, 700 channels", corn, args.scans, args.repeats)]
    if not args.corn_only:
        rows += [
            measure_backlog("corn, ten times the scans", corn, 10 * args.scans, 1),
            measure_backlog("125 channels", load.simulate_workload(125), args.scans, 1),
            measure_backlog("6,349 channels", load.simulate_workload(6349), args.scans // 5, 1),
            measure_backlog(
                "700 channels, 100 instruments", load.simulate_workload(700), 5 * args.scans, 1, 100
            ),
        ]
    header = ["Input", "Scans", "DIY, JSON", "calibd, JSON", "Ratio (target 3x)", "Floor, msgpack"]
    header += ["calibd, msgpack", "Share (target 75%)", "Peak MB (target 150)"]
    print_table("Draining a backlog, scans/s", header, rows)
    print_table(
        f"Latency at {RATE} scans/s on corn, ms",
        ["Service", "p50", "p99", "Target for p99"],
        [
            ("calibd", *measure_latency("calibd", corn, args.seconds), 3),
            measure_latency_during_refits(corn, args.seconds),
            ("do-it-yourself", *measure_latency("diy", corn, args.seconds), ""),
            ("floor", *measure_latency("floor", corn, args.seconds), ""),
        ],
    )
    print_table(
        "Starting, s", ["Work", "Time", "Target", "Floor", "Its time"], measure_startup(corn)
    )


if __name__ == "__main__":
    main()
