"""No scan is lost: SIGKILL at random times, broker restarts, and a long backlog.

The daemon and Mosquitto are real processes. CALIBD_MOSQUITTO selects another build of the broker.
The spectra are simulated, so the data directory is not read.
"""

import asyncio
import contextlib
import functools
import itertools
import math
import random
import signal
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
import psutil
from tqdm import tqdm

import calibd
from benchmarks import load
from benchmarks.harness import create_parser, print_table
from calibd.messages.commands import ControlRequest
from calibd.messages.inbound import Command
from calibd.messages.kinds import Action
from calibd.monitor.monitor import Monitor
from calibd.store.journal import Entry, Journal
from calibd.store.store import open_for_reading
from calibd.web import control
from tests.support.mqtt_recording import RecordingMqttClient, query_store
from tests.support.processes import DaemonProcess, Mosquitto, wait_until
from tests.support.requirements import find_mosquitto

NAMES = ("line1", "line2")
# Bursts, so that kills find batches at every stage as well as single scans.
BURST, BURST_S = 12, 0.04
# The probability of each phase of the daemon's operation at a failure.
PHASE_WEIGHTS = {"start": 0.2, "stream": 0.4, "rollback": 0.25, "reload": 0.15}
# The longest time in a phase before the failure.
MAX_PHASE_S, ROLLBACK_S = 0.4, 0.02
# The version of MQTT, and how many instruments share the backlog.
BACKLOGS = (("5", 1), ("3.1.1", 1), ("5", 100))


class CampaignResult(NamedTuple):
    scans: int
    repeats: int
    swaps: int
    faults: dict


class BacklogResult(NamedTuple):
    lost: int
    sent_mb: float
    idle_mb: float
    peak_mb: float
    seconds: float


@contextlib.contextmanager
def _repeat_in_thread(step):
    """Call `step` repeatedly in a thread; it returns the seconds to pause."""
    stop = threading.Event()

    def run_loop():
        while not stop.wait(step()):
            pass

    thread = threading.Thread(target=run_loop)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def offset_model(model):
    """Return `model` with a small offset, so that their results can be distinguished."""
    predictor = msgspec.structs.replace(
        model.predictor, intercept=model.predictor.intercept + 0.001
    )
    return msgspec.structs.replace(model, predictor=predictor)


def _roll_back(daemon):
    with contextlib.suppress(control.NotRunningError):
        request = ControlRequest(NAMES[0], Command(action=Action.ROLLBACK, actor="benchmark"))
        asyncio.run(control.send_request(daemon.state_dir, request))


