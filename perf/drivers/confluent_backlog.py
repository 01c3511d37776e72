"""Reads a topic through confluent-kafka, once for each line on stdin, which holds its count.

It answers each with an `Account`. A pass is timed from when its new group has the partitions.
"""

import gc
import sys
import time
from uuid import uuid4

import msgspec
from confluent_kafka import Consumer

from perf.drivers.protocol import Account, Order, read_order

_MESSAGES_A_CALL = 1000


def read_through(order: Order, count: int) -> Account:
    settings = {"group.id": uuid4().hex, "auto.offset.reset": "earliest", **order.tuning}
    consumer = Consumer({"bootstrap.servers": order.servers, **settings})
    assigned: list[float] = []
    consumer.subscribe([order.topic], on_assign=lambda *_: assigned.append(time.monotonic()))
    read = value_bytes = 0
    while read < count:
        messages = consumer.consume(min(_MESSAGES_A_CALL, count - read), 1.0)
        read += len(messages)
        value_bytes += sum(len(message.value()) for message in messages)
    seconds = time.monotonic() - assigned[0]
    consumer.close()
    # An error comes as a message too, with its text as the value.
    if value_bytes != count * order.load.size_bytes:
        sys.exit(f"{count:,} values had {value_bytes:,} bytes")
    return Account(0, read, seconds)


def main() -> None:
    order = read_order()
    gc.freeze()
    for line in sys.stdin:
        print(msgspec.json.encode(read_through(order, int(line))).decode(), flush=True)


if __name__ == "__main__":
    main()
