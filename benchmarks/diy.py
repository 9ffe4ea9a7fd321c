"""The services that the daemon is measured against, each run as its own process.

`diy` is what a plant would write itself: a paho callback with json, chemotools' SST and
scikit-learn's PLS. It stores nothing. `floor` only acknowledges and publishes.

    python -m benchmarks.diy diy|floor PORT TOPIC ARRAYS.npz
"""

import json
import socket
import sys

import numpy as np
from paho.mqtt import client as paho
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties

RESULT_TOPIC = "calibd/line1/result"


def create_scorer(path):
    from chemotools.adaptation import SpectralSpaceTransform
    from sklearn.cross_decomposition import PLSRegression

    arrays = np.load(path)
    pls = PLSRegression(10, scale=False).fit(arrays["spectra"], arrays["values"])
    sst = SpectralSpaceTransform().fit(arrays["secondary"], X_source=arrays["primary"])

    def score(payload):
        scan = json.loads(payload)
        value = pls.predict(sst.transform(np.array([scan["values"]])))
        return json.dumps({"id": scan["id"], "value": float(value.ravel()[0])})

    return score


def main():
    kind, port, topic, path = sys.argv[1:]
    # About the size of a result.
    score = create_scorer(path) if kind == "diy" else lambda _: b"0" * 330
    client = paho.Client(paho.CallbackAPIVersion.VERSION2, kind, protocol=paho.MQTTv5)
    client.on_socket_open = lambda _, __, sock: sock.setsockopt(
        socket.IPPROTO_TCP, socket.TCP_NODELAY, 1
    )
    client.on_connect = lambda *_: client.subscribe(topic, 1)
    client.on_subscribe = lambda *_: print("subscribed", flush=True)
    client.on_message = lambda _, __, message: client.publish(
        RESULT_TOPIC, score(message.payload), 1
    )
    # The same session and window as the daemon's, and no queue of its own to rescan.
    client.max_inflight_messages = 0
    properties = Properties(PacketTypes.CONNECT)
    properties.SessionExpiryInterval = 3600
    properties.ReceiveMaximum = 200
    client.connect("127.0.0.1", int(port), clean_start=False, properties=properties)
    client.loop_forever()


if __name__ == "__main__":
    main()
