"""A partition that a member owns: its committed offset, and the metadata that goes with that."""

from enum import Enum, auto

import msgspec

from mq.client.consumer.partition import PartitionState
from mq.protocol.groups import Commit, CommittedOffset, PartitionOwnership


class OwnershipState(Enum):
    """Where a partition is in a rebalance. `GroupMember` makes the transitions, during a poll.

    From     To        When
    (new)    READING   an assignment lists it. `on_assign` runs
    READING  REVOKED   an assignment leaves it out, or the consumer closes. `on_revoke` runs
    REVOKED  RELEASED  the poll goes on after that callback, and queues the last commit
    either   RELEASED  the member is lost (`on_lost` runs), or an operator skips a record. After
                       a skip a new `OwnedPartition` takes its place, with no callback
    """

    READING = auto()
    REVOKED = auto()
    RELEASED = auto()


class AttemptsNote(msgspec.Struct, frozen=True, tag="mq.attempts.1"):
    """A commit's metadata: what has been tried on the records from its offset up to `end`."""

    end: int
    deaths: int
    """The consumers that died while these records were among several that they could be on."""

    attempts: int
    """On the record before `end`, alone. With none, the note is about several records."""


class BacklogNote(msgspec.Struct, frozen=True, tag="mq.backlog.1"):
    """A commit's metadata: the group begins with whatever is left from its offset up to `end`."""

    end: int


_decode = msgspec.json.Decoder(AttemptsNote | BacklogNote).decode


def backlog_metadata(backlog: range) -> str:
    return msgspec.json.encode(BacklogNote(backlog.stop)).decode() if backlog else ""


class OwnedPartition:
    def __init__(self, ownership: PartitionOwnership, partition: PartitionState) -> None:
        self.ownership = ownership
        self.partition = partition
        self.name = partition.topic.name, partition.number
        self.state = OwnershipState.READING
        self.offset = ownership.committed.offset if ownership.committed else None
        """The latest one committed, or on its way to be."""

        self.done = self.offset
        """How far the records were done when that was last committed automatically."""

        self.is_refused = False
        """The coordinator has refused a commit, and the next assignment will say why."""

        self.is_deleted = False
        """It was refused because its topic is gone, so no commit matters any more."""

        self.is_abandoned = ownership.abandoned
        self._metadata = ownership.committed.metadata if ownership.committed else ""
        note = _decode_note(self._metadata)
        # An owner that vanished may have been handling records of the backlog.
        if isinstance(note, BacklogNote) and self.offset is not None and not self.is_abandoned:
            partition.backlog = range(self.offset, note.end)
        self.note = note if isinstance(note, AttemptsNote) and self.is_abandoned else None
        """Counts the attempts that are over."""

        self.attempt_note: AttemptsNote | None = None
        """Stands in for `note` during an attempt, and will be true if this process dies."""

        self.suspect = self.note if self.note and not self.note.attempts else None
        """The records that the last owner died among."""

    def would_change(self, offset: int) -> bool:
        """Whether a commit of this offset would say anything new."""
        latest = offset, self._metadata_at(offset)
        return latest != (self.offset, self._metadata) or self._recovers_at(offset)

    def commit(self, offset: int) -> Commit:
        """The commit for an offset, which counts as this partition's from now on."""
        self.offset, self._metadata = offset, self._metadata_at(offset)
        self.is_abandoned = self.is_abandoned and not self._recovers_at(offset)
        committed = CommittedOffset(offset, self.partition.epoch_before(offset), self._metadata)
        recovered = self.ownership.abandoned and not self.is_abandoned
        return Commit(self.ownership.partition, self.ownership.number, committed, recovered)

    def _metadata_at(self, offset: int) -> str:
        note = self.attempt_note or self.note
        if note and offset < note.end:
            return msgspec.json.encode(note).decode()
        backlog = self.partition.backlog
        return backlog_metadata(backlog) if offset == backlog.start else ""

    def _recovers_at(self, offset: int) -> bool:
        # No earlier owner can have read past the end that the partition had when it came here.
        end = self.partition.first_end
        return self.is_abandoned and end is not None and offset >= end


def _decode_note(metadata: str) -> AttemptsNote | BacklogNote | None:
    try:
        return _decode(metadata) if metadata else None
    except ValueError:
        return None  # The metadata is another client's.
