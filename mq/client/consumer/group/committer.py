"""A membership's commits: one request at a time, with the latest offset of each partition."""

import math
from itertools import count, islice

from mq.client.consumer.group.membership import GroupMembership
from mq.client.consumer.group.owned_partition import OwnedPartition
from mq.client.runtime.session import Operation, Session
from mq.protocol.groups import Commit, CommitOffsets

_COMMITS_A_REQUEST = 4000
"""With a note in each, they stay below the 1 MiB of a control request."""


class Committer:
    def __init__(self, session: Session, membership: GroupMembership) -> None:
        self.ticket = 0
        """Counts the calls of `store`."""

        self.blocked_since = -math.inf
        """When it last ceased to be clear."""

        self._session = session
        self._membership = membership
        self._queued: dict[OwnedPartition, Commit] = {}
        self._acknowledged = self._barrier = 0
        session.spawn(self._serve())

    @property
    def is_clear(self) -> bool:
        """Whether every barrier has been answered, so that records may be handed out."""
        return self.has_acknowledged(self._barrier)

    def has_acknowledged(self, ticket: int) -> bool:
        """Whether all up to the ticket is durable, or its holding `is_refused`."""
        return self._acknowledged >= ticket

    def store(self, owned: OwnedPartition, offset: int, *, barrier: bool = False) -> None:
        self._queued[owned] = owned.commit(offset)
        self.ticket += 1
        if barrier and self.is_clear:
            self.blocked_since = self._session.now
        if barrier:
            self._barrier = self.ticket
        self._session.again()

    def update(self, owned: OwnedPartition, offset: int, *, barrier: bool = False) -> None:
        """Store it unless nothing would change."""
        if owned.would_change(offset):
            self.store(owned, offset, barrier=barrier)

    def _serve(self) -> Operation[None]:
        membership, sequences = self._membership, count(1)
        while membership.ended is None:
            if not self._queued:
                yield math.inf
                continue
            ticket, queued, self._queued = self.ticket, iter(self._queued.items()), {}
            while share := dict(islice(queued, _COMMITS_A_REQUEST)):
                # After a skip, the old grant's commit would be mistaken for the new one's.
                latest = {commit.partition: owned for owned, commit in share.items()}
                commits = tuple(share[owned] for owned in latest.values())
                request = CommitOffsets(membership.sender, next(sequences), commits)
                if (reply := (yield from membership.call(request))) is None:
                    return
                for partition in latest.keys() & reply.refused:
                    latest[partition].is_refused = True
                for partition in latest.keys() & reply.deleted:
                    latest[partition].is_deleted = True
            self._acknowledged = ticket
