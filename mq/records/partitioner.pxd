from libc.stdint cimport int32_t, uint32_t


cdef uint32_t murmur2_raw(const char* key, Py_ssize_t size) noexcept nogil
# `partition_count` must be positive.
cdef int32_t partition_for_raw(
    const char* key, Py_ssize_t size, int32_t partition_count
) noexcept nogil
