"""The exceptions that calibd raises deliberately."""

from collections.abc import Iterator
from contextlib import contextmanager


class CalibdError(Exception):
    """An error that the user can correct. The message states the cause and the remedy."""


class InputError(CalibdError, ValueError):
    """An unusable file, message, setting or argument."""


@contextmanager
def prefix_errors(source: object) -> Iterator[None]:
    """Prefix the message of any `InputError` in the block with the name of the input."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{source}: {error}") from None
