"""What the coordinator may ask of any store: read, and compare-and-swap."""

from collections.abc import Mapping
from typing import Protocol

from mq.protocol.errors import Error, Unavailable

Values = Mapping[str, bytes | None]
"""By key. `None` stands for a key that is absent."""

MAX_WRITES = 120
"""The keys that one swap writes, and those that it compares. etcd takes 128 of each."""

MAX_WRITE_BYTES = 1 << 20
MAX_EXPECTED_BYTES = 256 << 10
"""Keys and values together. etcd takes 1.5 MiB in one request."""

TIMEOUT_SECONDS = 1.0

HEAD_KEY = "mq/head"
"""Every swap writes it, but for those of the pulse."""

PULSE_KEY = HEAD_KEY + "/pulse"
"""A sign of life, written several times a second, of which a store keeps no history. It is written
alone, and may be although the comparison fails. What is read tells only that it has changed."""


class StoreUnavailable(Unavailable):
    """The store gave no answer. A swap may have applied, and may still apply later."""


class StoreRefused(StoreUnavailable):
    """The store will give none until it or this node is set up as the text says."""


class StoreDamaged(Error):
    """The store's own files are corrupt, which no wait cures."""


class Store(Protocol):
    """Calls block, and may come from any thread, one at a time."""

    name: str

    def read(self, prefix: str) -> dict[str, bytes]:
        """Every key that begins with `prefix`, whole, as of one moment during the call."""

    def swap(self, expected: Values, writes: Values) -> bool:
        """If all of `expected` holds, durably make all of `writes`. False means nothing changed."""

    def close(self) -> None: ...


def check_limits(expected: Values, writes: Values) -> None:
    """Every store holds to etcd's limits, so that what works on one host works on many."""
    for values, max_bytes in ((expected, MAX_EXPECTED_BYTES), (writes, MAX_WRITE_BYTES)):
        size = sum(len(key.encode()) + len(value or b"") for key, value in values.items())
        assert len(values) <= MAX_WRITES, f"a swap of {len(values)} keys"
        assert size <= max_bytes, f"a swap of {size} bytes"


def key_range(prefix: str) -> tuple[bytes, bytes]:
    """The half-open range of the keys that begin with `prefix`. UTF-8 never holds 0xff."""
    return prefix.encode(), prefix.encode() + b"\xff"
