import asyncio
import time

import pytest

import mq
from mq.client.runtime import shutdown
from mq.testing.ports import reserved_port
from tests.aio.tasks import TICK_SECONDS, bystander, cancel_after, numbers, until

pytestmark = pytest.mark.transport("tcp")


@pytest.mark.transport("tcp", "shm")
async def test_awaiting_a_delivery_confirms_its_record(cluster, new_topic, read):
    name = new_topic(2)
    async with mq.aio.Producer(cluster.servers, serializer=str) as producer:
        delivery = await producer.send(name, 7, "k", headers={"h": "v"}, partition=1, timestamp=5)
        assert await delivery == delivery.result() == mq.Receipt(name, 1, 0, 5)
        assert delivery.exception() is None
        assert read(name) == [mq.Record(name, 1, 0, 5, b"k", b"7", {"h": b"v"})]
        assert (await (await producer.send_many(name, [1, 2, 3], ["a", "a", "a"]))).offset >= 2
        assert await (await producer.send_many(name, [])) is None


@pytest.mark.transport("tcp", "shm")
async def test_concurrent_sends_keep_the_order_of_their_calls(cluster, new_topic, read):
    name = new_topic()
    async with mq.aio.Producer(cluster.servers, buffer_bytes=4096) as producer:
        deliveries = await asyncio.gather(*(producer.send(name, str(n)) for n in range(3000)))
        receipts = await asyncio.gather(*deliveries)
    assert [receipt.offset for receipt in receipts] == numbers(read(name)) == list(range(3000))


async def test_a_cancelled_send_is_not_withdrawn_and_not_overtaken(
    cluster, new_topic, read, frozen
):
    name = new_topic()
    async with mq.aio.Producer(cluster.servers, buffer_bytes=4096) as producer:
        with frozen():
            assert await cancel_after(1, producer.send(name, "0")) is None  # a new topic
            with pytest.raises(mq.TimedOut):
                await producer.flush(0)
        await producer.flush()
        with frozen():
            # Large ones find the buffer full, while small ones would still fit.
            sent = [
                await cancel_after(1, producer.send(name, str(n).zfill(1500 * (n % 2))))
                for n in range(1, 20)
            ]
            assert None in sent
            assert await cancel_after(1, producer.send_many(name, ["20", "21", "22"])) is None
    assert numbers(read(name)) == list(range(23))


async def test_the_error_of_a_cancelled_send_comes_from_flush(cluster, topic, frozen):
    async with mq.aio.Producer(cluster.servers) as producer:
        with pytest.raises(mq.UnknownTopic):
            await producer.send(topic(), b"seen")
        await producer.flush()
        with frozen():
            await cancel_after(1, producer.send(topic(), b"unseen"))
        with pytest.raises(mq.DeliveryError) as raised:
            await producer.flush()
    assert [type(failure) for failure in raised.value.failures] == [mq.UnknownTopic]


async def test_waiting_sends_each_time_out_from_their_own_call():
    with reserved_port() as port:
        async with mq.aio.Producer(f"127.0.0.1:{port}", timeout=0.2) as producer:
            async with asyncio.timeout(60):  # One after another they would take 200 s.
                sends = [producer.send("orders", b"") for _ in range(1000)]
                errors = await asyncio.gather(*sends, return_exceptions=True)
    assert all(isinstance(error, mq.Unavailable) for error in errors)


async def test_a_cancelled_wait_leaves_its_delivery_to_be_awaited_again(cluster, new_topic, frozen):
    name = new_topic()
    async with mq.aio.Producer(cluster.servers) as producer:
        await (await producer.send(name, b"first"))
        with frozen():
            delivery = await producer.send(name, b"second")
            assert await cancel_after(2, delivery) is None
            assert not delivery.done()
            with pytest.raises(mq.InvalidConfig, match="await delivery"):
                delivery.result()
        assert (await delivery).offset == 1


@pytest.mark.transport("tcp", "shm")
async def test_a_cancelled_close_goes_on_flushing(cluster, new_topic, read, frozen):
    name = new_topic()
    producer = mq.aio.Producer(cluster.servers)
    await (await producer.send(name, "0"))
    with frozen():
        deliveries = [await producer.send(name, str(n)) for n in range(1, 50)]
        await cancel_after(1, producer.close())
        with pytest.raises(mq.ClientClosed):
            await producer.send(name, "late")
    await asyncio.gather(*deliveries)
    assert numbers(read(name)) == list(range(50))
    await producer.close()


@pytest.mark.parametrize("closed_again", [False, True])
async def test_a_cancelled_close_reports_what_then_fails(
    cluster, topic, frozen, caplog, closed_again
):
    producer = mq.aio.Producer(cluster.servers)
    with frozen():
        await cancel_after(1, producer.send(topic(), b"lost"))
        await cancel_after(1, producer.close())
    if closed_again:
        with pytest.raises(mq.DeliveryError, match="1 send failed"):
            await producer.close()
    else:
        await until(lambda: "1 send failed" in caplog.text)
        with pytest.raises(mq.DeliveryError):  # Else this process would end with status 1.
            shutdown.abandoned.raise_any()


async def test_flush_waits_for_plain_and_async_callbacks(cluster, new_topic, caplog):
    name, offsets = new_topic(), []

    async def note(delivery):
        await asyncio.sleep(0.01)
        offsets.append((await delivery).offset)
        raise KeyError("from the callback")

    async with mq.aio.Producer(cluster.servers) as producer:
        delivery = await producer.send(name, b"")
        delivery.add_done_callback(note)
        delivery.add_done_callback(lambda done: offsets.append(done.result().offset))
        await producer.flush()
        assert offsets == [0, 0]
    assert "from the callback" in caplog.text


async def test_a_loop_of_sends_that_never_wait_lets_other_tasks_run(cluster, new_topic):
    def slowly(value):
        time.sleep(TICK_SECONDS)
        return value

    name = new_topic()
    async with mq.aio.Producer(cluster.servers, serializer=slowly) as producer:
        await producer.send(name, b"")
        async with bystander() as rounds:
            for _ in range(5):
                await producer.send(name, b"")
            assert len(rounds) >= 5
            await producer.send_many(name, [b""] * 5)
            assert len(rounds) >= 10


async def test_first_sends_to_many_topics_wait_their_turn(
    cluster, new_topic, topic, read, monkeypatch
):
    monkeypatch.setattr("mq.aio.waiting_sends._MAX_NEW_TOPICS", 2)
    names = [new_topic() for _ in range(5)]
    async with mq.aio.Producer(cluster.servers, key_serializer=hex) as producer:
        sends = [producer.send(name, "", key) for key in (1, 2) for name in [topic(), *names]]
        results = await asyncio.gather(*sends, return_exceptions=True)
    assert [type(each) for each in results] == [mq.UnknownTopic, *[mq.aio.Delivery] * 5] * 2
    assert [[record.key for record in read(name)] for name in names] == [[b"0x1", b"0x2"]] * 5
