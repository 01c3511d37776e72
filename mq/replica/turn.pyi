from mq.auth.authorizer import Authorizer
from mq.log import Log, Storage
from mq.log.io.space import DiskSpace
from mq.protocol.metadata import Partition, PartitionId
from mq.protocol.view import View
from mq.replica.context import Clock, ShardContext, ShardMetrics
from mq.replica.effects import Effect

class BaseContext:
    clock: Clock
    storage: Storage
    space: DiskSpace
    metrics: ShardMetrics
    view: View
    authorizer: Authorizer
    effects: list[Effect]
    roles: dict[PartitionId, Role]
    """The leader or follower of each partition that has one here."""

    changed: dict[PartitionId, None]
    """An ordered set: the partitions to which something rare has happened in this turn, such as a
    new role, a proposal or a deletion. All that watches them is told when the turn ends."""

    def wall_ms(self) -> int:
        """As it was first read in this turn."""

class Role:
    """A replica as the leader or a follower, for one leader epoch."""

    _context: ShardContext
    state: Partition
    log: Log

    def __init__(self, context: ShardContext, state: Partition, log: Log) -> None: ...
