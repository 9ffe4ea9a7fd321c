"""How a command reaches the daemon: the local control channel, or HMAC-signed over MQTT.

Only a holder of the shared key can sign a command, and it is valid once, for one instrument.
"""

import hashlib
import hmac
from typing import Annotated

import msgspec
from msgspec import Struct, json

from calibd.errors import InputError
from calibd.messages.inbound import Command
from calibd.messages.outbound import Reply, StatusMessage

# The largest model that `deploy` sends; MQTT's own limit is 256 MiB, and base64 adds a third.
MAX_DEPLOY_BYTES = 64 * 2**20
MAX_COMMAND_BYTES = MAX_DEPLOY_BYTES * 4 // 3 + 2**16
# A command that was queued in the broker for longer would run when its sender does not expect it.
COMMAND_LIFETIME_S = 300.0

_DECODE_ERRORS = (msgspec.DecodeError, UnicodeError, RecursionError)


class ControlRequest(Struct, frozen=True):
    """A request on the local control channel. Without a `command`, it only reads the statuses."""

    instrument: str = ""
    command: Command | None = None
    model_file: bytes = b""


class ControlResponse(Struct, frozen=True):
    """The reply to a `ControlRequest`, and every instrument's status after it."""

    reply: Reply
    statuses: list[StatusMessage]


class SignedCommand(Struct, frozen=True, kw_only=True):
    """A remote command with the other fields that its signature covers.

    Attributes
    ----------
    id : str
        A nonce, which the reply repeats.
    issued : float
        Epoch seconds.
    model_sha256 : str
        The hash of the model file sent with a `deploy`.
    """

    id: Annotated[str, msgspec.Meta(min_length=1, max_length=128)]
    instrument: str
    issued: float
    command: Command
    model_sha256: str = ""


class CommandReply(Struct, frozen=True, kw_only=True):
    """The `reply` message for the `SignedCommand` with this `id`."""

    id: str
    instrument: str
    ok: bool
    message: str


class _Envelope(Struct, frozen=True, omit_defaults=True):
    command_json: str = msgspec.field(name="order")
    signature: str
    model: bytes = b""


def sign_command(command: SignedCommand, key: bytes, model_file: bytes = b"") -> bytes:
    """Return the signed payload for the `command` topic.

    Raises
    ------
    InputError
        If `model_file` exceeds `MAX_DEPLOY_BYTES`.
    """
    if len(model_file) > MAX_DEPLOY_BYTES:
        raise InputError(
            f"the model has {len(model_file):,} bytes, and the limit over MQTT is "
            f"{MAX_DEPLOY_BYTES:,}; copy it to the daemon's machine and deploy it there"
        )
    command = msgspec.structs.replace(command, model_sha256=_hash_model_file(model_file))
    text = json.encode(command).decode()
    return json.encode(_Envelope(text, _compute_signature(text, key), model_file))


def verify_command(payload: bytes, key: bytes) -> tuple[SignedCommand, bytes]:
    """Verify the signature of a `command` payload, and return the command and its model file.

    Raises
    ------
    InputError
        If the payload is too large or malformed, or its signature or model hash does not match.
    """
    if len(payload) > MAX_COMMAND_BYTES:
        raise InputError(f"it is larger than {MAX_COMMAND_BYTES:,} bytes")
    try:
        envelope = json.decode(payload, type=_Envelope)
    except _DECODE_ERRORS:
        raise InputError("it is not a signed command") from None
    expected = _compute_signature(envelope.command_json, key)
    if not hmac.compare_digest(envelope.signature.encode(), expected.encode()):
        raise InputError("its signature does not match this daemon's key")
    try:
        command = json.decode(envelope.command_json, type=SignedCommand)
    except msgspec.DecodeError as error:
        raise InputError(f"its `order` field cannot be read: {error}") from None
    if command.model_sha256 != _hash_model_file(envelope.model):
        raise InputError("its model is not the one that was signed")
    return command, envelope.model


def get_unverified_id(payload: bytes) -> str:
    """Return the command id in an untrusted payload, to address a refusal; "" if it has none."""
    try:
        text = json.decode(payload, type=_Envelope).command_json
        return json.decode(text, type=SignedCommand).id
    except _DECODE_ERRORS:
        return ""


def check_delivery(command: SignedCommand, instrument: str, retained: bool, now: float) -> None:
    """Raise InputError if a verified command is for another instrument, retained or expired."""
    if command.instrument != instrument:
        raise InputError(f"it was signed for the instrument {command.instrument!r}")
    if retained:
        raise InputError("it was published as a retained message")
    if not abs(now - command.issued) <= COMMAND_LIFETIME_S:
        raise InputError(
            f"it was issued {now - command.issued:.0f} s ago by this machine's clock, "
            f"and a command lasts {COMMAND_LIFETIME_S:g} s"
        )


def _compute_signature(text: str, key: bytes) -> str:
    return hmac.new(key, text.encode(), "sha256").hexdigest()


def _hash_model_file(model_file: bytes) -> str:
    return hashlib.sha256(model_file).hexdigest() if model_file else ""
