import asyncio

import pytest

import mq.aio
from tests.client.consumer.test_key_order import KEYS, by_key, in_order

pytestmark = pytest.mark.transport("shm")


async def test_each_key_keeps_its_order_while_the_topic_grows(cluster, new_topic, topic):
    name, rounds, records, deliveries = new_topic(3), 30, [], []

    async def consume():
        async with mq.aio.Consumer(cluster.servers, name, group=topic()) as consumer:
            while len(records) < rounds * KEYS:
                records.extend(await consumer.poll(30))

    async with mq.aio.Producer(cluster.servers) as producer, mq.aio.Admin(cluster.servers) as admin:
        consuming = asyncio.create_task(consume())
        for number in range(rounds):
            if number in (10, 20):
                await admin.add_partitions(name, number // 2 - 1)
            for key in range(KEYS):
                deliveries.append(await producer.send(name, b"%d" % number, key=b"%d" % key))
        receipts = [await delivery for delivery in deliveries]
        await asyncio.wait_for(consuming, 60)
    assert by_key(records) == in_order(rounds)
    async with mq.aio.Consumer(cluster.servers, name, until="end") as late:
        assert by_key([record async for record in late]) == in_order(rounds)
    assert {(r.partition, r.offset) for r in receipts} == {(r.partition, r.offset) for r in records}
