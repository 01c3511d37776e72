"""Reads a topic of mq from its start to its end, again and again, until it is killed."""

import mq
from perf.drivers.protocol import read_order


def main() -> None:
    order = read_order()
    while True:
        with mq.Consumer(
            order.servers, order.topic, until="end", transport=order.load.transport
        ) as consumer:
            for _ in consumer:
                pass


if __name__ == "__main__":
    main()
