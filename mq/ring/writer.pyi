from collections.abc import Callable
from typing import Self, final

from typing_extensions import Buffer

from mq.ring.files import RingFiles, SocketRing

@final
class RingWriter:
    """Puts messages into a ring: filled in place, or copied by `send`. It never blocks."""

    def __new__(cls, files: RingFiles | SocketRing) -> Self: ...
    @property
    def max_record_bytes(self) -> int:
        """The most that `reserve` gives: just under half the capacity."""
    @property
    def backlog_bytes(self) -> int:
        """What `send` has taken that is not yet in the ring. The caller must bound it."""
    def defer_bell(self, on_due: Callable[[], object]) -> None:
        """From now on writes do not wake the reader. The first after each `ring_bell` calls
        `on_due`, which must see to the next."""
    def ring_bell(self) -> None:
        """Wakes the reader, if it sleeps."""
    def reserve(self, size: int) -> memoryview | None:
        """Room for one message, to fill and then `commit` or `abort` before any other write.

        None if the ring has no room now, if a backlog waits, or above `max_record_bytes`.
        """
    def commit(self, size: int) -> None:
        """Hands the first `size` bytes of the reservation to the reader."""
    def abort(self) -> None:
        """Gives up the reservation, if there is one."""
    def send(self, *parts: Buffer) -> None:
        """Sends the parts as one message, of any size below 4 GiB.

        What finds no room joins the backlog by reference, so the parts must not change.
        """
    def flush(self) -> None:
        """Moves the backlog on. Call it whenever `fileno()` is readable, which it clears."""
    def discard(self) -> None:
        """Drops the backlog and frees the ring's pages. Neither end can use the ring again."""
    def fileno(self) -> int:
        """Becomes readable when room appears while a backlog waits."""
