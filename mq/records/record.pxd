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
    cdef readonly object key
    """Bytes, or what the consumer's `key_deserializer` made of them, or None."""
    cdef readonly object value
    """Bytes, or what the consumer's `deserializer` made of them, or None."""
    cdef tuple header_pairs
