"""A consumer's part in transactions: it supplies its positions, and follows the outcome."""

from collections.abc import Callable
from typing import NamedTuple

from mq.client.consumer.group.member import GroupMember
from mq.client.consumer.group.owned_partition import OwnedPartition
from mq.client.consumer.unfinished import UnfinishedRecords
from mq.client.runtime.session import Operation, Session
from mq.protocol.errors import InvalidConfig, PartitionsLost, TransactionAborted
from mq.protocol.groups import Commit, CommittedOffset
from mq.protocol.transactions import GroupOffsets, TransactionResult


class OffsetsToCommit(NamedTuple):
    offsets: GroupOffsets | None = None
    objection: TransactionAborted | None = None
    """Why the transaction must not commit anything."""


class TransactionalOffsets:
    """A producer's transaction calls `enlist`, then `contribute` if it is to commit, then
    `conclude`. The last two run in the consumer's session.
    """

    def __init__(
        self,
        session: Session,
        unfinished: UnfinishedRecords,
        member: Callable[[], GroupMember | None],
        rewind: Callable[[], Operation[None]],
    ) -> None:
        self.must_poll = False
        """Records were taken back, and the user has neither polled nor sought since."""

        self.has_taken_part = False

        self._session = session
        self._unfinished = unfinished
        self._member = member
        self._rewind = rewind
        self._block: object | None = None
        self._offered: dict[OwnedPartition, int] = {}

    @property
    def is_enlisted(self) -> bool:
        return self._block is not None

    def enlist(self, block: object) -> None:
        if self._block is not None:
            raise InvalidConfig(
                "This consumer is part of another transaction. Leave that block first."
            )
        self._block, self.has_taken_part = block, True

    def refuse_commit(self) -> None:
        if self._block is not None:
            raise InvalidConfig(
                "The transaction commits this consumer's offsets when its block ends. "
                "Remove the call of consumer.commit()."
            )

    def contribute(self) -> Operation[OffsetsToCommit]:
        """The offsets after every record that a poll has returned."""
        if (member := self._member()) is None or not member.has_assignment:
            return OffsetsToCommit(None, self._abort_reason(None))
        yield from self._await_commits(member)
        self._offered = _advanced(member)
        commits = []
        for owned, offset in self._offered.items():
            committed = CommittedOffset(offset, owned.partition.epoch_before(offset))
            commits.append(Commit(owned.partition.id, owned.ownership.number, committed))
        offsets = GroupOffsets(member.membership.sender, tuple(commits))
        return OffsetsToCommit(offsets, self._abort_reason(member))

    def conclude(self, block: object, outcome: TransactionResult) -> Operation[None]:
        if self._block is not block:
            return
        member, unfinished, offered = self._member(), self._unfinished, self._offered
        self._block, self._offered = None, {}
        if outcome == "committed":
            for owned, offset in offered.items():
                owned.offset = owned.done = offset
            unfinished.accept()
            unfinished.has_orphans = False
            return
        owned_partitions = member.owned.values() if member else ()
        self.must_poll |= unfinished.has_orphans or any(
            unfinished.has_returned(owned.partition, owned.offset) for owned in owned_partitions
        )
        yield from self._rewind()
        unfinished.forget_returned()
        if member and offered and outcome == "unknown":
            # As a new member it learns the true offsets, and a commit still on its way is refused.
            member.resign("unsure", _unsure(member))

    def _await_commits(self, member: GroupMember) -> Operation[None]:
        """An ordinary commit that arrived after the transaction's would undo it."""
        member.store_starts()
        deadline = self._session.now + self._session.timeout
        while member.lost is None and not member.has_stored_all():
            if self._session.now >= deadline:
                raise TransactionAborted.because(member.membership.outage())
            yield deadline

    def _abort_reason(self, member: GroupMember | None) -> TransactionAborted | None:
        if member and member.lost:
            cause = str(member.lost)
        elif self._unfinished.has_orphans:
            cause = "Its consumer has given up a partition of which it had handed out records."
        elif self.must_poll:
            cause = "The records in hand were taken back when the last transaction failed."
        else:
            return None
        return TransactionAborted.because(f"{cause} Poll again.")


def _advanced(member: GroupMember) -> dict[OwnedPartition, int]:
    located = (o for o in member.owned.values() if None not in (o.offset, o.partition.offset))
    return {o: position for o in located if (position := o.partition.position) != o.offset}


def _unsure(member: GroupMember) -> PartitionsLost:
    return PartitionsLost(
        f"This consumer joins group {member.membership.sender.group!r} again, to learn whether "
        "its last transaction was committed."
    )
