"""The leader epoch cache: where each epoch's batches begin in a log (KIP-101)."""

from bisect import bisect_left, bisect_right
from operator import attrgetter
from typing import NamedTuple


class EpochStart(NamedTuple):
    epoch: int
    offset: int


class EpochEnd(NamedTuple):
    epoch: int | None
    end_offset: int


LeaderEpochCache = tuple[EpochStart, ...]
"""Rising in both fields. A tuple, so that an I/O thread can keep one while the log grows."""

_EPOCH = attrgetter("epoch")
_OFFSET = attrgetter("offset")


def end_of_epoch(epochs: LeaderEpochCache, epoch: int, end_offset: int) -> EpochEnd:
    later = bisect_right(epochs, epoch, key=_EPOCH)
    return EpochEnd(
        epochs[later - 1].epoch if later else None,
        epochs[later].offset if later < len(epochs) else end_offset,
    )


def epoch_at(epochs: LeaderEpochCache, offset: int, end_offset: int) -> EpochEnd:
    """The epoch of the batch that begins at `offset`, and where that epoch ends."""
    later = bisect_right(epochs, offset, key=_OFFSET)
    return EpochEnd(
        epochs[later - 1].epoch if later else None,
        epochs[later].offset if later < len(epochs) else end_offset,
    )


def epochs_below(epochs: LeaderEpochCache, offset: int) -> LeaderEpochCache:
    return epochs[: bisect_left(epochs, offset, key=_OFFSET)]
