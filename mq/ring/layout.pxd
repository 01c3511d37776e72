# The bytes of a ring, in the machine's own byte order.
#
#      0  version        0 once the ring is discarded
#    128  tail           the writer's: everything before it is committed
#    136  restart        the writer's: where it began again when it last found the ring empty
#    256  head           the reader's: everything before it is released
#    384  reader sleeps  see doorbell.pyx
#    512  writer sleeps
#   4096  data, `capacity` bytes
#
# The groups are 128 bytes apart because processors fetch cache lines in pairs. Counters only
# grow; counter c stands for byte c % capacity of the data. Records lie from max(head, restart)
# up to tail, on 8-byte boundaries, and none wraps:
#
#   | size, following | payload |  free  | size, following | payload | PADDING, unused ... |
#                               ^ tail   ^ head
#
# A message too large for one record spans several, and `following` counts its bytes in later ones.
# All but the last hold `piece_bytes`.

from libc.stdint cimport uint32_t, uint64_t

cdef enum:
    VERSION = 1

    AT_VERSION = 0
    AT_TAIL = 128
    AT_RESTART = 136
    AT_HEAD = 256
    AT_READER_SLEEPS = 384
    AT_WRITER_SLEEPS = 512
    AT_DATA = 4096

    PREFIX_BYTES = 8
    PADDING = 0x7FFFFFFF  # as a size: the next record is at the front

cdef struct Prefix:
    uint32_t size
    uint32_t following

# Sequentially consistent, because a doorbell needs each side's store ordered before its load.
cdef extern from * nogil:
    """
    #define mq_load(at) __atomic_load_n(at, __ATOMIC_SEQ_CST)
    #define mq_store(at, value) __atomic_store_n(at, value, __ATOMIC_SEQ_CST)
    #define mq_exchange(at, value) __atomic_exchange_n(at, value, __ATOMIC_SEQ_CST)
    #define mq_finish_loads() __atomic_thread_fence(__ATOMIC_ACQUIRE)
    """
    void finish_loads "mq_finish_loads"()
    uint64_t load "mq_load"(uint64_t* at)
    void store "mq_store"(uint64_t* at, uint64_t value)
    uint64_t exchange "mq_exchange"(uint64_t* at, uint64_t value)


cdef inline uint64_t footprint(uint64_t size) noexcept nogil:
    """The bytes of the ring that a record with this payload takes."""
    return PREFIX_BYTES + (size + 7) // 8 * 8


cdef inline uint64_t largest_payload(uint64_t capacity) noexcept nogil:
    return capacity // 16 * 8 - PREFIX_BYTES


cdef inline uint64_t piece_bytes(uint64_t capacity) noexcept nogil:
    """A quarter of the ring, so that the reader can copy some pieces while others are filled."""
    return largest_payload(capacity) // 2
