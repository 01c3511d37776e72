from collections import deque
from collections.abc import Iterable
from enum import IntEnum
from typing import final

from mq.client.consumer.partition import PartitionState
from mq.protocol.errors import Error
from mq.protocol.metadata import PartitionId
from mq.records import Record, RecordCursor

POLL_BYTES: int
"""A list takes no further record once it fills this much memory, however well they compress."""

class FetchState(IntEnum):
    """What the fetcher does for a partition. Of these, the first that applies is its state.

    State     Entered when                              Left when
    FAILED    a fetch meets a lasting error or a loss   a poll has raised it, or at a seek
    LOCATING  it is assigned, or sought by name or time its leader has given the offsets
    PAUSED    the user calls `pause`                    the user calls `resume`
    HELD      its next batch must wait for key order    its barrier changes, or at a seek
    FINISHED  it is fetched up to `until`               a seek takes it back
    FETCHING  none of the above applies

    The conditions overlap: a paused partition can be located, and stays paused after a seek. So
    `fetch_state` derives the state, and nothing stores it.
    """

    FAILED = ...
    LOCATING = ...
    PAUSED = ...
    HELD = ...
    FINISHED = ...
    FETCHING = ...

@final
class CompletedFetch:
    """The records of one partition in one reply."""

    partition: PartitionState
    cursor: RecordCursor
    batches: memoryview
    first_offset: int
    next_offset: int
    epoch_before: int | None

class BufferedPartition:
    """The base of `PartitionState`, whose `apply_times` and `before_barrier` a reply may need."""

    id: PartitionId
    number: int
    buffered: deque[CompletedFetch]
    offset: int | None
    """The next one to fetch, once the start has been located."""
    last_epoch: int | None
    first_end: int | None
    """The partition's end when it was assigned."""
    stop: int | None
    """The offset at which reading ends."""
    barrier: int | None
    """Batches of this leader epoch and later ones wait: see `key_order.py`."""
    failure: Error | None
    """To be raised after the buffered records. Nothing is fetched until then."""
    turn: int
    """Says how recently it got records, compared with the other partitions."""
    paused: bool
    is_held: bool
    """The next batch to fetch lies behind the barrier."""
    is_starting: bool
    """The start was looked up a moment ago, so nothing that expires counts as lost."""
    def __init__(self, topic_name: str, partition_id: PartitionId) -> None: ...
    @property
    def fetch_state(self) -> FetchState: ...
    @property
    def position(self) -> int:
        """The offset of the next record to be returned."""

def take(
    cursors: Iterable[RecordCursor], most: int, counts: list[int] | None = None
) -> list[Record]:
    """A list of records. Damage is raised only when no good record comes before it.

    `counts` is told how many came from each cursor.
    """
