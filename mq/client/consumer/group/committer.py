"""A membership's commits: one request at a time, with the latest offset of each partition."""

import math
from itertools import count, islice

from mq.client.consumer.group.membership import GroupMembership
from mq.client.consumer.group.owned_partition import OwnedPartition
from mq.client.runtime.session import Operation, Session, Task
from mq.protocol.groups import Commit, CommitOffsets

_COMMITS_A_REQUEST = 4000
"""With a note in each, they stay below the 1 MiB of a control request."""


_MOST_RECORDS = 1024
_TARGET_SECONDS = 0.05
"""Some 25 commits' worth of time, so committing costs a slow handler a few percent."""


class Committer:
    """A commit that is a *barrier* must be acknowledged before a poll returns more records."""

    def __init__(self, session: Session, membership: GroupMembership) -> None:
        self.ticket = 0
        """Counts the calls of `store`."""

        self.blocked_since = math.inf
        """When it ceased to be clear. Infinity while it is."""

        self._session = session
        self._membership = membership
        self._queued: dict[OwnedPartition, Commit] = {}
        self._acknowledged = self._barrier = 0
        self._sequences = count(1)
        self._sending: Task[None] | None = None

    @property
    def is_clear(self) -> bool:
        """Whether every barrier has been acknowledged, so that a poll may return records."""
        return self._acknowledged >= self._barrier

    def has_acknowledged(self, ticket: int) -> bool:
        """Whether all up to the ticket is durable, or its partition `is_refused`."""
        return self._acknowledged >= ticket

    def store(self, owned: OwnedPartition, offset: int, *, barrier: bool = False) -> None:
        self._queued[owned] = owned.commit(offset)
        self.ticket += 1
        if barrier and self.is_clear:
            self.blocked_since = self._session.now
        if barrier:
            self._barrier = self.ticket
        if self._sending is None or self._sending.done:
            self._sending = self._session.spawn(self._send_queued())
        self._session.again()

    def update(self, owned: OwnedPartition, offset: int, *, barrier: bool = False) -> None:
        """Store it unless nothing would change."""
        if owned.would_change(offset):
            self.store(owned, offset, barrier=barrier)

    def _send_queued(self) -> Operation[None]:
        membership = self._membership
        while self._queued and membership.ended is None:
            ticket, queued, self._queued = self.ticket, iter(self._queued.items()), {}
            while share := dict(islice(queued, _COMMITS_A_REQUEST)):
                # After a skip, the old ownership's commit would be mistaken for the new one's.
                latest = {commit.partition: owned for owned, commit in share.items()}
                commits = tuple(share[owned] for owned in latest.values())
                request = CommitOffsets(membership.sender, next(self._sequences), commits)
                if (reply := (yield from membership.call(request))) is None:
                    return
                for partition in latest.keys() & reply.refused:
                    latest[partition].is_refused = True
                for partition in latest.keys() & reply.deleted:
                    latest[partition].is_deleted = True
            self._acknowledged = ticket
            if self.is_clear:
                self.blocked_since = math.inf


class CommitWindow:
    """How many records one commit covers, where each record must be preceded by a commit."""

    def __init__(self, singles: int = 1) -> None:
        """The first `singles` windows hold one record each."""
        self.size = 1
        self._singles = singles
        self._opened: tuple[float, int] | None = None
        self._records, self._seconds = 0, 0.0

    def open(self, now: float, size: int) -> None:
        self._opened = now, size

    def close(self, now: float) -> None:
        """What was opened has been handled. Small parts add up until they fill a window."""
        if self._opened is None:
            return
        (opened_at, size), self._opened = self._opened, None
        self._singles = max(self._singles - 1, 0)
        self._records += size
        self._seconds += now - opened_at
        if self._seconds > 2 * _TARGET_SECONDS:
            self.size = max(min(int(self._records * _TARGET_SECONDS / self._seconds), self.size), 1)
        elif self._records < self.size:
            return
        elif self._seconds < _TARGET_SECONDS and not self._singles:
            self.size = min(2 * self.size, _MOST_RECORDS)
        self._records, self._seconds = 0, 0.0
