"""Key order in a group: a member reports which growths its partitions have passed, and asks the
coordinator about the other members' partitions.

It reports a partition as passed only once its records cannot come again, which a commit ensures.
Otherwise its next owner would repeat a key's old records after its new ones.
"""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING

from mq.client.consumer.group.membership import CommitMode
from mq.client.consumer.group.owned_partition import OwnedPartition
from mq.client.consumer.key_order import GrowthsPassed, ReadProgress, Stall
from mq.client.consumer.partition import PartitionState
from mq.client.consumer.unfinished import UnfinishedRecords
from mq.client.runtime.session import Operation, Session, Task
from mq.protocol.control import TopicInfo
from mq.protocol.errors import InvalidConfig
from mq.protocol.groups import GroupGrowthProgress, GrowthProgress, ShareGrowthProgress
from mq.protocol.metadata import PartitionId

if TYPE_CHECKING:
    from mq.client.consumer.group.member import GroupMember

_ENTRIES_A_REQUEST = 4000
_GAP_SECONDS = (0.02, 1.0)
"""Between two requests: a quarter of the wait so far, within these bounds."""

_NOTHING = GrowthsPassed(0)


@dataclass
class _PartitionProgress:
    """The growths that one owned partition has passed, each named by its leader epoch."""

    committing: int = 0
    ticket: int = 0
    """The commits up to this one make `committing` safe."""

    safe: GrowthsPassed = _NOTHING
    uncommitted_since: float | None = None


