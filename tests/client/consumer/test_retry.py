"""`Consumer.run`: retries, dead letters, and records that kill their process."""

import threading
from collections import Counter

import pytest

import mq
from mq.testing import Cluster
from tests.client.consumer.members import Running, offsets, stored_group
from tests.waiting import eventually

pytestmark = pytest.mark.transport("tcp")


class Handler:
    """Notes each offset, and raises on those given."""

    def __init__(self, *bad, error=None):
        self.seen, self._bad, self._error = [], bad, error or ValueError("bad")

    def __call__(self, record):
        self.seen.append(record.offset)
        if record.offset in self._bad:
            raise self._error


@pytest.fixture
def letters(read):
    return lambda name: [mq.DeadLetter.of(record) for record in read(name)]


@pytest.mark.transport("shm")
def test_a_dead_letter_keeps_the_record_and_says_where_it_came_from(
    new_topic, producer, join, read, group, committed
):
    name, dead = new_topic(), new_topic()
    headers = [("trace", b"\xff"), ("trace", None)]
    producer.send(name, "good")
    producer.send(name, b"\x00bad", key="k", headers=headers, timestamp=1234)
    producer.send(name, "good").result()
    with join(name, until="end") as consumer:
        consumer.run(handler := Handler(1), retries=2, backoff=0, dead_letter=dead)
    assert handler.seen == [0, 1, 1, 1, 2]
    assert committed() == [3]
    (stored,) = read(dead)
    assert (stored.key, stored.value, stored.headers[:2]) == (b"k", b"\x00bad", headers)
    assert stored.headers[2:] == [
        ("mq.dlq.version", b"1"),
        ("mq.dlq.topic", name.encode()),
        ("mq.dlq.partition", b"0"),
        ("mq.dlq.offset", b"1"),
        ("mq.dlq.timestamp", b"1234"),
        ("mq.dlq.group", group.encode()),
        ("mq.dlq.attempts", b"3"),
        ("mq.dlq.error", b"ValueError: bad"),
    ]
    original = mq.DeadLetter.of(stored).record
    assert (original.topic, original.offset, original.headers) == (name, 1, headers)


def test_pauses_double_up_to_max_backoff(filled, join, caplog):
    with pytest.raises(ValueError, match="bad"):
        join(filled(1)).run(Handler(0), retries=4, backoff=0.001, max_backoff=0.005)
    assert [entry.args[1] for entry in caplog.records] == [0.001, 0.002, 0.004, 0.005]


def test_without_a_dead_letter_topic_the_error_is_raised_and_the_record_kept(
    filled, join, committed
):
    with join(filled(5)) as consumer, pytest.raises(ValueError, match="bad"):
        consumer.run(handler := Handler(2), retries=1, backoff=0)
    assert handler.seen == [0, 1, 2, 2]
    assert committed() == [2]


def test_run_needs_no_group(cluster, filled, new_topic, letters):
    with mq.Consumer(cluster.servers, filled(3), until="end") as consumer:
        consumer.run(handler := Handler(1), retries=0, dead_letter=(dead := new_topic()))
    assert handler.seen == [0, 1, 2]
    assert [(each.record.offset, each.group) for each in letters(dead)] == [(1, None)]


def test_transient_errors_are_retried_past_retries_and_max_poll_interval(
    filled, new_topic, join, letters
):
    seen, lost, dead = [], [], new_topic()

    def handle(record):
        seen.append(record.offset)
        if len(seen) < 3:
            raise ConnectionRefusedError

    with join(filled(2), until="end", max_poll_interval=3, on_lost=lost.append) as consumer:
        consumer.run(handle, retries=1, backoff=1.6, transient=(OSError,), dead_letter=dead)
    assert (seen, lost, letters(dead)) == ([0, 0, 0, 1], [], [])


def test_stop_ends_a_backoff_and_leaves_the_record_uncommitted(filled, join, committed):
    handler = Handler(2)
    with Running(join(filled(5)), handler, backoff=600, max_backoff=600):
        eventually(lambda: 2 in handler.seen)
    assert committed() == [2]


