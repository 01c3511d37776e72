"""The SDK for asyncio. Its clients run the blocking clients' state machines on the event loop.

    Producer   fast_path (compiled `send`) -> lines, if it must wait -> the client's accumulator
    Consumer   fast_path (compiled `async for`), and the client's scripts as shared by `reading`

`driver` takes the place of the background thread. docs/guide/asyncio.md is the manual.
"""

from mq.aio.admin import Admin
from mq.aio.consumer import Consumer
from mq.aio.fast_path import Delivery
from mq.aio.producer import Producer
from mq.aio.transaction import Transaction

__all__ = ["Admin", "Consumer", "Delivery", "Producer", "Transaction"]
