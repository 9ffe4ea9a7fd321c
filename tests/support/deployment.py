"""The shipped deployment files, and a Mosquitto that runs on them."""

import os
import re
import shutil
import signal
import ssl
import subprocess
from pathlib import Path

from tests.support.mqtt_async import open_test_client
from tests.support.processes import ChildProcess, find_free_port, is_listening, wait_until
from tests.support.requirements import find_program

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"


def create_certificate(directory, *arguments):
    """Run the shipped script in `directory`, which becomes its own certificate authority."""
    find_program("openssl")
    directory.mkdir(parents=True, exist_ok=True)
    script = DEPLOY / "mosquitto/make-certificate.sh"
    subprocess.run(["sh", script, *arguments], cwd=directory, check=True, capture_output=True)
    return directory


def get_password(user):
    return f"pässword of {user}!"


def _get_broker_user():
    """Return the user that Mosquitto runs as under root; only a system package adds its own."""
    import pwd

    return "mosquitto" if "mosquitto" in {user.pw_name for user in pwd.getpwall()} else "nobody"


class ShippedMosquitto(ChildProcess):
    """Only paths, ports and the bind address differ from deploy/mosquitto.

    Started by root it becomes another user, who must be able to reach `directory`.
    """

    def __init__(self, executable, directory, certificates):
        self.port, self.certificate_port = find_free_port(), find_free_port()
        self.acl = Path(shutil.copy(DEPLOY / "mosquitto/acl", directory))
        self.ca_file = certificates / "ca.crt"
        shutil.copytree(certificates, directory / "certs")
        text = (DEPLOY / "mosquitto/mosquitto.conf").read_text()
        text = re.sub("/(etc|var/lib)/mosquitto/", f"{directory}/", text)
        text = text.replace("listener 8883 0.0.0.0", f"listener {self.port} 127.0.0.1")
        text = text.replace("listener 8884 0.0.0.0", f"listener {self.certificate_port} 127.0.0.1")
        assert all(line.endswith(" 127.0.0.1") for line in re.findall("(?m)^listener.*", text))
        (directory / "mosquitto.conf").write_text(text)

        users = re.findall("(?m)^user (.*)", self.acl.read_text())
        logins = "".join(f"{user}:{get_password(user)}\n" for user in users)
        (directory / "passwords").write_text(logins, encoding="utf-8")
        subprocess.run(
            [find_program("mosquitto_passwd"), "-U", directory / "passwords"], check=True
        )
        if os.geteuid() == 0:
            for path in (directory, *directory.rglob("*")):
                shutil.chown(path, _get_broker_user())
        super().__init__(
            [executable, "-c", directory / "mosquitto.conf"], directory / "mosquitto.log"
        )

    def start(self):
        self.launch()
        wait_until(
            lambda: self.assert_running() and is_listening(self.certificate_port), "Mosquitto"
        )
        return self

    def reload(self):
        before = self.log.count("Reloading config")
        self.process.send_signal(signal.SIGHUP)
        wait_until(lambda: self.log.count("Reloading config") > before, "Mosquitto's reload")

    def get_client_options(self, user):
        """Return aiomqtt's keyword arguments for `user`."""
        context = ssl.create_default_context(cafile=self.ca_file)
        # Python's default, which rejects certificates that violate RFC 5280.
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return {"username": user, "password": get_password(user), "tls_context": context}

    def connect_as(self, user):
        return open_test_client(self.port, **self.get_client_options(user))

    def write_login(self, user, directory):
        """Write the password of `user` into `directory`, and return the TOML of the login."""
        (directory / f"{user}-password").write_text(get_password(user) + "\n", encoding="utf-8")
        return f"username = '{user}'\npassword_file = '{user}-password'\n"

    def write_mqtt_settings(self, user, directory):
        """Like `write_login`, but return the TOML of [mqtt] without the port."""
        return f"ca_file = '{self.ca_file}'\n{self.write_login(user, directory)}"
