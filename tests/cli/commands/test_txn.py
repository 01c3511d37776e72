"""`mq txn` and `mq dlq replay`."""

import signal
from contextlib import ExitStack

import pytest

from mq import Consumer, DeadLetter, Producer, Record, TransactionAborted
from mq.records import partition_for
from tests.waiting import eventually


def test_an_operator_sees_what_holds_readers_back_and_ends_it(mq, cluster, new_topic, records_of):
    name = new_topic(2)
    with Producer(cluster.servers, transactional_id=name) as producer:
        transaction = producer.transaction().__enter__()
        producer.send(name, b"stuck", partition=1).result()
        mq("produce", name, "-p", 1, stdin=b"behind\n")
        assert records_of(name) == []
        (row,) = [line.split() for line in mq("txn", "list").lines if name in line]
        assert (row[0], row[1], row[-1]) == (name, "open", f"{name}/1")
        assert "--yes" in mq("txn", "abort", name).refusal(2)
        assert mq("txn", "abort", name, "--yes", "--json").json() == {"aborted": name}
        assert [record.value for record in records_of(name)] == [b"behind"]
        assert "no open transaction" in mq("txn", "abort", name, "--yes").refusal(1)
        with pytest.raises(TransactionAborted, match="operator"):
            transaction.__exit__(None, None, None)


@pytest.fixture
def bury(cluster):
    def send(dead, origin, group, values):
        with Producer(cluster.servers) as producer:
            for value in values:
                record = Record(origin, 1, 0, 0, value, value, [("trace", b"1")])
                headers = DeadLetter(record, group, 1, "boom").headers(100)
                producer.send(dead, value, value, headers=headers)

    return send


def test_each_letter_goes_back_once_whichever_groups_are_chosen(
    mq, cluster, new_topic, records_of, bury
):
    origin, dead, elsewhere = new_topic(2), new_topic(2), new_topic()
    with Consumer(cluster.servers, origin, group=f"{origin}-audit") as bystander:
        bystander.assignment()
    bury(dead, origin, "billing", [b"a", b"b"])
    bury(dead, origin, None, [b"c"])
    preview = mq("dlq", "replay", dead, "--dry-run")
    assert f"{origin}-audit" in preview.err
    assert "Would replay 3 dead letters" in preview.err
    assert "another topic" in mq("dlq", "replay", dead, "--to", dead).refusal(2)
    assert mq("dlq", "replay", dead, "-g", "billing", "--json").json()["topics"] == {origin: 2}
    assert mq("dlq", "replay", dead, "--to", elsewhere, "--json").json()["replayed"] == 1
    assert mq("dlq", "replay", dead, "--json").json()["replayed"] == 0
    found = sorted((r.partition, r.key, r.value, list(r.headers)) for r in records_of(origin))
    assert found == [(1, value, value, [("trace", b"1")]) for value in (b"a", b"b")]
    assert [record.value for record in records_of(elsewhere)] == [b"c"]


def test_after_a_growth_a_letter_follows_its_key_unless_its_partition_was_named(
    mq, admin, cluster, new_topic, records_of
):
    origin, dead, keys = new_topic(2), new_topic(), [b"%d" % n for n in range(30)]
    with Producer(cluster.servers) as producer:
        for key in keys:
            first = producer.send(origin, b"by key", key).result().partition
            producer.send(origin, b"named", key, partition=1 - first)
        producer.flush()
        admin.add_partitions(origin, 5)
        for key in keys:
            producer.send(origin, b"named later", key, partition=0)
        producer.flush()
        failed = records_of(origin)
        for record in failed:
            headers = DeadLetter(record, "billing", 1, "boom").headers(100)
            producer.send(dead, record.value, record.key, headers=headers)
        homes = {key: producer.send(origin, b"new", key).result().partition for key in keys}
    mq("dlq", "replay", dead)
    earlier = {(r.partition, r.offset) for r in failed}
    copies = [r for r in records_of(origin) if (r.partition, r.offset) not in earlier]
    assert {(r.key, r.value): r.partition for r in copies if r.value != b"new"} == {
        (r.key, r.value): homes[r.key] if r.value == b"by key" else r.partition for r in failed
    }


