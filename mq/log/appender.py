"""Writing at the end of a log: a producer's batches, a leader's, and the roll to a new segment."""

from collections.abc import Callable, Sequence
from contextlib import closing
from itertools import pairwise
from typing import Protocol

from mq.log import gaps, layout, transaction_index
from mq.log.gaps import Gaps
from mq.log.io.context import IoContext
from mq.log.io.write_behind import CHUNK_BYTES
from mq.log.leader_epochs import EpochStart
from mq.log.segment import Segment, check_copied
from mq.log.state import LogState
from mq.log.syncer import Syncer
from mq.protocol.errors import Error, StorageFailed
from mq.protocol.settings import UNLIMITED, TopicConfig
from mq.records import BatchHeader, stamp


class Owner(Protocol):
    @property
    def config(self) -> TopicConfig: ...
    def fail(self, error: OSError | Error) -> None: ...
    def refusal(self, cause: OSError) -> Error: ...


class Appender:
    """Serves one `LogState`, until it is cut or the log dies."""

    def __init__(
        self,
        io: IoContext,
        owner: Owner,
        state: LogState,
        syncer: Syncer,
        on_written: Callable[[int], None],
        on_rolled: Callable[[], None],
    ) -> None:
        self._io = io
        self._owner = owner
        self._state = state
        self._syncer = syncer
        self._on_written = on_written
        self._on_rolled = on_rolled
        self._unflushed_records = 0
        self.has_told = False
        """`on_written` gets the time of one write, and no more until the owner clears this."""

        self.transactional_below = 0
        """Where the last batch of a transaction ends. Each starts a sync."""

        self.is_cutting = False
        self._dead: Error | None = None

    def stop(self, reason: Error) -> None:
        self._dead = reason

    def append(self, batch: memoryview, header: BatchHeader, leader_epoch: int, now_ms: int) -> int:
        """Stamp a producer's batch in place and store it. Return its base offset."""
        state = self._state
        assert not state.epochs or leader_epoch >= state.epochs[-1].epoch
        offset = state.active.next_offset
        stamp(batch, offset, leader_epoch)
        self._write(batch, offset, leader_epoch)
        state.record(header, offset, leader_epoch, now_ms)
        self._appended(header.count, header.transactional, now_ms)
        return offset

    def append_copied(self, batches: memoryview, now_ms: int) -> None:
        """Store a leader's batches as they are. After `DiskFull` the first few may be stored."""
        state = self._state
        end_offset = state.active.next_offset
        copied = check_copied(batches, end_offset, state.last_epoch or 0)
        segment_bytes = self._owner.config.segment_bytes
        first = 0
        while first < len(copied):  # One write for each segment and epoch that they reach.
            last, length = first + 1, copied[first].size
            epoch = copied[first].leader_epoch
            room = segment_bytes - state.active.size_bytes
            room = room if length <= room else segment_bytes
            while last < len(copied) and length + copied[last].size <= room:
                if copied[last].leader_epoch != epoch:
                    break
                length += copied[last].size
                last += 1
            jumps = [(state.active.next_offset, copied[first].base_offset)]
            jumps += [(a.next_offset, b.base_offset) for a, b in pairwise(copied[first:last])]
            jumps = [(start, end) for start, end in jumps if start < end]
            self._write(batches[:length], copied[first].base_offset, epoch, jumps)
            for header in copied[first:last]:
                state.record(header, header.base_offset, epoch, now_ms)
            is_transactional = any(header.transactional for header in copied[first:last])
            self._appended(sum(each.count for each in copied[first:last]), is_transactional, now_ms)
            first, batches = last, batches[length:]

    def sync(self) -> None:
        """Ask for `synced_offset` to reach the present end."""
        self._unflushed_records = 0
        if self._syncer.synced_offset < self._state.active.next_offset:
            self._syncer.sync()

    def roll(self) -> Segment:
        full = self._state.active
        self._state.roll()
        self._io.write_behind.add(full, full.size_bytes, self._owner.fail)
        self._syncer.checkpoint()
        self._on_rolled()
        return self._state.active

    def _write(
        self, data: memoryview, offset: int, epoch: int, jumps: Sequence[tuple[int, int]] = ()
    ) -> None:
        if self._dead:
            raise StorageFailed(str(self._dead))
        assert not self.is_cutting
        segment = self._state.active
        if segment.size_bytes and (
            segment.size_bytes + len(data) > self._owner.config.segment_bytes
            or (segment.index and segment.index.aborted.entries >= transaction_index.MAX_ENTRIES)
            or (jumps and segment.index and segment.index.gaps.entries >= gaps.MAX_ENTRIES)
        ):
            segment = self.roll()
        io = self._io
        try:
            if handle := io.files.find(segment):
                file = handle.file
            else:
                file = io.disk.open(segment.path, create=segment.size_bytes == 0)
                io.files.keep(segment, file)
            try:
                if jumps:
                    self._list_gaps(segment, jumps)
                file.write(data, segment.size_bytes)
                if epoch != self._state.last_epoch:
                    path = layout.epoch_file(self._state.folder, EpochStart(epoch, offset))
                    io.disk.open(path, create=True).close()
                    self._syncer.has_new_names = True
            except OSError:
                file.truncate(segment.size_bytes)
                if jumps and io.disk.exists(segment.sibling(layout.GAPS)):
                    self._list_gaps(segment, ())
                raise
        except OSError as error:
            raise self._owner.refusal(error) from None
        io.space.written_bytes += len(data)

    def _appended(self, records: int, is_transactional: bool, now_ms: int) -> None:
        segment = self._state.active
        whole_chunks_end = segment.size_bytes - segment.size_bytes % CHUNK_BYTES
        if whole_chunks_end > segment.written_back_bytes:
            self._io.write_behind.add(segment, whole_chunks_end, self._owner.fail)
        if not self.has_told:
            self.has_told = True
            self._on_written(now_ms)
        if is_transactional:
            self.transactional_below = segment.next_offset
            self.sync()
        elif (flush_messages := self._owner.config.flush_messages) != UNLIMITED:
            self._unflushed_records += max(records, 1)  # An empty batch is waited for too.
            if self._unflushed_records >= flush_messages:
                self.sync()

    def _list_gaps(self, segment: Segment, jumps: Sequence[tuple[int, int]]) -> None:
        """Make these the entries after those of the stored batches."""
        assert segment.index is not None
        position = segment.index.gaps.entries * gaps.ENTRY_BYTES
        with closing(self._io.disk.open(segment.sibling(layout.GAPS), create=True)) as file:
            self._syncer.has_new_names |= file.size() == 0
            segment.has_unsynced_gaps = True
            if jumps:
                file.write(Gaps.of(jumps).encode(), position)
            elif file.size() > position:
                file.truncate(position)
