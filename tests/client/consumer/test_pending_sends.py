"""With commit="after", commits wait for the sends made while the records were unfinished."""

import asyncio
import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

import mq
from mq.client.producer.delivery import BatchResult
from mq.testing import Cluster
from tests.client.consumer.members import offsets, take
from tests.waiting import eventually

pytestmark = pytest.mark.transport("shm")


@pytest.fixture
def out(cluster):
    """A producer whose failures the test need not read."""
    producer = mq.Producer(cluster.servers)
    yield producer
    with suppress(mq.DeliveryError):
        producer.close()


@pytest.fixture
def forward(out, new_topic, refusing):
    """Sends a record on. The first send of offset 3 fails at the broker."""
    copy, failing = new_topic(), {3}

    def send(record):
        fails = record.offset in failing
        failing.discard(record.offset)
        return out.send(refusing if fails else copy, record.value, b"k")

    return send


@pytest.fixture
def stalled(cluster, new_topic):
    """`send()` stays unacknowledged until `release()`, since its event loop stands still."""
    name, loop = new_topic(), asyncio.new_event_loop()
    producer = mq.aio.Producer(cluster.servers)

    class Stalled:
        def send(self):
            self.task = loop.create_task(producer.send(name, b""))
            loop.stop()
            loop.run_forever()

        def release(self):
            loop.run_until_complete(producer.flush())

    yield Stalled()
    loop.run_until_complete(producer.close())
    loop.close()


def iterate(consumer, handle):
    for record in consumer:
        handle(record)


def poll(consumer, handle):
    while not consumer.caught_up():
        for record in consumer.poll(0.1, 3):
            handle(record)


def run(consumer, handle):
    consumer.run(handle)


def test_commits_stop_before_a_send_until_its_broker_is_back(filled, join, committed, tmp_path):
    consumer = join(filled(10, partitions=2), commit_interval=0.01)
    with Cluster(directory=tmp_path) as other, mq.Producer(other.servers) as out:
        with mq.Admin(other.servers) as admin:
            admin.create_topic("copy")
        out.send("copy", b"").result()
        other.kill(1)
        for record in take(consumer, 4):
            first = record.partition
        out.send("copy", record.value)
        take(consumer, 16)
        eventually(lambda: committed()[1 - first] == 9)
        assert committed()[first] == 3
        other.start(1)
        eventually(lambda: committed()[first] == 10)


@pytest.mark.parametrize("read", [iterate, poll, run])
def test_no_commit_passes_a_send_that_failed(filled, join, committed, forward, read):
    with pytest.raises(mq.DeliveryError, match=r"from offset 3.*internal topic"):  # noqa: SIM117
        with join(filled(10), until="end") as consumer:
            read(consumer, forward)
    assert committed() == [3]


def test_the_next_read_raises_and_the_one_after_it_goes_back(filled, join, committed, forward):
    consumer = join(filled(10))
    with pytest.raises(mq.DeliveryError):
        iterate(consumer, forward)
    with consumer:
        assert offsets(take(consumer, 7)) == [3, 4, 5, 6, 7, 8, 9]
    assert committed() == [10]


def test_commit_raises_it_too(filled, join, committed, forward):
    with join(filled(10)) as consumer:
        forward(take(consumer, 4)[-1])
        with pytest.raises(mq.DeliveryError):
            consumer.commit()
    assert committed() == [3]


@pytest.mark.parametrize("how", ["flush", "delivery", "callback"])
def test_an_error_that_is_read_too_late_still_holds_the_commit(
    filled, join, committed, out, forward, how
):
    consumer = join(filled(10), until="end")
    with suppress(mq.DeliveryError), consumer:
        delivery = forward(take(consumer, 4)[-1])
        if how == "callback":
            delivery.add_done_callback(mq.Delivery.exception)
            out.flush()
        next(consumer)
        with suppress(mq.Error):
            out.flush() if how == "flush" else delivery.result()
    assert committed() == [3]


