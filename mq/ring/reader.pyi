from collections.abc import Callable
from typing import Self, final

from mq.ring.files import RingFiles, SocketRing

@final
class RingReader:
    """Takes messages from a ring, in order. It never blocks. A loop that does looks like this:

    while True:
        while (message := reader.peek()) is not None:
            handle(message)
            reader.release()
        if reader.sleep():
            select.select([reader], [], [])
            reader.wake()
    """

    def __new__(
        cls,
        files: RingFiles | SocketRing,
        max_message_bytes: int,
        allocate: Callable[[int], memoryview | bytearray] = ...,
    ) -> Self:
        """`allocate` gives the memory for a message that is copied out of the ring."""
    def peek(self) -> memoryview | None:
        """The next whole message, writable, and the same one until `release`.

        It lies in the ring unless it spanned records. A message above `max_message_bytes` is
        `MessageTooLarge`, and a damaged ring `InvalidRequest`; the reader cannot pass either.
        """
    def release(self) -> None:
        """Gives the message's room back to the writer. Its view must not be used again."""
    def take(self) -> memoryview | None:
        """In place of `peek` and `release`: a copy, which the writer cannot change any more."""
    def discard(self) -> None:
        """Frees the ring's pages. Neither end can use the ring again."""
    def sleep(self) -> bool:
        """Asks to be woken through `fileno()`. If false, there is more to `peek` at instead."""
    def wake(self) -> None:
        """Withdraws `sleep` and clears `fileno()`. With nothing to clear it is nearly free."""
    def fileno(self) -> int:
        """Becomes readable when something is written after `sleep`."""
