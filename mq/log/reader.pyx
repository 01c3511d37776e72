"""Reading a log. The loop plans and closes a `LogRead`, and any thread may run it in between.

It is compiled because every reply pays for one read for each of its partitions. reader.pyi
describes the classes.
"""

cimport cython
from libc.stdint cimport int64_t

from mq.log.index cimport Index, Range
from mq.records.batch cimport BatchHeader, verified_header_at
from mq.records.memory cimport BufferView, view_readable

from collections import namedtuple
from contextlib import suppress
from functools import partial

from mq.log.errors import LogDamaged, OutOfFiles, ReadStale, WouldBlock, explain
from mq.log.index import INTERVAL_BYTES
from mq.log.io.disk import fill_around_errors
from mq.log.leader_epochs import epoch_at
from mq.log.transaction_index import AbortedBatches
from mq.protocol.errors import CorruptRecord
from mq.records import HEADER_BYTES, build_marker, drop_all_records, headers, read_header, stamp

ReadResult = namedtuple("ReadResult", "length next_offset")
FileRangeResult = namedtuple("FileRangeResult", "length next_offset descriptor position")


@cython.final
cdef class SegmentRef:
    cdef readonly object io, segment, file
    cdef readonly int64_t size_bytes, next_offset
    cdef readonly tuple epochs
    cdef object on_rebuilt, handle, loaded, refusal
    cdef bint is_open, ran_out
    cdef Index index

    def __cinit__(self, io, state, segment, on_rebuilt):
        self.io = io
        self.segment = segment
        self.size_bytes = segment.size_bytes
        self.next_offset = segment.next_offset
        self.epochs = state.epochs
        self.on_rebuilt = on_rebuilt
        self.handle = io.files.find(segment)
        self.file = self.handle.hold().file if self.handle else None
        self.index = segment.index
        io.indexes.touch(segment)
        io.files.refs += 1
        self.is_open = True

    def refuse(self, error):
        self.refusal = error

    cpdef object open(self):
        if self.refusal is not None:
            raise self.refusal
        if self.file is None:
            self.file = self.segment.open(self.io.disk)
        return self.file

    cpdef Index load_index(self, bint wait=True):
        if self.index is None:
            if not wait:
                raise WouldBlock
            self.loaded = self.segment.load_index(self.io.disk, self.open())
            self.index = self.loaded[0]
        return self.index

    cpdef object run(self, work):
        try:
            if not self.segment.stale:
                result = work()
                if not self.segment.stale:
                    return result
        except (OSError, LogDamaged) as error:
            if not self.segment.stale:
                explained = explain(error, self.segment.folder)
                self.ran_out = isinstance(explained, OutOfFiles)
                raise explained from None
        raise ReadStale

    cpdef close(self):
        segment = self.segment
        if self.handle:
            self.handle.release()
        elif self.file:
            self.io.files.keep(segment, self.file)
        if self.loaded and segment.index is None and not segment.stale:
            segment.index, segment.saved_entries = self.loaded
            if segment.has_unsaved_entries:
                self.on_rebuilt(segment)
            else:
                self.io.indexes.keep(segment)
        self.io.files.refs -= self.is_open
        if self.ran_out:
            self.io.files.ran_out()
        self.handle = self.file = self.loaded = None
        self.is_open = self.ran_out = False


