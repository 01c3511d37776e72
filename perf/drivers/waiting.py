"""Many mq producers in one process, each with its own connection and one message in flight."""

import asyncio
import resource
import time
from itertools import cycle

import mq.aio
from perf.drivers.protocol import carry_out, read_order


def main() -> None:
    order = read_order()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    values = cycle(order.values())
    producers = [
        mq.aio.Producer(order.servers, transport=order.load.transport) for _ in range(order.waiting)
    ]

    async def send_until(producer: mq.aio.Producer, end: float) -> int:
        sent = 0
        while not sent or time.monotonic() < end:
            await (await producer.send(order.topic, next(values)))
            sent += 1
        return sent

    async def load(seconds: float) -> tuple[int, float]:
        began = time.monotonic()
        counts = await asyncio.gather(*(send_until(each, began + seconds) for each in producers))
        return sum(counts), time.monotonic() - began

    def path() -> str:
        return "+".join(sorted({name for each in producers for name in each.transports()}))

    with asyncio.Runner() as runner:
        carry_out(lambda seconds: runner.run(load(seconds)), path)


if __name__ == "__main__":
    main()
