"""A threaded MQTT test client that survives broker restarts and verifies delivery guarantees."""

import json
import socket
import sqlite3
import threading
from collections import defaultdict
from contextlib import closing

import msgspec
import psutil
from paho.mqtt import client as paho

from tests.support.processes import TIMEOUT_S, wait_until


def query_store(daemon, sql, *parameters):
    """Run SQL on a daemon's store without any of calibd's code, and return the rows."""
    path = daemon.state_dir / "calibd.db"
    with closing(sqlite3.connect(path, timeout=TIMEOUT_S)) as store, store:
        return store.execute(sql, parameters).fetchall()


def wait_until_not_ready(daemon, text):
    """Wait until /readyz fails with `text`, and return its body."""

    def get_error_body():
        status, body = daemon.get("/readyz")
        return daemon.assert_running() and status == 503 and text in body and body

    return wait_until(get_error_body, text)


def has_exited(process):
    """Return whether an orphan process has exited. In a container it may stay a zombie."""
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class RecordingMqttClient:
    """A publisher and historian with a persistent session, which reconnects and retransmits.

    Attributes
    ----------
    sent_ids : dict
        By instrument, the ids of its scans in order. Scan n is `spectra[n % len(spectra)]`.
    results : dict
        By instrument and id, every payload received.
    events, statuses : dict
        By instrument, the decoded messages received.
    """

    def __init__(self, port, spectra):
        self.spectra = spectra
        self.sent_ids = defaultdict(list)
        self.results = defaultdict(lambda: defaultdict(list))
        self.events, self.statuses = defaultdict(list), defaultdict(list)
        self._port = port
        self._values = [msgspec.Raw(msgspec.json.encode(row.tolist())) for row in spectra]
        self._subscribed, self._publish_lock = threading.Event(), threading.Lock()
        client = paho.Client(paho.CallbackAPIVersion.VERSION2, "recorder", clean_session=False)
        client.reconnect_delay_set(0.05, 0.2)
        client.max_inflight_messages = 200
        client.on_socket_open = lambda _, __, sock: sock.setsockopt(
            socket.IPPROTO_TCP, socket.TCP_NODELAY, 1
        )
        client.on_connect = lambda client, *_: client.subscribe(
            [(f"calibd/+/{leaf}", 1) for leaf in ("result", "event", "status")]
        )
        client.on_subscribe = lambda *_: self._subscribed.set()
        client.on_disconnect = self._on_disconnect
        client.on_message = self._on_message
        self._client = client

    def __enter__(self):
        self._client.connect("127.0.0.1", self._port)
        self._client.loop_start()
        assert self._subscribed.wait(TIMEOUT_S)
        return self

    def __exit__(self, *_):
        self._client.disconnect()
        self._client.loop_stop()
        # paho closes its sockets when it is deleted, which must not be left to the collector.
        del self._client

    def _on_disconnect(self, *_):
        with self._publish_lock:
            self._subscribed.clear()

    def _on_message(self, _, __, message):
        _, name, leaf = message.topic.split("/")
        fields = json.loads(message.payload)
        if leaf == "result":
            self.results[name][fields["id"]].append(message.payload)
        else:
            (self.events if leaf == "event" else self.statuses)[name].append(fields)

    def publish(self, leaf, payload, instrument="line1"):
        """Publish once connected: while reconnecting, paho would put this before its resends."""
        topic, encoded = f"calibd/{instrument}/{leaf}", msgspec.json.encode(payload)
        while self._subscribed.wait(TIMEOUT_S):
            with self._publish_lock:
                if self._subscribed.is_set():
                    self._client.publish(topic, encoded, 1)
                    return
        raise TimeoutError("the broker did not accept a reconnection")

    def send_scans(self, count=1, instrument="line1", prefix="", **fields):
        ids = self.sent_ids[instrument]
        for number in range(len(ids), len(ids) + count):
            ids.append(f"{prefix}{number}")
            values = self._values[number % len(self._values)]
            self.publish("scan", {"id": ids[-1], "values": values, **fields}, instrument)
            # paho has 16-bit packet identifiers, and drops a message whose identifier is in use.
            if number % 10_000 == 9_999:
                self.flush()
        return self

    def flush(self):
        """Wait until the broker has acknowledged every published message."""
        wait_until(lambda: not self._client._out_messages, "the broker's acknowledgements")
        return self

    def count_results(self, instrument="line1"):
        return len(self.results[instrument])

    def wait_for_results(self, *instruments, timeout_s=TIMEOUT_S):
        """Wait until every scan of these instruments, or of all, has a result."""
        for name in instruments or list(self.sent_ids):
            wait_until(
                lambda name=name: self.count_results(name) >= len(self.sent_ids[name]),
                f"the results of {name}",
                timeout_s,
            )
        return self

    def get_ordered_results(self, instrument="line1"):
        """Wait for the result of each sent scan, and return them in the order of sending."""
        self.wait_for_results(instrument)
        return [json.loads(self.results[instrument][id][0]) for id in self.sent_ids[instrument]]

    def wait_for_status(self, instrument="line1", advice_contains="", **expected):
        """Return the latest status once it has the `expected` fields and advice."""

        def find_matches():
            latest = self.statuses[instrument][-1:]
            return [
                s
                for s in latest
                if expected.items() <= s.items() and advice_contains in s["advice"]
            ]

        return wait_until(find_matches, f"the status {expected} {advice_contains!r}")[0]

    def wait_for_event(self, event_type, instrument="line1"):
        events = self.events[instrument]
        return wait_until(lambda: [e for e in events if e["type"] == event_type], event_type)[-1]

    def count_violations(self, daemon):
        """Return the number of violations of each delivery guarantee."""
        violations = dict.fromkeys(("lost", "misnumbered", "changed", "unstored"), 0)
        for name, ids in self.sent_ids.items():
            sql = "SELECT seq, result FROM scans WHERE instrument = ?"
            stored = dict(query_store(daemon, sql, name))
            for seq, id in enumerate(ids, 1):
                if not (payloads := self.results[name].get(id)):
                    violations["lost"] += 1
                    continue
                published_seq = json.loads(payloads[0])["seq"]
                violations["misnumbered"] += published_seq != seq
                violations["changed"] += len(set(payloads)) > 1
                violations["unstored"] += stored.get(published_seq) != payloads[0]
            violations["misnumbered"] += max(len(stored) - len(ids), 0)
        return violations

    def assert_delivery_guarantees(self, daemon):
        """Assert one result per scan, in order, identical in each delivery and in the store."""
        violations = self.wait_for_results().count_violations(daemon)
        assert not any(violations.values()), violations