def test_a_partition_moves_during_a_retry_and_its_record_with_it(filled, join, committed):
    name, handler = filled(1, partitions=2), Handler(0)
    first = join(name, commit="manual", on_revoke=lambda _: first.commit())
    with Running(first, handler, backoff=0.01, transient=ValueError):
        eventually(lambda: handler.seen)
        assert next(join(name, commit="manual")).offset == 0
    assert committed() == [0, 0]


def test_a_skip_breaks_a_transient_retry(filled, join, admin, group):
    name, handler = filled(5), Handler(2)
    consumer = join(name, commit_interval=600)
    with Running(consumer, handler, backoff=600, max_backoff=600, transient=ValueError):
        eventually(lambda: 2 in handler.seen and admin.describe_group(group).partitions[0].stuck_at)
        assert admin.skip_record(group, name, 0, 2).value == b"0:2"
        eventually(lambda: 4 in handler.seen)
    assert handler.seen == [0, 1, 2, 3, 4]


def test_a_skip_passes_the_record_of_a_hung_handler(filled, join, admin, group, committed):
    name = filled(5)
    consumer = join(name, commit_interval=0.01)
    assert offsets(consumer.poll(30, 3)) == [0, 1, 2]
    admin.skip_record(group, name, 0, 0)
    assert committed() == [1]
    with pytest.raises(mq.PartitionsLost, match="skipped"):
        consumer.commit()
    assert eventually(lambda: offsets(consumer.poll(30, 1)) == [1])


def test_an_error_text_is_cut_to_fit(new_topic, producer, join, letters):
    name, dead = new_topic(), new_topic(config={"max.message.bytes": 5000})
    producer.send_many(name, [b"", bytes(4400)]).result()
    with join(name, until="end") as consumer:
        error = ValueError("\ud800" + "é" * 1_000_000)
        consumer.run(Handler(0, 1, error=error), retries=0, dead_letter=dead)
    small, large = letters(dead)
    assert small.error.startswith(large.error)
    assert 0 < len(large.error) < len(small.error) <= 2048
    assert large.record.value == bytes(4400)


def test_a_record_whose_copy_is_refused_is_not_committed(
    new_topic, producer, join, admin, letters, committed
):
    name, dead = new_topic(), new_topic()
    producer.send_many(name, [b"", bytes(1 << 20)]).result()
    with join(name, until="end") as consumer, pytest.raises(mq.MessageTooLarge) as refusal:
        consumer.run(Handler(1), retries=0, dead_letter=dead)
    assert committed() == [1]
    size = str(refusal.value).split("max.message.bytes=")[1].split("`")[0]
    admin.alter_topic(dead, {"max.message.bytes": size})
    with join(name, until="end") as consumer:
        consumer.run(Handler(1), retries=0, dead_letter=dead)
    assert [len(each.record.value) for each in letters(dead)] == [1 << 20]


def test_a_record_is_not_committed_before_its_copy_is_acknowledged(tmp_path):
    with Cluster(3, directory=tmp_path) as cluster, mq.Admin(cluster.servers) as admin:
        admin.create_topic("orders")
        admin.create_topic("dead", config={"min.insync.replicas": 3})
        with mq.Producer(cluster.servers) as producer:
            producer.send_many("orders", ["good", "bad"])
        admin.seek_group("g", "earliest", "orders")
        cluster.stop(1 if admin.describe_cluster().coordinator != 1 else 2)
        options = {"group": "g", "timeout": 1.5, "commit_interval": 0.01, "until": "end"}

        def attempt():
            with mq.Consumer(cluster.servers, "orders", **options) as consumer:
                try:
                    consumer.run(Handler(1), retries=0, dead_letter="dead")
                except mq.NotEnoughReplicas as error:
                    return error

        assert "is not committed" in str(eventually(attempt, ignoring=(mq.Unavailable,)))
        assert admin.describe_group("g").partitions[0].committed == 1


def test_what_cannot_work_is_refused_before_any_record(filled, new_topic, topic, join):
    async def later(record):
        pass

    name, handler = filled(1), Handler()
    consumer = join(name)
    with pytest.raises(mq.UnknownTopic):
        consumer.run(handler, dead_letter=topic())
    for advice, options in {
        "topic of its own": {"dead_letter": name},
        "is compacted": {"dead_letter": new_topic(config={"cleanup.policy": "compact"})},
        "exception classes": {"transient": ["OSError"]},
        "whole number": {"retries": -1},
    }.items():
        with pytest.raises(mq.InvalidConfig, match=advice):
            consumer.run(handler, **options)
    for unusable in later, lambda record: later(record):
        with pytest.raises(mq.InvalidConfig, match="async"):
            consumer.run(unusable)
    assert handler.seen == []
    assert next(consumer).offset == 0


