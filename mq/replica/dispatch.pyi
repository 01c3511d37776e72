from mq.log import Log
from mq.protocol.metadata import PartitionId
from mq.protocol.wire import Header
from mq.replica.context import ShardContext
from mq.replica.effects import Effect
from mq.replica.replication.fetcher import ReplicaFetcher
from mq.replica.replication.follower_sessions import FollowerSessions
from mq.replica.requests.fetch import FetchRequests
from mq.replica.requests.produce import ProduceRequests

class BaseHost:
    _context: ShardContext
    _produces: ProduceRequests
    _fetches: FetchRequests
    _follower_sessions: FollowerSessions
    _fetcher: ReplicaFetcher
    _active: dict[PartitionId, None]
    """The replicas that a tick looks at, so that idle ones cost nothing."""

    _is_settled: bool
    """Whether `settled_revision` is that of the view."""

    _is_stopped: bool

    def request(self, client: bytes, header: Header, body: memoryview) -> None:
        """Serve a client. The body must be writable, and is not kept."""

    def log_synced(self, log: Log) -> None: ...
    def end_turn(self) -> list[Effect]:
        """Act on what the turn's events changed. Repeat until this returns nothing."""
