"""Sends one message and waits for its acknowledgement, over and over, through mq's SDK."""

import time
from itertools import cycle

import mq
from perf.drivers.protocol import carry_out, read_order


def main() -> None:
    order = read_order()
    producer = mq.Producer(order.servers, transport=order.load.transport)
    topic, values = order.topic, cycle(order.values())

    def load(seconds: float) -> tuple[int, float]:
        sent, began = 0, time.monotonic()
        while time.monotonic() < began + seconds:
            producer.send(topic, next(values)).result()
            sent += 1
        return sent, time.monotonic() - began

    carry_out(load, lambda: "+".join(sorted(producer.transports())))


if __name__ == "__main__":
    main()
