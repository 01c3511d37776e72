"""Makes each internal topic when it is first needed, and adds replicas as the cluster grows."""

import math
from logging import WARNING
from random import Random

from mq.coordinator import topics
from mq.coordinator.draft import Draft
from mq.coordinator.effects import Log, Turn
from mq.coordinator.moves.single import IsDropping, move
from mq.coordinator.state import Entry
from mq.protocol.control import MoveReplicas
from mq.protocol.errors import Busy, Error
from mq.protocol.metadata import PartitionId, Topic
from mq.protocol.settings import UNLIMITED, TopicConfig

OFFSETS = "__offsets"
TRANSACTIONS = "__transactions"
NAMES = (OFFSETS, TRANSACTIONS)

CONFIG = TopicConfig(cleanup_policy="compact", segment_bytes=8 << 20, retention_ms=UNLIMITED)
"""Only full segments are compacted, so small ones keep a replay short."""

RETRY_SECONDS = 1.0


class InternalTopics:
    def __init__(self, turn: Turn, is_dropping: IsDropping, random: Random) -> None:
        self.due = -math.inf
        """When to call `decide`."""

        self._turn = turn
        self._is_dropping = is_dropping
        self._random = random
        self._wanted: set[str] = set()
        self._complaint = ""

    def want(self, name: str) -> None:
        if name not in self._wanted:
            self._wanted.add(name)
            self.due = -math.inf

    def follow(self, entry: Entry) -> None:
        if entry.change.nodes or entry.plan:  # A cancelled plan may have undone a topic's growth.
            self.due = -math.inf

    def decide(self, draft: Draft) -> bool:
        """Draft the next step into an empty draft, which is void unless this returns True."""
        view = draft.state.view
        try:
            for name in NAMES:
                if name in view.topic_ids:
                    if self._add_replicas(draft, PartitionId(view.topic_ids[name], 0)):
                        return True
                elif name in self._wanted:
                    topic = Topic(self._random.randrange(1, 1 << 53), name, 0, CONFIG)
                    topics.grow(draft, topic, 1, topics.default_replica_count(draft), self._random)
                    return True
        except Error as error:
            self.due = self._turn.now + RETRY_SECONDS
            if not error.retriable and str(error) != self._complaint:
                self._complaint = str(error)
                self._turn.emit(Log(WARNING, f"An internal topic has to wait. {error}"))
        else:
            self.due = math.inf
        return False

    def _add_replicas(self, draft: Draft, partition_id: PartitionId) -> bool:
        """By a move, so that the minimum ISR rises only once the newcomers have joined."""
        target = draft.destination(partition_id)
        spare = sorted(
            n.id for n in draft.nodes.values() if n.takes_replicas and n.id not in target
        )
        if not spare or len(target) >= topics.default_replica_count(draft):
            return False
        if draft.notes(partition_id).planned:
            raise Busy("The running plan moves it first.")
        racks = [draft.nodes[node_id].rack for node_id in target]
        loads = draft.state.loads
        added = min(
            spare, key=lambda n: (racks.count(draft.nodes[n].rack), len(loads[n].partitions))
        )
        move(draft, MoveReplicas(partition_id, (*target, added)), self._is_dropping)
        return True
