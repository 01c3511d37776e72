"""`Consumer` without a group, on a real node."""

import threading
import time
from datetime import UTC, datetime

import pytest

import mq

pytestmark = pytest.mark.transport("tcp", "shm")


@pytest.fixture
def ten(producer, new_topic):
    """A topic with two partitions of ten records, whose timestamps are their offsets in seconds."""
    name = new_topic(2)
    for partition in 0, 1:
        for offset in range(10):
            producer.send(name, b"%d" % offset, partition=partition, timestamp=offset * 1000)
    producer.flush()
    return name


def second(number):
    return datetime.fromtimestamp(number, UTC)


@pytest.mark.parametrize(
    ("start", "until", "offsets"),
    [
        ("earliest", "end", range(10)),
        ("latest", "end", []),
        (3, 6, [3, 4, 5]),
        (50, "end", []),
        (second(2.0001), second(5), [3, 4]),
        (second(8), second(60), [8, 9]),
    ],
)
def test_reading_goes_from_start_up_to_until(ten, read, start, until, offsets):
    records = read(ten, partitions=[1], start=start, until=until)
    assert [(r.partition, r.offset) for r in records] == [(1, offset) for offset in offsets]


def test_a_time_window_passes_over_late_records_and_a_group_stops_before_them(
    cluster, producer, new_topic, read
):
    name = new_topic()
    for at in (3, 9, 1, 4):
        producer.send(name, b"", timestamp=at * 1000)
    producer.flush()
    assert [r.offset for r in read(name, start=second(2), until=second(5))] == [0, 3]
    assert [r.offset for r in read(name, until=second(5))] == [0, 2, 3]
    for until, offsets in (second(5), [0]), ("end", [1, 2, 3]):
        with mq.Consumer(cluster.servers, name, group=name, until=until) as member:
            assert [record.offset for record in member] == offsets


def test_a_time_window_can_end_with_the_partitions_before_its_time_has_come(
    cluster, producer, new_topic, read
):
    name, now = new_topic(), int(time.time())
    for at in (now - 7200, now, now + 7200, now + 1800):
        producer.send(name, b"", timestamp=at * 1000)
    producer.flush()
    until = "end", second(now + 3600)
    assert [r.offset for r in read(name, start=second(now - 3600), until=until)] == [1, 3]
    with pytest.raises(mq.InvalidConfig, match="until is"):
        mq.Consumer(cluster.servers, name, group=name, until=until)


def test_a_naive_datetime_is_refused(cluster):
    with pytest.raises(mq.InvalidConfig, match="time zone"):
        mq.Consumer(cluster.servers, "t", start=datetime(2026, 1, 1))


def test_an_unknown_topic_or_partition_is_an_error(ten, topic, read):
    with pytest.raises(mq.UnknownTopic):
        read([ten, topic()])
    with pytest.raises(mq.UnknownTopic, match="no partition 2"):
        read(ten, partitions=[2])


def test_latest_and_end_are_fixed_on_assignment(cluster, producer, ten):
    with (
        mq.Consumer(cluster.servers, ten, start="latest") as latest,
        mq.Consumer(cluster.servers, ten, until="end") as bounded,
    ):
        assert latest.assignment() == bounded.assignment() == {(ten, 0), (ten, 1)}
        producer.send(ten, b"new").result()
        assert next(latest).value == b"new"
        assert len(list(bounded)) == 20


def test_position_and_caught_up_follow_what_is_returned(cluster, ten):
    with mq.Consumer(cluster.servers, ten, partitions=[0]) as consumer:
        assert [r.offset for r in consumer.poll(30, max_records=1)] == [0]
        assert (next(consumer).offset, consumer.position(ten, 0)) == (1, 2)
        for record in consumer:
            assert consumer.position(ten, 0) == record.offset + 1
            assert consumer.caught_up() == (record.offset == 9)
            if record.offset == 9:
                break
        assert consumer.poll(0.05) == []
        with pytest.raises(mq.InvalidConfig, match="does not read"):
            consumer.position(ten, 1)


def test_a_seek_works_before_the_first_poll_and_inside_the_loop(cluster, ten):
    with mq.Consumer(cluster.servers, ten, partitions=[0], until="end") as consumer:
        consumer.seek(ten, 0, "latest")
        consumer.seek(ten, 0, consumer.position(ten, 0) - 5)
        offsets = []
        for record in consumer:
            offsets.append(record.offset)
            if offsets == [5, 6]:
                consumer.seek(ten, 0, second(1))
            if record.offset == 2:
                consumer.seek(ten, 0, 9)
    assert offsets == [5, 6, 1, 2, 9]


def test_a_pause_inside_the_loop_takes_effect_at_once(cluster, ten):
    with mq.Consumer(cluster.servers, ten, until="end") as consumer:
        seen = []
        for record in consumer:
            seen.append((record.partition, record.offset))
            if len(seen) == 1:
                consumer.pause((ten, record.partition))
            if len(seen) == 11:
                consumer.resume((ten, seen[0][0]))
    first = seen[0][0]
    assert seen[1:] == [(1 - first, n) for n in range(10)] + [(first, n) for n in range(1, 10)]


def test_batches_fill_up_and_the_last_is_short(cluster, ten):
    with mq.Consumer(cluster.servers, ten, until="end") as consumer:
        assert [len(batch) for batch in consumer.batches(size=8, wait=60)] == [8, 8, 4]


def test_a_batch_that_does_not_fill_is_yielded_after_its_wait(cluster, producer, new_topic):
    name = new_topic()
    producer.send(name, b"").result()
    with mq.Consumer(cluster.servers, name) as consumer:
        assert len(next(consumer.batches(size=8, wait=0.05))) == 1


def test_stop_ends_the_loop_after_the_current_record(cluster, ten):
    with mq.Consumer(cluster.servers, ten, partitions=[0]) as consumer:
        for record in consumer:
            if record.offset == 3:
                consumer.stop()
        assert (consumer.stopped, consumer.poll(), consumer.position(ten, 0)) == (True, [], 4)


def test_stop_from_another_thread_ends_a_wait(cluster, new_topic):
    with mq.Consumer(cluster.servers, new_topic()) as consumer:
        threading.Timer(0.05, consumer.stop).start()
        assert list(consumer) == []


def test_a_deleted_topic_is_an_error_not_an_empty_one(cluster, admin, new_topic):
    name = new_topic()
    with mq.Consumer(cluster.servers, name) as consumer:
        consumer.assignment()
        admin.delete_topic(name)
        with pytest.raises(mq.UnknownTopic):
            consumer.poll(30)
