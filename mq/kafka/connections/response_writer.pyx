"""What one connection has yet to send: buffers and ranges of files, in order."""

cimport cython

from mq.kafka.call cimport size_of
from mq.kafka.connections.stream cimport MAX_BUFFERS_PER_SEND

from mq.protocol.errors import StorageFailed

cdef object FileRange
from mq.kafka.call import FileRange


@cython.final
cdef class ResponseWriter:
    def __init__(self, ByteStream stream not None):
        self.parts = []
        self._stream = stream
        # A number, what to call once `sent_bytes` has reached it, and when that was added.
        self._waiting = []

    cdef bint has_files_from_before(self, double moment) except -1:
        """Whether a reply that keeps files open was added before then, and is still unsent."""
        return len(self._waiting) > 0 and self._waiting[0][2] < moment

    cdef int add(self, tuple parts, object done, double now) except -1:
        cdef Py_ssize_t size
        for part in parts:
            size = size_of(part)
            if size:
                self.parts.append(part)
                self._added_bytes += size
                if type(part) is not FileRange:
                    self.memory_bytes += size
        if done is not None:
            self._waiting.append((self._added_bytes, done, now))
        return 0

    cdef int flush(self) except -1:
        """Send what the socket takes."""
        try:
            while self.parts:
                if type(self.parts[0]) is FileRange:
                    self._send_file()
                else:
                    self._send_buffers()
        except BlockingIOError:
            pass
        while self._waiting and self._waiting[0][0] <= self.sent_bytes:
            self._waiting.pop(0)[1]()
        return 0

    cdef list abandon(self):
        """Drops everything, and returns what is still to be called."""
        waiting = [done for _, done, _ in self._waiting]
        self._waiting.clear()
        self.parts.clear()
        self.memory_bytes = 0
        return waiting

    cdef int _send_file(self) except -1:
        fd, offset, size = self.parts[0]
        sent = self._stream.send_file(fd, offset, size)
        if not sent:
            raise StorageFailed("A log was cut back while it was being sent.")
        self.sent_bytes += sent
        if sent < size:
            self.parts[0] = FileRange(fd, offset + sent, size - sent)
        else:
            del self.parts[0]
        return 0

    cdef int _send_buffers(self) except -1:
        cdef list parts = self.parts
        cdef Py_ssize_t count = 1, whole = 0
        while count < min(len(parts), MAX_BUFFERS_PER_SEND) and type(parts[count]) is not FileRange:
            count += 1
        cdef bint has_more = count < len(parts)
        cdef Py_ssize_t sent = self._stream.send(parts[:count] if has_more else parts, has_more)
        self.sent_bytes += sent
        self.memory_bytes -= sent
        while whole < count and sent >= len(parts[whole]):
            sent -= len(parts[whole])
            whole += 1
        del parts[:whole]
        if sent:
            parts[0] = memoryview(parts[0])[sent:]
        return 0
