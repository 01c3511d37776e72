"""The response to a consumer's fetch, a replica fetch or a patch request."""

cimport cython
from libc.string cimport memcpy, memset

from mq.log.tail cimport TailRead
from mq.protocol.sections cimport NO_EPOCH, RECORDS
from mq.records.memory cimport BufferView, view_writable

from mq.log import LogDamaged, OutOfFiles, ReadStale
from mq.protocol import fetch
from mq.protocol.errors import Failure, NotLeader, StorageFailed
from mq.protocol.fetch import AGE_BYTES, Position, Refused
from mq.records import HEADER_BYTES, headers

cdef enum:
    # Batches are whole, so a reply may pass its budget by this much, or by its first batch.
    OVERSHOOT_BYTES = 1 << 20
    FAILURE_CHARACTERS = 400
    FAILURE_BYTES = 6 * FAILURE_CHARACTERS + 100

READ_ERRORS = (ReadStale, OutOfFiles, LogDamaged, StorageFailed)


def error_for_reader(source, cause):
    if source.may_recover_from(cause):
        return NotLeader(f"The leader turns to another replica: {cause}")
    return cause


@cython.final
@cython.no_gc
cdef class FetchPosition:
    def __init__(self, position, int64_t max_bytes=0):
        self.partition, self.wire.leader_epoch, self.wire.offset, last_epoch = position
        self.wire.topic_id, self.wire.number = self.partition
        self.wire.last_epoch = NO_EPOCH if last_epoch is None else last_epoch
        self.max_bytes = max_bytes

    @property
    def offset(self):
        return self.wire.offset

    cdef object as_tuple(self):
        last_epoch = None if self.wire.last_epoch < 0 else self.wire.last_epoch
        return Position(self.partition, self.wire.leader_epoch, self.wire.offset, last_epoch)


@cython.final
@cython.freelist(64)
cdef class PartitionRead:
    def succeed(self, int64_t next_offset, size_bytes):
        self.opening.next_offset, self.opening.size, self.fault = next_offset, size_bytes, None

    def fail(self, cause):
        self.succeed(-1, 0)
        if isinstance(cause, ReadStale):
            error = NotLeader("The log changed during the read.")
        elif isinstance(cause, OutOfFiles):
            error = cause
        else:
            self.fault = cause
            error = error_for_reader(self.source, cause)
        return Failure(error.code, str(error)[:FAILURE_CHARACTERS])


