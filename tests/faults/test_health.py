"""`mq cluster health` on harmed clusters. Each test then does as it advises."""

import re
from contextlib import suppress

import pytest
from msgspec import structs

import mq
from mq.node.folder import DataFolder
from mq.testing import Cluster
from tests.cli.running import Mq
from tests.exporter.scraping import get, scrape
from tests.faults.observing import await_isr, create, flip_a_bit, partitions, segment_files, values
from tests.waiting import eventually


def worst(cluster, verdict):
    """The first finding, once there is this verdict."""

    def diagnosis():
        result = Mq(cluster.servers)("cluster", "health", "--json")
        return result.json()["verdict"] == verdict and result.code == 1 and result.json()

    return eventually(diagnosis)["findings"][0]


def assert_heals(cluster):
    assert Mq(cluster.servers)("cluster", "health", "--wait", "--timeout", 60).code == 0


def send(cluster, topic, *sent):
    with mq.Producer(cluster.servers) as producer:
        for value in sent:
            producer.send(topic, value).result()


def break_the_disk_under(cluster, node_id):
    """The next checkpoint of its one partition fails. Returns what mends that."""
    (segment,) = segment_files(cluster, node_id)
    obstacle = segment.with_name("checkpoint.new")
    eventually(lambda: obstacle.mkdir() or True, ignoring=FileExistsError)
    return obstacle.rmdir


def test_a_lone_node_that_is_full_fails_the_verdict_everywhere():
    with Cluster(metrics=True, config={"disk_reserve": "1000TiB"}) as cluster:
        topic = create(cluster)
        with pytest.raises(mq.DiskFull):
            send(cluster, topic, b"refused")
        assert "orders/0): writes get DiskFull" in worst(cluster, "failing")["cause"]
        first, second, *_ = Mq(cluster.servers)("top", "-i", "200ms").lines
        assert first.endswith("failing")
        assert "DiskFull" in second
        assert b"its disk is full" in get(cluster, 1, "health").data
        scrape(cluster, until=lambda s: s("mq_disk_full") == s("mq_cluster_full_nodes") == 1)


def test_the_only_replica_is_damaged_and_is_repaired_as_advised():
    with Cluster() as cluster:
        topic = create(cluster)
        send(cluster, topic, b"first" * 20, b"second")
        cluster.stop(1)
        (segment,) = segment_files(cluster, 1)
        flip_a_bit(segment, 100)
        cluster.start(1)
        with pytest.raises(mq.CorruptRecord):
            values(cluster, topic)
        finding = worst(cluster, "failing")
        assert segment.name in finding["cause"]
        advised = re.match(r"Stop node 1, run `mq (.*) DATA_DIR`", finding["advice"])[1]
        cluster.stop(1)
        assert Mq(cluster.servers)(*advised.split(), cluster.data_dir(1), "--yes").code == 0
        cluster.start(1)
        assert_heals(cluster)
        assert values(cluster, topic) == [b"second"]


@pytest.mark.parametrize(("nodes", "verdict"), [(1, "failing"), (3, "degraded")])
def test_a_replica_that_a_disk_error_took_offline_returns_with_the_advised_restart(nodes, verdict):
    with Cluster(nodes) as cluster:
        topic = create(cluster)
        send(cluster, topic, b"before")
        victim = partitions(cluster, topic)[0].leader
        mend = break_the_disk_under(cluster, victim)
        with suppress(mq.StorageFailed):  # Unless one was due anyway.
            send(cluster, topic, b"calls for a checkpoint")
        eventually(lambda: "disk error" in cluster.log(victim))
        finding = worst(cluster, verdict)
        assert "Is a directory" in finding["cause"]
        assert "restart" in finding["advice"]
        assert "--wait" not in finding["advice"]
        mend()
        cluster.stop(victim)
        cluster.start(victim)
        await_isr(cluster, topic, cluster.ids)
        assert_heals(cluster)
        assert values(cluster, topic)[0] == b"before"


