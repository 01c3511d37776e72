"""Many clients of one cluster share ZeroMQ's threads."""

import asyncio
from itertools import pairwise

import psutil
import pytest

import mq.aio

pytestmark = pytest.mark.transport("tcp")


def test_fifty_producers_start_no_more_threads_than_one(cluster, new_topic):
    name = new_topic()

    async def main():
        producers = [mq.aio.Producer(cluster.servers, transport="tcp") for _ in range(50)]
        threads = []
        for producer in producers:
            await (await producer.send(name, b"hello"))
            threads.append(psutil.Process().num_threads())
        for closed, still_open in pairwise(producers):
            await closed.close()
            await (await still_open.send(name, b"again"))
        await producers[-1].close()
        assert threads[-1] <= threads[0]

    asyncio.run(main())