def test_a_healthy_run_stores_no_attempts(cluster, filled, new_topic, join, group):
    hung, release = threading.Event(), threading.Event()

    def handle(record):
        if record.offset == 5:
            hung.set()
            release.wait(30)

    with Running(join(filled(9), commit_interval=600), handle, dead_letter=new_topic()):
        assert hung.wait(30)
        (progress,) = stored_group(cluster.servers, group).partitions
        release.set()
    assert (progress.committed.offset, "attempts" in progress.committed.metadata) == (0, False)


def restart_until_done(spawn, name, dead, retries, **plan):
    """How often each value was handled. The member is static, so no restart waits for expiry."""
    consumer = {"instance_id": "a", "until": "end"}
    run = {"retries": retries, "backoff": 0, "dead_letter": dead}
    for _ in range(8):
        if (worker := spawn(name, consumer=consumer, run=run, **plan)).wait() == 0:
            return Counter(worker.handled())
    pytest.fail("the worker keeps dying")


@pytest.mark.parametrize(("count", "retries", "attempts"), [(10, 2, 3), (400, 3, 4), (5, 0, 2)])
@pytest.mark.transport("shm")
def test_a_record_that_kills_its_process_is_dead_lettered_and_its_neighbours_are_not(
    cluster, filled, new_topic, spawn, letters, group, committed, count, retries, attempts
):
    name, dead, poison = filled(count, partitions=3), new_topic(), f"1:{count - 3}"
    handled = restart_until_done(spawn, name, dead, retries, die_on=[poison])
    (letter,) = letters(dead)
    assert (letter.record.value.decode(), letter.attempts) == (poison, attempts)
    assert "died" in letter.error
    assert (len(handled), handled[poison]) == (3 * count, attempts)
    assert committed() == [count] * 3
    stored = stored_group(cluster.servers, group).partitions
    assert not any(each.abandoned or each.committed.metadata for each in stored)


def test_failed_attempts_outlive_a_crash(filled, new_topic, spawn, letters, cluster, group):
    name, dead = filled(3), new_topic()
    run = {"retries": 2, "backoff": 600, "max_backoff": 600, "dead_letter": dead}
    worker = spawn(name, fail_on=["0:1"], consumer={"instance_id": "a"}, run=run)
    eventually(lambda: "0:1" in worker.handled())
    eventually(lambda: stored_group(cluster.servers, group).partitions[0].committed.metadata)
    worker.kill()
    handled = restart_until_done(spawn, name, dead, 2, fail_on=["0:1"])
    assert handled["0:1"] == 3
    assert [(each.attempts, each.error) for each in letters(dead)] == [(3, "ValueError: 0:1")]


def test_kills_by_chance_dead_letter_nothing(filled, new_topic, spawn, letters):
    name, dead = filled(10), new_topic()
    options = {"consumer": {"instance_id": "a"}, "run": {"retries": 1, "dead_letter": dead}}
    for unlucky in "0:2", "0:4", "0:5":
        spawn(name, die_on=[unlucky], **options).wait()
    assert len(restart_until_done(spawn, name, dead, 1)) == 10
    assert letters(dead) == []


@pytest.mark.parametrize("dead_letters", [False, True])
def test_a_failure_in_one_partition_leaves_the_others_of_its_poll_whole(
    new_topic, producer, join, committed, dead_letters
):
    name, seen = new_topic(partitions=4), Counter()
    for number in [0, 1, 2, 3] * 3:
        producer.send(name, "v", partition=number)
    producer.flush()

    def handle(record):
        seen[record.partition, record.offset] += 1
        if record.offset == 1 and record.partition % 2 and seen[record.partition, 1] == 1:
            raise ValueError("once")

    with join(name, until="end") as consumer:
        consumer.run(handle, backoff=0, dead_letter=new_topic() if dead_letters else None)
    assert len(seen) == 12
    assert {place: count for place, count in seen.items() if count > 1} == {(1, 1): 2, (3, 1): 2}
    assert committed() == [3] * 4
