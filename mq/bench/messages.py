"""The messages of one producer, which anyone can make again from the settings to check them.

    value   producer u16, index u16, lap u32, then the body that goes with that index

A producer goes round a pool of values, and message number `lap * len(pool) + index` carries that
number in its stamp. The pool is one buffer, so a new lap is stamped on it in bulk and a send costs
the benchmark nothing but the call.
"""

import random
import struct
from itertools import cycle

from mq.bench.settings import KEY_BYTES, STAMP_BYTES, Settings, Values

STAMP = struct.Struct("<HHI")
_AT_LAP = 4

_POOL_BYTES = 2_000_000
"""More than a batch holds, so that compression finds no value twice."""

_WORDS = ("created", "paid", "packed", "shipped", "delivered", "returned", "refunded", "lost")


def pool_length(settings: Settings) -> int:
    return min(max(_POOL_BYTES // settings.size_bytes, 2), 1 << 16)


def bodies_of(settings: Settings, producer: int) -> list[bytes]:
    """What follows the stamp, for each index."""
    source = random.Random(producer)
    make = _json_like if settings.values is Values.JSON else random.Random.randbytes
    return [make(source, settings.size_bytes - STAMP_BYTES) for _ in range(pool_length(settings))]


def keys_of(settings: Settings) -> list[bytes]:
    """Message number `n` has the key at `n % len(keys)`."""
    source = random.Random("keys")
    return [source.randbytes(KEY_BYTES // 2).hex().encode() for _ in range(settings.keys)]


class Messages:
    """Hands out a producer's values in order. They are good until the next `take`."""

    def __init__(self, settings: Settings, producer: int) -> None:
        bodies = bodies_of(settings, producer)
        self._size = settings.size_bytes
        self._pool = bytearray().join(
            STAMP.pack(producer, index, 0) + body for index, body in enumerate(bodies)
        )
        view = memoryview(self._pool)
        self._values = [view[at : at + self._size] for at in range(0, len(view), self._size)]
        self.keys = cycle(keys_of(settings))
        self.taken = 0

    def take(self, most: int) -> list[memoryview]:
        """The next values: at least one, and fewer than `most` where a lap ends."""
        lap, index = divmod(self.taken, len(self._values))
        if index == 0:
            self._stamp(lap)
        values = self._values[index : index + most]
        self.taken += len(values)
        return values

    def _stamp(self, lap: int) -> None:
        for at, byte in enumerate(lap.to_bytes(4, "little"), _AT_LAP):
            if self._pool[at] != byte:
                self._pool[at :: self._size] = bytes([byte]) * len(self._values)


def _json_like(source: random.Random, size: int) -> bytes:
    """Events as a shop might log them, cut off at `size`."""
    text = bytearray(b"[")
    while len(text) < size:
        text += b'{"order":%d,"customer":"%08x","status":"%s","cents":%d,"currency":"EUR"},' % (
            source.randrange(10**9),
            source.getrandbits(32),
            source.choice(_WORDS).encode(),
            source.randrange(50_000),
        )
    return bytes(text[:size])