def run_fault_campaign(directory, mosquitto, protocol, *, kills, restarts, seed=0):
    """Stream scans through kills and restarts. Every start, reload and rollback swaps models."""
    rng, traffic_rng = random.Random(seed), random.Random(seed + 1)
    workload = load.simulate_workload(channels=120)
    paths = [directory / "first.calib", directory / "second.calib"]
    calibd.save(workload.model, paths[0])
    calibd.save(offset_model(workload.model), paths[1])
    model_paths = itertools.cycle(paths)
    failures = ["kill"] * kills + ["restart"] * restarts
    rng.shuffle(failures)

    with (
        Mosquitto(mosquitto, directory / "broker").start() as broker,
        DaemonProcess(directory / "daemon", broker.port) as daemon,
        RecordingMqttClient(broker.port, workload.draw(2000)) as client,
    ):

        def send_burst():
            client.send_scans(traffic_rng.randint(1, BURST), traffic_rng.choice(NAMES))
            return traffic_rng.uniform(0, 2 * BURST_S)

        def configure_next_model():
            models = dict.fromkeys(NAMES, next(model_paths))
            return daemon.configure(models, mqtt=f'protocol = "{protocol}"')

        start_time = time.monotonic()
        configure_next_model().start()
        start_s = time.monotonic() - start_time
        with _repeat_in_thread(send_burst), ThreadPoolExecutor(1) as executor:
            for failure in tqdm(failures, disable=None, leave=False):
                phase = rng.choices(list(PHASE_WEIGHTS), list(PHASE_WEIGHTS.values()))[0]
                if phase == "start":
                    time.sleep(rng.uniform(0, start_s))
                else:
                    wait_until(lambda: daemon.assert_running() and daemon.get("/readyz")[0] == 200)
                    time.sleep(rng.uniform(0, MAX_PHASE_S))
                if phase == "rollback":
                    executor.submit(_roll_back, daemon)
                    time.sleep(rng.uniform(0, ROLLBACK_S))
                elif phase == "reload":
                    configure_next_model().process.send_signal(signal.SIGHUP)
                    time.sleep(rng.uniform(0, MAX_PHASE_S))
                if failure == "kill":
                    daemon.assert_running()
                    daemon.kill()
                    configure_next_model().launch()
                else:
                    broker.stop()
                    time.sleep(rng.uniform(0, MAX_PHASE_S))
                    broker.start()
        # Missing results are counted below.
        with contextlib.suppress(TimeoutError):
            client.wait_for_results()
        daemon.stop()
        faults = client.count_violations(daemon) | {
            "miscalculated": sum(_count_wrong_values(client, daemon, name) for name in NAMES),
            "unreplayed": sum(count_replay_differences(daemon, name) for name in NAMES),
            "damaged": int(query_store(daemon, "PRAGMA integrity_check") != [("ok",)]),
            "tracebacks": daemon.log.count("Traceback"),
        }
        received = [payloads for name in NAMES for payloads in client.results[name].values()]
        sql = "SELECT count(*) FROM audit WHERE action = 'model_activated'"
        ((swaps,),) = query_store(daemon, sql)
    scans = sum(map(len, client.sent_ids.values()))
    return CampaignResult(scans, sum(map(len, received)) - len(received), swaps, faults)


def _count_wrong_values(client, daemon, name):
    """Count the results whose value differs from their model's prediction."""

    @functools.cache
    def predict_expected(model):
        path = daemon.state_dir / "models" / f"{model}.calib"
        return calibd.load(path).predict(client.spectra)["moisture"]

    results = [msgspec.json.decode(payload) for payload, *_ in client.results[name].values()]
    return sum(
        not math.isclose(
            r["moisture"], predict_expected(r["model"])[int(r["id"]) % len(client.spectra)]
        )
        for r in results
        if r["status"] in ("normal", "maintenance")
    )


def count_replay_differences(daemon, name):
    """How many stored results differ from those of a monitor that was never interrupted."""
    sql = "SELECT seq, result FROM scans WHERE instrument = ?"
    stored = {seq: msgspec.json.decode(result) for seq, result in query_store(daemon, sql, name)}
    with open_for_reading(daemon.state_dir) as store:
        journal = Journal(store, name)
        start = journal.list_snapshots()[0]
        monitor = Monitor(name, journal, journal.read_snapshot(start))
        for item in journal.read_inputs(start):
            if isinstance(item, Entry):
                monitor.handle_input(item.input, item.time)
                continue
            for scan, result in zip(item, monitor.score_scans(item), strict=True):
                first = stored[scan.seq]
                if (first["status"], first["model"]) == (result.status.label, result.model):
                    del stored[scan.seq]
    return sum(seq > start.after_seq for seq in stored)


