"""Losses, misuse, patterns and deserializers, as the asyncio consumer meets them."""

import asyncio
import json

import pytest

import mq
from tests.expiring import expire

pytestmark = pytest.mark.transport("tcp")


async def test_a_loss_is_raised_until_the_group_is_told_to_go_on(cluster, new_topic, producer):
    producer.send_many(name := new_topic(), [b"v"] * 5).result()
    async with mq.aio.Admin(cluster.servers) as admin:
        await admin.seek_group(name, 1, name)
        expire(cluster, name, 3)
        async with mq.aio.Consumer(cluster.servers, name, group=name) as consumer:
            with pytest.raises(mq.OffsetOutOfRange, match="lost 2 records"):
                await anext(consumer)
        await admin.seek_group(name, "retained")
        assert await admin.delete_group_offsets(name, name) == {0: 3}


async def test_a_misuse_in_a_task_group_is_not_dead_lettered(cluster, new_topic, producer, read):
    name, dead = new_topic(), new_topic()
    producer.send(name, b"v").result()
    async with (
        mq.aio.Producer(cluster.servers, transactional_id=name) as out,
        mq.aio.Consumer(cluster.servers, name, group=name, until="end") as consumer,
    ):

        async def forward():
            async with out.transaction(consumer):
                pass

        async def handle(record):
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(forward())

        with pytest.raises(ExceptionGroup):
            await consumer.run(handle, dead_letter=dead, retries=0)
    assert read(dead) == []


async def test_records_of_a_pattern_are_deserialized(cluster, new_topic, producer, read):
    name, dead, handled = new_topic(), new_topic(), []
    producer.send_many(name, [b"0", b"1", b"2", b"{", b"4"]).result()
    options = {"pattern": name, "group": name, "deserializer": json.loads, "until": "end"}

    async def handle(record):
        handled.append(record.value)

    async with mq.aio.Consumer(cluster.servers, **options) as consumer:
        handled += [record.value for record in await consumer.poll(30, 1)]
        with pytest.raises(mq.DeserializationError, match="offset 3"):  # noqa: PT012
            async for record in consumer:
                await handle(record)
        await consumer.run(handle, dead_letter=dead, retries=0)
    assert (handled, [record.value for record in read(dead)]) == ([0, 1, 2, 4], [b"{"])
