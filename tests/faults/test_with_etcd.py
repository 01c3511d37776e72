"""Three nodes whose store is a real etcd."""

import os
import time

import mq
from mq.testing import Cluster
from tests.etcd import Etcd
from tests.faults.load import Load
from tests.faults.observing import await_isr, create, describe, partitions
from tests.waiting import eventually

OUTAGE_SECONDS = float(os.environ.get("MQ_TEST_OUTAGE_SECONDS", 5))
"""The default outlasts every timeout of cluster control."""


def test_a_leader_the_coordinator_and_etcds_leader_die_together(tmp_path):
    with Etcd(tmp_path, members=3) as etcd, Cluster(nodes=3, store=etcd.url) as cluster:
        topic = create(cluster, partitions=3)
        with Load(cluster.servers, topic) as load:
            load.flows()
            victim = describe(cluster).coordinator
            etcd.kill(etcd.leader())
            cluster.kill(victim)
            load.flows()
            eventually(lambda: victim not in {each.leader for each in partitions(cluster, topic)})


def test_produce_and_consume_go_on_while_etcd_is_down(tmp_path):
    with Etcd(tmp_path) as etcd, Cluster(nodes=3, store=etcd.url) as cluster:
        topic = create(cluster, partitions=3)
        create(cluster, "other")
        with Load(cluster.servers, topic) as load, mq.Admin(cluster.servers) as admin:
            etcd.kill(0)
            eventually(lambda: admin.describe_coordinator().store_error)
            back_at = time.monotonic() + OUTAGE_SECONDS
            while time.monotonic() < back_at:
                load.flows()
            with mq.Producer(cluster.servers) as newcomer:
                assert newcomer.send("other", b"first").result().offset == 0
            etcd.start(0)
            create(cluster, "made-afterwards")
            await_isr(cluster, topic, (1, 2, 3))
