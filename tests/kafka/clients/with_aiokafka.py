"""The roles of `roles.py`, played with aiokafka. Each has an event loop of its own."""

import asyncio
import traceback
from functools import partial

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, ConsumerRebalanceListener
from aiokafka.errors import KafkaError

from tests.kafka.clients.roles import POLL_SECONDS, SEND_INTERVAL_SECONDS


def _in_a_loop(play):
    return lambda role: asyncio.run(play(role))


@_in_a_loop
async def produce(role):
    def delivered(value, sent):
        if error := sent.exception():
            role.fail(error)
        else:
            role.say("acknowledged", int(value), sent.result().partition, sent.result().offset)

    async with _producer(role, **role.order.settings) as producer:
        for value in role.values():
            sent = await producer.send(role.order.topic, value, key=value)
            sent.add_done_callback(partial(delivered, value))
            await asyncio.sleep(SEND_INTERVAL_SECONDS)


@_in_a_loop
async def consume(role):
    async with _member(role, **role.order.settings) as consumer:
        while role.polls_again():
            for records in (await consumer.getmany(timeout_ms=POLL_SECONDS * 1000)).values():
                for record in records:
                    role.report("read", record.partition, record.offset, int(record.value))


@_in_a_loop
async def copy(role):
    async with (
        _member(role, enable_auto_commit=False, isolation_level="read_committed") as consumer,
        _producer(role, transactional_id=role.order.name) as producer,
    ):
        while role.polls_again():
            if not (polled := await consumer.getmany(timeout_ms=POLL_SECONDS * 1000)):
                continue
            await producer.begin_transaction()
            try:
                for records in polled.values():
                    for record in records:
                        await producer.send(role.order.output, record.value, key=record.key)
                ends = {at: records[-1].offset + 1 for at, records in polled.items()}
                await producer.send_offsets_to_transaction(ends, role.order.group)
                if not role.aborts_this_one():
                    await producer.commit_transaction()
                    role.say("committed")
                    continue
                await producer.flush()
            except KafkaError:
                # After a fatal one the abort raises too.
                traceback.print_exc()
            await producer.abort_transaction()
            role.say("aborted")
            for partition in polled.keys() & consumer.assignment():
                consumer.seek(partition, polled[partition][0].offset)


def _producer(role, **settings):
    return AIOKafkaProducer(bootstrap_servers=role.servers, **settings)


def _member(role, **settings):
    class Listener(ConsumerRebalanceListener):
        def on_partitions_assigned(self, partitions):
            role.moved("assigned", partitions)

        def on_partitions_revoked(self, partitions):
            role.moved("revoked", partitions)

    consumer = AIOKafkaConsumer(
        bootstrap_servers=role.servers, group_id=role.order.group, **settings
    )
    consumer.subscribe([role.order.topic], listener=Listener())
    return consumer
