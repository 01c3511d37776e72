import asyncio

import pytest

import mq
from tests.aio.tasks import cancel_after, numbers

pytestmark = pytest.mark.transport("shm")


@pytest.fixture
def pipeline(cluster, new_topic, producer):
    """A producer, a consumer of the values 0 to 29, and a topic for the results."""
    source, sink = new_topic(), new_topic()
    producer.send_many(source, map(str, range(30))).result()
    options = {"group": source, "commit": "manual", "until": "end"}
    return (
        mq.aio.Producer(cluster.servers, transactional_id=source),
        mq.aio.Consumer(cluster.servers, source, **options),
        sink,
    )


async def test_a_cancelled_block_aborts_and_rewinds(pipeline, read):
    producer, consumer, sink = pipeline
    written = asyncio.Event()

    async def hang():
        async with producer.transaction(consumer):
            await (await producer.send(sink, (await anext(consumer)).value))
            written.set()
            await asyncio.Event().wait()

    async with producer, consumer:
        hanging = asyncio.create_task(hang())
        await written.wait()
        await cancel_after(0, hanging)
        async with producer.transaction(consumer) as transaction:
            await producer.send_many(sink, [record.value async for record in consumer])
        assert await transaction.committed()
    assert numbers(read(sink)) == list(range(30))
    assert numbers(read(sink, isolation="read_uncommitted")) == [0, *range(30)]


async def test_a_cancelled_commit_tells_its_outcome_and_repeats_nothing(pipeline, read, frozen):
    producer, consumer, sink = pipeline

    async def copy_and_cancel(flush):
        records, transaction = await consumer.poll(None, 10), producer.transaction(consumer)
        await transaction.__aenter__()
        await (await producer.send(sink, records[0].value))
        if flush:
            await producer.send_many(sink, [record.value for record in records[1:]])
            await producer.flush()
        with frozen():
            if not flush:
                await producer.send_many(sink, [record.value for record in records[1:]])
            committing = asyncio.create_task(transaction.__aexit__(None, None, None))
            await asyncio.sleep(0)
            committing.cancel()
            await asyncio.sleep(0)
        with pytest.raises(asyncio.CancelledError):
            await committing
        return numbers(records)[0], await transaction.committed()

    async with producer, consumer:
        assert await copy_and_cancel(flush=False) == (0, False)
        # The commit is on its way, and races with its consumer's leaving the group.
        first, is_committed = await copy_and_cancel(flush=True)
        assert (first, numbers(read(sink))) == (0, list(range(10 * is_committed)))
        async with producer.transaction(consumer):
            await producer.send_many(sink, [record.value async for record in consumer])
    assert numbers(read(sink)) == list(range(30))


async def test_a_cancelled_send_shares_the_fate_of_its_transaction(
    pipeline, new_topic, topic, read, frozen
):
    producer, _, sink = pipeline
    other = new_topic()

    async def send_and_cancel(name, value, then_raise=False):
        async with producer.transaction():
            with frozen():
                assert await cancel_after(1, producer.send(name, value)) is None
            if then_raise:
                raise KeyError

    async with producer:
        await send_and_cancel(sink, "1")
        with pytest.raises(KeyError):
            await send_and_cancel(other, "2", then_raise=True)
        with pytest.raises(mq.TransactionAborted, match="topic"):
            await send_and_cancel(topic(), "3")
        await send_and_cancel(other, "4")
    assert (numbers(read(sink)), numbers(read(other))) == ([1], [4])


async def test_misuse_names_the_fix(pipeline):
    producer, _, sink = pipeline
    async with producer:
        with pytest.raises(mq.InvalidConfig, match="only inside"):
            await producer.send(sink, b"")
        with pytest.raises(mq.InvalidConfig, match=r"mq\.aio\.Consumer"):
            producer.transaction(mq.Consumer(topics=sink, group="g", commit="manual"))
        async with producer.transaction():
            with pytest.raises(mq.InvalidConfig, match="do not nest"):
                await producer.transaction().__aenter__()
