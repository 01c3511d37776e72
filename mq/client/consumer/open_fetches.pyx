"""The fetches that a poll has opened for the user to read. `unfinished.py` extends this.

Nothing here runs for each record. The user's thread reads the cursors by itself, and the session
reads from them how far it has come. The session stops it by lowering a cursor's `gate`, the offset
from which the cursor returns nothing.
"""

from libc.stdint cimport INT64_MAX

from mq.records.cursor cimport is_exhausted, position_of


cdef class OpenFetches:
    def __init__(self):
        self._opened, self.following = [], []
        self._floors, self._list_floors, self._last_offsets = {}, {}, {}

    cdef list open(self, list fetches, list limits, bint singly, double deadline):
        """Lets the user read the fetches, one by one if `singly` and else as a list.

        Each may be read up to its limit, or with no `limits` to its end. The cursors stop at the
        deadline by themselves, since after a pause the user may run before `suspend` does.
        Returns the cursors.
        """
        cdef CompletedFetch fetched
        cdef list cursors = []
        cdef Py_ssize_t index
        self.polls += 1
        for index in range(len(fetches)):
            fetched = fetches[index]
            if not singly and fetched.partition not in self._floors:
                self._floors[fetched.partition] = fetched.partition.next_to_return()
            self._opened.append(fetched)
            cursors.append(fetched.cursor)
            fetched.cursor.gate = INT64_MAX if limits is None else limits[index]
            if self.has_real_clock:
                fetched.cursor.open_until = deadline
        if singly:
            self.following = self._opened[::-1]
            self.iterate_next()
        else:
            self._list_floors = self._floors.copy()
            self.sends.begin()
        return cursors

    def move_on(self):
        cdef RecordCursor last = self.iterated
        if last is None or not is_exhausted(last):  # First, since this may release the GIL.
            return None
        if not (last.gate and self.following and (<CompletedFetch>self.following[-1]).cursor.gate):
            return None
        self.polls += 1
        return self.iterate_next()

    cpdef suspend(self):
        cdef CompletedFetch fetched
        for fetched in self._opened:
            fetched.cursor.gate = 0

    cpdef finish(self):
        self.suspend()
        self.sends.end()
        self._note_last_offsets()
        self._opened, self._floors = [], {}
        del self.following[:]
        self.iterated = self._current = None

    @property
    def progress(self):
        return self.polls, self.last_iterated()

    cdef int64_t last_iterated(self) noexcept:
        return -1 if self.iterated is None else self.iterated.handed_offset

    cdef RecordCursor iterate_next(self):
        cdef CompletedFetch fetched = self.following.pop()
        self._floors = {fetched.partition: position_of(fetched.cursor)}
        self._current, self.iterated = fetched, fetched.cursor
        self.iterated_partition = fetched.partition
        self.sends.begin()
        return fetched.cursor

    cpdef _note_last_offsets(self):
        cdef CompletedFetch fetched
        for fetched in self._opened:
            if fetched.cursor.handed_offset >= 0:
                self._last_offsets[fetched.partition] = fetched.cursor.handed_offset
