"""An asyncio service: it stores each line that a client sends, while a consumer counts them.

Start a broker with scripts/run, then: .venv/bin/python examples/service.py [PORT]
Talk to it with `nc 127.0.0.1 PORT`, and stop it with Ctrl-C.
"""

import asyncio
import signal
import sys
from collections import Counter

import mq


async def main(port: int) -> None:
    async with mq.aio.Admin() as admin:
        await admin.create_topic("visits", exist_ok=True)

    visits: Counter[bytes | None] = Counter()

    async def store(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            async for line in reader:
                delivery = await producer.send("visits", line.strip())
                receipt = await delivery  # Answer only once the cluster has it.
                writer.write(f"stored at {receipt.offset}\n".encode())
                await writer.drain()
        finally:
            writer.close()

    async def count(record: mq.Record) -> None:
        visits[record.value] += 1
        print(f"visit {visits[record.value]} to {record.value!r}", flush=True)

    async with (
        mq.aio.Producer() as producer,
        mq.aio.Consumer(topics="visits", group="counting") as consumer,
        await asyncio.start_server(store, "127.0.0.1", port) as server,
    ):
        for number in signal.SIGINT, signal.SIGTERM:
            asyncio.get_running_loop().add_signal_handler(number, consumer.stop)
        print("listening on port", server.sockets[0].getsockname()[1], flush=True)
        await consumer.run(count)


asyncio.run(main(int(sys.argv[1]) if sys.argv[1:] else 8000))
