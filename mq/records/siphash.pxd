# SipHash-2-4 with 128 bits of output. Without the secret, nobody can choose keys that collide.

from libc.stdint cimport uint8_t, uint64_t
from libc.string cimport memcpy

cdef extern from "<endian.h>" nogil:
    uint64_t le64toh(uint64_t)


cdef inline uint64_t _rotate(uint64_t word, int bits) noexcept nogil:
    return word << bits | word >> (64 - bits)


cdef inline void _mix(uint64_t* v, int rounds) noexcept nogil:
    cdef int i
    for i in range(rounds):
        v[0] += v[1]
        v[1] = _rotate(v[1], 13) ^ v[0]
        v[0] = _rotate(v[0], 32)
        v[2] += v[3]
        v[3] = _rotate(v[3], 16) ^ v[2]
        v[0] += v[3]
        v[3] = _rotate(v[3], 21) ^ v[0]
        v[2] += v[1]
        v[1] = _rotate(v[1], 17) ^ v[2]
        v[2] = _rotate(v[2], 32)


cdef inline void _absorb(uint64_t* v, uint64_t word) noexcept nogil:
    v[3] ^= word
    _mix(v, 2)
    v[0] ^= word


cdef inline uint64_t read_word(const uint8_t* start, size_t size) noexcept nogil:
    """Up to 8 bytes, little-endian."""
    cdef uint64_t raw = 0
    memcpy(&raw, start, size)
    return le64toh(raw)


cdef inline void siphash(
    const uint64_t* secret, const uint8_t* start, size_t size, uint64_t* digest
) noexcept nogil:
    cdef uint64_t v[4]
    cdef size_t done = 0
    v[0] = secret[0] ^ 0x736F6D6570736575ULL
    v[1] = secret[1] ^ 0x646F72616E646F6DULL ^ 0xEE
    v[2] = secret[0] ^ 0x6C7967656E657261ULL
    v[3] = secret[1] ^ 0x7465646279746573ULL
    while size - done >= 8:
        _absorb(v, read_word(start + done, 8))
        done += 8
    _absorb(v, read_word(start + done, size - done) | <uint64_t>size << 56)
    v[2] ^= 0xEE
    _mix(v, 4)
    digest[0] = v[0] ^ v[1] ^ v[2] ^ v[3]
    v[1] ^= 0xDD
    _mix(v, 4)
    digest[1] = v[0] ^ v[1] ^ v[2] ^ v[3]
