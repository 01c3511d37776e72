"""Which growths a group's partitions have passed: a member tells of its own, and asks of the rest.

Other members hear that a partition has passed only once its records cannot come again, which a
commit ensures. Else a successor would repeat a key's old records after its new ones.
"""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING

from mq.client.consumer.group.owned_partition import OwnedPartition
from mq.client.consumer.group.settings import CommitMode
from mq.client.consumer.key_order import GrowthsPassed, Stall
from mq.client.consumer.partition import PartitionState
from mq.client.consumer.unfinished import UnfinishedRecords
from mq.client.runtime.session import Operation, Session
from mq.protocol.control import TopicInfo
from mq.protocol.errors import InvalidConfig
from mq.protocol.groups import GroupGrowthProgress, GrowthProgress, ShareGrowthProgress
from mq.protocol.metadata import PartitionId

if TYPE_CHECKING:
    from mq.client.consumer.group.member import GroupMember

_ENTRIES_A_REQUEST = 4000
_GAP_SECONDS = (0.02, 1.0)
"""Between two questions: a quarter of the wait so far, within these bounds."""

_NOTHING = GrowthsPassed(0)


@dataclass
class _Account:
    """One holding's way past the growths. Each number is a leader epoch, as in `GrowthsPassed`."""

    committing: int = 0
    ticket: int = 0
    """The commits up to this one make `committing` safe."""

    safe: GrowthsPassed = _NOTHING
    uncommitted_since: float | None = None


class GroupProgress:
    def __init__(
        self,
        session: Session,
        member: "GroupMember",
        hand: UnfinishedRecords,
        commit: CommitMode,
    ) -> None:
        self._session = session
        self._member = member
        self._hand = hand
        self._commit = commit
        self._accounts: dict[OwnedPartition, _Account] = {}
        self._untold: dict[OwnedPartition, None] = {}
        self._heard: dict[PartitionId, int] = {}
        self._ended: set[PartitionId] = set()
        self._owing: set[int] = set()
        """The topics with a holding that has yet to pass safely."""

        self._waiting_since: dict[int, float] = {}
        self._ask_at = self._warned_at = -math.inf
        self._task = session.spawn(self._serve())

    def standings(
        self, topic: TopicInfo, streams: Mapping[int, PartitionState]
    ) -> list[GrowthsPassed]:
        self._owing.discard(topic.id)
        standings = []
        for number in range(len(topic.partitions)):
            partition, stream = PartitionId(topic.id, number), streams.get(number)
            heard = self._heard.get(partition, 0)
            if stream is None:
                standings.append(GrowthsPassed(heard, partition in self._ended))
                continue
            own = self._judge(self._member.holdings[stream.partition])
            standings.append(
                own if stream.knows_boundaries else GrowthsPassed(max(own.passed, heard))
            )
        return standings

    def follow(self, topic: TopicInfo, is_waiting: bool) -> bool:
        if not is_waiting:
            self._waiting_since.pop(topic.id, None)
        elif topic.id not in self._waiting_since:
            self._waiting_since[topic.id], self._ask_at = self._session.now, -math.inf
            self._session.again()
        return topic.id in self._owing

    def stall(self, topic: TopicInfo, streams: Mapping[int, PartitionState]) -> Stall | None:
        """A program that commits by the count can wait for records that wait for its commit."""
        if len(streams) == len(topic.partitions):
            return None
        uncommitted = [
            (account.uncommitted_since, holding.stream.number)
            for holding, account in self._accounts.items()
            if account.uncommitted_since is not None and holding.stream.topic.id == topic.id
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
        is_held = any(stream.is_held for stream in streams.values())
        return Stall(since, InvalidConfig(text)) if is_held else None

    def forget(self, holding: OwnedPartition) -> None:
        self._accounts.pop(holding, None)
        self._untold.pop(holding, None)
        self._waiting_since.pop(holding.stream.topic.id, None)  # The next review says it anew.

    def close(self) -> None:
        self._task.cancelled = True

    def _judge(self, holding: OwnedPartition) -> GrowthsPassed:
        """Bring its account up to date, and say what this member's own streams may go by."""
        stream, committer = holding.stream, self._member.committer
        account, partition = self._accounts.setdefault(holding, _Account()), stream.partition
        finished = reached = 0
        if stream.offset is not None:
            finished = stream.passed_at(self._hand.first_undone(stream))
            reached = stream.passed_at(stream.position)
        if finished <= account.committing:
            account.uncommitted_since = None
        elif self._member.lost is None:
            covered = min(finished, self._cover(holding, account, finished))
            if covered > account.committing:
                account.committing, account.ticket = covered, committer.ticket
                account.uncommitted_since = None
        safe = account.safe.passed
        if committer.has_answered(account.ticket) and not holding.is_refused:
            safe = account.committing
        has_stopped = stream.knows_boundaries and stream.has_reached(stream.stop)
        if account.safe != (standing := GrowthsPassed(safe, has_stopped and safe >= reached)):
            account.safe, self._untold[holding] = standing, None
            self._heard[partition] = max(self._heard.get(partition, 0), safe)
            self._session.again()
        if safe < stream.topic.growths[-1].leader_epoch:
            self._owing.add(stream.topic.id)
        own = finished  # Manual commits cover a member's partitions together, whenever they come.
        if self._commit == "after":
            own = min(finished, self._heard.get(partition, 0))
        return GrowthsPassed(own, has_stopped and own >= reached)

    def _cover(self, holding: OwnedPartition, account: _Account, finished: int) -> int:
        """How much of what is finished will be safe once the commits so far are answered."""
        stream = holding.stream
        if self._commit == "before":
            return finished
        if holding.offset is None:
            return 0
        if self._commit == "after":
            self._member.commit_done(holding)
            return stream.passed_at(holding.done or 0)
        if not self._hand.has_handed_out(stream, holding.offset):
            return finished
        if (committed := stream.passed_at(holding.offset)) > account.committing:
            return committed
        if account.uncommitted_since is None:
            account.uncommitted_since = self._session.now
        return 0

    def _serve(self) -> Operation[None]:
        session, membership, version = self._session, self._member.membership, 0
        while membership.ended is None:
            # A new coordinator knows nothing of this, and gives the assignment a new version.
            if membership.assignment and membership.assignment.version != version:
                version, self._untold = membership.assignment.version, dict.fromkeys(self._accounts)
            ask_at = self._ask_at if self._waiting_since else math.inf
            if not self._untold and session.now < ask_at:
                yield ask_at
                continue
            entries = []
            for holding in list(islice(self._untold, _ENTRIES_A_REQUEST)):
                del self._untold[holding]
                grant, standing = holding.grant, self._accounts[holding].safe
                entries.append(GrowthProgress(grant.partition, grant.number, *standing))
            request = ShareGrowthProgress(
                membership.sender, tuple(entries), tuple(self._waiting_since)
            )
            if reply := (yield from membership.ask(request)):
                self._hear(reply)

    def _hear(self, reply: GroupGrowthProgress) -> None:
        for topic_id, epochs in reply.epochs.items():
            for number, epoch in enumerate(epochs):
                partition = PartitionId(topic_id, number)
                self._heard[partition] = max(self._heard.get(partition, 0), epoch)
        self._ended = set(reply.ended)
        now, (least, most) = self._session.now, _GAP_SECONDS
        waited = now - max(self._waiting_since.values(), default=now)
        self._ask_at = now + min(max(waited / 4, least), most)
