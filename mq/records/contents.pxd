from libc.stdint cimport uint8_t

from mq.records.batch cimport BatchHeader


cdef BatchHeader check_batch(
    uint8_t* start,
    Py_ssize_t size,
    Py_ssize_t max_record_bytes,
    bint needs_keys,
    Py_ssize_t* expanded_bytes,
)
