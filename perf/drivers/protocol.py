"""How the harness and a driver talk: one line at a time, on the driver's stdin and stdout.

harness   an `Order`, as JSON
driver    connects, warms up, waits for its acknowledgements, and says "ready"
harness   "go"
driver    runs the load and answers with an `Account`, as JSON; it stays until it is killed
"""

import gc
import random
import sys
from collections.abc import Callable

import msgspec
from msgspec import Struct

from mq.bench import Settings
from mq.bench.messages import pool_length


class Order(Struct, frozen=True):
    servers: str
    topic: str
    load: Settings
    tuning: dict[str, str]
    waiting: int
    warm_up_seconds: float
    batch_records: int

    def values(self) -> list[bytes]:
        """A pool as large as the bench's, and as incompressible."""
        source = random.Random(0)
        return [source.randbytes(self.load.size_bytes) for _ in range(pool_length(self.load))]


class Account(Struct, frozen=True):
    warm_up_messages: int
    messages: int
    seconds: float
    """Until the last acknowledgement, or the last record received."""

    path: str = "tcp"
    ages: dict[int, int] = msgspec.field(default_factory=dict)
    """How many records were received this many whole steps of 10 µs after they were due."""


def read_order() -> Order:
    return msgspec.json.decode(sys.stdin.readline(), type=Order)


def carry_out(
    order: Order,
    load: Callable[[float], tuple[int, float]],
    path: Callable[[], str] = lambda: "tcp",
) -> None:
    """`load(seconds)` sends for that long, and returns the count acknowledged and its time."""
    warm_up_messages, _ = load(order.warm_up_seconds)
    gc.freeze()
    print("ready", flush=True)
    sys.stdin.readline()
    account = Account(warm_up_messages, *load(order.load.duration_seconds), path())
    print(msgspec.json.encode(account).decode(), flush=True)
    sys.stdin.read()
