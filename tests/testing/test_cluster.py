import os
import socket
import subprocess
import sys
import threading

import pytest

import mq
from mq.testing import Cluster
from mq.testing.local import LocalCluster
from mq.testing.ports import reserved_port
from tests.node.observing import alive_nodes, create_topic, is_gone, record_of
from tests.waiting import eventually

HOLD_A_CLUSTER = """
import sys
from mq.testing import Cluster

with Cluster(directory=sys.argv[1]) as cluster:
    print(*cluster.pids(1), flush=True)
    sys.stdin.read()
"""


def test_nodes_know_each_other_keep_their_ports_and_leave_nothing(tmp_path):
    with Cluster(nodes=3, directory=tmp_path, prefixes={2: ["nice", "-n", "1"]}) as cluster:
        assert [alive_nodes(cluster, asking=node_id) for node_id in cluster.ids] == [{1, 2, 3}] * 3
        assert cluster.processes(2).keys() == {"supervisor", "coordinator", "router", "shard-0"}
        niceness = min(os.nice(0) + 1, 19)
        assert os.getpriority(os.PRIO_PROCESS, cluster.processes(2)["router"]) == niceness

        servers, killed = cluster.servers, cluster.pids(2)
        cluster.kill(2)
        assert all(map(is_gone, killed))
        assert cluster.pids(2) == []
        brief_thread = threading.Thread(target=cluster.start, args=[2])
        brief_thread.start()
        brief_thread.join()
        eventually(lambda: alive_nodes(cluster, asking=2) == {1, 2, 3})
        assert cluster.servers == servers

        with pytest.raises(mq.InvalidConfig, match="no node 4"):
            cluster.kill(4)
        pids = [pid for node_id in cluster.ids for pid in cluster.pids(node_id)]
    assert len(pids) == 12
    assert all(map(is_gone, pids))
    assert list(tmp_path.iterdir()) == []


def test_a_failed_start_raises_with_the_log_and_leaves_nothing(tmp_path):
    cluster = Cluster(nodes=2, directory=tmp_path, node_config={1: {"hot_tail": "much"}})
    with pytest.raises(mq.Error, match=r"Node 1 did not start.*\nhot_tail: 'much'"), cluster:
        pass
    assert cluster.pids(2) == []
    assert list(tmp_path.iterdir()) == []


def test_nodes_die_with_a_test_process_that_is_killed(tmp_path):
    command = [sys.executable, "-c", HOLD_A_CLUSTER, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as test:
        pids = [int(word) for word in test.stdout.readline().split()]
        test.kill()
    assert len(pids) == 4
    eventually(lambda: all(map(is_gone, pids)))


def test_a_local_cluster_stops_cleanly_and_comes_back_from_its_folder(tmp_path):
    with reserved_port() as first, reserved_port() as second:
        nodes = {
            node_id: {"listen": f"127.0.0.1:{port}", "shards": 1}
            for node_id, port in [(1, first), (2, second)]
        }
        with LocalCluster(tmp_path / "kept", nodes) as cluster:
            create_topic(cluster, "orders")
        assert all(record_of(cluster, node_id)["clean_stop"] for node_id in nodes)
        with LocalCluster(tmp_path / "kept", nodes) as cluster, mq.Admin(cluster.servers) as admin:
            eventually(lambda: len(admin.describe_topic("orders").partitions[0].isr) == 2)


def test_a_reserved_port_goes_only_to_a_server_that_asks_for_it():
    with reserved_port() as port:
        socket.create_server(("127.0.0.1", port)).close()
        with socket.socket() as stranger, pytest.raises(OSError, match="in use"):
            stranger.bind(("127.0.0.1", port))
