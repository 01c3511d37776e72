"""A real cluster grows and shrinks, under a producer, a group and transactions."""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import mq
from mq.testing import Cluster
from tests.faults.load import PATIENCE_SECONDS, Load
from tests.faults.observing import create, describe, segment_files, values
from tests.waiting import eventually


@contextmanager
def copying(cluster, source, destination):
    """A group's member copies a topic in transactions. Any error of its fails the test."""
    stopping, revoked = threading.Event(), []

    def copy():
        options = {"timeout": PATIENCE_SECONDS}
        member = {"group": "copier", "commit": "manual", "session_timeout": 60.0}
        with (
            mq.Producer(cluster.servers, transactional_id="copier", **options) as producer,
            mq.Consumer(
                cluster.servers, source, on_lost=revoked.append, **member, **options
            ) as consumer,
        ):
            while not stopping.wait(0.1):
                if records := consumer.poll(0.1):
                    with producer.transaction(consumer):
                        producer.send_many(destination, [record.value for record in records])

    def has_caught_up():
        assert not job.done(), job.result()
        with mq.Admin(cluster.servers) as admin:
            lags = [each.lag for each in admin.describe_group("copier").partitions]
        return lags and all(lag == 0 for lag in lags)

    with ThreadPoolExecutor() as threads:
        job = threads.submit(copy)
        try:
            yield
            eventually(has_caught_up, PATIENCE_SECONDS)
        finally:
            stopping.set()
    job.result()
    assert revoked == []


def spreads(cluster):
    """Between the fullest node and the emptiest: in replicas, and in leaders."""
    seen = describe(cluster)
    partitions = [each for topic in seen.topics for each in topic.partitions]
    replicas = Counter(node_id for each in partitions for node_id in each.replicas)
    leaders = Counter(each.leader for each in partitions)
    counts = ([kind[node.id] for node in seen.nodes] for kind in (replicas, leaders))
    return [max(each) - min(each) for each in counts]


def test_three_nodes_grow_to_four_and_lose_one_with_no_anomaly_and_no_error(tmp_path):
    with Cluster(4, directory=tmp_path) as cluster, mq.Admin(cluster.servers) as admin:
        admin.remove_nodes(4)
        assert cluster.wait(4) != 0
        orders, copies = create(cluster, partitions=8), create(cluster, "copies", partitions=2)

        with (
            copying(cluster, orders, copies),
            Load(cluster.servers, orders, burst=8, pause=0.02) as load,
        ):
            load.flows()
            eventually(lambda: "__transactions" in admin.list_topics(internal=True))
            cluster.start(4, config={"data_dir": tmp_path / "empty"})
            assert admin.rebalance(throttle="1MiB")
            admin.wait_for_moves(PATIENCE_SECONDS)
            eventually(lambda: max(spreads(cluster)) <= 1)
            load.flows()

            leaving = describe(cluster).coordinator
            assert admin.remove_nodes(leaving, throttle="1MiB")
            admin.wait_for_moves(PATIENCE_SECONDS)
            cluster.wait(leaving)
            eventually(lambda: max(spreads(cluster)) <= 1)
            load.flows()

        assert len(describe(cluster).nodes) == 3
        assert f"Node {leaving} was removed" in cluster.log(leaving)
        assert segment_files(cluster, leaving) == []
        assert sorted(values(cluster, copies)) == sorted(values(cluster, orders))
        assert admin.describe_coordinator().possible_losses == ()
