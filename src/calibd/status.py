"""The quality status of a result, after NAMUR NE 107."""

from enum import IntEnum


class Status(IntEnum):
    """A result's `status_code`. If two statuses apply, the lower non-zero one takes precedence."""

    NORMAL = 0
    FAILURE = 1
    CHECK = 2
    OUT_OF_SPEC = 3
    MAINTENANCE = 4

    @property
    def label(self) -> str:
        """The `status` field of a result."""
        return LABELS[self]

    @property
    def has_number(self) -> bool:
        """Whether a result with this status carries its prediction."""
        return self is Status.NORMAL or self is Status.MAINTENANCE


LABELS = tuple(status.name.lower() for status in Status)
