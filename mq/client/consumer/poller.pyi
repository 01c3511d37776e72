from typing import final

from mq.client.consumer.core import RebalanceEvent
from mq.client.consumer.fetcher import Fetcher
from mq.client.consumer.subscription import TopicSubscription
from mq.client.consumer.unfinished import UnfinishedRecords
from mq.client.runtime.session import Operation, Session
from mq.records import RecordCursor

@final
class PollRequest:
    """A request for records. It keeps its deadline when it is repeated after a `RebalanceEvent`."""

    def __init__(
        self,
        timeout: float,
        most: int | None = None,
        gather: float = 0.0,
        retries: int | None = None,
        chained: bool = False,
    ) -> None:
        """
        most     the size of a list, or `None` for records one by one
        gather   how long a list waits to fill
        retries  if given, a record may be blamed for a consumer's death, after so many retries
        chained  whether records that go one by one may come from several fetches
        """

@final
class PollResult:
    cursors: list[RecordCursor]
    """For the caller to read until they stop. There are none if the time ran out."""
    attempts: int
    """How often an earlier consumer has tried the first record."""
    is_fatal: bool
    """The first record has used up its attempts, and the last one ended its consumer."""

class Poller:
    """The base of `ConsumerCore`, whose `_ensure_assigned` and `_explain` it calls."""

    stopped: bool
    """Any thread may set this. Waits then end, and no further record is returned."""
    subscription: TopicSubscription
    unfinished: UnfinishedRecords
    _session: Session
    _fetcher: Fetcher
    def __init__(
        self,
        session: Session,
        fetcher: Fetcher,
        subscription: TopicSubscription,
        unfinished: UnfinishedRecords,
    ) -> None: ...
    def poll(self, request: PollRequest) -> Operation[PollResult | RebalanceEvent | None]:
        """Mark the last records as done, and wait for more. `None` says that there will be none.

        No position moves until the caller reads a cursor, so a cancelled call loses nothing.
        """
    def _refresh_subscription(self) -> None:
        """Have it follow the metadata, if that has changed."""
    def _check_subscription(self) -> None: ...
