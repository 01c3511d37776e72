from typing import Self, final

from typing_extensions import Buffer

from mq.records.record import Record

@final
class RecordCursor:
    """The records in a buffer of whole batches, from `start_offset` on. Markers are passed over.

    Each batch is checked when it is reached, and stays compressed until its records are wanted.
    Damage is a `CorruptRecord` after the last good record, and again on every later call. The
    buffer must not change while the cursor lives.
    One thread takes records; others may read `position`, or call `stop_at` or `close`.
    """

    gate: int
    """Records from this offset on are held back. Unlike `stop_at`, that does not exhaust it."""
    open_until: float
    """From this `time.monotonic()` on, iteration is held back as by the gate."""
    def __init__(self, buffer: Buffer, topic: str, partition: int, start_offset: int) -> None: ...
    def __iter__(self) -> Self: ...
    def __next__(self) -> Record: ...
    def take(self, n: int, max_bytes: int = ...) -> list[Record]:
        """Up to `n` records, and no further one once they take `max_bytes` of memory.

        It raises for damage only when no good record comes before it.
        """
    def skip(self, n: int, max_bytes: int = ...) -> int:
        """Counts as handed out what `take` would give, and says how many. It never raises."""
    def copy(self) -> Self:
        """Another cursor at this place and with this gate, which has handed out nothing."""
    @property
    def handed_bytes(self) -> int:
        """About how much memory the records handed out so far would take together."""
    @property
    def position(self) -> int:
        """The next offset to hand out, past any gap. At the end, the end of the last batch."""
    @property
    def last_offset(self) -> int | None:
        """That of the latest record handed out."""
    @property
    def exhausted(self) -> bool:
        """Whether there is neither a record to hand out nor damage to report."""
    def stop_at(self, offset: int) -> None:
        """Hands out nothing at or past `offset`, and crosses no gap beyond it."""
    def keep_window(self, since_ms: int | None, until_ms: int) -> None:
        """Passes over the records stamped outside these times, as over a gap. Call it first."""
    def close(self) -> None:
        """Ends iteration, and leaves `position` where it is."""
