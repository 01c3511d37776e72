"""Each key's records keep their order while a topic grows."""

import threading
from collections import defaultdict
from contextlib import ExitStack
from itertools import count

import pytest

import mq
from tests.waiting import eventually

pytestmark = pytest.mark.transport("shm")

KEYS = 40


def send_rounds(producer, name, rounds):
    for number in rounds:
        for key in range(KEYS):
            producer.send(name, b"%d" % number, key=b"%d" % key)


def by_key(records):
    rounds = defaultdict(list)
    for record in records:
        rounds[int(record.key)].append(int(record.value))
    return dict(rounds)


def in_order(rounds):
    return {key: list(range(rounds)) for key in range(KEYS)}


def drain(consumer, wanted):
    records = []
    while len(records) < wanted:
        polled = consumer.poll(30)
        assert polled, f"only {len(records)} of {wanted} records came"
        records += polled
    return records


@pytest.fixture
def grown(new_topic, producer, admin):
    """`grown(3, 6)` gives a topic with three rounds of all keys at each of its sizes."""

    def make(first, *later):
        name = new_topic(first)
        for step, total in enumerate((first, *later)):
            admin.add_partitions(name, total)
            send_rounds(producer, name, range(3 * step, 3 * step + 3))
            producer.flush()
        return name

    return make


@pytest.fixture
def join(cluster, topic):
    """`join(name, members, **options)` gives a new group's members, with the partitions dealt."""
    with ExitStack() as stack:

        def make(name, size, **options):
            group = topic()
            members = [
                stack.enter_context(mq.Consumer(cluster.servers, name, group=group, **options))
                for _ in range(size)
            ]
            eventually(lambda: all([member.assignment() for member in members]))  # noqa: C419
            return members

        yield make


@pytest.mark.parametrize("sizes", [(3, 4), (2, 3, 9, 10)], ids=str)
def test_a_reader_that_starts_later_gets_each_key_in_order(grown, read, sizes):
    records = read(grown(*sizes))
    assert by_key(records) == in_order(3 * len(sizes))
    assert {record.partition for record in records} == set(range(sizes[-1]))


def test_new_partitions_wait_for_a_backlog_that_takes_several_fetches(
    new_topic, producer, admin, read
):
    name = new_topic(3)
    for number in range(3):
        producer.send_many(name, [bytes(100_000)] * 20)
        producer.send(name, bytes(900_000), partition=number)
    send_rounds(producer, name, range(5))
    producer.flush()
    admin.add_partitions(name, 6)
    send_rounds(producer, name, range(5, 10))
    producer.flush()
    assert by_key(record for record in read(name) if record.key) == in_order(10)


def test_retention_past_a_boundary_holds_no_group_up(grown, producer, admin, cluster, topic):
    name = grown(2, 3)
    groups = {commit: topic() for commit in ("after", "before", "manual")}
    for group in groups.values():
        admin.seek_group(group, "earliest", name)
    admin.alter_topic(name, {"retention.ms": "1"})
    eventually(
        lambda: all(p.start_offset == p.end_offset for p in admin.describe_topic(name).partitions)
    )
    admin.alter_topic(name, {"retention.ms": None})
    send_rounds(producer, name, range(2))
    producer.flush()
    for commit, group in groups.items():
        options = {"group": group, "commit": commit, "on_data_loss": "log"}
        with mq.Consumer(cluster.servers, name, **options) as member:
            assert by_key(drain(member, 2 * KEYS)) == in_order(2)


def test_order_holds_through_a_size_at_which_nothing_was_sent(new_topic, producer, admin, cluster):
    name = new_topic(1)
    send_rounds(producer, name, [0])
    producer.flush()
    admin.add_partitions(name, 2)
    admin.add_partitions(name, 4)
    send_rounds(producer, name, [1])
    producer.flush()
    with mq.Consumer(cluster.servers, name) as consumer:
        consumer.pause((name, 0))
        assert consumer.poll(0.3) == []
        consumer.resume()
        assert by_key(drain(consumer, 2 * KEYS)) == in_order(2)


@pytest.mark.parametrize("commit", [None, "after", "before", "manual"])
def test_readers_keep_order_while_the_topic_grows_under_load(
    new_topic, producer, admin, cluster, join, commit
):
    name, handled, stop, rounds = new_topic(2), [], threading.Event(), count()

    def send():
        while not stop.wait(0.002):
            send_rounds(producer, name, [next(rounds)])

    def consume(consumer):
        for records in consumer.batches(wait=0):
            handled.extend(records)
            if commit == "manual":
                consumer.commit()

    with ExitStack() as stack:
        if commit:
            consumers = join(name, 2, commit=commit)
        else:
            consumers = [stack.enter_context(mq.Consumer(cluster.servers, name))]
        threads = [threading.Thread(target=consume, args=[each]) for each in consumers]
        threads.append(threading.Thread(target=send))
        for thread in threads:
            thread.start()
        try:
            for total in (3, 6, 7):
                admin.add_partitions(name, total)
                eventually(lambda n=total - 1: any(r.partition == n for r in handled[-200:]))
            stop.set()
            threads[-1].join()
            producer.flush()
            sent = next(rounds)
            eventually(lambda: len(handled) >= sent * KEYS)
        finally:
            stop.set()
            for consumer in consumers:
                consumer.stop()
            for thread in threads:
                thread.join()
    assert by_key(handled) == in_order(sent)


