"""The SDK for asyncio. Its clients run the blocking clients' state machines on the event loop.

docs/asyncio.md is their manual.
"""

from mq.aio.admin import Admin
from mq.aio.consumer import Consumer
from mq.aio.fast_path import Delivery
from mq.aio.producer import Producer

__all__ = ["Admin", "Consumer", "Delivery", "Producer"]
