import asyncio
import itertools
import threading
import time

import pytest

import mq
from tests.aio.tasks import TICK_SECONDS, bystander, cancel_after, numbers, until

pytestmark = pytest.mark.transport("shm")


@pytest.fixture
def filled(new_topic, producer):
    """`filled(count)` gives a topic with the values 0 to count - 1."""

    def fill(count):
        name = new_topic()
        producer.send_many(name, map(str, range(count))).result()
        return name

    return fill


def committed(admin, group):
    return [partition.committed for partition in admin.describe_group(group).partitions]


@pytest.mark.transport("tcp", "shm")
async def test_the_calls_of_the_blocking_consumer_work(cluster, filled, admin):
    name = filled(10)
    options = {"group": name, "commit": "manual", "until": "end"}
    async with mq.aio.Consumer(cluster.servers, name, **options) as consumer:
        assert await consumer.assignment() == {(name, 0)}
        assert numbers([await anext(consumer)]) == [0]
        assert numbers(await consumer.poll(30, max_records=2)) == [1, 2]
        await consumer.commit()
        await consumer.pause()
        assert await consumer.poll(0.01) == []
        await consumer.resume()
        await consumer.seek(name, 0, 5)
        assert [numbers(batch) async for batch in consumer.batches(3)] == [[5, 6, 7], [8, 9]]
        assert await consumer.caught_up()
        await consumer.rewind()
        assert await consumer.position(name, 0) == 3
        assert numbers([record async for record in consumer]) == list(range(3, 10))
    assert committed(admin, name) == [3]


@pytest.mark.parametrize("commit", ["after", "before"])
@pytest.mark.transport("tcp", "shm")
async def test_a_read_cancelled_at_any_point_returns_nothing_and_skips_nothing(
    cluster, new_topic, commit
):
    name, seen, cancelled = new_topic(), [], 0
    async with (
        mq.aio.Producer(cluster.servers) as producer,
        mq.aio.Consumer(cluster.servers, name, group=name, commit=commit) as consumer,
    ):
        batches = consumer.batches(2, wait=0)
        reads = [lambda: anext(consumer), lambda: consumer.poll(None, 2), lambda: anext(batches)]
        for attempt, read in enumerate(itertools.cycle(reads)):
            if attempt < 150:
                await producer.send(name, str(attempt))
            got = await cancel_after(attempt % 7, read())
            cancelled += got is None
            seen += [got] if isinstance(got, mq.Record) else got or []
            if seen and numbers(seen[-1:]) == [149]:
                break
            await asyncio.sleep(0.0005 * (attempt % 2))
    assert numbers(seen) == list(range(150))
    assert cancelled > 10


async def test_a_cancelled_handler_leaves_its_record_uncommitted(cluster, filled, admin):
    name, hanging = filled(10), asyncio.Event()

    async def handle(record):
        if record.offset == 4:
            hanging.set()
            await asyncio.Event().wait()

    async with mq.aio.Consumer(cluster.servers, name, group=name) as consumer:
        running = asyncio.create_task(consumer.run(handle))
        await hanging.wait()
        await cancel_after(0, running)
        assert await consumer.position(name, 0) == 4
    assert committed(admin, name) == [4]


async def test_closing_under_a_running_handler_does_not_commit_its_record(cluster, filled, admin):
    name, hanging, released = filled(3), asyncio.Event(), asyncio.Event()

    async def handle(record):
        hanging.set()
        await released.wait()

    async with mq.aio.Consumer(cluster.servers, name, group=name) as consumer:
        running = asyncio.create_task(consumer.run(handle))
        await hanging.wait()
    released.set()
    with pytest.raises(mq.ClientClosed):
        await running
    assert committed(admin, name) == [0]


async def test_run_retries_an_async_handler_and_then_writes_a_dead_letter(
    cluster, filled, new_topic, read
):
    name, dead, tried = filled(3), new_topic(), []

    async def handle(record):
        await asyncio.sleep(0)
        tried.append(record)
        if record.offset == 1:
            raise KeyError("poison")

    async with mq.aio.Consumer(cluster.servers, name, group=name, until="end") as consumer:
        await consumer.run(handle, retries=1, backoff=0, dead_letter=dead)
    assert numbers(tried) == [0, 1, 1, 2]
    assert [mq.DeadLetter.of(stored).record for stored in read(dead)] == [tried[1]]


