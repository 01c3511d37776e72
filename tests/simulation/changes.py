"""An operator who drains, rebalances and removes nodes amid the faults, and what must come of it.

A node that is removed is refused on its old folder, and then joins again on an empty one.
"""

from collections import Counter

from mq.client.admin import reassignments
from mq.log.layout import parse_folder
from tests.simulation import convergence
from tests.simulation.events import Violation
from tests.simulation.faults import SPARED
from tests.simulation.shard import ROOT

_THROTTLES = (None, 500, 20_000, 500_000)
_FEWEST_NODES = 3
_TIDY_SECONDS = 0.5


def _ask(world, call, *arguments, **options):
    world.clock.note("admin", "%s%s %s", call.__name__, arguments, options)
    return world.administer(call, *arguments, **options)


def _plan(nemesis, call, *arguments):
    _ask(nemesis.world, call, *arguments, throttle=nemesis.random.choice(_THROTTLES))


def drain(nemesis, node):
    _ask(nemesis.world, reassignments.drain_node, node.id, force=nemesis.random.random() < 0.3)
    nemesis.later(_ask, nemesis.world, reassignments.undrain_node, node.id)


def rebalance(nemesis, _):
    _plan(nemesis, reassignments.rebalance)


def remove_node(nemesis, node):
    if len(nemesis.world.watcher.view.nodes) <= _FEWEST_NODES:
        return SPARED
    return _plan(nemesis, reassignments.remove_nodes, node.id)


def remove_dead_node(nemesis, node):
    if remove_node(nemesis, node) is SPARED:
        return SPARED
    node.kill()
    return nemesis.later(node.start, seconds=5.0)


def set_replicas(nemesis, _):
    shape, random = nemesis.world.shape, nemesis.random
    _plan(nemesis, reassignments.set_replicas, random.choice(shape.topics), random.randint(2, 4))


def change_throttle(nemesis, _):
    _ask(nemesis.world, reassignments.throttle_moves, nemesis.random.choice(_THROTTLES))


def cancel_plan(nemesis, _):
    if nemesis.world.watcher.state.running_plan is None:
        return SPARED
    return _ask(nemesis.world, reassignments.cancel_plan)


WEIGHTS = {
    drain: 2,
    rebalance: 2,
    remove_node: 3,
    remove_dead_node: 1,
    set_replicas: 3,
    change_throttle: 1,
    cancel_plan: 3,
}


class Operating:
    """A workload. Once the faults stop it lets every plan end, and last of all it rebalances."""

    def __init__(self, world):
        self._world = world
        self._state = world.watcher.state
        self._rebalance = None
        world.clock.after(_TIDY_SECONDS, self._tidy)

    def hurry(self):
        pass

    def finish(self):
        self._rebalance = _ask(self._world, reassignments.rebalance, throttle=None)

    def unfinished(self):
        world = self._world
        return world.admin.unfinished() or convergence.unrecovered(world)

    def anomalies(self):
        return []

    def inspect(self):
        view = self._state.view
        self._rebalance.result()
        partitions = view.partitions.values()
        replicas = Counter(node_id for each in partitions for node_id in each.replicas)
        leaders = Counter(each.replicas[0] for each in partitions)
        counts = [replicas[node_id] for node_id in view.nodes]
        if max(counts) - min(counts) > 1:
            raise Violation(f"the replicas are uneven after a rebalance: {replicas}")
        for each in partitions:
            if leaders[each.replicas[0]] - min(leaders[n] for n in each.replicas) > 1:
                raise Violation(f"the leaders are uneven after a rebalance: {leaders}")
        for node in self._world.nodes.values():
            for partition_id, _ in filter(None, map(parse_folder, node.disk.names(ROOT))):
                if node.id not in view.partitions[partition_id].replicas:
                    raise Violation(f"{node} keeps files of {view.name_of(partition_id)}")

    def _tidy(self):
        world, view = self._world, self._state.view
        world.clock.after(_TIDY_SECONDS, self._tidy)
        if world.clock.now < world.faults_end_at or world.admin.unfinished():
            return
        for node in view.nodes.values():
            if node.drained:
                _ask(world, reassignments.undrain_node, node.id)
        if any(each.throttle for each in view.partitions.values()):
            _ask(world, reassignments.throttle_moves, None)
