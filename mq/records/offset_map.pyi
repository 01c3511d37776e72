from typing import Final, final

from typing_extensions import Buffer

BYTES_PER_KEY: Final = 32

@final
class OffsetMap:
    """The latest offset of each key from `start_offset` on, for up to `max_keys` keys.

    Keys are known by a 128-bit hash under `secret`, which is 16 random bytes. One thread at a
    time may use it; the work on records runs without the GIL.
    """

    def __new__(cls, start_offset: int, max_keys: int, secret: bytes) -> OffsetMap: ...
    def note(self, batch: Buffer) -> bool:
        """Takes in the records from `next_offset` on. False if a key found no room.

        The caller checks the CRC. A malformed record is `CorruptRecord`.
        """
    @property
    def next_offset(self) -> int:
        """Where the records taken in end. Once the table is full it may be inside a batch."""
    @property
    def first_tombstone(self) -> int | None:
        """The lowest offset of a tombstone or a marker among them."""
    def digest(self, key: Buffer) -> bytes:
        """The 16 bytes by which the table knows a key."""