@pytest.mark.parametrize("commit", ["after", "before", "manual"])
def test_a_member_waits_until_another_has_finished_the_parent(grown, join, commit):
    name = grown(1, 2)
    members = join(name, 2, commit=commit)
    parent, child = sorted(members, key=lambda member: min(member.assignment()))
    records = drain(parent, 3 * KEYS)
    assert child.poll(0.4) == []
    if commit == "manual":
        parent.commit()
    records += parent.poll(0)
    records += child.poll(30)
    assert {record.partition for record in records} == {0, 1}


def test_the_others_wait_for_a_member_that_does_not_commit_and_it_is_warned(grown, join, caplog):
    name = grown(1, 2)
    members = join(name, 2, commit="manual", timeout=3)
    parent, child = sorted(members, key=lambda member: min(member.assignment()))
    drain(parent, 3 * KEYS + 1)
    parent.poll(0)
    eventually(lambda: "has had no commit" in caplog.text)
    assert child.poll(1.5) == []
    parent.commit()
    assert child.poll(30)


def test_members_that_wait_for_each_other_to_commit_are_told_so(grown, join):
    members = join(grown(2, 3), 3, commit="manual", timeout=3)
    parents = sorted(members, key=lambda member: min(member.assignment()))[:2]
    records = []
    for member in parents:
        with pytest.raises(mq.InvalidConfig, match="no commit"):
            records.extend(iter(member.__next__, None))
    assert by_key(records) == in_order(3)
    for member in parents:
        member.commit()

    def has_read_all():
        for member in members:
            records.extend(member.poll(0.05))
        return len(records) == 6 * KEYS

    eventually(has_read_all)
    assert by_key(records) == in_order(6)


def test_a_lone_member_that_never_commits_reads_everything(grown, join):
    (member,) = join(grown(2, 3), 1, commit="manual")
    assert by_key(drain(member, 6 * KEYS)) == in_order(6)


def test_a_group_that_ends_before_a_boundary_leaves_the_later_records(grown, join):
    name = grown(1, 2)
    members = join(name, 2, until=10, session_timeout=3)
    parent, child = sorted(members, key=lambda member: min(member.assignment()))
    assert [record.offset for record in drain(parent, 10)] == list(range(10))
    assert parent.poll(0) == []
    assert list(child) == []
    assert child.position(name, 1) == 0


def test_a_transaction_spans_a_growth(new_topic, producer, admin, cluster, topic, read):
    name = new_topic(2)
    with (
        mq.Producer(cluster.servers, transactional_id=topic()) as writer,
        mq.Consumer(cluster.servers, name) as consumer,
    ):
        with writer.transaction():
            send_rounds(writer, name, [0])
            writer.flush()
            admin.add_partitions(name, 5)
            send_rounds(writer, name, [1, 2])
            writer.flush()
            assert read(name) == []
        with pytest.raises(ZeroDivisionError), writer.transaction():  # noqa: PT012
            send_rounds(writer, name, [99])
            admin.add_partitions(name, 6)
            send_rounds(writer, name, [99])
            writer.flush()
            raise ZeroDivisionError
        send_rounds(producer, name, [3])
        assert by_key(drain(consumer, 4 * KEYS)) == in_order(4)


def test_partitions_that_a_reader_leaves_out_or_has_sought_past_hold_nothing_up(
    grown, read, cluster
):
    name = grown(3, 4)
    assert {record.value for record in read(name, partitions=[3])} == {b"3", b"4", b"5"}
    assert len(read(name, until=1)) == 4
    with mq.Consumer(cluster.servers, name) as consumer:
        for number in range(3):
            consumer.seek(name, number, "latest")
        assert consumer.poll(30)[0].partition == 3


def test_a_seek_back_holds_the_later_records_again(grown, cluster):
    name = grown(1, 2)
    with mq.Consumer(cluster.servers, name) as consumer:
        drain(consumer, 6 * KEYS)
        consumer.seek(name, 1, 0)
        assert consumer.poll(30, max_records=1)  # The rest of the partition came with it.
        consumer.seek(name, 0, 0)
        assert {record.partition for record in drain(consumer, 3 * KEYS)[: 3 * KEYS]} == {0}


def test_iteration_that_waits_for_a_paused_parent_is_told_so(grown, cluster):
    name = grown(1, 2)
    with mq.Consumer(cluster.servers, name, timeout=3) as consumer:
        consumer.pause((name, 0))
        with pytest.raises(mq.InvalidConfig, match=r"partitions \[0\].*paused"):
            next(consumer)
        consumer.resume()
        assert by_key(drain(consumer, 6 * KEYS)) == in_order(6)


def test_a_compacted_topic_grows_only_while_it_is_empty(new_topic, producer, admin):
    name = new_topic(1, {"cleanup.policy": "compact"})
    admin.add_partitions(name, 2)
    producer.send(name, b"value", key=b"key").result()
    with pytest.raises(mq.InvalidConfig, match="Create a topic with more partitions"):
        admin.add_partitions(name, 3)
    assert len(admin.describe_topic(name).partitions) == 2


def test_records_from_before_a_growth_keep_a_topic_from_being_compacted(grown, admin):
    with pytest.raises(mq.InvalidConfig, match="from before it grew"):
        admin.alter_topic(grown(1, 2), {"cleanup.policy": "compact"})
    admin.alter_topic(grown(1), {"cleanup.policy": "compact"})
