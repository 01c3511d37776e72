"""Allocates the memory that requests are read into, within one limit for all connections.

While half of it is free, a request gets room for the whole length that it announces. After that it
gets only twice what it has sent, so a client that announces much and sends little keeps nobody
waiting. When a request does wait, connections that have kept their room too long are closed.
"""

import mmap
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Protocol

from mq.kafka.limits import MAX_REQUEST_BYTES, Limits

SMALL_BYTES = 8 << 10
"""Every connection may have this much without asking, so small requests never wait."""

_MAX_SPARE_BYTES = 32 << 20
"""Returned buffers are kept, because fresh pages cost more than the copy into them."""


class BufferOwner(Protocol):
    def wake(self) -> None:
        """Ask for room again."""

    def evict(self) -> None:
        """Give the room back, if that can be done."""


class _Allocation(NamedTuple):
    buffer: memoryview
    since: float


class _DetachedOwner:
    """Holds a whole request, and releases it unasked as soon as a shard has replied."""

    def wake(self) -> None: ...

    def evict(self) -> None: ...


class BufferPool:
    def __init__(self, limits: Limits) -> None:
        self.allocated_bytes = 0
        self._limits = limits
        self._allocations: dict[BufferOwner, _Allocation] = {}
        self._waiting: dict[BufferOwner, None] = {}
        self._spare: dict[int, list[memoryview]] = {}
        self._spare_bytes = 0

    def grow(self, owner: BufferOwner, filled: memoryview, size: int) -> memoryview | None:
        """More room for a request of `size` bytes, with what was `filled` at its start.

        With `None` the owner keeps what it has, and is woken when its turn may have come.
        """
        limit, capacity = self._limits.request_memory_bytes, _capacity(size)
        if self._waiting or self.allocated_bytes + capacity > limit // 2:
            if not filled:
                return memoryview(bytearray(SMALL_BYTES))
            self._waiting[owner] = None
            if next(iter(self._waiting)) is not owner:
                return None
            earned = min(capacity, 2 * len(filled))
            if self.allocated_bytes + earned <= limit:
                capacity = earned
            elif not self._allocations.keys() <= self._waiting.keys():
                return None
            # Or else nobody can finish and make room, so this one may overdraw.
        buffer = self._take(capacity)
        buffer[: len(filled)] = filled
        self.release(owner)
        self._allocations[owner] = _Allocation(buffer, time.monotonic())
        self.allocated_bytes += capacity
        return buffer

    def detach(self, owner: BufferOwner) -> Callable[[], None]:
        """The owner's buffer, if it has one, stays allocated until the result is called."""
        detached = _DetachedOwner()
        if allocation := self._allocations.pop(owner, None):
            self._allocations[detached] = allocation
        return partial(self.release, detached)

    def release(self, owner: BufferOwner, *, reusable: bool = True) -> None:
        if allocation := self._allocations.pop(owner, None):
            self.allocated_bytes -= len(allocation.buffer)
            if reusable and len(allocation.buffer) <= _MAX_SPARE_BYTES:
                self._keep(allocation.buffer)
        self.stop_waiting(owner)

    def stop_waiting(self, owner: BufferOwner) -> None:
        if self._waiting:
            self._waiting.pop(owner, None)
            self._wake_first()

    def reclaim(self, now: float) -> None:
        """Call a few times a second."""
        if self._waiting:
            overdue = now - self._limits.contended_seconds
            for owner, allocation in list(self._allocations.items()):
                if allocation.since < overdue and owner not in self._waiting:
                    owner.evict()
            self._wake_first()

    def _wake_first(self) -> None:
        if first := next(iter(self._waiting), None):
            first.wake()

    def _keep(self, buffer: memoryview) -> None:
        if self._spare_bytes + len(buffer) > _MAX_SPARE_BYTES:
            self._spare.clear()  # The sizes in demand will come back.
            self._spare_bytes = 0
        self._spare.setdefault(len(buffer), []).append(buffer)
        self._spare_bytes += len(buffer)

    def _take(self, capacity: int) -> memoryview:
        if spare := self._spare.get(capacity):
            self._spare_bytes -= capacity
            return spare.pop()
        return memoryview(mmap.mmap(-1, capacity, mmap.MAP_PRIVATE))


def _capacity(size: int) -> int:
    return max(size, min(1 << (size - 1).bit_length(), MAX_REQUEST_BYTES + SMALL_BYTES))