@pytest.mark.parametrize("how", ["flush", "delivery", "retry"])
def test_an_error_that_is_dealt_with_in_time_holds_nothing(
    filled, join, committed, out, forward, how
):
    attempts = []

    def handle(record):
        delivery = forward(record)
        attempts.append(record.offset)
        if how == "retry":
            assert attempts[-2:] != [2, 3]
            return
        with suppress(mq.Error):
            out.flush() if how == "flush" else delivery.result()

    with join(filled(10), until="end") as consumer:
        consumer.run(handle, backoff=0)
    assert committed() == [10]


def test_the_sends_of_other_threads_count_unless_they_read_their_errors(
    filled, join, committed, forward
):
    with ThreadPoolExecutor(1) as pool, join(filled(10)) as consumer:
        pool.submit(forward, take(consumer, 4)[-1]).result()
        with pytest.raises(mq.DeliveryError):
            consumer.commit()
    assert committed() == [3]


def test_another_threads_own_failure_does_not_disturb_the_consumer(
    filled, join, committed, out, refusing
):
    with ThreadPoolExecutor(1) as pool, join(filled(10)) as consumer:
        take(consumer, 4)
        delivery = pool.submit(out.send, refusing, b"", b"k").result()
        assert pool.submit(delivery.exception).result()
        take(consumer, 6)
    assert committed() == [10]


def test_a_thread_that_checks_the_readers_deliveries_lets_no_commit_pass(
    filled, join, committed, forward
):
    with ThreadPoolExecutor(1) as pool, join(filled(10)) as consumer:
        delivery = forward(take(consumer, 4)[-1])
        assert pool.submit(delivery.exception).result()
        with pytest.raises(mq.DeliveryError):
            consumer.commit()
    assert committed() == [3]


@pytest.mark.parametrize("max_poll_interval", [300, 0.1])
def test_a_consumer_that_is_left_with_unfinished_records_keeps_no_sends(
    filled, join, out, new_topic, caplog, max_poll_interval
):
    def outcomes():
        return sum(type(each) is BatchResult and each.topic == name for each in gc.get_objects())

    name = new_topic()
    take(join(filled(1), max_poll_interval=max_poll_interval), 1)
    eventually(lambda: max_poll_interval > 1 or "max_poll_interval" in caplog.text)
    for _ in range(40):
        out.send(name, b"").result()
    eventually(lambda: outcomes() < 10)


def test_close_waits_for_the_sends(filled, join, committed, stalled):
    consumer = join(filled(10))
    take(consumer, 4)
    stalled.send()
    take(consumer, 6)
    with ThreadPoolExecutor(1) as pool:
        closed = pool.submit(consumer.close)
        with pytest.raises(TimeoutError):
            closed.result(0.2)
        stalled.release()
        closed.result()
    assert committed() == [9]


def test_a_partition_moves_once_its_sends_are_acknowledged(filled, join, committed, stalled):
    name, revoked = filled(10, partitions=2), threading.Event()
    first = join(name, on_revoke=lambda _: revoked.set())
    for _ in range(20):
        next(first)
        stalled.send()
    second = join(name)
    for _ in range(10):
        assert second.poll(0.02) == first.poll(0.02) == []
    assert not revoked.is_set()
    assert committed() == [0, 0]
    stalled.release()
    eventually(lambda: first.poll(0.02) or second.assignment())
    assert revoked.is_set()
    assert second.poll(0.05) == []
    assert [second.position(*each) for each in second.assignment()] == [10]


@pytest.mark.parametrize("read", ["iterate", "batches", "run"])
def test_under_asyncio_too(cluster, filled, group, committed, new_topic, refusing, read):
    name, copy = filled(10), new_topic()

    async def main():
        out = mq.aio.Producer(cluster.servers)

        async def forward(record):
            await out.send(refusing if record.offset == 3 else copy, record.value, b"k")

        async def consume():
            async with mq.aio.Consumer(cluster.servers, name, group=group, until="end") as consumer:
                if read == "run":
                    await consumer.run(forward)
                elif read == "batches":
                    async for records in consumer.batches(3):
                        await asyncio.gather(*map(forward, records))
                else:
                    async for record in consumer:
                        await forward(record)

        with pytest.raises(mq.DeliveryError, match="from offset 3"):
            await consume()
        with pytest.raises(mq.DeliveryError):
            await out.close()

    asyncio.run(main())
    assert committed() == [3]
