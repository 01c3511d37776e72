"""The format of a journal file. Numbers are little-endian.

A file is a header of one block, which names its *lap*, and then frames. A frame is one write, and
is padded to whole blocks. Each of its sectors begins with a stamp, and the rest, joined, are

    | head | an `Entry` for each log | each entry's batches, as they lie in its segment |

Files are reused, so beyond the last frame lie those of earlier laps. CRCs tell whether a frame is
sound. If it is not, the stamps tell why: a power cut leaves sectors of an earlier lap, and only in
the last frame. Anything else is damage to batches that may have been acknowledged.
"""

cimport cython
from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t
from libc.string cimport memcpy, memset

from mq.log.append cimport BaseLog, BaseSegment, end_offset
from mq.records.batch cimport checksum
from mq.records.memory cimport BufferView, view_readable, view_writable

import mmap
from collections import namedtuple

cpdef enum:
    BLOCK_BYTES = 4096
    MAX_PADDING_BYTES = 1 << 20

cdef enum:
    SECTOR_BYTES = 512
    PAYLOAD_BYTES = SECTOR_BYTES - 8
    MAX_ENTRIES = 4096
    MAX_BATCH_BYTES = 4 << 20  # of one frame, and more than a tail can hold
    MAX_FRAME_BYTES = 5 << 20

cdef packed struct Stamp:
    uint32_t lap_mark, frame

cdef packed struct Head:
    uint32_t crc  # of the other fields
    Stamp stamp
    uint32_t count, table_crc

cdef packed struct Entry:
    uint64_t topic_id
    uint32_t partition, crc
    int64_t tag  # the log's, as in its checkpoint
    int64_t segment_offset, position, next_offset
    uint32_t size

JournalEntry = namedtuple(
    "JournalEntry", "topic_id partition tag segment_offset position next_offset batches is_sound"
)


cdef inline uint32_t _mark(uint64_t lap) noexcept:
    """The marks of laps differ in many bits, so that no flipped one turns one into another."""
    return <uint32_t>(lap * 0x9E3779B1ULL)


cdef inline Py_ssize_t _sectors(Py_ssize_t payload_bytes) noexcept:
    return (payload_bytes + PAYLOAD_BYTES - 1) // PAYLOAD_BYTES


cdef inline Py_ssize_t _frame_bytes(Py_ssize_t payload_bytes) noexcept:
    return (_sectors(payload_bytes) * SECTOR_BYTES + BLOCK_BYTES - 1) // BLOCK_BYTES * BLOCK_BYTES


cdef inline uint32_t _head_crc(Head* head) except? 0:
    return checksum(<uint8_t*>&head.stamp, sizeof(Head) - sizeof(head.crc))


@cython.final
cdef class Frame:
    cdef object memory  # aligned for direct writes; its pages cost nothing until they are used
    cdef BufferView view, table
    cdef Py_ssize_t filled
    cdef Stamp stamp
    cdef list logs, states
    cdef readonly Py_ssize_t size

    def __cinit__(self):
        self.memory = mmap.mmap(-1, MAX_FRAME_BYTES + MAX_PADDING_BYTES, mmap.MAP_PRIVATE)
        self.view = view_writable(self.memory)
        self.table = view_writable(bytearray(MAX_ENTRIES * sizeof(Entry)))
        self.logs, self.states = [], []

    @property
    def is_empty(self):
        return not self.logs

    def build(self, list queue not None, uint64_t lap, uint32_t number, dict ends not None):
        cdef Entry* entries = <Entry*>self.table.start
        cdef Py_ssize_t index, count = 0, taken = 0, batch_bytes = 0
        cdef BaseLog log
        cdef BaseSegment active
        cdef int64_t start
        self.logs, self.states = [], []
        for log in queue:
            start, active = log.journal_start(), log._state.active
            if start >= 0 and (
                count == MAX_ENTRIES or batch_bytes + active.size_bytes - start > MAX_BATCH_BYTES
            ):
                break
            taken += 1
            log.is_queued = False
            if not log._is_open or start == active.size_bytes:
                continue
            if start < 0:  # Its tail has moved on while it waited.
                log.sync_segments()
                continue
            entries[count] = _entry(log, start)
            active.journalled_bytes = active.size_bytes
            ends[log._state] = end_offset(log)
            batch_bytes += entries[count].size
            count += 1
            self.logs.append(log)
            self.states.append(log._state)
        del queue[:taken]

        cdef Head head
        self.filled = 0
        self.stamp = head.stamp = Stamp(_mark(lap), number)
        head.count, head.table_crc = count, checksum(self.table.start, count * sizeof(Entry))
        head.crc = _head_crc(&head)
        self._put(<uint8_t*>&head, sizeof(Head))
        self._put(self.table.start, count * sizeof(Entry))
        for index in range(count):
            log = self.logs[index]
            self._put(log._tail.at(entries[index].position), entries[index].size)
        self.size = _frame_bytes(sizeof(Head) + count * sizeof(Entry) + batch_bytes)
        memset(self.view.start + self.filled, 0, self.size - self.filled)

    def padded(self, Py_ssize_t padding_bytes):
        assert 0 <= padding_bytes <= MAX_PADDING_BYTES
        memset(self.view.start + self.size, 0, padding_bytes)
        return memoryview(self.memory)[: self.size + padding_bytes]

    def succeed(self):
        cdef Entry* entries = <Entry*>self.table.start
        cdef Py_ssize_t index
        cdef BaseLog log
        for index, log in enumerate(self.logs):
            if log._state is self.states[index]:  # Or else it has been truncated.
                log.note_synced(entries[index].next_offset)

    def fail(self):
        cdef BaseLog log
        for log in self.logs:
            log._state.active.journalled_bytes = 0
            log.sync_segments()

    cdef void _put(self, const uint8_t* data, Py_ssize_t size) noexcept:
        cdef Py_ssize_t step
        while size:
            if self.filled % SECTOR_BYTES == 0:
                memcpy(self.view.start + self.filled, &self.stamp, sizeof(Stamp))
                self.filled += sizeof(Stamp)
            step = min(size, SECTOR_BYTES - self.filled % SECTOR_BYTES)
            memcpy(self.view.start + self.filled, data, step)
            self.filled += step
            data += step
            size -= step


