"""Members coming, going, dying and stalling."""

import os
import select
import signal
import socket
import sqlite3
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress

import pytest

import mq
from mq.testing import Cluster
from tests.client.consumer.members import Running, offsets, take
from tests.waiting import eventually

pytestmark = pytest.mark.transport("tcp")

QUICK = {"session_timeout": 1, "commit_interval": 0.01}
"""For members that are meant to expire."""

SESSION_SECONDS = 5
"""For members that must not, even on a machine that stalls."""


def owners(admin, group):
    return {each.partition: each.member for each in admin.describe_group(group).partitions}


def shares(admin, group):
    return sorted(Counter(filter(None, owners(admin, group).values())).values())


@pytest.mark.parametrize("commit", ["after", "before"])
@pytest.mark.transport("shm")
def test_clean_joins_and_leaves_under_load_repeat_and_skip_nothing(
    new_topic, producer, join, admin, group, commit
):
    name, seen, sent = new_topic(6), [], []

    def member():
        return Running(join(name, commit=commit), lambda record: seen.append(record.value))

    def sending_until(expected):
        sent.extend(values := [b"%d" % n for n in range(len(sent), len(sent) + 300)])
        producer.send_many(name, values, values)
        return shares(admin, group) == expected

    with member():
        eventually(lambda: sending_until([6]), ignoring=(mq.UnknownGroup,))
        with member():
            eventually(lambda: sending_until([3, 3]))
            with member():
                eventually(lambda: sending_until([2, 2, 2]))
            eventually(lambda: sending_until([3, 3]))
        eventually(lambda: len(seen) >= len(sent))
    assert sorted(seen) == sorted(sent)


def test_callbacks_name_only_the_partitions_that_move_and_can_commit(filled, join, committed):
    name, events = filled(3, partitions=2), []

    def revoked(partitions):
        events.append(("revoked", partitions, threading.current_thread()))
        first.commit()

    def assigned(partitions):
        events.append(("assigned", partitions, threading.current_thread()))

    first = join(name, commit="manual", on_assign=assigned, on_revoke=revoked)
    take(first, 6)
    second = join(name, commit="manual")
    moved = eventually(lambda: first.poll(0.01) or second.assignment())
    here = threading.current_thread()
    assert len(moved) == 1
    assert events == [("assigned", {(name, 0), (name, 1)}, here), ("revoked", moved, here)]
    assert committed() == [3, 3]
    assert second.position(*moved.pop()) == 3


def test_a_partition_is_not_released_while_a_record_is_unfinished(filled, join, admin, group):
    name = filled(3, partitions=2)
    first = join(name)
    next(first)
    second = join(name)
    assert second.assignment() == set()
    eventually(lambda: any(each.moving for each in admin.describe_group(group).partitions))
    assert len(first.assignment()) == 2
    assert not second.caught_up()
    assert second.poll(0.2) == []
    assert shares(admin, group) == [2]
    eventually(lambda: first.poll(0.01) is None or second.assignment())


def test_a_seek_in_on_assign_comes_before_the_first_record(filled, join):
    name = filled(10)
    consumer = join(name, on_assign=lambda _: consumer.seek(name, 0, 7))
    assert next(consumer).offset == 7


def test_a_callback_that_raises_or_polls_does_not_lose_the_partitions(filled, join):
    consumer = join(filled(2), on_assign=lambda _: consumer.poll())
    with pytest.raises(mq.InvalidConfig, match="callback cannot read"):
        consumer.poll(30)
    assert offsets(take(consumer, 2)) == [0, 1]


def test_a_member_without_partitions_waits_for_one(filled, join):
    name = filled(1)
    owner = join(name)
    owner.assignment()
    spare = join(name)
    spare.assignment()
    threading.Thread(target=owner.close).start()
    assert next(spare).offset == 0


def test_reading_to_the_end_does_not_wait_for_a_member_that_has_caught_up(filled, join):
    name = filled(1)
    owner = join(name)
    next(owner)
    owner.commit()
    assert list(join(name, until="end", session_timeout=600)) == []


@pytest.mark.transport("shm")
def test_a_killed_worker_is_followed_from_its_unfinished_record(filled, spawn, join, committed):
    name = filled(10)
    worker = spawn(name, hang_on=["0:6"], consumer=QUICK)
    eventually(lambda: committed() == [6], ignoring=(mq.UnknownGroup,))
    worker.kill()
    assert offsets(join(name, until="end")) == [6, 7, 8, 9]