@cython.final
cdef class LogRead:
    cdef SegmentRef ref
    cdef object aborts
    cdef int64_t offset, below, max_bytes
    cdef bint has_range, has_empty_batch
    cdef object pin
    cdef Range range
    cdef int64_t served_start, served_end
    cdef readonly int64_t size

    def __cinit__(self, SegmentRef ref not None, offset, below, max_bytes, aborts):
        self.ref, self.aborts = ref, aborts
        self.offset, self.below, self.max_bytes = offset, below, max_bytes
        cdef int64_t span = ref.size_bytes
        cdef int64_t largest_batch_bytes = ref.segment.largest_batch_bytes
        if ref.index is not None:
            self._look_up()
            span = self.range.end - self.range.start
        self.size = min(span, max(self.max_bytes, largest_batch_bytes))

    def into(self, buffer, bint wait):
        assert len(buffer) >= self.size
        return self.ref.run(lambda: self._fill(memoryview(buffer), wait))

    def locate(self, buffer, bint wait, bint may_share):
        assert len(buffer) >= self.size
        return self.ref.run(lambda: self._locate(memoryview(buffer), wait, may_share))

    def read_ahead(self):
        cdef int64_t length = self.served_end - self.served_start
        self.ref.io.write_behind.read_ahead(self.ref.segment, self.served_end, length)

    def close(self):
        self._unpin()
        if self.served_end:
            write_behind = self.ref.io.write_behind
            write_behind.note_read(self.ref.segment, self.served_start, self.served_end)
        self.ref.close()
        for held in self.aborts:
            held.close()

    cdef _look_up(self):
        self.range = self.ref.load_index().range_of(
            self.offset, self.below, self.max_bytes, self.ref.size_bytes
        )
        self.has_range = True

    cdef list _prepare(self, bint wait):
        """Find the range. Return the indexes of aborted transactions that bear on it."""
        if not wait and (not self.has_range or self.ref.file is None):
            raise WouldBlock
        if not self.has_range:
            self._look_up()
        return [held.run(partial(held.load_index, wait)).aborted for held in self.aborts]

    cdef _locate(self, buffer, bint wait, bint may_share):
        self._prepare(wait)
        self._unpin()
        if may_share:
            self._pin(wait)
        filled = self._fill(buffer, wait)
        if self.has_empty_batch:
            filled = ReadResult(_drop_empty(buffer, headers(buffer[: filled.length])), filled.next_offset)
        elif self.pin is not None and filled.length:
            return FileRangeResult(*filled, self.ref.open().share(), self.served_start)
        self._unpin()
        return FileRangeResult(*filled, None, 0)

    cdef _pin(self, bint wait):
        """Before the check, so that `sendfile` gets the very pages that passed it. Nothing tells
        whether a page has been in memory since it was written, or has come back from the disk."""
        cdef int64_t start = self.range.start
        if not wait:  # Pinning would wait for the device. The oldest page is the first to go.
            if start < self.ref.segment.cold_bytes:
                raise WouldBlock
            self._read(memoryview(bytearray(1)), start, False)
        length = min(INTERVAL_BYTES + self.size, self.range.end - start)
        self.pin = self.ref.io.disk.pin(self.ref.open(), start, length)

    cdef _unpin(self):
        if self.pin is not None:
            self.pin.close()
            self.pin = None

    cdef _fill(self, buffer, bint wait):
        indexes = self._prepare(wait)
        cdef int64_t offset = self.range.offset, position = self.range.start
        if offset < self.offset:
            offset, position = self._skip_to_batch(offset, position, wait)
        data = self._read(buffer[: min(self.size, self.range.end - position)], position, wait)
        filled = self._accept(view_readable(data), offset)
        if filled is None:
            raise self.ref.segment.damaged(offset, position)
        length, next_offset = filled
        self.served_start, self.served_end = position, position + length
        if indexes and length:
            served = data[:length]
            if aborted := AbortedBatches(indexes, read_header(served).base_offset, next_offset):
                filled = ReadResult(_hide_aborted(served, aborted), next_offset)
                self.has_empty_batch |= filled.length < length
        return filled

    cdef _read(self, buffer, position, bint wait):
        if wait:
            return fill_around_errors(self.ref.open(), buffer, position)
        if self.ref.open().read_cached_into(buffer, position) < len(buffer):
            raise WouldBlock
        return buffer

    cdef _read_interval(self, int64_t start, bint wait):
        """Enough for the headers from here to the next index entry."""
        length = min(INTERVAL_BYTES + HEADER_BYTES, self.range.end - start)
        return self._read(memoryview(bytearray(length)), start, wait)

    cdef tuple _skip_to_batch(self, int64_t offset, int64_t start, bint wait):
        """From an index entry to the wanted batch. No base offset is trusted."""
        window = self._read_interval(start, wait)
        cdef Py_ssize_t skipped = 0
        cdef BatchHeader header
        cdef int64_t next_offset
        gaps = self.ref.index.gaps
        with suppress(CorruptRecord):
            while skipped < len(window):
                header = read_header(window, skipped)
                next_offset = gaps.after(offset) + header.last_offset_delta + 1
                if next_offset > self.offset:
                    return offset, start + skipped
                offset = next_offset
                skipped += header.size
        raise self.ref.segment.damaged(offset, start + skipped)

    cdef _accept(self, BufferView data, int64_t offset):
        """The batches to serve, having checked their CRCs and the two fields outside those."""
        cdef SegmentRef ref = self.ref
        cdef Py_ssize_t length = 0
        cdef int64_t epoch_end = offset
        cdef BatchHeader header
        gaps = ref.index.gaps if ref.index.gaps.entries else None
        epoch = None
        while length < data.size:
            try:
                header = verified_header_at(data.start + length, data.size - length)
            except CorruptRecord:
                break
            if header.base_offset >= epoch_end:
                epoch, epoch_end = epoch_at(ref.epochs, header.base_offset, ref.next_offset)
            if (
                header.base_offset != (offset if gaps is None else gaps.after(offset))
                or header.leader_epoch != epoch
                or header.next_offset > ref.next_offset
            ):
                break
            if header.next_offset > self.below:
                return ReadResult(length, max(self.offset, min(header.base_offset, self.below)))
            if length and length + header.size > self.max_bytes:
                break
            self.has_empty_batch |= not header.count
            length += header.size
            offset = header.next_offset
        return ReadResult(length, offset) if length else None


cdef _drop_empty(buffer, list found):
    """Take out the batches without records, in place. Return the length that is left.

    aiokafka and kafka-python fail on an emptied marker, and librdkafka on its tenth response that
    has only empty batches. So a marker stands for one at the end, to move the reader past it.
    """
    read = written = 0
    for header in found:
        if header.count:
            buffer[written : written + header.size] = buffer[read : read + header.size]
            written += header.size
        read += header.size
    last = found[-1]
    if last.count:
        return written
    marker = build_marker(
        last.producer_id, last.producer_epoch, commit=False, coordinator_epoch=0, timestamp=0
    )
    stamp(marker, last.next_offset - 1, last.leader_epoch)
    buffer[written : written + len(marker)] = marker
    return written + len(marker)


cdef _hide_aborted(batches, aborted):
    """Cut aborted batches down to their headers, in place. Return the length that is left."""
    read = written = 0
    for header in headers(batches):
        batch = batches[read : read + header.size]
        kept = drop_all_records(batch) if header in aborted else batch
        if written < read or kept is not batch:
            batches[written : written + len(kept)] = kept
        read += header.size
        written += len(kept)
    return written