def test_a_replay_reads_past_other_letters_from_before_their_topic_grew(
    mq, admin, new_topic, records_of, bury
):
    origin, dead = new_topic(2), new_topic()
    bury(dead, origin, "audit", [b"other"])
    admin.add_partitions(dead, 2)
    moved = next(key for n in range(99) if partition_for(key := b"%d" % n, 2) == 1)
    bury(dead, origin, "billing", [moved])
    assert mq("dlq", "replay", dead, "-g", "billing", "--json").json()["replayed"] == 1
    assert [record.value for record in records_of(origin)] == [moved]


def test_a_replay_stops_at_the_end_it_found_and_a_killed_one_is_finished_by_the_next(
    mq, admin, new_topic, records_of, bury
):
    origin, dead = new_topic(2), new_topic(2)
    first, later = ([b"%s%d" % (tag, n) for n in range(6000)] for tag in (b"a", b"b"))
    bury(dead, origin, "billing", first)

    def end():
        return admin.describe_topic(origin).partitions[1].end_offset

    with mq.start("dlq", "replay", dead) as killed:
        eventually(end)
        killed.kill()
    bury(dead, origin, "billing", [b"last"])

    def has_joined(process):
        members = admin.describe_group(f"mq.dlq.replay:{dead}:billing").members
        return any(member.name.endswith(f":{process.pid}") for member in members)

    with mq.start("dlq", "replay", dead) as second:
        eventually(lambda: has_joined(second))
        second.send_signal(signal.SIGSTOP)
        bury(dead, origin, "billing", later)
        second.send_signal(signal.SIGCONT)
        assert second.wait() == 0
    replayed = sorted(record.value for record in records_of(origin))
    assert replayed == sorted([*first, b"last"])
    assert mq("dlq", "replay", dead, "--json").json()["replayed"] == len(later)


@pytest.fixture
def table(cluster, new_topic):
    """A compacted topic with the keys a to d, and another topic with a dead letter for each."""
    origin, dead = new_topic(config={"cleanup.policy": "compact"}), new_topic()
    with Producer(cluster.servers) as producer:
        producer.send_many(origin, ["old"] * 4, ["a", "b", "c", "d"])
    with Consumer(cluster.servers, origin, until="end") as consumer:
        consumer.run(lambda record: 1 / 0, retries=0, dead_letter=dead)
    return origin, dead


def test_a_replay_into_a_compacted_topic_leaves_newer_values_and_deletions_alone(
    mq, cluster, table, new_topic, records_of
):
    origin, dead = table
    with Producer(cluster.servers) as producer:
        producer.send_many(origin, ["new", None], ["a", "b"])
    stranger = new_topic(config={"cleanup.policy": "compact"})
    assert "is compacted" in mq("dlq", "replay", dead, "--to", stranger).refusal(2)
    assert "Would leave out 2 dead letters" in mq("dlq", "replay", dead, "--dry-run").err
    done = mq("dlq", "replay", dead, "--json").json()
    assert (done["replayed"], done["outdated"]) == (2, 2)
    since = [(record.key, record.value) for record in records_of(origin)[4:]]
    assert since == [(b"a", b"new"), (b"b", None), (b"c", b"old"), (b"d", b"old")]


def test_a_replay_does_not_overtake_a_write_that_it_could_not_see_yet(
    mq, admin, cluster, table, records_of
):
    origin, dead = table
    with Producer(cluster.servers, transactional_id=origin) as producer, ExitStack() as later:
        with producer.transaction():
            producer.send(origin, "new", "a").result()
            replay = later.enter_context(mq.start("dlq", "replay", dead))
            eventually(lambda: admin.describe_topic(origin).partitions[0].end_offset > 5)
        assert replay.wait() == 0
    since = [(record.key, record.value) for record in records_of(origin)[4:]]
    assert since == [(b"a", b"new"), (b"b", b"old"), (b"c", b"old"), (b"d", b"old")]
