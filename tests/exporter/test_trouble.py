"""What metrics and probes say while things go wrong."""

import os
import signal

import pytest
from urllib3.exceptions import HTTPError

import mq
from mq.node import load_config
from mq.testing import Cluster
from mq.testing.ports import reserved_port
from tests.cli.running import Mq
from tests.exporter.scraping import Scraped, get, scrape
from tests.waiting import eventually


def test_lag_comes_from_one_node_and_moves_with_the_coordinator():
    with Cluster(nodes=3, metrics=True) as cluster, mq.Admin(cluster.servers) as admin:
        admin.create_topic("safe", 3)
        admin.create_topic("lone", 3, replicas=1)
        admin.seek_group("g", "earliest", ["safe", "lone"])
        with mq.Producer(cluster.servers) as producer:
            for partition in range(3):
                producer.send("safe", b"x", partition=partition)
        first = admin.describe_cluster().coordinator
        scrape(cluster, first, lambda s: s("mq_group_lag_messages") == 3)
        others = [node_id for node_id in cluster.ids if node_id != first]
        for node_id in others:
            seen = scrape(cluster, node_id, lambda s: s("mq_replication_bytes_in_total"))
            assert seen("mq_coordinator_active") == 0
            assert seen("mq_group_lag_messages") is None
            assert seen("mq_replication_bytes_out_total") > 0

        cluster.kill(first)
        for node_id in others:
            seen = scrape(cluster, node_id, lambda s: s("mq_cluster_dead_nodes") == 1)
            assert seen("mq_cluster_offline_partitions") == 1
            assert seen("mq_cluster_under_replicated_partitions") >= 3
            assert seen("mq_cluster_elections_total") >= 1
        second = eventually(lambda: {admin.describe_cluster().coordinator} - {first}).pop()
        seen = scrape(cluster, second, lambda s: s("mq_group_lag_messages") == 3)
        assert seen("mq_group_unmeasured_partitions", topic="lone") == 1


def test_a_stalled_shard_fails_the_probes_until_it_is_replaced():
    with Cluster(shards=2, metrics=True) as cluster:
        scrape(cluster)
        stalled = cluster.processes(1)["shard-1"]
        os.kill(stalled, signal.SIGSTOP)
        eventually(lambda: get(cluster, 1, "health").status == 503)
        eventually(lambda: get(cluster, 1, "ready").status == 200)
        assert cluster.processes(1)["shard-1"] != stalled


def test_a_node_that_waits_for_its_store_is_healthy_but_not_ready():
    with Cluster(metrics=True) as cluster, reserved_port() as nobody:
        cluster.kill(1)
        cluster.start(1, wait=False, config={"store": f"etcd://127.0.0.1:{nobody}"})
        eventually(lambda: get(cluster, 1, "health").status == 200, ignoring=HTTPError)
        eventually(lambda: get(cluster, 1, "ready").data.startswith(b"The node has not joined"))
        assert get(cluster, 1, "ready").status == 503
        assert Scraped(get(cluster, 1).data.decode())("mq_cluster_nodes") is None


def test_a_taken_metrics_port_stops_the_start_and_names_the_flag(cluster):
    taken = Cluster(config={"metrics_listen": cluster.address(1)})
    with pytest.raises(mq.Unavailable, match=r"the port is in use.*--metrics-listen"), taken:
        pass


def test_metrics_go_beyond_loopback_only_when_asked_to():
    exposed = {"metrics_listen": "0.0.0.0"}
    with pytest.raises(mq.InvalidConfig, match="--metrics-insecure"):
        load_config(None, exposed)
    for consent in ("metrics_insecure", "insecure"):
        assert load_config(None, exposed | {consent: "true"}).metrics_listen.port == 7651


def test_a_secured_cluster_is_scraped_but_top_needs_a_right_on_it():
    with Cluster(metrics=True, secure=True) as cluster:
        with mq.Admin(cluster.servers, credentials=cluster.credentials) as admin:
            admin.create_topic("t")
            admin.seek_group("g", "earliest", "t")
        scrape(cluster, until=lambda s: s("mq_group_unmeasured_partitions", group="g") == 0)
        watcher = Mq(cluster.servers, MQ_CREDENTIALS=cluster.new_key("watcher"))
        assert "cluster" in watcher("top").refusal(1)
        with mq.Admin(cluster.servers, credentials=cluster.credentials) as admin:
            admin.add_acl("watcher", "read", cluster=True)
        seen = watcher("top", "--json", "-i", "200ms").json()
        assert (seen["nodes"][0]["state"], seen["groups"][0]["group"]) == ("up", "g")
