"""A list whose members carry its links, so that joining and leaving allocate and hash nothing."""

cimport cython


cdef class Link:
    """It is in one list at most: its `owner`."""

    cdef void unlink(self) noexcept:
        """The caller holds a reference, which may be the last."""
        if self.owner is None:
            return
        if self.before is None:
            self.owner.first = self.after
        else:
            self.before.after = self.after
        if self.after is None:
            self.owner.last = self.before
        else:
            self.after.before = self.before
        self.owner = self.before = self.after = None


@cython.final
cdef class LinkedList:
    cdef void append(self, Link link) noexcept:
        """It leaves the place that it had, in this list or another."""
        link.unlink()
        link.owner, link.before = self, self.last
        if self.last is None:
            self.first = link
        else:
            self.last.after = link
        self.last = link

    cdef void clear(self) noexcept:
        cdef Link link
        while self.first is not None:
            link = self.first
            link.unlink()
