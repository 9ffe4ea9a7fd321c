"""Load generation for the daemon: a model with matching scans, a publisher and a recorder."""

import contextlib
import socket
import subprocess
import threading
import time
from typing import NamedTuple

import msgspec
import numpy as np
from paho.mqtt import client as paho

import calibd
from calibd.sim.instrument import SimulatedInstrument, make_secondary
from calibd.sim.process import RealProcess, SimulatedProcess
from tests.support.processes import TIMEOUT_S, wait_until
from tests.support.requirements import find_program

STANDARD_COUNT = 10


class Workload(NamedTuple):
    """A transferred model, what it was made from, and `draw(count)` for scans in control."""

    model: calibd.Model
    arrays: dict
    standards: object
    draw: object


def _create_workload(primary, secondary, draw):
    model = calibd.fit(primary, ["moisture"])
    rows = [primary.ids.index(name) for name in calibd.select_standards(model, STANDARD_COUNT)]
    arrays = {
        "spectra": primary.values,
        "values": primary.get_numbers("moisture"),
        "primary": primary.values[rows],
        "secondary": secondary.values[rows],
    }
    standards = secondary.take(rows)
    return Workload(calibd.transfer_model(model, standards), arrays, standards, draw)


def load_corn(data):
    """m5 to mp5, with blends of mp5's samples as the stream."""
    m5, mp5 = (calibd.read_spectra(data / "corn" / f"{name}.csv") for name in ("m5", "mp5"))
    process = RealProcess(mp5.values, mp5.get_numbers("moisture"), blend=True)
    return _create_workload(m5, mp5, lambda count: process.draw_samples(count).spectra)


def simulate_workload(channels, seed=0):
    process, instrument = SimulatedProcess(seed, channels=channels), make_secondary()
    samples = process.collect_samples(100)
    return _create_workload(
        SimulatedInstrument().scan_table(samples),
        instrument.scan_table(samples),
        lambda count: instrument.scan(process.draw_samples(count).spectra),
    )


def encode_payloads(spectra, packed=False, first=0):
    """Messages whose id is their number. JSON has seven decimals, as instruments export."""
    for number, values in enumerate(spectra, first):
        if packed:
            yield msgspec.msgpack.encode(
                {"id": str(number), "values": values.astype("<f4").tobytes()}
            )
        else:
            yield msgspec.json.encode({"id": str(number), "values": np.round(values, 7).tolist()})


@contextlib.contextmanager
def connect_client(port):
    """A paho client with a thread of its own."""
    client = paho.Client(paho.CallbackAPIVersion.VERSION2)
    client.max_inflight_messages = 0
    client.connect("127.0.0.1", port)
    client.socket().setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    client.loop_start()
    try:
        yield client
    finally:
        client.disconnect()
        client.loop_stop()


def publish_all(port, messages):
    """Publish (topic, payload) pairs at QoS 1, and wait until the broker has them all."""
    with connect_client(port) as client:
        for number, (topic, payload) in enumerate(messages):
            message_info = client.publish(topic, payload, 1)
            if number % 500 == 0:
                message_info.wait_for_publish(TIMEOUT_S)
        message_info.wait_for_publish(TIMEOUT_S)


@contextlib.contextmanager
def record_messages(port, topic, path, count):
    """Run mosquitto_sub, which writes the time and payload of `count` messages to `path`.

    It is the subscriber that uses least CPU. Wait for it with `.wait()`.
    """
    marker = "benchmark/listening"
    publish_retained = ["-p", str(port), "-t", marker, "-r", "-m", "yes"]
    subprocess.run(
        [find_program("mosquitto_pub"), "-h", "127.0.0.1", *publish_retained], check=True
    )
    arguments = ["-p", str(port), "-t", topic, "-t", marker, "-C", str(count + 1), "-F", "%U %p"]
    with (
        path.open("wb") as file,
        subprocess.Popen(
            [find_program("mosquitto_sub"), "-h", "127.0.0.1", *arguments], stdout=file
        ) as process,
    ):
        try:
            wait_until(lambda: path.stat().st_size, "mosquitto_sub")
            yield process
        finally:
            process.kill()


def read_recording(path):
    """Return the (time, payload) of each message that `record_messages` wrote."""
    lines = (line.split(b" ", 1) for line in path.read_bytes().splitlines()[1:])
    return [(float(timestamp), payload) for timestamp, payload in lines]


def measure_round_trips(port, topic, messages, rate):
    """Return the seconds from each publish to its result, at `rate` messages a second."""
    result_received, subscribed, times = threading.Event(), threading.Event(), []

    def on_result(*_):
        times.append(time.perf_counter() - start_time)
        result_received.set()

    with connect_client(port) as client:
        client.on_message, client.on_subscribe = on_result, lambda *_: subscribed.set()
        client.subscribe("calibd/+/result", 1)
        subscribed.wait(TIMEOUT_S)
        for payload in messages:
            result_received.clear()
            start_time = time.perf_counter()
            client.publish(topic, payload, 1)
            if not result_received.wait(TIMEOUT_S):
                raise TimeoutError("a scan got no result")
            time.sleep(max(0.0, start_time + 1 / rate - time.perf_counter()))
    return np.array(times)
