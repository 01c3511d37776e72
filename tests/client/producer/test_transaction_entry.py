"""A `with` block that raises as it is entered must rewind its consumer, like any that fails."""

import asyncio
import socket
import time

import pytest

import mq
from tests.aio.tasks import TICK_SECONDS

pytestmark = pytest.mark.transport("tcp")


@pytest.fixture
def source(new_topic, producer):
    name = new_topic()
    producer.send_many(name, ["first", "second"]).result()
    return name


def test_a_transaction_that_cannot_begin_takes_back_the_polled_records(cluster, source):
    with (
        socket.create_server(("127.0.0.1", 0)) as silent,
        mq.Producer(
            f"127.0.0.1:{silent.getsockname()[1]}", transactional_id=source, timeout=0.1
        ) as writer,
        mq.Consumer(cluster.servers, source, group=source, commit="manual") as consumer,
    ):
        assert next(consumer).value == b"first"
        with pytest.raises(mq.Unavailable), writer.transaction(consumer):
            pass
        assert next(consumer).value == b"first"


def test_a_refused_inner_block_leaves_the_records_to_the_outer_one(cluster, source):
    with (
        mq.Producer(cluster.servers, transactional_id=source) as writer,
        mq.Consumer(cluster.servers, source, group=source, commit="manual") as consumer,
    ):
        with writer.transaction(consumer):
            assert next(consumer).value == b"first"
            with pytest.raises(mq.InvalidConfig, match="nest"), writer.transaction(consumer):
                pass
        consumer.rewind()
        assert next(consumer).value == b"second"


@pytest.mark.parametrize("busy_seconds", [0, TICK_SECONDS], ids=["waiting", "giving way"])
def test_a_transaction_cancelled_as_it_begins_takes_them_back(cluster, source, busy_seconds):
    async def begin(writer, consumer):
        time.sleep(busy_seconds)
        asyncio.current_task().cancel()
        async with writer.transaction(consumer):
            pass

    async def main():
        async with (
            mq.aio.Producer(cluster.servers, transactional_id=source) as writer,
            mq.aio.Consumer(cluster.servers, source, group=source, commit="manual") as consumer,
        ):
            assert (await anext(consumer)).value == b"first"
            with pytest.raises(asyncio.CancelledError):
                await asyncio.create_task(begin(writer, consumer))
            assert (await anext(consumer)).value == b"first"

    asyncio.run(main())
