"""How far a member may read by itself, without a word from the coordinator."""

import time

import psutil
import pytest

import mq
from mq.testing import Cluster
from tests.client.consumer.members import offsets, take
from tests.faults.observing import paused
from tests.waiting import eventually

pytestmark = pytest.mark.transport("shm")


def test_before_covers_many_small_fetches_with_one_commit(cluster, filled, join, producer, group):
    name = filled(1)
    with join(name, commit="before") as consumer:
        next(consumer)
        for _ in range(200):  # Each is fetched by itself, as it arrives.
            producer.send(name, b"trickle").result()
        assert offsets(take(consumer, 200)) == list(range(1, 201))
    with mq.Consumer(cluster.servers, "__offsets", until="end") as stored:
        assert sum(group.encode() in record.key for record in stored) < 100


def test_a_member_that_wakes_after_its_session_gets_no_further_record(
    filled, spawn, join, admin, group
):
    name = filled(1000)
    worker = spawn(name, stop_on=["0:3"], consumer={"session_timeout": 1})
    process = psutil.Process(worker.process.pid)
    eventually(lambda: process.status() == psutil.STATUS_STOPPED)
    successor = join(name)
    eventually(successor.assignment)
    process.resume()
    eventually(lambda: len(admin.describe_group(group).members) == 2)
    assert worker.handled() == ["0:0", "0:1", "0:2", "0:3"]


def test_an_assignment_waits_while_the_session_may_be_over():
    assigned = []
    with Cluster() as cluster, mq.Admin(cluster.servers) as admin:
        admin.create_topic("t")
        options = {"group": "g", "session_timeout": 1, "on_assign": assigned.append}
        with mq.Consumer(cluster.servers, "t", **options) as consumer:
            consumer.poll(0)
            eventually(
                lambda: any(each.member for each in admin.describe_group("g").partitions),
                ignoring=(mq.UnknownGroup,),
            )
            before = len(assigned)
            with paused(cluster.processes(1)["coordinator"]):
                time.sleep(1.1)
                consumer.poll(0.1)
                assert len(assigned) == before
            eventually(lambda: consumer.poll(0.1) or assigned)


@pytest.mark.parametrize("taken", [1, 3, 4, 11, 12])
def test_iterating_over_many_small_fetches_commits_all_but_the_current_record(
    filled, join, committed, taken
):
    consumer = join(filled(3, partitions=4))
    *done, _ = take(consumer, taken)
    consumer.close()
    assert committed() == [sum(r.partition == number for r in done) for number in range(4)]
