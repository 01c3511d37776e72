from mq.client.consumer.buffer import CompletedFetch
from mq.client.consumer.partition import PartitionState
from mq.client.consumer.pending_sends import PendingSends
from mq.records import RecordCursor

class OpenFetches:
    iterated: RecordCursor | None
    """The cursor whose records go out one by one. Each is done when the next is taken."""
    iterated_partition: PartitionState | None
    """That cursor's partition. It outlasts a rewind."""
    has_real_clock: bool
    """Whether the session's time is `time.monotonic()`, which a cursor can read by itself."""
    sends: PendingSends
    _opened: list[CompletedFetch]
    _current: CompletedFetch | None
    _floors: dict[PartitionState, int]
    """In each partition, the first offset of the current list or cursor."""
    _list_floors: dict[PartitionState, int]
    _last_offsets: dict[PartitionState, int]
    def move_on(self) -> RecordCursor | None:
        """The poll's next cursor, if the user has come to it and may read it.

        The user's thread calls this while the session may be running on another.
        """
    def suspend(self) -> None:
        """Return no record until the next poll. Safe from any thread or signal handler."""
    def finish(self) -> None:
        """All that was returned is done, and the cursors return no more."""
    @property
    def progress(self) -> tuple[int, int]:
        """Changes whenever the user gets further records."""
    def _note_last_offsets(self) -> None: ...
