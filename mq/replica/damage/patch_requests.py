"""Serves the batches that a damaged peer asks for, whatever the role here.

A log that does not open, or that was set aside, serves too: it may have the only sound copy.
"""

from dataclasses import dataclass
from functools import partial

from mq.log import Log
from mq.protocol.errors import Error, Failure, OffsetOutOfRange, Unavailable
from mq.protocol.fetch import Refused
from mq.protocol.metadata import PartitionId
from mq.protocol.replication import PATCH_SESSION, PatchRequest, encode_reply_opening
from mq.protocol.stats import Traffic
from mq.replica.context import ShardContext
from mq.replica.effects import SendPeerResponse
from mq.replica.fetch_response import FetchPosition, FetchResponse
from mq.replica.partition import HostedReplicas, LogStatus, Replica

_REPLY_BYTES = 1 << 20


@dataclass
class _Source:
    replica: Replica
    log: Log
    traffic: Traffic

    def may_recover_from(self, error: Error) -> bool:
        return False  # The peer turns to the next, and does not wait.

    def read_failed(self, error: Error) -> None:
        self.replica.read_failed(self.log, error)


class PatchRequests:
    def __init__(self, context: ShardContext, replicas: HostedReplicas) -> None:
        self._context = context
        self._replicas = replicas
        self._salvaging: set[PartitionId] = set()

    def receive(self, peer: bytes, request: PatchRequest) -> None:
        position, below, settled = request
        replica = self._replicas.get(position.partition)
        if replica is None or replica.status is LogStatus.OPENING:
            self._refuse(peer, request, Unavailable("Its log is not open yet."))
            return
        log = replica.log
        if log:
            self._context.scrubber.alert(replica, log, below)
        if not (log and _holds(log, request)):
            self._salvage(peer, request, replica)
        elif settled and log.stable_offset < below:
            self._refuse(peer, request, Unavailable("It does not know them to be committed yet."))
        else:
            source = _Source(replica, log, Traffic())
            self._respond(peer, request).add_records(
                source, FetchPosition(position), below, settled
            )

    def _salvage(self, peer: bytes, request: PatchRequest, replica: Replica) -> None:
        """Read from files that are not the open log. They may be old, and hold what compaction has
        since removed everywhere, so they serve only a peer that can tell that it had the very same
        batches."""
        position, below, settled = request
        if settled:
            self._salvaged(peer, request, b"")
        elif position.partition not in self._salvaging:
            self._salvaging.add(position.partition)
            offsets, done = range(position.offset, below), partial(self._salvaged, peer, request)
            self._context.storage.salvage(position.partition, offsets, replica.log is None, done)

    def _salvaged(self, peer: bytes, request: PatchRequest, batches: bytes) -> None:
        if not request.settled:
            self._salvaging.discard(request.position.partition)
        if batches:
            self._respond(peer, request).add_batches(FetchPosition(request.position), batches)
        else:
            self._refuse(peer, request, OffsetOutOfRange("It does not have those batches."))

    def _refuse(self, peer: bytes, request: PatchRequest, error: Error) -> None:
        self._respond(peer, request).add_notice(
            FetchPosition(request.position), Refused(Failure.of(error))
        )

    def _respond(self, peer: bytes, request: PatchRequest) -> FetchResponse:
        """An empty response, which is sent with what it has when the turn ends."""
        opening = encode_reply_opening(PATCH_SESSION, request.settled)
        response = FetchResponse(_REPLY_BYTES, opening=opening)
        self._context.effects.append(SendPeerResponse(peer, response))
        return response


def _holds(log: Log, request: PatchRequest) -> bool:
    """Whether it has the range, from the same leaders, and no repair has dropped a part of it."""
    position, below, _ = request
    if log.was_repaired or not log.base_offset <= position.offset < below <= log.end_offset:
        return False
    return log.epoch_at(below - 1) == position.last_epoch
