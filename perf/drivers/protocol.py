"""How the harness and a driver talk: one line at a time, on the driver's stdin and stdout.

harness   an `Order`, as JSON
driver    connects, and says "ready"
harness   a number of seconds, as often as it likes
driver    runs the load for that long, and answers each with an `Account`, as JSON
harness   an empty line
driver    says "done". The Java driver then waits for another order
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
    batch_records: int

    def values(self) -> list[bytes]:
        """A pool as large as the bench's, and as incompressible."""
        source = random.Random(0)
        return [source.randbytes(self.load.size_bytes) for _ in range(pool_length(self.load))]


class Account(Struct, frozen=True):
    messages: int
    seconds: float
    """Until the last acknowledgement, or the last record received."""

    path: str = "tcp"


def read_order() -> Order:
    return msgspec.json.decode(sys.stdin.readline(), type=Order)


def carry_out(
    load: Callable[[float], tuple[int, float]], path: Callable[[], str] = lambda: "tcp"
) -> None:
    """`load(seconds)` sends for that long, and returns the count acknowledged and its time."""
    gc.freeze()
    print("ready", flush=True)
    while seconds := sys.stdin.readline().strip():
        account = Account(*load(float(seconds)), path())
        print(msgspec.json.encode(account).decode(), flush=True)
    print("done", flush=True)
