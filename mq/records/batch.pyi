from typing import Final, final

from typing_extensions import Buffer

HEADER_BYTES: Final = 61

@final
class BatchHeader:
    """A copy of a batch's header."""

    @property
    def base_offset(self) -> int: ...
    @property
    def size(self) -> int:
        """The bytes of the whole batch, header included."""
    @property
    def leader_epoch(self) -> int: ...
    @property
    def last_offset_delta(self) -> int: ...
    @property
    def next_offset(self) -> int:
        """One past the batch's last offset."""
    @property
    def base_timestamp(self) -> int: ...
    @property
    def max_timestamp(self) -> int: ...
    @property
    def producer_id(self) -> int: ...
    @property
    def producer_epoch(self) -> int: ...
    @property
    def base_sequence(self) -> int: ...
    @property
    def count(self) -> int: ...
    @property
    def compressed(self) -> bool: ...
    @property
    def codec(self) -> int:
        """A key of `CODECS`, or 0 for none."""
    @property
    def transactional(self) -> bool: ...
    @property
    def control(self) -> bool:
        """Whether it is a marker, which ends its producer's transaction."""
    @property
    def aborts(self) -> bool:
        """Whether it is an abort marker. Known only if the buffer held the whole batch."""

@final
class Scan:
    """The sound batches at the front of a buffer."""

    @property
    def length(self) -> int:
        """Their bytes."""
    @property
    def next_offset(self) -> int | None:
        """One past their last offset, if there are any."""
    @property
    def damaged(self) -> bool:
        """Whether an implausible header, a falling offset or a bad CRC ended them."""

def read_header(buffer: Buffer, position: int = 0) -> BatchHeader:
    """Reads only the header's bytes. Raises `CorruptRecord` if they are short or implausible."""

def stamp(batch: Buffer, base_offset: int, leader_epoch: int) -> None:
    """Gives a batch its place in the log. Neither field is under the CRC."""

def scan(buffer: Buffer, below: int = ...) -> Scan:
    """The longest run of whole batches with good CRCs and rising offsets, all under `below`.

    A batch that the end of the buffer cuts off is not damage. The base offset is outside the
    CRC, so one that damage has raised looks like a gap.
    """

def headers(buffer: Buffer) -> list[BatchHeader]:
    """The headers of the whole batches, without CRCs. An implausible one is `CorruptRecord`."""

def skip_to(buffer: Buffer, offset: int) -> int:
    """The position of the first batch that ends after `offset`, reading headers only.

    When the buffer runs out first, it is the position of the first header not read, which may lie
    beyond the buffer. An implausible header is `CorruptRecord`.
    """
