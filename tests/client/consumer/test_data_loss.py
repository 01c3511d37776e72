"""Records that are gone before they are read."""

import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import pytest

import mq
from tests.client.consumer.members import offsets, take
from tests.expiring import expire
from tests.waiting import eventually

pytestmark = pytest.mark.transport("shm")


@pytest.mark.transport("tcp", "shm")
def test_a_group_that_retention_has_passed_stays_until_it_is_told_to_go_on(
    cluster, filled, join, admin, group, committed
):
    name = filled(10)
    with join(name) as first:
        take(first, 3)
    expire(cluster, name, 7)
    member = join(name)
    for _ in range(2):
        with pytest.raises(mq.OffsetOutOfRange, match=f"lost 4 .*seek {group} --to retained") as it:
            member.poll(30)
    assert (it.value.partition, it.value.count, committed()) == ((name, 0), 4, [3])
    assert admin.seek_group(group, "retained") == [mq.OffsetChange(name, 0, 3, 7)]
    assert offsets(eventually(member.poll, ignoring=(mq.OffsetOutOfRange,))) == [7, 8, 9]


def test_going_on_moves_no_other_partition_and_outlasts_further_retention(
    cluster, filled, join, admin, group
):
    name = filled(10, partitions=2)
    admin.seek_group(group, -8, name)
    expire(cluster, name, 5)
    assert len(admin.seek_group(group, "retained", dry_run=True)) == 1
    assert admin.seek_group(group, "retained") == [mq.OffsetChange(name, 0, 2, 5)]
    expire(cluster, name, 8)
    assert sorted(offsets(join(name, until="end"))) == sorted([8, 9, *range(2, 10)])


@pytest.mark.parametrize("pauses", [True, False])
@pytest.mark.parametrize("start", ["earliest", "latest", 0, datetime(2020, 1, 1, tzinfo=UTC)])
def test_what_arrives_and_expires_unread_is_lost(cluster, new_topic, producer, join, start, pauses):
    name = new_topic()
    readers = join(name, start=start), mq.Consumer(cluster.servers, name, start=start)
    for reader in readers:
        reader.assignment()
        if pauses:
            reader.pause()
    producer.send_many(name, [b"v"] * 100).result()
    expire(cluster, name)
    for reader in readers:
        with reader:
            reader.resume()
            with pytest.raises(mq.OffsetOutOfRange, match="lost 100 records"):
                reader.poll(30)
            reader.seek(name, 0, "earliest")
            assert reader.position(name, 0) == 100


@pytest.mark.parametrize("leaves", [True, False])
def test_a_backlog_is_lost_once_the_member_has_paused_or_left(cluster, filled, join, leaves):
    name = filled(10)
    member = join(name, commit="manual")
    member.assignment()
    member.close() if leaves else member.pause()
    expire(cluster, name, 6)
    member = join(name) if leaves else member
    member.resume()
    with pytest.raises(mq.OffsetOutOfRange, match="lost 6 records"):
        member.poll(30)


def test_a_new_group_begins_with_what_is_left_whoever_gets_there_first(cluster, filled, join):
    name = filled(10, partitions=2)
    first, second = join(name, commit="manual"), join(name, commit="manual")
    first.assignment()
    for partition in range(2):
        expire(cluster, name, 6, partition)
    eventually(lambda: len(second.assignment()) == len(first.assignment()) == 1)
    for member in first, second:
        assert offsets(take(member, 4)) == [6, 7, 8, 9]
        member.rewind()
        assert next(member).offset == 6


def test_a_partition_added_while_the_group_was_away_can_lose_records(
    cluster, new_topic, admin, producer, join
):
    name = new_topic()
    with join(name) as member:
        member.assignment()
    admin.add_partitions(name, 2)
    producer.send(name, b"v", partition=1).result()
    expire(cluster, name, partition=1)
    with pytest.raises(mq.OffsetOutOfRange, match=r"Partition 1 .* lost 1 record"):
        join(name).poll(30)


def test_new_readers_lose_nothing_while_retention_races_with_them(cluster, new_topic, producer):
    name, ended = new_topic(), threading.Event()

    def churn():
        while not ended.is_set():
            producer.send(name, b"v").result()
            expire(cluster, name)

    with ThreadPoolExecutor(1) as pool:
        churning = pool.submit(churn)
        try:
            for number in range(10):
                group = f"{name}-{number}" if number % 2 else None
                with mq.Consumer(cluster.servers, name, group=group, until="end") as reader:
                    list(reader)
        finally:
            ended.set()
        churning.result()
