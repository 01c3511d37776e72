from collections.abc import Iterable, Mapping
from typing import Final, Literal, TypeAlias, final

from typing_extensions import Buffer

_Field: TypeAlias = Buffer | str | None
_Headers: TypeAlias = Mapping[str, _Field] | Iterable[tuple[str, _Field]]

RECORD_FRAMING_BYTES: Final = 32
"""The most that a record takes in a batch beyond its key, value and encoded headers."""

@final
class BatchBuilder:
    """One batch being filled. Compiled callers use `append_raw`, declared in `builder.pxd`."""

    def __init__(self, capacity: int) -> None: ...
    @property
    def size(self) -> int:
        """The bytes so far, header included, before any compression."""
    @property
    def count(self) -> int: ...
    @property
    def capacity(self) -> int:
        """The most that `size` may reach."""
    def append(
        self, value: _Field, key: _Field = None, headers: _Headers = (), timestamp: int = 0
    ) -> bool:
        """Adds a record if it fits. Nothing fits a finished batch."""
    def grow(self, capacity: int) -> None:
        """Raises the capacity to at least this, by moving the records to a larger block."""
    def finish(self, compression: Literal["lz4"] | None = None) -> memoryview:
        """Hands over the batch, compressed only if that shrinks it.

        It has no CRC until `set_producer` is called on it. Its memory returns to the pool when
        the last view of it goes.
        """

def set_producer(
    batch: Buffer, producer_id: int, epoch: int, base_sequence: int, transactional: bool = False
) -> None:
    """Numbers a batch, or renumbers it, and writes its CRC. Three times -1 means no producer."""

def build_marker(
    producer_id: int, epoch: int, *, commit: bool, coordinator_epoch: int, timestamp: int
) -> memoryview:
    """The control batch that commits or aborts a producer's transaction."""

def encode_headers(headers: _Headers) -> bytes:
    """Headers as a record holds them, or nothing if there are none.

    The result's length is what the headers count for against `max.message.bytes`.
    """
