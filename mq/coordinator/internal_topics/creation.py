"""Makes each internal topic when it is first needed, and has topics fill up as nodes join."""

import math
from logging import WARNING
from random import Random

from mq.coordinator.cluster import topics
from mq.coordinator.cluster.draft import Draft
from mq.coordinator.cluster.state import MetadataEntry
from mq.coordinator.effects import LogLine, Turn
from mq.coordinator.moves import default_replicas
from mq.coordinator.moves.move import IsDropping
from mq.protocol.errors import Busy, Error
from mq.protocol.metadata import Topic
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
        self._last_warning = ""

    def want(self, name: str) -> None:
        if name not in self._wanted:
            self._wanted.add(name)
            self.due = -math.inf

    def follow(self, entry: MetadataEntry) -> None:
        if entry.change.nodes or entry.plan:  # A cancelled plan may have undone a topic's growth.
            self.due = -math.inf

    def decide(self, draft: Draft) -> bool:
        """Draft the next step into an empty draft, which is void unless this returns True."""
        view = draft.state.view
        try:
            for name in NAMES:
                if name in self._wanted and name not in view.topic_ids:
                    topics.require_peers(draft)
                    topic = Topic(self._random.randrange(1, 1 << 53), name, 0, CONFIG)
                    topics.grow(draft, topic, 1, topics.default_replica_count(draft), self._random)
                    return True
            if default_replicas.add_replicas(draft, self._is_dropping):
                return True
        except Error as error:
            self.due = self._turn.now + RETRY_SECONDS
            if not isinstance(error, Busy) and str(error) != self._last_warning:
                self._last_warning = str(error)
                self._turn.emit(
                    LogLine(
                        WARNING, f"An internal topic, or a further replica, has to wait. {error}"
                    )
                )
        else:
            self.due = math.inf
        return False
