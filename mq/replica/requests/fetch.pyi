from collections.abc import Callable

from mq.log import Log
from mq.protocol.fetch import Fetch
from mq.protocol.metadata import PartitionId
from mq.replica.context import ShardContext
from mq.replica.effects import Caller
from mq.replica.fetch_response import FetchPosition, FetchResponse, PartitionRead
from mq.replica.partition import HostedReplicas

IDLE_SECONDS: float
"""The router cannot tell that a client has left, so a session ends after this long idle."""

class ConsumerSession:
    new_response: Callable[[int, Callable[[list[PartitionRead]], None]], FetchResponse]
    waits_past_end: bool
    """Whether a position beyond the log's end waits for its record, or is out of range."""

    @property
    def positions(self) -> dict[PartitionId, FetchPosition]: ...

def visible_end(log: Log, committed: bool) -> int:
    """A reader of committed records stops before the first transaction that may yet abort."""

class FetchRequests:
    def __init__(self, context: ShardContext, replicas: HostedReplicas) -> None: ...
    def receive(self, caller: Caller, body: memoryview) -> None: ...
    def session_for(self, client: bytes, request: Fetch) -> ConsumerSession: ...
    def add_fetch(
        self,
        session: ConsumerSession,
        caller: Caller,
        request: Fetch,
        positions: list[FetchPosition],
    ) -> None:
        """The positions are those of the request."""

    def remove(self, session: ConsumerSession, partition: PartitionId) -> None: ...
    def wake(self, partition: PartitionId) -> None:
        """Mark a partition as ready in each session that can get something from it."""

    def tick(self, now: float) -> None: ...
    def end_wait(self, client: bytes) -> None: ...
    def end(self, client: bytes) -> None: ...
    def end_all(self) -> None:
        """Make every consumer begin a new session, as its key or its rights may be gone."""
