"""Durations as `timedelta`, and points in time as `datetime`, in both kinds of client."""

import asyncio
from datetime import UTC, datetime, timedelta

import pytest

import mq

pytestmark = pytest.mark.transport("tcp")

MINUTE, MOMENT = timedelta(minutes=1), timedelta(milliseconds=1)
SENDING = {"linger": MOMENT, "timeout": MINUTE, "transaction_timeout": MINUTE}
READING = {
    "commit_interval": MOMENT,
    "session_timeout": MINUTE,
    "max_poll_interval": MINUTE,
    "timeout": MINUTE,
    "until": "end",
}
PAUSES = {"backoff": MOMENT, "max_backoff": MOMENT}


def test_every_duration_may_be_a_timedelta(cluster, new_topic):
    name, servers, attempts = new_topic(), cluster.servers, []

    def fail_once(record):
        attempts.append(record.value)
        assert len(attempts) > 1

    with mq.Admin(servers, timeout=MINUTE) as admin:
        admin.wait_for_moves(MINUTE)
    with mq.Producer(servers, transactional_id=name, **SENDING) as producer:
        with producer.transaction() as transaction:
            assert producer.send(name, "a").result(MINUTE).offset == 0
            assert producer.send_many(name, ["b", "c"]).exception(MINUTE) is None
            producer.flush(MINUTE)
        assert transaction.committed(MINUTE)
    with mq.Consumer(servers, name, group=name, **READING) as consumer:
        assert [record.value for record in consumer.poll(MINUTE, 1)] == [b"a"]
        assert [record.value for record in next(consumer.batches(1, MOMENT))] == [b"b"]
        consumer.run(fail_once, **PAUSES)
    assert attempts == [b"c", b"c"]


def test_every_duration_may_be_a_timedelta_under_asyncio(cluster, new_topic):
    name, servers, handled = new_topic(), cluster.servers, []

    async def main():
        async with mq.aio.Admin(servers, timeout=MINUTE) as admin:
            await admin.wait_for_moves(MINUTE)
        async with mq.aio.Producer(servers, **SENDING) as producer:
            await producer.send_many(name, ["a", "b", "c"])
            await producer.flush(MINUTE)
        async with mq.aio.Consumer(servers, name, group=name, **READING) as consumer:
            handled.extend(await consumer.poll(MINUTE, 1))
            handled.extend(await anext(consumer.batches(1, MOMENT)))
            await consumer.run(handled.append, **PAUSES)

    asyncio.run(main())
    assert [record.value for record in handled] == [b"a", b"b", b"c"]


def test_a_setting_that_is_a_duration_may_be_a_timedelta(admin, new_topic):
    name = new_topic(config={"retention.ms": timedelta(days=2)})
    admin.alter_topic(name, {"min.compaction.lag.ms": timedelta(microseconds=1500)})
    config = admin.describe_topic(name).config
    assert (config["retention.ms"], config["min.compaction.lag.ms"]) == (172_800_000, 2)
    with pytest.raises(mq.InvalidConfig, match="no duration"):
        admin.alter_topic(name, {"retention.bytes": MINUTE})
    with pytest.raises(mq.InvalidConfig, match="0 or more"):
        admin.alter_topic(name, {"retention.ms": -MOMENT})


def test_a_timedelta_is_held_to_the_same_bounds():
    with pytest.raises(mq.InvalidConfig, match="from 1 to 1,800 seconds"):
        mq.Consumer(topics="t", group="g", session_timeout=timedelta(days=1))
    with pytest.raises(mq.InvalidConfig, match="more than 0"):
        mq.Producer(timeout=timedelta(0))


def test_a_timestamp_may_be_a_datetime(producer, new_topic, read):
    name = new_topic()
    for moment in datetime(2026, 1, 2, 3, 4, 5, 6000, UTC), datetime(1970, 1, 5, tzinfo=UTC):
        producer.send(name, b"", timestamp=moment).result()
    assert [record.timestamp for record in read(name)] == [1_767_323_045_006, 345_600_000]


@pytest.mark.parametrize(
    ("timestamp", "words"),
    [
        (1_767_323_045, "looks like seconds"),
        (1_767_323_045.5, "not a whole number"),
        (1_767_323_045_000_000, "microseconds"),
        (-1, "0 or more"),
        (datetime(2026, 1, 2), "no time zone"),
        (datetime(1969, 1, 2, tzinfo=UTC), "before 1970"),
    ],
)
def test_a_timestamp_that_cannot_be_meant_is_refused(timestamp, words):
    async def send():
        await mq.aio.Producer().send("t", b"", timestamp=timestamp)

    with pytest.raises(mq.InvalidConfig, match=words):
        mq.Producer().send("t", b"", timestamp=timestamp)
    with pytest.raises(mq.InvalidConfig, match=words):
        asyncio.run(send())
