import contextlib
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from calibd.config.connection import load_connection_parameters
from calibd.config.file import load_config
from calibd.errors import InputError

INSTRUMENT_TABLE = '[[instrument]]\nname = "line1"\nmodel = "line1.calib"\n'


@pytest.fixture(scope="module")
def load_toml(tmp_path_factory):
    path = tmp_path_factory.mktemp("config") / "calibd.toml"

    def write_and_load(text, encoding="utf-8"):
        path.write_bytes(text.encode(encoding))
        return load_config(path)

    write_and_load.directory = path.parent
    return write_and_load


def test_defaults_bind_to_loopback_and_disable_commands(load_toml):
    config = load_toml(INSTRUMENT_TABLE)
    assert config.state_dir == load_toml.directory / "state"
    assert config.get_instrument(None).model_files == {"": load_toml.directory / "line1.calib"}
    assert (config.mqtt.address, config.http.address) == (("127.0.0.1", 1883), ("127.0.0.1", 9464))
    assert not config.commands.enabled
    assert config.get_instrument("line1").drift.policy == "auto"


def test_bom_and_crlf_are_accepted_and_utf16_is_rejected(load_toml):
    assert load_toml(INSTRUMENT_TABLE.replace("\n", "\r\n"), "utf-8-sig") == load_toml(
        INSTRUMENT_TABLE
    )
    with pytest.raises(InputError, match="save it as UTF-8"):
        load_toml(INSTRUMENT_TABLE, "utf-16")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[mqtt]\nhots = 'a'", "`mqtt.hots`; did you mean `host`"),
        ("[MQTT]\nhost = 'a'", "did you mean `mqtt`"),
        ("[mqtt]\npassword = 'secret'", "did you mean `password_file`"),
        ("[mqtt]\nstate_dir = 'a'", "above the first table"),
        ("[mqtt]\nport = 70000", "mqtt.port"),
        ("[mqtt]\nhost = 'mqtt://broker:1883'", "name or address alone"),
        ("[mqtt]\nprotocol = 4", '"5" or "3.1.1"'),
        ("[mqtt]\nembedded = true\nhost = '0.0.0.0'", "127.0.0.1 only"),
        ("[mqtt]\nprefix = 'a/#'", "without"),
        ("[http]\nlisten = 'localhost'", "127.0.0.1:9464"),
        ("[commands]\nenabled = true", "key_file"),
        ("[instrument]\nname = 'a'", "double brackets"),
        ("[[instrument]]\nname = 'a'", "either `model`"),
        ("[[instrument]]\nname = 'a/b'\nmodel = 'm'", "without /"),
        ('[[instrument]]\nname = "a"\nmodel = "C:\\Users\\m"', "single quotes"),
        ('[[instrument]]\nname = "a"\nmodel = "C:\\new"', "single quotes"),
        ("state_dir =\u00a0'a'", "no-break space"),
        ("state_dir = “a”", "left double quotation mark"),
        ("[mqtt]\npassword = secret", "missing its quotes"),
        (INSTRUMENT_TABLE * 2, "two instruments"),
        (INSTRUMENT_TABLE + "drift.policy = 'aprove'", "did you mean `approve`"),
        (INSTRUMENT_TABLE + "scan.fields.value = 'v'", "did you mean `values`"),
        (INSTRUMENT_TABLE + "scan.topic = 'calibd/line1/result'", "already in use"),
        (INSTRUMENT_TABLE + "scan.unit = 'counts'", "unknown unit"),
        ("a = " + "[" * 5000, "nested"),
    ],
)
def test_invalid_configuration_is_rejected_with_a_correction(load_toml, text, message):
    with pytest.raises(InputError, match=r"calibd\.toml") as raised:
        load_toml(text)
    assert message in str(raised.value) and "secret" not in str(raised.value)


def test_password_is_read_from_its_file_and_hidden_in_repr(load_toml):
    (load_toml.directory / "password").write_bytes(b"open sesame \r\n")
    parameters = load_connection_parameters(
        load_toml("[mqtt]\nusername = 'u'\npassword_file = 'password'").mqtt
    )
    assert parameters.password == "open sesame "
    assert "sesame" not in f"{parameters} {parameters!r}"


KEYS = ["state_dir", "mqtt.host", "mqtt.port", "mqtt.protocol", "http.listen", "retention.days"]
KEYS += ["mqtt", "instrument", "mqtt.prefix", "mqtt.ca_file", "commands.key_file"]
SCALARS = st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=8)


@given(st.dictionaries(st.sampled_from(KEYS), SCALARS | st.lists(SCALARS, max_size=2), max_size=3))
def test_arbitrary_values_give_valid_settings_or_input_error(load_toml, settings):
    with contextlib.suppress(InputError):
        config = load_toml(
            "".join(f"{key} = {json.dumps(value)}\n" for key, value in settings.items())
        )
        assert config.state_dir.is_absolute() and 0 < config.mqtt.address[1] < 65536


def test_check_rejects_a_configuration_without_instruments(tmp_path, cli):
    (tmp_path / "empty.toml").touch()
    result = cli("check", tmp_path / "empty.toml")
    assert result.status == 2 and "no [[instrument]]" in result.err


@pytest.mark.parametrize("host", ["mqtt://line1:SECRET@broker", "abc:SECRET@broker:1883"])
def test_password_in_the_host_is_not_echoed(tmp_path, cli, host):
    (tmp_path / "c.toml").write_text(f"[mqtt]\nhost = '{host}'")
    result = cli("check", tmp_path / "c.toml")
    assert result.status == 2 and "mqtt.host" in result.err and "SECRET" not in result.err
