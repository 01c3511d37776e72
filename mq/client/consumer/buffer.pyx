"""What has been fetched ahead of a partition's position, and the lists that polls take from it.

This is what runs for each section of a reply. `partition.py` has the rest of a partition's state.
"""

cimport cython

from mq.protocol.sections cimport NO_EPOCH
from mq.records cimport layout
from mq.records.batch cimport BatchHeader, header_at
from mq.records.cursor cimport is_exhausted, open_cursor, position_of, take_into

from collections import deque

from mq.protocol.errors import CorruptRecord

POLL_BYTES = 16 << 20


@cython.final
@cython.freelist(128)
cdef class CompletedFetch:
    @property
    def batches(self):
        cdef BufferView reply = self.cursor.reply
        cdef Py_ssize_t start = self.cursor.batches.start - reply.start
        return memoryview(<object>reply.view.obj)[start : start + self.cursor.batches.size]

    @property
    def epoch_before(self):
        return None if self.epoch == NO_EPOCH else self.epoch


cdef class BufferedPartition:
    def __init__(self, str topic_name not None, partition_id):
        self.topic_name, self.id, self.number = topic_name, partition_id, partition_id.number
        self.buffered = deque()
        self.epoch = NO_EPOCH

    @property
    def last_epoch(self):
        return None if self.epoch == NO_EPOCH else self.epoch

    @last_epoch.setter
    def last_epoch(self, epoch):
        self.epoch = NO_EPOCH if epoch is None else epoch

    @property
    def fetch_state(self):
        return self.state()

    @property
    def position(self):
        return self.next_to_return()

    cdef FetchState state(self) except *:
        if self.failure is not None:
            return FAILED
        if self.offset is None or self.first_end is None:
            return LOCATING
        if self.paused:
            return PAUSED
        if self.is_held:
            return HELD
        if self.stop is not None and self.offset >= self.stop:
            return FINISHED
        return FETCHING

    cdef int64_t next_to_return(self) except? -1:
        """That of the fetch being read. Those before it are read, and yet to be retired."""
        cdef CompletedFetch fetched
        cdef int64_t position
        cdef Py_ssize_t count = len(self.buffered)
        if count == 0:
            return self.offset
        if count == 1:
            return position_of((<CompletedFetch?>self.buffered[0]).cursor)
        for fetched in self.buffered:
            position = position_of(fetched.cursor)
            if not is_exhausted(fetched.cursor):
                break
            if self.stop is not None and position >= self.stop:
                break
        return position

    cdef CompletedFetch add(
        self, BufferView reply, Span batches, int64_t next_offset, until, window
    ):
        """Buffers the batches. `until` and `window` are for `apply_times`."""
        cdef CompletedFetch fetched = CompletedFetch.__new__(CompletedFetch)
        fetched.partition, fetched.epoch = self, self.epoch
        fetched.first_offset, fetched.next_offset = self.offset, next_offset
        fetched.cursor = open_cursor(
            reply, batches, self.topic_name, self.number, fetched.first_offset
        )
        self.buffered.append(fetched)
        self.is_starting = False
        try:
            if until is not None or window is not None:
                self.apply_times(fetched, until, window)
            self.epoch = _last_epoch(batches, self.epoch)
        except CorruptRecord:
            self.epoch = NO_EPOCH  # The cursor reports the damage when it gets there.
        self.offset = next_offset
        if self.stop is not None:
            fetched.cursor.stop_offset = self.stop
            if self.offset > self.stop:
                self.offset, self.epoch = self.stop, NO_EPOCH
        return fetched


cdef int32_t _last_epoch(Span batches, int32_t epoch) except? -2:
    """That of the last whole batch, or the given one if there is none."""
    cdef BatchHeader header
    while batches.size >= layout.AT_RECORDS:
        header = header_at(batches.start, batches.size)
        if header.size > batches.size:
            break
        epoch = header.leader_epoch
        batches.start += header.size
        batches.size -= header.size
    return epoch


def take(cursors, Py_ssize_t most, list counts=None):
    cdef list records = []
    cdef RecordCursor cursor
    cdef int64_t room = POLL_BYTES, bytes_before
    cdef Py_ssize_t count_before
    for each in cursors:
        cursor = <RecordCursor?>each
        count_before, bytes_before = len(records), cursor.handed_bytes
        take_into(cursor, records, most, room)
        room -= cursor.handed_bytes - bytes_before
        if counts is not None:
            counts.append(len(records) - count_before)
        if len(records) >= most or room <= 0 or not is_exhausted(cursor):
            break
    return records
