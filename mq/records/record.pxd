from libc.stdint cimport int32_t, int64_t


cdef class Record:
    cdef readonly str topic
    """The topic's name."""
    cdef readonly int32_t partition
    """The partition's number."""
    cdef readonly int64_t offset
    """The record's place in its partition."""
    cdef readonly int64_t timestamp
    """Milliseconds since the epoch."""
    cdef readonly bytes key
    """Bytes, or None."""
    cdef readonly bytes value
    """Bytes, or None."""
    cdef tuple header_pairs
