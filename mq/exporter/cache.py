"""A result that callers share for a short time, so that more scrapes cost the node no more."""

import asyncio
import math
import time
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")

FRESH_SECONDS = 0.5


class CachedResult(Generic[T]):
    def __init__(self, work: Callable[[], T]) -> None:
        """`work` runs on another thread, and never twice at once."""
        self._work = work
        self._latest: asyncio.Task[T] | None = None
        self._fresh_until = math.inf

    async def get(self) -> T:
        if self._latest is None or time.monotonic() >= self._fresh_until:
            self._fresh_until = math.inf
            self._latest = asyncio.create_task(self._renew())
        return await asyncio.shield(self._latest)

    async def _renew(self) -> T:
        try:
            return await asyncio.to_thread(self._work)
        finally:
            self._fresh_until = time.monotonic() + FRESH_SECONDS
