"""Steering tasks in tests."""

import asyncio
from contextlib import asynccontextmanager

TICK_SECONDS = 0.02
"""Longer than any kernel's tick."""


async def cancel_after(rounds, work):
    """Cancel the work after so many rounds of the loop. Gives its result, or None if cancelled."""
    task = asyncio.ensure_future(work)
    for _ in range(rounds):
        await asyncio.sleep(0)
    task.cancel()
    await asyncio.wait([task])
    return None if task.cancelled() else task.result()


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.005)


@asynccontextmanager
async def bystander():
    """Gives a list that grows by one in each round of the loop."""
    rounds = []

    async def count():
        while True:
            rounds.append(None)
            await asyncio.sleep(0)

    task = asyncio.create_task(count())
    try:
        yield rounds
    finally:
        task.cancel()


def numbers(records):
    return [int(record.value) for record in records]