def test_before_repeats_nothing_after_a_kill(filled, spawn, join):
    name, options = filled(1500), {"commit": "before", "instance_id": "a"}
    worker = spawn(name, die_on=["0:100"], consumer=options)
    worker.wait()
    rest = offsets(join(name, until="end", **options))
    assert worker.handled()[-1] == "0:100"
    assert rest[0] > 100


def test_heartbeats_go_on_during_a_slow_handler(filled, join, admin, group):
    name = filled(2)
    slow = join(name, session_timeout=SESSION_SECONDS)
    next(slow)
    # A partition is reported stuck only after a second, and the poll adds a whole session.
    eventually(lambda: admin.describe_group(group).partitions[0].stuck_at == 0)
    assert join(name).poll(SESSION_SECONDS) == []
    slow.commit()
    assert next(slow).offset == 1


def test_a_member_past_max_poll_interval_is_removed_told_why_and_rejoins(
    filled, join, admin, group, committed, caplog
):
    name, lost = filled(5), []
    consumer = join(name, max_poll_interval=3, on_lost=lost.append)
    take(consumer, 3)
    eventually(lambda: not admin.describe_group(group).members)
    assert committed() == [2]
    assert "max_poll_interval of 3 s" in caplog.text
    with pytest.raises(mq.PartitionsLost, match="max_poll_interval"):
        consumer.commit()
    assert next(consumer).offset == 2
    assert lost == [{(name, 0)}]


def test_a_member_that_waits_for_records_does_not_stall(new_topic, join):
    lost = []
    consumer = join(new_topic(), max_poll_interval=3, on_lost=lost.append)
    assert consumer.poll(3.5) == []
    consumer.commit()
    assert lost == []


@pytest.mark.transport("shm")
def test_a_paused_process_returns_nothing_that_it_fetched_before_it_expired(
    filled, spawn, join, admin, group
):
    name = filled(2000)
    worker = spawn(name, seconds=0.02, consumer=QUICK)
    eventually(worker.handled)
    os.kill(worker.process.pid, signal.SIGSTOP)
    successor = join(name)
    next(successor)
    before = len(worker.handled())
    os.kill(worker.process.pid, signal.SIGCONT)
    eventually(lambda: len(admin.describe_group(group).members) == 2)
    assert len(worker.handled()) <= before + 2


def test_a_static_member_restarts_and_nothing_moves(filled, spawn, join, admin, group):
    name, revoked = filled(1, partitions=4), []
    static = {"instance_id": "a", "commit_interval": 0.01, "session_timeout": 600}
    with Running(join(name, on_revoke=revoked.append), lambda record: None):
        eventually(lambda: shares(admin, group) == [4], ignoring=(mq.UnknownGroup,))
        worker = spawn(name, consumer=static)
        eventually(lambda: shares(admin, group) == [2, 2])
        worker.kill()
        for _ in "after a kill", "after a close":
            with join(name, **static) as again:
                assert [again.assignment()] == revoked
        assert len(revoked) == 1


def test_a_second_process_with_the_instance_id_fences_the_first(filled, join):
    name, lost = filled(3), []
    first = join(name, instance_id="a", on_lost=lost.append, session_timeout=600)
    next(first)
    second = join(name, instance_id="a")
    assert next(second).offset == 0
    with pytest.raises(mq.Fenced):
        first.commit()
    for _ in range(2):
        with pytest.raises(mq.Fenced):
            first.poll()
    assert lost == [{(name, 0)}]
    second.commit()


@contextmanager
def relay(servers, stalled):
    """An address that leads to the node, and passes nothing on while the event is set."""
    host, port = servers.rsplit(":", 1)
    peers, ended = {}, threading.Event()

    def serve():
        while not ended.wait(0.01 if stalled.is_set() else 0):
            for ready in [] if stalled.is_set() else select.select([door, *peers], [], [], 0.01)[0]:
                if ready is door:
                    near, far = door.accept()[0], socket.create_connection((host, port))
                    peers.update({near: far, far: near})
                else:
                    with suppress(OSError):
                        peers[ready].sendall(ready.recv(1 << 16))

    with socket.create_server(("127.0.0.1", 0)) as door, ThreadPoolExecutor(1) as pool:
        pool.submit(serve)
        try:
            yield f"127.0.0.1:{door.getsockname()[1]}"
        finally:
            ended.set()
    for each in peers:
        each.close()


