"""Sends through confluent-kafka, a `produce()` for each message: flat out, or waiting for each."""

import time
from collections.abc import Iterator
from itertools import cycle, repeat

from confluent_kafka import Producer

from mq.bench.messages import keys_of
from perf.drivers.protocol import Order, carry_out, read_order


def fill(order: Order) -> int:
    """Send about `keep_bytes`, and return the count."""
    producer, values = _connect(order), order.values()
    rounds = order.load.keep_bytes // (len(values) * order.load.size_bytes)
    for _ in range(rounds):
        _send(producer, order.topic, values, repeat(None))
    producer.flush()
    return rounds * len(values)


def main() -> None:
    order = read_order()
    producer, values, keys = _connect(order), order.values(), cycle(keys_of(order.load) or [None])

    def flat_out(seconds: float) -> tuple[int, float]:
        sent, began = 0, time.monotonic()
        while time.monotonic() < began + seconds:
            _send(producer, order.topic, values, keys)
            sent += len(values)
        producer.flush()
        return sent, time.monotonic() - began

    def one_by_one(seconds: float) -> tuple[int, float]:
        sent, began = 0, time.monotonic()
        while time.monotonic() < began + seconds:
            producer.produce(order.topic, values[sent % len(values)])
            producer.flush()
            sent += 1
        return sent, time.monotonic() - began

    carry_out(one_by_one if order.waiting else flat_out)


def _connect(order: Order) -> Producer:
    # A delivery callback would slow it. A failed send shows in the broker's end offsets.
    return Producer({"bootstrap.servers": order.servers, **order.tuning})


def _send(
    producer: Producer, topic: str, values: list[bytes], keys: Iterator[bytes | None]
) -> None:
    produce = producer.produce
    for value, key in zip(values, keys, strict=False):
        while True:
            try:
                produce(topic, value, key)
                break
            except BufferError:
                producer.poll(0.001)
    producer.poll(0)


if __name__ == "__main__":
    main()