def drain_backlog(directory, mosquitto, protocol, *, scans, instruments=1):
    """The daemon finds `scans` JSON scans of 700 channels waiting, distributed evenly.

    With several instruments it is paused, not stopped: at a start they would connect sequentially.
    """
    workload = load.simulate_workload(channels=700)
    calibd.save(workload.model, directory / "line1.calib")
    values = [msgspec.json.encode(np.round(row, 7).tolist()) for row in workload.draw(2000)]
    messages = (b'{"id":"%d","values":%b}' % (n, values[n % len(values)]) for n in range(scans))
    with (
        Mosquitto(mosquitto, directory / "broker").start() as broker,
        DaemonProcess(directory / "daemon", broker.port) as daemon,
    ):
        models = {f"line{number}": directory / "line1.calib" for number in range(instruments)}
        daemon.configure(models, mqtt=f'protocol = "{protocol}"\nkeepalive_s = 600').start()
        process, paused = psutil.Process(daemon.process.pid), instruments > 1
        idle = peak = process.memory_info().rss
        (process.suspend if paused else daemon.stop)()
        topics = [f"calibd/{name}/scan" for name in models]
        load.publish_all(broker.port, zip(itertools.cycle(topics), messages))
        with load.record_messages(
            broker.port, "calibd/+/result", directory / "recording", scans
        ) as listener:
            (process.resume if paused else daemon.launch)()
            start_time, process = time.monotonic(), psutil.Process(daemon.process.pid)
            while listener.poll() is None and daemon.assert_running():
                peak = max(peak, process.memory_info().rss)
                time.sleep(0.05)
            seconds = time.monotonic() - start_time
    results = (
        msgspec.json.decode(payload) for _, payload in load.read_recording(directory / "recording")
    )
    result_ids = {r["id"] for r in results if r["seq"] == int(r["id"]) // instruments + 1}
    sent_mb = scans * np.mean([len(row) for row in values]) / 1e6
    return BacklogResult(scans - len(result_ids), sent_mb, idle / 1e6, peak / 1e6, seconds)


def main():
    parser = create_parser(__doc__)
    parser.add_argument("--kills", type=int, default=200, help="half on each version of MQTT")
    parser.add_argument("--restarts", type=int, default=20, help="of the broker")
    parser.add_argument("--backlog", type=int, default=100_000, help="scans")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    campaigns, backlogs = [], {}
    for half, protocol in enumerate(("5", "3.1.1")):
        kills, restarts = (args.kills + half) // 2, (args.restarts + half) // 2
        with tempfile.TemporaryDirectory() as directory:
            environment = (Path(directory), find_mosquitto(), protocol)
            campaigns.append(
                run_fault_campaign(
                    *environment, kills=kills, restarts=restarts, seed=args.seed + half
                )
            )
    for protocol, count in BACKLOGS:
        with tempfile.TemporaryDirectory() as directory:
            environment = (Path(directory), find_mosquitto(), protocol)
            backlogs[protocol, count] = drain_backlog(
                *environment, scans=args.backlog, instruments=count
            )

    faults = Counter()
    for campaign in campaigns:
        faults.update(campaign.faults)
    print_table(
        f"{args.kills} kills and {args.restarts} broker restarts",
        ["", "measured", "target"],
        [
            ("scans sent", f"{sum(campaign.scans for campaign in campaigns):,}", ""),
            ("model swaps", sum(campaign.swaps for campaign in campaigns), ""),
            ("results repeated", f"{sum(campaign.repeats for campaign in campaigns):,}", ""),
            ("scans without a result", faults["lost"], 0),
            ("scans out of order, or scored twice", faults["misnumbered"], 0),
            ("repeats that differ", faults["changed"], 0),
            ("results that differ from the store's", faults["unstored"], 0),
            ("numbers that differ from the named model's", faults["miscalculated"], 0),
            ("statuses or models that differ in a replay", faults["unreplayed"], 0),
            ("damaged stores, and tracebacks", faults["damaged"] + faults["tracebacks"], 0),
        ],
    )
    print_table(
        f"A backlog of {args.backlog:,} scans (700 channels, JSON)",
        [
            "MQTT",
            "instruments",
            "lost (target 0)",
            "backlog, MB",
            "idle, MB",
            "peak, MB",
            "seconds",
        ],
        [(*case, *result) for case, result in backlogs.items()],
    )
    return int(any(faults.values()) or any(result.lost for result in backlogs.values()))


if __name__ == "__main__":
    raise SystemExit(main())
