"""A reader's hold on one segment: taken and closed on the loop, used on any thread."""

cimport cython

from mq.log.errors import LogDamaged, OutOfFiles, ReadStale, WouldBlock, explain


@cython.final
cdef class SegmentRef:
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

    cpdef object open(self):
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
