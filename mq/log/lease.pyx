"""A reader's hold on one segment: taken and closed on the loop, used on any thread."""

cimport cython

from mq.log.errors import LogDamaged, OutOfFiles, ReadStale, WouldBlock, explain


@cython.final
cdef class SegmentRef:
    def __cinit__(self, resources, contents, segment, on_rebuilt):
        self.resources = resources
        self.segment = segment
        self.size_bytes = segment.size_bytes
        self.next_offset = segment.next_offset
        self.epochs = contents.epochs
        self.on_rebuilt = on_rebuilt
        self.handle = resources.files.find(segment)
        self.file = self.handle.hold().file if self.handle else None
        self.index = segment.index
        resources.indexes.touch(segment)
        resources.files.leases += 1
        self.is_open = True

    cpdef object open(self):
        if self.file is None:
            self.file = self.segment.open(self.resources.disk)
        return self.file

    cpdef Index load_index(self, bint wait=True):
        if self.index is None:
            if not wait:
                raise WouldBlock
            self.loaded = self.segment.load_index(self.resources.disk, self.open())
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
            self.resources.files.keep(segment, self.file)
        if self.loaded and segment.index is None and not segment.stale:
            segment.index, segment.saved_entries = self.loaded
            if segment.has_unsaved_entries:
                self.on_rebuilt(segment)
            else:
                self.resources.indexes.keep(segment)
        self.resources.files.leases -= self.is_open
        if self.ran_out:
            self.resources.files.ran_out()
        self.handle = self.file = self.loaded = None
        self.is_open = self.ran_out = False
