"""Many instruments in one process, at a steady rate: latency and memory, measured from outside.

Latency runs from the moment a scan is due at the publisher to its result reaching a subscriber,
through Mosquitto both ways. /metrics is scraped as Prometheus would, and retention is at work.
"""

import socket
import struct
import tempfile
import threading
import time
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
import psutil

import calibd
from benchmarks import load
from benchmarks.harness import create_parser, print_table
from tests.support.processes import TIMEOUT_S, DaemonProcess, Mosquitto
from tests.support.requirements import find_mosquitto

SCRAPE_S = 15
# Distinct spectra; an instrument's scans cycle through them from its own offset.
POOL_SIZE = 2000
# Caches fill during this fraction of the run, so growth is measured after it.
WARM_UP_FRACTION = 1 / 3
# MQTT 3.1.1: a clean session with no client id and no keep-alive.
_CONNECT = b"\x10\x0c\x00\x04MQTT\x04\x02\x00\x00\x00\x00"


class SoakResult(NamedTuple):
    sent: int
    latency_ms: np.ndarray
    numbers: int
    memory_mb: np.ndarray
    cores: float
    scrapes: int


class _Result(msgspec.Struct):
    id: str
    moisture: float | None = None


def _encode_publish(topic, payload, number):
    """A PUBLISH at QoS 1. paho would take a fifth of a core from the daemon to make these."""
    body = b"".join([struct.pack(">H", len(topic)), topic, struct.pack(">H", number % 65535 + 1)])
    size, header = len(body) + len(payload), bytearray(b"\x32")
    while size > 127:
        header.append(size & 127 | 128)
        size >>= 7
    return b"".join([header, bytes([size]), body, payload])


def _publish_scans(port, names, spectra, rate, count):
    """Send scans evenly, each instrument in turn, and return when the first was due."""
    topics = [f"calibd/{name}/scan".encode() for name in names]
    values = [msgspec.json.encode(np.round(row, 7).tolist()) for row in spectra]
    with socket.create_connection(("127.0.0.1", port)) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.sendall(_CONNECT)
        connection.recv(4)
        start_time, unread = time.time(), 0
        for number in range(count):
            if (early := start_time + number / rate - time.time()) > 0:
                time.sleep(early)
            cycle, instrument = divmod(number, len(topics))
            row = values[(cycle + 17 * instrument) % len(values)]
            payload = b'{"id":"%d","values":%b}' % (number, row)
            connection.sendall(_encode_publish(topics[instrument], payload, number))
            # Each PUBACK is four bytes.
            if (unread := unread + 4) > 4096:
                unread -= len(connection.recv(unread))
        while unread:
            unread -= len(connection.recv(unread))
    return start_time


def _sample_memory(daemon, stop, memory_mb, scrapes):
    process = psutil.Process(daemon.process.pid)
    while not stop.wait(1):
        memory_mb.append(process.memory_info().rss / 1e6)
        if len(memory_mb) % SCRAPE_S == 1:
            scrapes.append(daemon.get("/metrics")[0])


def run_soak(directory, workload, instruments, rate, seconds, size_mb):
    names, count = [f"line{n}" for n in range(instruments)], int(instruments * rate * seconds)
    calibd.save(workload.model, directory / "line.calib")
    stop, memory_mb, scrapes = threading.Event(), [], []
    with (
        Mosquitto(find_mosquitto(), directory / "broker").start() as broker,
        DaemonProcess(directory / "daemon", broker.port) as daemon,
        load.record_messages(
            broker.port, "calibd/+/result", directory / "recording", count
        ) as listener,
    ):
        models = dict.fromkeys(names, directory / "line.calib")
        daemon.configure(models, tables=f"[retention]\nsize_mb = {size_mb}").start()
        spectra, process = workload.draw(POOL_SIZE), psutil.Process(daemon.process.pid)
        watcher = threading.Thread(target=_sample_memory, args=(daemon, stop, memory_mb, scrapes))
        watcher.start()
        try:
            process.cpu_percent()
            start_time = _publish_scans(broker.port, names, spectra, instruments * rate, count)
            cores = process.cpu_percent() / 100
            listener.wait(TIMEOUT_S + seconds)
        finally:
            stop.set()
            watcher.join()
    received = [
        (timestamp, msgspec.json.decode(text, type=_Result))
        for timestamp, text in load.read_recording(directory / "recording")
    ]
    latency_s = {
        r.id: timestamp - start_time - int(r.id) / (instruments * rate) for timestamp, r in received
    }
    numbers = sum(result.moisture is not None for _, result in received)
    latency_ms = 1000 * np.array(list(latency_s.values()))
    return SoakResult(count, latency_ms, numbers, np.array(memory_mb), cores, scrapes.count(200))


def main():
    parser = create_parser(__doc__)
    parser.add_argument("--instruments", type=int, default=100)
    parser.add_argument("--rate", type=float, default=10, help="scans a second, for each")
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--size-mb", type=float, default=2500, help="the store's limit")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        result = run_soak(
            Path(directory),
            load.load_corn(args.data),
            args.instruments,
            args.rate,
            args.seconds,
            args.size_mb,
        )
    steady_mb = result.memory_mb[int(WARM_UP_FRACTION * len(result.memory_mb)) :]
    growth = 60 * np.polyfit(np.arange(len(steady_mb)), steady_mb, 1)[0]
    p50, p99, max_ms = np.percentile(result.latency_ms, [50, 99, 100])
    print_table(
        f"{args.instruments} instruments at {args.rate:g} scans/s for {args.seconds:g} s "
        "(corn, 700 channels, JSON)",
        ["", "measured", "target"],
        [
            (
                "scans without a result",
                f"{result.sent - len(result.latency_ms)} of {result.sent:,}",
                0,
            ),
            ("results with a number, %", 100 * result.numbers / result.sent, ""),
            ("latency p50, ms", p50, ""),
            ("latency p99, ms", p99, "under 50"),
            ("latency at worst, ms", max_ms, ""),
            ("peak resident memory, MB", result.memory_mb.max(), "under 400"),
            ("its growth after the first third, MB a minute", growth, "flat"),
            ("cores used by the daemon", result.cores, ""),
            ("scrapes of /metrics", result.scrapes, ""),
        ],
    )


if __name__ == "__main__":
    main()
