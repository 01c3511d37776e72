"""Work that a cancellation must not cut in half."""

import asyncio
import logging
from collections.abc import Awaitable
from typing import TypeVar

log = logging.getLogger("mq")

T = TypeVar("T")


async def finish_first(work: Awaitable[T]) -> T:
    """Hold a cancellation back until the work is over. A second one interrupts it."""
    task = asyncio.ensure_future(work)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        try:
            await task
        except Exception:
            log.exception("This was raised while its task was being cancelled.")
        raise