def test_addresses_of_two_clusters_are_named_and_the_nodes_are_joined_as_advised():
    with Cluster() as cluster, Cluster() as other:
        both = Mq(f"{cluster.servers},{other.servers}")
        result = both("cluster", "health", "--json")
        other.stop(1)
        store = f"sqlite:{cluster.folder / 'store.db'}"
        other.start(1, config={"data_dir": other.folder / "empty", "store": store, "node_id": 2})
        assert both("cluster", "health", "--wait", "--timeout", 60).code == 0
    assert "node ids" in result.json()["findings"][0]["advice"]
    assert (result.code, result.json()["verdict"]) == (1, "failing")
    cause = result.json()["findings"][0]["cause"]
    assert "2 clusters" in cause
    assert cluster.servers in cause
    assert other.servers in cause


def pretend_a_reboot(cluster, node_id):
    with DataFolder(cluster.data_dir(node_id), node_id) as folder:
        if folder.record.boot_id:
            folder.record = structs.replace(folder.record, boot_id="an earlier boot")
        folder.begin_incarnation().result()


def test_a_reboot_may_lose_what_the_page_cache_held_but_a_kill_or_a_clean_stop_does_not():
    with Cluster() as cluster, mq.Admin(cluster.servers) as admin:
        synced = create(cluster, "synced")
        cached = create(cluster, "cached", config={"flush.messages": -1})

        def losses_after(end, *, reboot):
            send(cluster, cached, b"x")
            end(1)
            if reboot:
                pretend_a_reboot(cluster, 1)
            cluster.start(1)
            assert values(cluster, cached)
            assert not values(cluster, synced)
            found = admin.describe_coordinator().possible_losses
            return [(loss.election.topic, loss.acknowledged) for loss in found]

        assert losses_after(cluster.stop, reboot=True) == []
        assert losses_after(cluster.kill, reboot=True) == [(cached, False)]
        assert "cached/0" in worst(cluster, "degraded")["cause"]
        assert admin.acknowledge_losses(through_ms=1) == []
        assert len(admin.acknowledge_losses()) == 1
        assert losses_after(cluster.kill, reboot=False) == [(cached, True)]
        assert_heals(cluster)


def test_records_that_a_leader_alone_acknowledged_are_reported_if_and_only_if_they_are_lost():
    with Cluster(3) as cluster, mq.Admin(cluster.servers) as admin:
        topic = create(cluster)

        def send_to_the_leader_alone(value):
            with mq.Producer(cluster.servers, acks=1) as producer:
                producer.send(topic, value).result()

        send_to_the_leader_alone(b"copied")
        eventually(lambda: values(cluster, topic))
        first = partitions(cluster, topic)[0].leader
        cluster.kill(first)
        cluster.start(first)
        await_isr(cluster, topic, cluster.ids)
        eventually(lambda: partitions(cluster, topic)[0].leader == first)
        assert admin.describe_coordinator().possible_losses == ()

        followers = set(cluster.ids) - {first}
        for node_id in followers:
            cluster.stop(node_id)
        send_to_the_leader_alone(b"lost")
        cluster.stop(first)
        for node_id in followers:
            cluster.start(node_id)
        await_isr(cluster, topic, followers)
        cluster.start(first)
        await_isr(cluster, topic, cluster.ids)
        assert values(cluster, topic) == [b"copied"]
        cause = worst(cluster, "degraded")["cause"]
        assert f"node {first} took writes with acks=1 as leader, and drops offsets 1 to 1" in cause

        assert len(admin.acknowledge_losses()) == 1
        eventually(lambda: partitions(cluster, topic)[0].leader == first)
        send_to_the_leader_alone(b"moved")
        eventually(lambda: len(values(cluster, topic)) == 2)
        admin.move_replicas(topic, 0, sorted(followers))
        eventually(lambda: set(partitions(cluster, topic)[0].replicas) == followers)
        assert admin.acknowledge_losses() == []
