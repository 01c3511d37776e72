# The fixed parts of a produce request and its reply, for compiled code. `produce.py` describes the
# format. Its numbers are little-endian, like those of every machine that mq runs on.

from libc.stdint cimport int64_t, uint8_t, uint16_t, uint32_t, uint64_t

cdef enum:
    # The flags.
    WAIT_FOR_ISR = 1
    RESUMES = 2
    TELL_STARTS = 4

cdef packed struct RequestOpening:
    uint8_t flags, unused
    uint16_t count

cdef packed struct TableEntry:
    uint64_t topic_id
    uint32_t number, size, placed_for

cdef packed struct ResultOpening:
    int64_t base_offset
    uint32_t failure_size  # of the JSON that follows


cdef inline const ResultOpening* take_result(const uint8_t** at, const uint8_t* end) noexcept:
    """Moves `at` past one batch's result. NULL if the reply ends inside it."""
    cdef const ResultOpening* opening = <const ResultOpening*>at[0]
    cdef size_t left = end - at[0]
    if left < sizeof(ResultOpening) or left - sizeof(ResultOpening) < opening.failure_size:
        return NULL
    at[0] += sizeof(ResultOpening) + opening.failure_size
    return opening