def test_a_successor_waits_for_a_process_whose_connection_has_stalled(cluster, filled, join, group):
    name, stalled, succeeded = filled(2000), threading.Event(), threading.Event()
    options = {"group": group, "instance_id": "a", "session_timeout": 3, "transport": "tcp"}

    def read_on():
        """The records that it asked for after its successor had got one."""
        late = []
        with suppress(mq.Fenced):
            while True:
                is_late, record = succeeded.is_set(), next(first)
                late += [record] * is_late
                time.sleep(0.01)
        return late

    with (
        relay(cluster.servers, stalled) as address,
        closing(mq.Consumer(address, name, **options)) as first,
        ThreadPoolExecutor(1) as pool,
    ):
        next(first)
        stalled.set()
        reading = pool.submit(read_on)
        next(join(name, instance_id="a"))
        succeeded.set()
        time.sleep(0.2)
        stalled.clear()
        assert reading.result(60) == []


def test_a_removed_static_member_does_not_fence_its_successor(filled, join, admin, group):
    name = filled(3)
    first = join(name, instance_id="a", max_poll_interval=0.2)
    next(first)
    eventually(lambda: not admin.describe_group(group).members)
    second = join(name, instance_id="a")
    next(second)
    with pytest.raises(mq.Fenced):
        first.poll(30)
    second.commit()


@pytest.mark.transport("shm")
def test_a_dropped_consumer_leaves_its_group(cluster, filled, admin, group, committed):
    take(mq.Consumer(cluster.servers, filled(5), group=group, session_timeout=600), 3)
    eventually(lambda: not admin.describe_group(group).members)
    assert committed() == [2]


def test_a_missing_or_deleted_topic_is_an_error(topic, join, admin, producer):
    consumer = join(name := topic())
    with pytest.raises(mq.UnknownTopic):
        consumer.poll(30)
    admin.create_topic(name)
    assert consumer.assignment() == {(name, 0)}
    admin.delete_topic(name)
    with pytest.raises(mq.UnknownTopic):
        consumer.poll(30)
    admin.create_topic(name)
    producer.send(name, "again").result()
    assert eventually(consumer.poll, ignoring=(mq.UnknownTopic,))[0].value == b"again"


@pytest.mark.transport("tcp", "shm")
def test_an_outage_never_looks_like_an_empty_topic(tmp_path):
    with Cluster(directory=tmp_path) as cluster:
        with mq.Admin(cluster.servers) as admin:
            admin.create_topic("orders")
        options = {"group": "g", "session_timeout": 1, "timeout": 0.5}
        members = [mq.Consumer(cluster.servers, "orders", **options) for _ in range(3)]
        for joined in members[:2]:
            eventually(lambda joined=joined: [joined.assignment()], ignoring=(mq.Unavailable,))
        cluster.kill(1)
        for consumer in members:
            with consumer:
                for seconds in 30, 0, 0:
                    with pytest.raises(mq.Unavailable):
                        consumer.poll(seconds)


@pytest.mark.transport("shm")
def test_a_coordinator_takeover_raises_nothing_and_moves_nothing(tmp_path):
    seen, events = [], []

    def member():
        callbacks = dict.fromkeys(["on_assign", "on_revoke", "on_lost"], events.append)
        options = QUICK | {"session_timeout": SESSION_SECONDS}
        consumer = mq.Consumer(cluster.servers, "orders", group="g", **options, **callbacks)
        return Running(consumer, lambda record: seen.append(record.value))

    def send_and_await_commits(values):
        producer.send_many("orders", values, values).result()
        eventually(lambda: all(each.lag == 0 for each in admin.describe_group("g").partitions))

    values = [b"%d" % number for number in range(200)]
    with Cluster(3, directory=tmp_path) as cluster, mq.Admin(cluster.servers) as admin:
        admin.create_topic("orders", 4)
        with mq.Producer(cluster.servers) as producer, member(), member():
            eventually(lambda: shares(admin, "g") == [2, 2], ignoring=(mq.UnknownGroup,))
            send_and_await_commits(values[:100])
            before = owners(admin, "g"), list(events)
            coordinator = admin.describe_cluster().coordinator
            with closing(sqlite3.connect(cluster.folder / "store.db", timeout=30)) as store:
                cluster.kill(coordinator)
                store.execute("BEGIN IMMEDIATE")  # Nobody can take over for a whole session.
                time.sleep(SESSION_SECONDS)
            send_and_await_commits(values[100:])
            assert (owners(admin, "g"), events) == before
    assert sorted(seen) == sorted(values)
