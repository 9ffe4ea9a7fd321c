"""The decode step: from a source's messages to the inputs of the event-sourced monitor."""

import copy
from collections.abc import Sequence

from calibd.config.connection import load_command_key
from calibd.config.models import check_model_instrument
from calibd.config.settings import CommandSettings
from calibd.connectors.base import MessageKind, RawMessage
from calibd.daemon.event_sourcing import EventSourcedMonitor, ReceivedScan
from calibd.errors import InputError
from calibd.messages.codec import MAX_PAYLOAD_BYTES
from calibd.messages.commands import check_delivery, get_unverified_id, verify_command
from calibd.messages.inbound import Command, Context, ScanRecord, parse_context, parse_lab
from calibd.messages.kinds import Action, EventType
from calibd.messages.outbound import Event, Reply
from calibd.messages.scans import ScanFormat, ScanParser, mark_invalid
from calibd.model.model import decode_model
from calibd.store.rows import UNUSABLE

# No configured product has this name, so scans that rely on the context fail until a valid one.
_UNREADABLE_PRODUCT = "(unreadable context)"


class MessageDispatcher:
    """Decodes one instrument's messages, and passes each to `aggregate`.

    Attributes
    ----------
    context : Context or None
        The last context received since the start.
    """

    def __init__(
        self, aggregate: EventSourcedMonitor, scan_format: ScanFormat, commands: CommandSettings
    ) -> None:
        self.context: Context | None = None
        self._aggregate = aggregate
        self._journal = aggregate.journal
        self._command_key = load_command_key(commands) if commands.enabled else None
        msgpack_format = copy.replace(scan_format, format="msgpack", fields={})
        self._parsers = {
            MessageKind.SCAN: ScanParser(scan_format),
            MessageKind.MSGPACK_SCAN: ScanParser(msgpack_format),
        }

    def dispatch_scans(self, messages: Sequence[RawMessage]) -> None:
        """Decode and score a batch of scans. A retained scan is stale, and is skipped."""
        scans = [
            ReceivedScan(self._parsers[item.kind](item.payload), item.received, item.payload)
            for item in messages
            if not item.retained
        ]
        self._aggregate.score_scans(scans)

    def dispatch_message(self, message: RawMessage) -> None:
        """Decode and apply a message that is neither a scan nor a command."""
        payload, now = message.payload, message.received
        if message.kind is MessageKind.CONTEXT:
            try:
                context = parse_context(payload)
            except InputError as error:
                self._reject_message(message, EventType.CONTEXT_UNREADABLE, error)
                context = Context(_UNREADABLE_PRODUCT)
            if context != self.context:
                self._aggregate.handle_input(context, now)
                self.context = context
        elif message.retained:
            # A stale lab value must not undo the correction that followed it.
            return
        elif message.kind is MessageKind.LAB:
            try:
                lab = parse_lab(payload, now)
            except InputError as error:
                self._reject_message(message, EventType.LAB_UNREADABLE, error)
            else:
                self._aggregate.handle_input(lab, now)
        else:
            reason = f"it came on {message.address!r}, which is no longer this instrument's topic"
            record = mark_invalid(ScanRecord(), reason, payload)
            self._aggregate.score_scans([ReceivedScan(record, now, payload)])

    def _reject_message(self, message: RawMessage, event_type: EventType, error: Exception) -> None:
        self._aggregate.record_entry(
            UNUSABLE, message.payload[:MAX_PAYLOAD_BYTES], message.received
        )
        text = f"a message on `{message.kind}` cannot be used: {error}"
        self._aggregate.record_event(Event(type=event_type, time=message.received, message=text))

    def dispatch_command(self, message: RawMessage) -> tuple[str, Command | None, Reply]:
        """Execute a remote command if it is signed, recent, new and for this instrument.

        Returns
        -------
        command_id : str
        command : Command or None
            None if it was refused before execution.
        reply : Reply
        """
        now = message.received
        try:
            if self._command_key is None:
                raise InputError("remote commands are off; see `enabled` under [commands]")
            signed, model_file = verify_command(message.payload, self._command_key)
            check_delivery(signed, self._journal.instrument, message.retained, now)
            if self._journal.has_command(signed.id):
                raise InputError("it has been run before")
        except InputError as error:
            text = f"a remote command was refused: {error}"
            event = Event(type=EventType.COMMAND_REFUSED, time=now, message=text)
            self._aggregate.record_event(event)
            return get_unverified_id(message.payload), None, Reply(False, text)
        reply = self.execute_command(signed.command, model_file, now, signed.id)
        return signed.id, signed.command, reply

    def execute_command(
        self, command: Command, model_file: bytes, now: float, command_id: str = ""
    ) -> Reply:
        """Execute an authorised command. For `deploy`, store `model_file` first."""
        if command.action == Action.DEPLOY:
            try:
                model = decode_model(model_file, "the deployed model")
                check_model_instrument(model, self._journal.instrument, "the deployed model")
                if model.id != command.model:
                    raise InputError(f"the deployed model is {model.id}, not {command.model}")
                self._journal.store.models.add_model(model)
            except (InputError, OSError) as error:
                reply = Reply(False, str(error))
                self._aggregate.audit_command(command, reply, now, command_id)
                return reply
        return self._aggregate.handle_input(command, now, command_id)
