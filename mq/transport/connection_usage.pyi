from typing import Self, final

from mq.transport.channel import Traffic

NEGLIGIBLE_BYTES: int

@final
class ConnectionUsage:
    fd: int
    undelivered_bytes: int
    growth_bytes: int
    """Its share of the process's unexplained growth since its last whole message."""

    is_charged: bool
    """Whether `charge_growth` has been called since that message."""

    unread_bytes: int
    delivered_at: float
    """When it connected, or the last sweep that found its messages getting through."""

    advanced_at: float
    drained_at: float
    """The last sweeps that found its incoming, and its outgoing, bytes on the move."""

    def __new__(cls, fd: int, traffic: Traffic, now: float) -> Self: ...
    @property
    def unfinished_bytes(self) -> int: ...
    @property
    def has_delivered(self) -> bool:
        """Whether a whole message has come since it was last measured."""
    def measure(self, now: float) -> int:
        """Returns what it has added to an unfinished message since the last time."""
    def charge_growth(
        self, share: int, unexplained_before: int, memory: int, explained: int
    ) -> None:
        """Growth that has gone again, or that others account for, was not its message's. What
        others have freed may stay resident, so their peak counts."""