async def test_a_generator_is_refused_as_a_handler(cluster):
    async def handle(record):
        yield record

    async with mq.aio.Consumer(cluster.servers, "orders") as consumer:
        with pytest.raises(mq.InvalidConfig, match="generator"):
            await consumer.run(handle)


async def test_an_async_callback_ends_before_records_flow_whoever_calls_it(cluster, filled, admin):
    name, events = filled(5), []

    async def on_assign(partitions):
        await asyncio.sleep(0.05)
        await consumer.seek(name, 0, 3)
        events.append("assigned")

    async def on_revoke(partitions):
        await asyncio.create_task(consumer.commit())
        events.append("revoked")

    options = {"group": name, "commit": "manual", "on_assign": on_assign, "on_revoke": on_revoke}
    async with mq.aio.Consumer(cluster.servers, name, **options) as consumer:
        _, record, _ = await asyncio.gather(
            consumer.assignment(), anext(consumer), consumer.caught_up()
        )
        assert (record.offset, events) == (3, ["assigned"])
    assert (committed(admin, name), events) == ([4], ["assigned", "revoked"])


async def test_polls_that_are_always_cancelled_still_run_each_callback_whole(cluster, filled):
    name, events = filled(1), []

    async def on_assign(partitions):
        events.append("begun")
        await asyncio.sleep(0.02)
        events.append("ended")

    for rounds in 1, 2, 3:
        events.clear()
        options = {"group": f"{name}-{rounds}", "on_assign": on_assign}
        async with mq.aio.Consumer(cluster.servers, name, **options) as consumer:
            while not await cancel_after(rounds, consumer.poll(None)):
                time.sleep(0.002)  # so that replies are waiting when the next poll begins
        assert events == ["begun", "ended"]


async def test_a_second_reader_is_refused(cluster, new_topic):
    async with mq.aio.Consumer(cluster.servers, new_topic()) as consumer:
        first = asyncio.create_task(consumer.poll(None))
        await consumer.assignment()
        with pytest.raises(mq.InvalidConfig, match="being read already"):
            await consumer.poll()
        threading.Thread(target=consumer.stop).start()
        assert await first == []
        assert consumer.stopped


async def test_reads_that_never_wait_let_other_tasks_run(cluster, filled):
    name = filled(11)
    async with mq.aio.Consumer(cluster.servers, name, until="end") as consumer:
        await anext(consumer)
        async with bystander() as rounds:
            async for record in consumer:
                time.sleep(TICK_SECONDS)
                if record.offset == 5:
                    break
            assert len(rounds) >= 4
            seen = []
            await consumer.run(lambda _: (time.sleep(TICK_SECONDS), seen.append(len(rounds))))
            assert len(set(seen)) == 5


async def test_a_cancelled_close_still_commits_and_leaves(cluster, filled, admin, frozen):
    name = filled(5)
    consumer = mq.aio.Consumer(cluster.servers, name, group=name, commit_interval=60)
    for _ in range(3):
        await anext(consumer)
    with frozen():
        await cancel_after(1, consumer.close())
    await until(lambda: not admin.describe_group(name).members)
    assert committed(admin, name) == [2]


async def test_partitions_lost_while_the_loop_was_blocked_return_nothing(cluster, filled, producer):
    name, events = filled(5), []
    options = {"group": name, "session_timeout": 1, "on_lost": lambda _: events.append("lost")}
    async with mq.aio.Consumer(cluster.servers, name, **options) as consumer:
        await anext(consumer)
        events.clear()
        with mq.Consumer(cluster.servers, name, group=name, until="end") as successor:
            assert list(successor)  # This blocks the loop until the first member has been removed.
        producer.send(name, "5").result()
        assert ((await anext(consumer)).offset, events[:1]) == (5, ["lost"])
