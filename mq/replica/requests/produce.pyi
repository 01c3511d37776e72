from mq.protocol.control import AddPartitionsOnLeader
from mq.replica.context import ShardContext
from mq.replica.effects import Caller
from mq.replica.partition import HostedReplicas

class ProduceRequests:
    def __init__(self, context: ShardContext, replicas: HostedReplicas) -> None: ...
    def add_partitions(self, caller: Caller, request: AddPartitionsOnLeader) -> None:
        """The coordinator has added partitions to a transaction, which may now write to them."""
