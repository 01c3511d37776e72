from collections import deque

from mq.log.append_times import AppendTimeIndex
from mq.log.compaction.progress import CleanerProgress
from mq.log.index import Index
from mq.log.log import Log, LogListener
from mq.log.producer_state import CompletedTransaction
from mq.log.producer_table import ProducerTable
from mq.log.reader import LogRead
from mq.log.segment import LogState, Segment
from mq.log.tail import Tail, TailRead
from mq.protocol.metadata import PartitionId
from mq.records import BatchHeader

class BaseSegment:
    base_offset: int
    next_offset: int
    size_bytes: int
    largest_batch_bytes: int
    max_timestamp: int
    first_append_ms: int | None
    last_append_ms: int | None
    synced_bytes: int
    journalled_bytes: int
    """Up to here its bytes have been given to the journal, unless they were synced before."""

    index: Index | None
    """Always there for the active segment, and until the entries are saved."""

    def add(self, header: BatchHeader, next_offset: int, now_ms: int | None) -> None: ...

class BaseLogState:
    segments: list[Segment]
    active: Segment
    with_aborts: list[Segment]
    producers: ProducerTable
    ending: deque[CompletedTransaction]
    """The transactions whose markers the high watermark may not have passed."""

    cleaning: CleanerProgress
    append_times: AppendTimeIndex
    size_bytes: int
    deleted_below: int
    expired_below: int
    """The records below this have passed `retention.ms`, committed or not."""

    journal_tag: int
    saved_cleaned_offset: int
    saved_deleted_below: int
    newest_epoch: int
    """-1 if there is none."""

    changed: bool
    """Whether there is anything for a new checkpoint to say."""

    def record(self, header: BatchHeader, offset: int, epoch: int, now_ms: int | None) -> None:
        """Take note of a batch that was put at the end of the active segment."""

    def stable_offset(self, high_watermark: int) -> int:
        """Below this every transaction has ended, and its marker is committed."""

class BaseLog:
    id: PartitionId
    listener: LogListener
    producers: ProducerTable
    high_watermark: int
    """Set by the replica and saved with checkpoints."""

    sendfile_below: int
    """Set by the replica: `sendfile` may still be sending the batches below this."""

    synced_offset: int
    """Every batch below it is on the disk, in its segment or in the journal."""

    cleaned_by_all: int
    """The lowest `cleaned_offset` of all replicas. Tombstones and markers go only below it."""

    _state: LogState
    _tail: Tail | None
    _room_bytes: int
    """How much more the tail may take before `_make_room` has to be asked again."""

    _written_offset: int
    """The batches below this are in their segment's file, if only in the page cache."""

    _transactional_below: int
    """Where the last batch of a transaction ends."""

    _has_write_timer: bool
    """Whether a write has set the timer since `_maintain` ran, so that the next need not."""

    _appended_logs: list[Log]
    _journal_queue: list[Log]
    _cleaned_by_all: int
    _flush_messages: int
    _unflushed_records: int
    _is_open: bool
    _acks_wait_for_sync: bool

    def append(self, batch: memoryview, header: BatchHeader, leader_epoch: int, now_ms: int) -> int:
        """Stamp a producer's batch in place and store it. Return its base offset."""

    def append_copied(self, batches: memoryview, now_ms: int) -> None:
        """Store a leader's batches as they are. After `DiskFull` the first few may be stored."""

    def request_sync(self) -> None:
        """Queue the log for the journal if that can take what it lacks, or else sync its files."""

    def synced_to(self, offset: int) -> None: ...
    def plan_read(
        self, offset: int, below: int, max_bytes: int, *, committed: bool = False
    ) -> LogRead | TailRead | None:
        """With `committed`, aborted batches come without their records."""

    @property
    def start_offset(self) -> int:
        """Where readers begin. That may be inside a segment, and after a deletion in a batch."""

    @property
    def end_offset(self) -> int: ...
    @property
    def ackable_offset(self) -> int:
        """How far this replica counts towards an acknowledgement.

        A topic may ask for no more than the page cache. A transaction's batches are synced all the
        same, since its decision and its offsets are, and would outlive them.
        """

    @property
    def stable_offset(self) -> int:
        """The high watermark, or the start of the first transaction that is undecided below it.

        Never below the start, though a deletion may have passed such a transaction's first record.
        """

    @property
    def cleaned_offset(self) -> int:
        """How far the log is durably compacted."""

def end_appends(logs: list[Log]) -> None:
    """Write or sync, as its topic asks, each log that the turn has appended to. Empty the list."""