class GroupProgress(ReadProgress):
    def __init__(
        self,
        session: Session,
        member: "GroupMember",
        unfinished: UnfinishedRecords,
        commit: CommitMode,
    ) -> None:
        self._session = session
        self._member = member
        self._unfinished = unfinished
        self._commit = commit
        self._by_partition: dict[OwnedPartition, _PartitionProgress] = {}
        self._unreported: dict[OwnedPartition, None] = {}
        self._reported: dict[PartitionId, int] = {}
        self._ended: set[PartitionId] = set()
        self._unsafe_topics: set[int] = set()
        """The topics with an owned partition that has yet to pass safely."""

        self._waiting_since: dict[int, float] = {}
        self._request_at = self._warned_at = -math.inf
        self._task: Task[None] | None = None
        """It begins at the first review, so it costs nothing unless a topic has grown."""

        self._is_closed = False

    def growths_passed(
        self, topic: TopicInfo, partitions: Mapping[int, PartitionState]
    ) -> list[GrowthsPassed]:
        if self._task is None and not self._is_closed:
            self._task = self._session.spawn(self._serve())
        self._unsafe_topics.discard(topic.id)
        found = []
        for number in range(len(topic.partitions)):
            key, partition = PartitionId(topic.id, number), partitions.get(number)
            reported = self._reported.get(key, 0)
            if partition is None:
                found.append(GrowthsPassed(reported, key in self._ended))
                continue
            own = self._update_progress(self._member.owned[partition.id])
            if not partition.knows_boundaries:
                own = GrowthsPassed(max(own.passed, reported))
            found.append(own)
        return found

    def follow(self, topic: TopicInfo, is_waiting: bool) -> bool:
        if not is_waiting:
            self._waiting_since.pop(topic.id, None)
        elif topic.id not in self._waiting_since:
            self._waiting_since[topic.id], self._request_at = self._session.now, -math.inf
            self._session.again()
        return topic.id in self._unsafe_topics

    def stall(self, topic: TopicInfo, partitions: Mapping[int, PartitionState]) -> Stall | None:
        """A program that commits by the count can wait for records that wait for its commit."""
        if len(partitions) == len(topic.partitions):
            return None
        uncommitted = [
            (progress.uncommitted_since, owned.partition.number)
            for owned, progress in self._by_partition.items()
            if progress.uncommitted_since is not None and owned.partition.topic.id == topic.id
        ]
        if not uncommitted:
            return None
        (since, number), session = min(uncommitted), self._session
        text = (
            f"Partition {number} of topic {topic.name!r} is read up to where the topic grew, and "
            f"has had no commit for {session.timeout:g} s. To keep each key in order, the group's "
            "other members wait for one. Commit when a poll comes back empty, too."
        )
        if session.now >= max(since, self._warned_at) + session.timeout:
            self._warned_at = session.now
            session.log(logging.WARNING, "%s", text)
        is_held = any(partition.is_held for partition in partitions.values())
        return Stall(since, InvalidConfig(text)) if is_held else None

    def forget(self, owned: OwnedPartition) -> None:
        self._by_partition.pop(owned, None)
        self._unreported.pop(owned, None)
        self._waiting_since.pop(owned.partition.topic.id, None)  # The next review says it anew.

    def close(self) -> None:
        self._is_closed = True
        if self._task:
            self._task.cancelled = True

    def _update_progress(self, owned: OwnedPartition) -> GrowthsPassed:
        """Update its progress, and return what this member's own partitions may go by."""
        partition, committer = owned.partition, self._member.committer
        progress, key = self._by_partition.setdefault(owned, _PartitionProgress()), partition.id
        finished = reached = 0
        if partition.offset is not None:
            finished = partition.passed_at(self._unfinished.first_unfinished(partition))
            reached = partition.passed_at(partition.position)
        if finished <= progress.committing:
            progress.uncommitted_since = None
        elif self._member.lost is None:
            covered = min(finished, self._cover(owned, progress, finished))
            if covered > progress.committing:
                progress.committing, progress.ticket = covered, committer.ticket
                progress.uncommitted_since = None
        safe = progress.safe.passed
        if committer.has_acknowledged(progress.ticket) and not owned.is_refused:
            safe = progress.committing
        has_stopped = partition.knows_boundaries and partition.has_reached(partition.stop)
        if progress.safe != (passed := GrowthsPassed(safe, has_stopped and safe >= reached)):
            progress.safe, self._unreported[owned] = passed, None
            self._reported[key] = max(self._reported.get(key, 0), safe)
            self._session.again()
        if safe < partition.topic.growths[-1].leader_epoch:
            self._unsafe_topics.add(partition.topic.id)
        own = finished  # Manual commits cover a member's partitions together, whenever they come.
        if self._commit == "after":
            own = min(finished, self._reported.get(key, 0))
        return GrowthsPassed(own, has_stopped and own >= reached)

    def _cover(self, owned: OwnedPartition, progress: _PartitionProgress, finished: int) -> int:
        """How much of what is finished will be safe once the commits so far are acknowledged."""
        partition = owned.partition
        if self._commit == "before":
            return finished
        if owned.offset is None:
            return 0
        if self._commit == "after":
            self._member.commit_done(owned)
            return partition.passed_at(owned.done or 0)
        if not self._unfinished.has_returned(partition, owned.offset):
            return finished
        if (committed := partition.passed_at(owned.offset)) > progress.committing:
            return committed
        if progress.uncommitted_since is None:
            progress.uncommitted_since = self._session.now
        return 0

    def _serve(self) -> Operation[None]:
        session, membership, version = self._session, self._member.membership, 0
        while membership.ended is None:
            # A new coordinator knows nothing of this, and gives the assignment a new version.
            if membership.assignment and membership.assignment.version != version:
                version = membership.assignment.version
                self._unreported = dict.fromkeys(self._by_partition)
            request_at = self._request_at if self._waiting_since else math.inf
            if not self._unreported and session.now < request_at:
                yield request_at
                continue
            entries = []
            for owned in list(islice(self._unreported, _ENTRIES_A_REQUEST)):
                del self._unreported[owned]
                ownership, passed = owned.ownership, self._by_partition[owned].safe
                entries.append(GrowthProgress(ownership.partition, ownership.number, *passed))
            waiting = tuple(self._waiting_since)
            request = ShareGrowthProgress(membership.sender, tuple(entries), waiting)
            if reply := (yield from membership.call(request)):
                self._on_reply(reply)

    def _on_reply(self, reply: GroupGrowthProgress) -> None:
        for topic_id, epochs in reply.epochs.items():
            for number, epoch in enumerate(epochs):
                key = PartitionId(topic_id, number)
                self._reported[key] = max(self._reported.get(key, 0), epoch)
        self._ended = set(reply.ended)
        now, (least, most) = self._session.now, _GAP_SECONDS
        waited = now - max(self._waiting_since.values(), default=now)
        self._request_at = now + min(max(waited / 4, least), most)
