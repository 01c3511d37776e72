from typing import final

from mq.client.consumer.group.committer import Committer
from mq.client.consumer.group.membership import GroupMembership, GroupSettings
from mq.client.consumer.group.owned_partition import OwnedPartition
from mq.client.consumer.unfinished import UnfinishedRecords
from mq.client.runtime.session import Session
from mq.protocol.errors import Error
from mq.protocol.metadata import PartitionId

@final
class PollTimer:
    """Tells whether the user is stuck on a record, or has not polled for `max_poll_interval`.

    Within `with`, the user waits for the consumer and so cannot stall.
    """

    def __init__(
        self, session: Session, unfinished: UnfinishedRecords, max_poll_interval: float
    ) -> None: ...
    def __enter__(self) -> None: ...
    def __exit__(self, *_: object) -> None: ...
    def failed(self) -> None:
        """The record counts as stuck at once."""

class MemberChecks:
    """The base of `GroupMember`, which it calls when there is something to do."""

    membership: GroupMembership
    committer: Committer
    owned: dict[PartitionId, OwnedPartition]
    _session: Session
    _settings: GroupSettings
    _unfinished: UnfinishedRecords
    _resignation: Error | None
    _unstarted: list[OwnedPartition]
    _lacks_metadata: bool
    def __init__(
        self,
        session: Session,
        settings: GroupSettings,
        membership: GroupMembership,
        committer: Committer,
        poll_timer: PollTimer,
    ) -> None: ...
    @property
    def lost(self) -> Error | None:
        """Why the member owns nothing any more."""
    @property
    def is_session_valid(self) -> bool:
        """Whether it is certain that nobody else has been given its partitions."""
    def advance(self) -> float: ...
    def _note_update(self) -> None:
        """The member has acted on the latest assignment and metadata."""