cdef Entry _entry(BaseLog log, int64_t start) except *:
    cdef BaseSegment active = log._state.active
    cdef Entry entry
    entry.topic_id, entry.partition = log.id[0], log.id[1]
    entry.tag, entry.segment_offset = log._state.journal_tag, active.base_offset
    entry.position, entry.size = start, active.size_bytes - start
    entry.next_offset = active.next_offset
    entry.crc = checksum(log._tail.at(start), entry.size)
    return entry


def decline(list queue not None):
    cdef BaseLog log
    for log in queue:
        log.is_queued = False
        log.sync_segments()
    queue.clear()


@cython.final
cdef class FrameReader:
    cdef BufferView file
    cdef Py_ssize_t position
    cdef Stamp stamp
    cdef readonly bint lost_entries

    def __cinit__(self, contents, lap):
        self.file = view_readable(contents)
        self.position = BLOCK_BYTES
        self.stamp = Stamp(0, 0)
        if lap is not None:
            self.stamp.lap_mark = _mark(lap)
        elif self.file.size >= BLOCK_BYTES + SECTOR_BYTES:
            self.stamp.lap_mark = (<Stamp*>(self.file.start + BLOCK_BYTES)).lap_mark
        else:
            self.lost_entries = self.file.size != BLOCK_BYTES

    def __iter__(self):
        while (entries := self._next_frame()) is not None:
            yield from entries

    cdef list _next_frame(self):
        """`None` at the end."""
        cdef Head head
        cdef bytes stored = self._payload(0, sizeof(Head))
        memcpy(&head, <const char*>stored, sizeof(Head))
        if (
            head.crc != _head_crc(&head)
            or not self._is_ours(&head.stamp)
            or head.count > MAX_ENTRIES
        ):
            return self._give_up(sizeof(Head))
        cdef Py_ssize_t index, end = sizeof(Head) + head.count * sizeof(Entry)
        cdef bytes batches, table = self._payload(sizeof(Head), end - sizeof(Head))
        if checksum(table, len(table)) != head.table_crc:
            return self._give_up(end)
        cdef Entry* entry
        cdef list found = []
        for index in range(head.count):
            entry = <Entry*><const char*>table + index
            if end + entry.size > MAX_FRAME_BYTES or entry.position < 0:
                return self._give_up(sizeof(Head))
            batches = self._payload(end, entry.size)
            end += entry.size
            found.append(
                JournalEntry(
                    entry.topic_id,
                    entry.partition,
                    entry.tag,
                    entry.segment_offset,
                    entry.position,
                    entry.next_offset,
                    batches,
                    checksum(batches, entry.size) == entry.crc,
                )
            )
        if not all([each.is_sound for each in found]) and self._is_torn(end):
            return None
        self.position += _frame_bytes(end)
        self.stamp.frame += 1
        return found

    cdef list _give_up(self, Py_ssize_t payload_bytes):
        """Nothing tells what this frame held. Unless it is torn, go on with any later one."""
        cdef Py_ssize_t at
        cdef Stamp* stamp
        if self._is_torn(payload_bytes):
            return None
        self.lost_entries = True
        cdef Py_ssize_t last = self.file.size - SECTOR_BYTES
        for at in range(self.position + BLOCK_BYTES, last + 1, BLOCK_BYTES):
            stamp = <Stamp*>(self.file.start + at)
            if stamp.lap_mark == self.stamp.lap_mark and stamp.frame > self.stamp.frame:
                self.position, self.stamp = at, stamp[0]
                return []
        return None

    cdef bint _is_torn(self, Py_ssize_t payload_bytes) noexcept:
        """Whether a sector with some of these bytes was never written, and no frame came later."""
        cdef Py_ssize_t at, end = self.position + _sectors(payload_bytes) * SECTOR_BYTES
        cdef bint lacks_sector = end > self.file.size
        cdef Stamp* stamp
        for at in range(self.position, self.file.size - SECTOR_BYTES + 1, SECTOR_BYTES):
            stamp = <Stamp*>(self.file.start + at)
            if stamp.lap_mark == self.stamp.lap_mark and stamp.frame > self.stamp.frame:
                return False
            lacks_sector |= at < end and not self._is_ours(stamp)
        return lacks_sector

    cdef inline bint _is_ours(self, Stamp* stamp) noexcept:
        return stamp.lap_mark == self.stamp.lap_mark and stamp.frame == self.stamp.frame

    cdef bytes _payload(self, Py_ssize_t start, Py_ssize_t size):
        """Bytes of the present frame, without the stamps. Past the file's end they are zeros."""
        cdef bytearray joined = bytearray(size)
        cdef Py_ssize_t at, step, done = 0
        while done < size:
            step = min(size - done, PAYLOAD_BYTES - (start + done) % PAYLOAD_BYTES)
            at = start + done
            at += self.position + (at // PAYLOAD_BYTES + 1) * sizeof(Stamp)
            if at + step > self.file.size:
                break
            memcpy(<char*>joined + done, self.file.start + at, step)
            done += step
        return bytes(joined)
