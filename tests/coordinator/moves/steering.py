"""Starting plans on a rig, and playing the leaders that fill their new replicas."""

import itertools
from collections import Counter

from mq.protocol.moves import DescribeMoves, StartPlan

_ids = itertools.count(1)


def start(rig, goal, throttle=None, dry_run=False):
    return rig.ask(StartPlan(next(_ids), goal, throttle, dry_run))


def status(rig):
    return rig.ask(DescribeMoves())


def catch_up(rig):
    for each in list(rig.view.partitions.values()):
        live = [node_id for node_id in each.replicas if rig.view.nodes[node_id].alive]
        if each.leader and len(live) > len(each.isr):
            rig.propose(each.id, *live)


def finish(rig):
    rig.until(lambda: catch_up(rig) or status(rig).at_rest)


def grow(rig, *node_ids, rack=None):
    for node_id in node_ids:
        rig.add(node_id, rack=rack)
    rig.until(lambda: all(rig.hosts[node_id].node_epoch for node_id in node_ids))


def layout(rig):
    return {each.id: each.replicas for each in rig.view.partitions.values()}


def assert_even(rig):
    partitions = rig.view.partitions.values()
    for counts in (
        Counter(node_id for each in partitions for node_id in each.replicas),
        Counter(each.leader for each in partitions),
    ):
        held = [counts[node_id] for node_id in rig.view.nodes]
        assert max(held) - min(held) <= 1, counts
