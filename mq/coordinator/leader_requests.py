"""Takes a request to a partition's leader, as a client would, and brings back one outcome."""

import math
from collections.abc import Callable
from random import Random
from typing import NamedTuple

from mq.coordinator.effects import RouterRequest, Turn
from mq.protocol.errors import Error, NotLeader, Unavailable
from mq.protocol.metadata import Partition, PartitionId
from mq.protocol.view import View
from mq.protocol.wire import Header, Kind

ANSWER_SECONDS = 1.0
_REQUEST_IDS = (1 << 32) - 1

Done = Callable[[bytes | Error], None]


class _Errand(NamedTuple):
    partition: PartitionId
    leader_epoch: int
    deadline: float
    done: Done


class LeaderRequests:
    def __init__(self, turn: Turn, view: View, random: Random) -> None:
        self._turn = turn
        self._view = view
        self._errands: dict[int, _Errand] = {}
        self._last_id = random.randrange(_REQUEST_IDS)
        """Begins at random, so that an answer from an earlier term matches nothing."""

    @property
    def due(self) -> float:
        return min((errand.deadline for errand in self._errands.values()), default=math.inf)

    def send(self, partition: Partition, kind: Kind, body: bytes, done: Done) -> None:
        """One attempt, which ends in one call of `done`."""
        if partition.leader is None:
            name = self._view.name_of(partition.id)
            done(Unavailable(f"{name} has no leader. Run `mq cluster health`."))
            return
        self._last_id = self._last_id % _REQUEST_IDS + 1
        deadline = self._turn.now + ANSWER_SECONDS
        self._errands[self._last_id] = _Errand(partition.id, partition.leader_epoch, deadline, done)
        route = self._view.shard_of(partition, partition.leader)
        header = Header(kind, self._last_id, route, len(body))
        self._turn.emit(RouterRequest(self._view.nodes[partition.leader].address, header, body))

    def answered(self, request_id: int, answer: bytes | Error) -> None:
        if errand := self._errands.pop(request_id, None):
            errand.done(answer)

    def review(self) -> None:
        """Give up on leaders that are silent, or that lead no longer."""
        for request_id, errand in list(self._errands.items()):
            partition = self._view.partitions.get(errand.partition)
            if partition is None or partition.leader_epoch != errand.leader_epoch:
                self.answered(request_id, NotLeader(f"{self._leader_of(errand)} has changed."))
            elif self._turn.now >= errand.deadline:
                self.answered(request_id, Unavailable(f"{self._leader_of(errand)} is silent."))

    def _leader_of(self, errand: _Errand) -> str:
        return f"The leader of {self._view.name_of(errand.partition)}"
