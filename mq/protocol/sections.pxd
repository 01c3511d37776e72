# The fixed parts of a fetch and its reply, for compiled code. `fetch.py` describes the format.
# Its numbers are little-endian, like those of every machine that mq runs on.

from libc.stdint cimport int32_t, int64_t, uint8_t, uint32_t, uint64_t

cdef enum:
    NO_EPOCH = -1

    # The kinds of section.
    RECORDS = 0
    NOTICE = 1
    AGES = 2

cdef packed struct WirePosition:
    uint64_t topic_id
    uint32_t number
    int32_t leader_epoch
    int64_t offset
    int32_t last_epoch  # or NO_EPOCH

cdef packed struct FollowerPosition:
    # In a replica fetch, which `replication.py` describes.
    WirePosition position
    int64_t cleaned_offset  # how far the follower's log is durably compacted
    int64_t deleted_below  # how far it has durably deleted records on request

cdef packed struct SectionOpening:
    WirePosition position
    uint8_t kind
    int64_t high_watermark, cleaned_by_all, deleted_below, next_offset
    uint32_t size  # of what follows


cdef inline const SectionOpening* take_section(const uint8_t** at, const uint8_t* end) noexcept:
    """Moves `at` past one section. NULL if the reply ends inside it."""
    cdef const SectionOpening* opening = <const SectionOpening*>at[0]
    cdef size_t left = end - at[0]
    if left < sizeof(SectionOpening) or left - sizeof(SectionOpening) < opening.size:
        return NULL
    at[0] += sizeof(SectionOpening) + opening.size
    return opening


cdef inline const uint8_t* payload_of(const SectionOpening* opening) noexcept:
    return <const uint8_t*>(opening + 1)
