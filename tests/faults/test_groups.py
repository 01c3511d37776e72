"""A group, while its coordinator is harmed."""

import os
import signal

import mq
from mq.testing import Cluster
from tests.faults.observing import create
from tests.waiting import eventually


def test_a_coordinator_that_is_restarted_on_its_node_costs_no_member_its_place():
    revoked, lost = [], []
    with Cluster() as cluster:
        topic = create(cluster, partitions=2)
        options = {"group": "billing", "session_timeout": 5}
        callbacks = {"on_revoke": revoked.append, "on_lost": lost.append}
        with (
            mq.Consumer(cluster.servers, topic, **options, **callbacks) as first,
            mq.Consumer(cluster.servers, topic, **options) as second,
        ):
            assert len(first.assignment()) == 2
            os.kill(cluster.processes(1)["coordinator"], signal.SIGKILL)  # with the open heartbeat
            second.assignment()
            eventually(lambda: first.poll(0.05) or revoked or lost)
            assert (len(revoked), lost) == (1, [])
