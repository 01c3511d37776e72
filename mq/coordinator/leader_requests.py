"""The coordinator's requests to partition leaders, which it sends as any client would."""

from collections.abc import Callable
from random import Random

from mq.coordinator.effects import RouterRequest, Turn
from mq.protocol.errors import Error, NotLeader, Unavailable
from mq.protocol.metadata import Partition, PartitionId
from mq.protocol.view import View
from mq.protocol.wire import Header, Kind
from mq.transport.rpc import MAX_REQUEST_ID, PendingRequest, RequestTracker

_TIMEOUT_SECONDS = 1.0

Done = Callable[[bytes | Error], None]
_Request = PendingRequest[tuple[PartitionId, int], bytes]
"""Its peer is a partition's leader in one leader epoch."""


class LeaderRequests:
    """The caller reports each reply with `answered`, and calls `review` when the view has changed
    and at `due`."""

    def __init__(self, turn: Turn, view: View, random: Random) -> None:
        self._turn = turn
        self._view = view
        # The ids begin at random, so that a reply to an earlier term's request matches nothing.
        self._tracker: RequestTracker[_Request] = RequestTracker(random.randrange(MAX_REQUEST_ID))

    @property
    def due(self) -> float:
        return self._tracker.next_deadline

    def send(self, partition: Partition, kind: Kind, body: bytes, done: Done) -> None:
        """One attempt, which ends in one call of `done`."""
        if partition.leader is None:
            name = self._view.name_of(partition.id)
            done(Unavailable(f"{name} has no leader. Run `mq cluster health`."))
            return
        leader = partition.id, partition.leader_epoch
        deadline = self._turn.now + _TIMEOUT_SECONDS
        request_id = self._tracker.add(PendingRequest(leader, done, deadline))
        route = self._view.shard_of(partition, partition.leader)
        header = Header(kind, request_id, route, len(body))
        self._turn.emit(RouterRequest(self._view.nodes[partition.leader].address, header, body))

    def answered(self, request_id: int, reply: bytes | Error) -> None:
        self._tracker.complete(request_id, reply)

    def review(self) -> None:
        """Give up on leaders that are silent, or that lead no longer."""
        self._tracker.fail_each(self._failure_of)

    def _failure_of(self, request: _Request) -> Error | None:
        partition_id, leader_epoch = request.peer
        partition = self._view.partitions.get(partition_id)
        if partition is None or partition.leader_epoch != leader_epoch:
            return NotLeader(f"The leader of {self._view.name_of(partition_id)} has changed.")
        if self._turn.now >= request.deadline:
            return Unavailable(f"The leader of {self._view.name_of(partition_id)} is silent.")
        return None


Shard = tuple[int, int] | None
"""A node id and the number of one of its shards, or `None` for a partition without a leader."""


def leader_shard(view: View, partition: Partition) -> Shard:
    """One request can cover all the partitions for which this is equal."""
    leader = partition.leader
    return None if leader is None else (leader, view.shard_of(partition, leader))
