"""Times the coordinator's decisions for a large cluster: a failover, and planning moves.

The real core runs alone, over a store in memory, and this file plays its nodes. The times are CPU
time for deciding, encoding and compressing: no network, nor the 2 s in which a node falls silent.
"""

import gc
import itertools
import time
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from random import Random
from statistics import median

from mq.coordinator.core import Coordinator, Request
from mq.coordinator.effects import Effect, Notify, Reply, Result, StoreRead, StoreSwap
from mq.coordinator.store.metadata_log import LeaseHolder
from mq.process.child import GC_THRESHOLD
from mq.protocol import membership
from mq.protocol.control import CreateTopic
from mq.protocol.errors import Error
from mq.protocol.membership import Admitted, Heartbeat, MetadataDeltas, NodeIdentity, Register
from mq.protocol.moves import Goal, Rebalance, RemoveNodes, StartPlan
from mq.protocol.view import View
from perf.cell import Cost

NODES = 90
RACKS = 3
PARTITIONS = 50_000
STEP_SECONDS = 0.25
SHARDS = 16
TOPIC_PARTITIONS = 1000
FAILOVERS = 5


class Bench:
    def __init__(self) -> None:
        self.view = View()
        self.speaking: dict[int, NodeIdentity] = {}
        self.longest_turn_seconds = 0.0
        """The longest that the core went without a call to its store, or an end of work."""

        self._now = 0.0
        self._store: dict[str, bytes] = {}
        self._replies: list[Result] = []
        self._ids = itertools.count(1)
        self._core = Coordinator(
            LeaseHolder(1, "folder-1", "node1:2"),
            cluster_id=None,
            highest_revision=0,
            store_name="memory",
            random=Random(0),
            wall_clock_ms=lambda: 0,
        )
        self._handle(lambda: self._core.tick(self._now))
        self.add_nodes(NODES)
        for _ in range(PARTITIONS // TOPIC_PARTITIONS):
            topic_id = next(self._ids)
            self.ask(CreateTopic(topic_id, f"topic{topic_id}", TOPIC_PARTITIONS, 3, {}))

    def add_nodes(self, count: int) -> None:
        for node_id in range(len(self.view.nodes) + 1, len(self.view.nodes) + count + 1):
            identity = self.speaking[node_id] = NodeIdentity(node_id, f"folder-{node_id}", 1)
            shards = tuple(f"node{node_id}:{3 + number}" for number in range(SHARDS))
            addresses = f"node{node_id}:1", f"node{node_id}:2", shards
            self._hear(Register(identity, None, 0, None, *addresses, f"rack{node_id % RACKS}"))

    def fail_over(self, node_id: int) -> float:
        """The seconds of the step in which the node is found dead."""
        led = [each.id for each in self.view.partitions.values() if each.leader == node_id]
        del self.speaking[node_id]
        seconds = 0.0
        while self.view.nodes[node_id].alive:
            seconds = self._step()
        assert all(self.view.partitions[each].leader not in (None, node_id) for each in led)
        return seconds

    def plan(self, goal: Goal) -> float:
        """The seconds of a dry run."""
        self.longest_turn_seconds, began = 0.0, time.process_time()
        moves = self.ask(StartPlan(next(self._ids), goal, None, dry_run=True))
        assert isinstance(moves, tuple)
        return time.process_time() - began

    def ask(self, request: Request) -> Result:
        self._handle(lambda: self._core.request(None, request, self._now))
        while not self._replies:
            self._step()
        if isinstance(reply := self._replies.pop(), Error):
            raise reply
        return reply

    def _step(self) -> float:
        self._now += STEP_SECONDS
        view, began = self.view, time.process_time()
        for identity in self.speaking.values():
            self._hear(Heartbeat(identity, view.cluster_id, 1, view.revision, view.revision))
        self._handle(lambda: self._core.tick(self._now))
        return time.process_time() - began

    def _hear(self, message: Register | Heartbeat) -> None:
        peer = b"%d" % message.sender.node_id
        self._handle(lambda: self._core.receive(peer, message, self._now))

    def _timed(self, event: Callable[[], list[Effect]]) -> list[Effect]:
        began = time.process_time()
        effects = event()
        self.longest_turn_seconds = max(self.longest_turn_seconds, time.process_time() - began)
        return effects

    def _handle(self, event: Callable[[], list[Effect]]) -> None:
        effects = deque(self._timed(event))
        while effects:
            match effect := effects.popleft():
                case StoreRead() | StoreSwap():
                    effects += self._answer(effect)
                case Notify():
                    membership.encode(effect.notice)
                    self._follow(effect.notice.body)
                case Reply():
                    self._replies.append(effect.result)

    def _answer(self, call: StoreRead | StoreSwap) -> list[Effect]:
        answer: dict[str, bytes] | bool = True
        if isinstance(call, StoreRead):
            answer = {key: kept for key, kept in self._store.items() if key.startswith(call.prefix)}
        else:
            written = (self._store | dict(call.writes)).items()
            self._store = {key: value for key, value in written if value is not None}
        return self._timed(lambda: self._core.store_answered(answer, self._now))

    def _follow(self, body: membership.NoticeBody) -> None:
        if isinstance(body, Admitted):
            body = MetadataDeltas((body.snapshot,))
        for change in body.changes if isinstance(body, MetadataDeltas) else ():
            if change.revision > self.view.revision:
                self.view.apply(change)


def large_cluster(_folder: Path, _seconds: float) -> Iterator[Cost]:
    thresholds = gc.get_threshold()
    gc.set_threshold(GC_THRESHOLD)
    try:
        bench = Bench()
        # Those of one rack, so that no partition loses two replicas.
        times = [bench.fail_over(node) for node in range(2, NODES + 1, RACKS)[:FAILOVERS]]
        work = f"Deciding one node's failover among {NODES}, with {PARTITIONS:,} partitions"
        yield Cost(work, 1000 * median(times), "ms of CPU", at_most=1000)
        bench = Bench()
        yield Cost("Planning a node's removal there", bench.plan(RemoveNodes((2,))), "s")
        for added in (1, NODES - 1):
            bench.add_nodes(added)
            work = f"Planning a rebalance over {len(bench.view.nodes)} nodes"
            yield Cost(work, bench.plan(Rebalance()), "s")
        yield Cost("Its longest turn meanwhile", 1000 * bench.longest_turn_seconds, "ms")
    finally:
        gc.set_threshold(*thresholds)
