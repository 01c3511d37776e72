"""Sends flat out through confluent-kafka, with one `produce()` call for each message."""

import time
from itertools import cycle

from confluent_kafka import Producer

from mq.bench.messages import keys_of
from perf.drivers.protocol import carry_out, read_order


def main() -> None:
    order = read_order()
    topic, values, keys = order.topic, order.values(), cycle(keys_of(order.load) or [None])

    # A delivery callback would slow it. A failed send shows in the broker's end offsets.
    producer = Producer({"bootstrap.servers": order.servers, **order.tuning})

    def load(seconds: float) -> tuple[int, float]:
        produce, sent, began = producer.produce, 0, time.monotonic()
        while time.monotonic() < began + seconds:
            for value, key in zip(values, keys, strict=False):
                while True:
                    try:
                        produce(topic, value, key)
                        break
                    except BufferError:
                        producer.poll(0.001)
            sent += len(values)
            producer.poll(0)
        producer.flush()
        return sent, time.monotonic() - began

    carry_out(order, load)


if __name__ == "__main__":
    main()
