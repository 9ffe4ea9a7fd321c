"""The polymer pulses through Mosquitto, and an NIR instrument beside a slow feature model."""

import contextlib
import json
import tempfile
import time
from pathlib import Path

import msgspec
import numpy as np
import psutil

import calibd
from benchmarks import load
from benchmarks.harness import create_parser, measure_time, print_table
from benchmarks.stream import BROKER_SETTINGS, RATE
from benchmarks.thz_rvm import AXIS_THZ, SYNTHETIC_CASES, simulate_spectrum
from calibd.messages.scans import build_scan_messages
from calibd.spectra.axis import Axis
from calibd.spectra.table import Spectra
from tests.support.processes import TIMEOUT_S, DaemonProcess, Mosquitto, wait_until
from tests.support.requirements import find_mosquitto

FORMATS = ("JSON, each with its times", "JSON", "msgpack")


@contextlib.contextmanager
def serve_models(models):
    """A directory, a fresh broker's port, and a daemon that runs these models, by instrument."""
    with contextlib.ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        broker = stack.enter_context(Mosquitto(find_mosquitto(), directory, BROKER_SETTINGS))
        for name, model in models.items():
            calibd.save(model, directory / f"{name}.calib")
        daemon = stack.enter_context(DaemonProcess(directory, broker.start().port))
        daemon.configure({name: f"{name}.calib" for name in models})
        yield directory, broker.port, daemon.start()


def encode_messages(spectra, payload_format, repeats):
    """(topic, payload) pairs. A pulse without times has those of its reference."""
    topic = "calibd/thz/scan" + "/msgpack" * (payload_format == "msgpack")
    encode = msgspec.msgpack.encode if payload_format == "msgpack" else msgspec.json.encode
    scans, times = list(build_scan_messages(spectra)), None
    for scan in scans:
        if "kind" in scan:
            times = scan["axis"]
        elif payload_format != FORMATS[0] and scan["axis"] == times:
            del scan["axis"]
        if payload_format == "msgpack":
            scan["values"] = np.array(scan["values"], "<f4").tobytes()
    return [
        (topic, encode(scan | {"id": f"{repeat}/{scan['id']}"}))
        for repeat in range(repeats)
        for scan in scans
    ]


def drain_backlog(model, pulses, payload_format, repeats):
    """A row of the table. The daemon finds all the pulses waiting at the broker."""
    sent = encode_messages(pulses, payload_format, repeats)
    with serve_models({"thz": model}) as (directory, port, daemon):
        daemon.stop()
        load.publish_all(port, sent)
        with load.record_messages(
            port, "calibd/thz/result", directory / "recording", len(sent)
        ) as listener:
            process = psutil.Process(daemon.start().process.pid)
            listener.wait(TIMEOUT_S)
            cpu_s = sum(process.cpu_times()[:2])
        received = load.read_recording(directory / "recording")
    results = [item for item in (json.loads(text) for _, text in received) if item["sample"]]
    pairs = list(zip(results, model.predict(pulses).to_rows() * repeats, strict=True))
    same = sum(live["material"] == row["material"] for live, row in pairs)
    max_difference = max(
        abs((live[field] or 0) - (row[field] or 0))
        for live, row in pairs
        for field in ("material_confidence", "material_distance")
    )
    rate = len(results) / (received[-1][0] - received[0][0])
    return (
        payload_format,
        rate,
        1e6 * cpu_s / len(results),
        f"{same:,} of {len(pairs):,}",
        f"{max_difference:.0e}",
    )


def measure_nir_latency(corn, model, backlog, duration_s):
    """Return the NIR p50 and p99 latency in ms, and the THz throughput in scans/s."""
    scans = list(load.encode_payloads(corn.draw(int(RATE * duration_s))))
    with serve_models({"nir": corn.model, "thz": model}) as (directory, port, daemon):

        def count_thz_scans():
            return daemon.get_metric("calibd_scans_total", instrument="thz") or 0

        if backlog:
            load.publish_all(port, backlog)
            wait_until(lambda: count_thz_scans() > 5, "the slow model")
        before, sent = count_thz_scans(), []
        with (
            load.record_messages(
                port, "calibd/nir/result", directory / "recording", len(scans)
            ) as listener,
            load.connect_client(port) as client,
        ):
            for payload in scans:
                sent.append(time.time())
                client.publish("calibd/nir/scan", payload, 1)
                time.sleep(1 / RATE)
            listener.wait(TIMEOUT_S)
        after = count_thz_scans()
        assert after < len(backlog) or not backlog, "the backlog ran out before the NIR scans did"
        latencies = (
            np.array([timestamp for timestamp, _ in load.read_recording(directory / "recording")])
            - sent
        )
    return *1e3 * np.percentile(latencies, [50, 99]), (after - before) / (sent[-1] - sent[0])


def fit_large_library():
    """A library of spectra of the paper's size, and one of them."""
    values = np.array(
        [simulate_spectrum(seed, *SYNTHETIC_CASES["8 lines"])[1] for seed in range(4)]
    )
    names = tuple("ABCD")
    spectra = Spectra(names, Axis.from_values(AXIS_THZ, "THz"), values, "", {"material": names})
    return calibd.fit(spectra, "material", features="ko-rvm"), values[0]


def main():
    parser = create_parser(__doc__)
    parser.add_argument("--repeats", type=int, default=20, help="times that the pulses are sent")
    parser.add_argument("--seconds", type=float, default=8, help="of each latency run")
    args = parser.parse_args()
    pulses = calibd.read_spectra(args.data / "thz_polymers" / "index.csv")
    model, library = (calibd.fit(pulses, "material", features=name) for name in ("auto", "ko-rvm"))

    print_table(
        "From a raw pulse of 1,401 points to a name, without the broker",
        ["features", "batch", "µs a pulse"],
        (
            [item.provenance.method, len(batch), 1e6 * measure_time(work) / len(batch)]
            for item, count in ((model, len(pulses)), (model, 1), (library, 20))
            for batch in [pulses.take(range(count))]
            for work in [lambda item=item, batch=batch: item.predict(batch)]
        ),
    )
    header = ["payload", "pulses/s (target 1,000)", "CPU µs a pulse, with the start"]
    header += ["named as by `predict`", "largest gap in a number"]
    print_table(
        "Draining a backlog of pulses",
        header,
        (drain_backlog(model, pulses, payload_format, args.repeats) for payload_format in FORMATS),
    )

    corn, (large_library, spectrum) = load.load_corn(args.data), fit_large_library()
    payloads = load.encode_payloads([spectrum] * int(100 * args.seconds), packed=True)
    thz_workloads = {
        "idle": (model, []),
        "KO-RVM on a backlog of pulses": (
            library,
            encode_messages(pulses, "msgpack", int(args.seconds)),
        ),
        "KO-RVM on a backlog of 6,349 points": (
            large_library,
            [("calibd/thz/scan/msgpack", payload) for payload in payloads],
        ),
    }
    print_table(
        f"An NIR instrument at {RATE} scans/s, in the same daemon",
        ["the THz instrument", "NIR p50, ms", "NIR p99, ms", "THz scans/s"],
        (
            [name, *measure_nir_latency(corn, *item, args.seconds)]
            for name, item in thz_workloads.items()
        ),
    )


if __name__ == "__main__":
    main()
