"""A running node whose processes die, hang or are told to stop."""

import os
import re
import shutil
import signal
from contextlib import suppress

import psutil
import pytest

import mq
from mq.testing import Cluster
from tests.node.observing import alive_nodes, create_topic, is_gone, record_of, rings_of
from tests.waiting import eventually

DATA_PLANE = {"router", "shard-0", "shard-1"}


def replaced(cluster, before, roles, node_id=1):
    """Wait until these roles have new processes, and return every role that has."""

    def changed():
        now = cluster.processes(node_id)
        roles_changed = {role for role in now if now[role] != before[role]}
        return now.keys() == before.keys() and roles_changed >= roles and roles_changed

    return eventually(changed)


def returns(cluster):
    """How the coordinator judged each return of node 1."""
    return re.findall(r"Node 1 is back from (.*?),", cluster.log(1))


def test_a_dead_child_is_replaced_and_a_dead_supervisor_leaves_nothing():
    with Cluster(shards=2) as cluster:
        for victim, expected in [
            ("router", DATA_PLANE),
            ("shard-1", DATA_PLANE),
            ("coordinator", {"coordinator"}),
        ]:
            before, incarnation = cluster.processes(1), record_of(cluster)["incarnation"]
            rings = rings_of(before["router"])
            os.kill(before[victim], signal.SIGKILL)
            assert replaced(cluster, before, expected) == expected
            assert all(is_gone(before[role]) for role in expected)
            create_topic(cluster, victim, partitions=2)
            if expected == DATA_PLANE:
                assert record_of(cluster)["incarnation"] == incarnation + 1
                assert not rings.keys() & rings_of(cluster.processes(1)["router"]).keys()

        assert returns(cluster) == ["an unclean stop"] * 2

        last = cluster.processes(1)
        rings = rings_of(last["router"])
        assert len(rings) == 4
        assert all(name.endswith("(deleted)") for name in rings.values())
        os.kill(last["shard-0"], signal.SIGSTOP)
        os.kill(last["supervisor"], signal.SIGKILL)
        eventually(lambda: all(map(is_gone, last.values())))
        assert record_of(cluster)["clean_stop"] is None


def test_a_hung_shard_makes_its_node_dead_and_hung_children_are_replaced():
    with Cluster(nodes=2) as cluster:
        with mq.Admin(cluster.servers) as admin:
            active = admin.describe_cluster().coordinator
        other = 3 - active
        before = cluster.processes(other)
        os.kill(before["shard-0"], signal.SIGSTOP)
        os.kill(before["coordinator"], signal.SIGSTOP)
        eventually(lambda: f"Node {other} is dead" in cluster.log(active))
        replaced(cluster, before, {"router", "shard-0", "coordinator"}, other)
        eventually(lambda: alive_nodes(cluster, asking=active) == {1, 2})
        assert "shard 0 was silent for 5 s" in cluster.log(other)
        assert "the coordinator was silent for 5 s" in cluster.log(other)


def test_a_crash_loop_ends_the_node_with_a_reason():
    with Cluster() as cluster:

        def kill_the_coordinator():
            processes = cluster.processes(1)
            with suppress(KeyError, ProcessLookupError):
                os.kill(processes["coordinator"], signal.SIGKILL)
            return not processes

        pids = cluster.pids(1)
        eventually(kill_the_coordinator, timeout=60)
        assert cluster.wait(1) == 1
        assert "10 failures in a row: the coordinator died" in cluster.log(1).splitlines()[-1]
        assert all(map(is_gone, pids))


def test_a_clean_stop_counts_once_and_only_with_every_partition_present():
    with Cluster() as cluster:
        create_topic(cluster, "orders", partitions=2)
        processes = cluster.processes(1)
        os.killpg(processes["supervisor"], signal.SIGINT)  # As a terminal does.
        assert cluster.wait(1) == 0
        assert all(map(is_gone, processes.values()))
        assert len(record_of(cluster)["clean_stop"]["partitions"]) == 2
        assert "Traceback" not in cluster.log(1)
        cluster.start(1)
        assert record_of(cluster)["clean_stop"] is None
        assert returns(cluster) == ["a clean stop"]

        assert cluster.stop(1) == 0
        shutil.rmtree(min((cluster.data_dir(1) / "partitions").iterdir()))
        cluster.start(1)
        assert returns(cluster) == ["a clean stop", "an unclean stop"]


def test_a_stop_needs_no_coordinator():
    with Cluster() as cluster:
        supervisor, coordinator = map(cluster.processes(1).get, ("supervisor", "coordinator"))
        os.kill(coordinator, signal.SIGSTOP)
        os.kill(supervisor, signal.SIGTERM)
        eventually(lambda: "without a handover" in cluster.log(1))
        with suppress(ProcessLookupError):  # This only saves the wait until the supervisor does it.
            os.kill(coordinator, signal.SIGKILL)
        assert cluster.wait(1) == 0
        assert record_of(cluster)["clean_stop"]


@pytest.mark.parametrize(
    ("victim", "number", "message"),
    [
        ("shard-0", signal.SIGKILL, "not clean: shard 0 died"),
        ("supervisor", signal.SIGTERM, "second signal"),
    ],
)
def test_a_stop_that_a_shard_does_not_finish_is_not_clean(victim, number, message):
    with Cluster() as cluster:
        processes = cluster.processes(1)
        os.kill(processes["shard-0"], signal.SIGSTOP)
        os.kill(processes["supervisor"], signal.SIGTERM)
        eventually(lambda: "Stopping" in cluster.log(1))
        os.kill(processes[victim], number)
        assert cluster.wait(1) == 1
        assert message in cluster.log(1).splitlines()[-1]
        assert record_of(cluster)["clean_stop"] is None
        assert all(map(is_gone, processes.values()))


def test_every_thread_keeps_to_the_given_cpus():
    cores = sorted(os.sched_getaffinity(0))[:2]
    with Cluster(config={"cpus": cores}) as cluster:
        processes = cluster.processes(1)
        for role, expected in [
            ("router", cores[:1]),
            ("shard-0", cores[-1:]),
            ("supervisor", cores),
        ]:
            for thread in psutil.Process(processes[role]).threads():
                assert sorted(os.sched_getaffinity(thread.id)) == expected