cdef class FetchResponse:
    def __init__(self, int64_t budget_bytes, on_finish=None, bytes opening=b""):
        self._budget_bytes, self._on_finish = budget_bytes, on_finish
        self._sections, self._reads = [opening], []
        self.size = len(opening)

    cpdef bint is_empty(self) except -1:
        return len(self._sections) == 1 and not self._reads

    cpdef add_notice(self, FetchPosition position, notice):
        self._add_section(fetch.encode_notice(position.as_tuple(), notice))

    cdef int add_watermark(self, FetchPosition position, BaseLog log) except -1:
        cdef SectionOpening opening = _opening(position, log)
        opening.next_offset = position.wire.offset
        return self._add_section((<char*>&opening)[: sizeof(SectionOpening)])

    def add_batches(self, FetchPosition position not None, bytes batches):
        cdef SectionOpening opening = _opening(position, None)
        opening.next_offset, opening.size = headers(batches)[-1].next_offset, len(batches)
        self._add_section((<char*>&opening)[: sizeof(SectionOpening)] + batches)

    cpdef bint add_records(
        self, source, FetchPosition position, int64_t below, bint committed=False
    ) except -1:
        cdef BaseLog log = source.log
        cdef bint is_first = not self._reads
        if not is_first and self._budget_bytes <= 0:
            return False
        cdef int64_t size, max_bytes = self._budget_bytes
        if position.max_bytes:
            max_bytes = min(max_bytes, position.max_bytes)
        read = log.read(position.wire.offset, below, max(max_bytes, 1), committed)
        if read is None:
            return True
        cdef bint needs_file = not isinstance(read, TailRead)
        size = read.size if needs_file else (<TailRead>read).size
        if not is_first and (
            size > self._budget_bytes + OVERSHOOT_BYTES or (needs_file and log.has_too_many_reads)
        ):
            read.close()
            return False
        cdef PartitionRead planned = PartitionRead.__new__(PartitionRead)
        planned.source, planned.position, planned.read = source, position, read
        planned.opening = _opening(position, log)
        self._reads.append(planned)
        size = sizeof(SectionOpening) + (max(size, FAILURE_BYTES) if needs_file else size)
        self._budget_bytes -= size
        self.size += size
        return True

    def add_unread(self, sources):
        pass

    cdef int add_ages(self, FetchPosition position, now_ms) except -1:
        """For a follower: say how old the records are that were just added, unless they are new."""
        if not self._reads:
            return 0
        cdef PartitionRead planned = self._reads[-1]
        cdef BaseLog log = planned.source.log
        if planned.position is position and not log.is_new(position.wire.offset, now_ms):
            planned.ages = log.plan_ages(position.wire.offset, now_ms)
            count = min(planned.ages.most, planned.read.size // HEADER_BYTES)
            room = sizeof(SectionOpening) + AGE_BYTES * count + FAILURE_BYTES
            self._budget_bytes -= room
            self.size += room
        return 0

    def fill(self, buffer, *, bint wait):
        cdef BufferView target = view_writable(buffer)
        cdef Py_ssize_t length = 0
        cdef bytes section
        cdef PartitionRead planned
        cdef TailRead read
        assert target.size >= self.size
        for section in self._sections:
            memcpy(target.start + length, <const char*>section, len(section))
            length += len(section)
        for planned in self._reads:
            if isinstance(planned.read, TailRead) and planned.ages is None:
                read = <TailRead>planned.read
                planned.opening.next_offset, planned.opening.size = read.next_offset, read.size
                memcpy(target.start + length, &planned.opening, sizeof(SectionOpening))
                memcpy(target.start + length + sizeof(SectionOpening), read.start, read.size)
                length += sizeof(SectionOpening) + read.size
            else:
                length += _fill_from_files(planned, buffer[length:], target.start + length, wait)
        return length

    def finish(self):
        cdef PartitionRead planned
        self._close_reads()
        for planned in self._reads:
            if planned.fault is not None:
                planned.source.read_failed(planned.fault)
        if self._on_finish is not None:
            self._on_finish(self._reads)

    cpdef _close_reads(self):
        cdef PartitionRead planned
        for planned in self._reads:
            if not isinstance(planned.read, TailRead):
                planned.read.close()

    cdef int _add_section(self, bytes section) except -1:
        self._sections.append(section)
        self.size += len(section)
        return 0


cdef SectionOpening _opening(FetchPosition position, BaseLog log) noexcept:
    cdef SectionOpening opening
    memset(&opening, 0, sizeof(SectionOpening))
    opening.position, opening.kind, opening.next_offset = position.wire, RECORDS, -1
    if log is not None:
        opening.high_watermark, opening.cleaned_by_all = log.high_watermark, log._cleaned_by_all
        opening.deleted_below = log._state.deleted_below
    return opening


cdef Py_ssize_t _fill_from_files(
    PartitionRead planned, buffer, uint8_t* start, bint wait
) except -1:
    """Write one section, and any ages after it, at the `start` of the buffer. Return their size."""
    records = buffer[sizeof(SectionOpening) : sizeof(SectionOpening) + planned.read.size]
    if planned.ages and not wait:
        planned.ages.check_in_memory()
    try:
        length, next_offset = planned.read.into(records, wait)
        ages = planned.ages.run(records[:length]) if planned.ages else None
    except READ_ERRORS as error:
        section = fetch.encode_notice(planned.position.as_tuple(), Refused(planned.fail(error)))
        buffer[: len(section)] = section
        return len(section)
    planned.succeed(next_offset, length)
    memcpy(start, &planned.opening, sizeof(SectionOpening))
    end = sizeof(SectionOpening) + length
    if ages is None:
        return end
    section = fetch.encode_ages(planned.position.as_tuple(), ages)
    buffer[end : end + len(section)] = section
    return end + len(section)
