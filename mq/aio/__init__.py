"""The SDK for asyncio. Its clients run the blocking clients' state machines on the event loop.

    producer        `Producer`. A send that cannot be queued at once goes through `waiting_sends`
    consumer        `Consumer`, over the calls of the blocking one
    fast_path.pyx   the bodies of `await send()` and `async for`
    driver          takes the place of the background thread

docs/guide/asyncio.md is the manual.
"""

from mq.aio.admin import Admin
from mq.aio.consumer import Consumer
from mq.aio.fast_path import Delivery
from mq.aio.producer import Producer, Transaction

__all__ = ["Admin", "Consumer", "Delivery", "Producer", "Transaction"]
