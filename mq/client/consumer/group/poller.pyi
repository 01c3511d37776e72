from mq.client.consumer.core import RebalanceEvent
from mq.client.consumer.group.checks import PollTimer
from mq.client.consumer.group.member import GroupMember
from mq.client.consumer.group.membership import GroupSettings
from mq.client.consumer.group.transactions import TransactionalOffsets
from mq.client.consumer.poller import Poller

SENDS_CHECK_SECONDS: float

class GroupPoller(Poller):
    """A base of `GroupConsumerCore`, which it calls for all that is rare."""

    member: GroupMember | None
    _poll_timer: PollTimer
    _transactional: TransactionalOffsets
    _sends_failed_at: float
    _is_closing: bool
    _has_failed: bool
    """The unfinished records will stay so, and a callback's `commit()` must leave them out."""
    def advance(self) -> float: ...
    def _prepare(self, settings: GroupSettings) -> None:
        """Call it once, after the constructor."""
    def _joined(self) -> GroupMember: ...
    def _check_outage(self, member: GroupMember) -> float:
        """Raise an outage once in each timeout, or say when that is due."""
    def _finish(self) -> None: ...
    def _next_event(self) -> RebalanceEvent | None:
        """The next callback to run."""
