from collections.abc import Callable

from mq.process.supervision import RingPair
from mq.protocol.wire import Header
from mq.replica.effects import Caller
from mq.replica.fetch_response import FetchResponse
from mq.replica.host import ReplicaHost
from mq.shard.ports.table import PortTable
from mq.transport.loop import Loop

class RouterPort:
    """A `RequestPort`."""

    max_cold_reads: int

    def __init__(
        self,
        loop: Loop,
        rings: RingPair,
        ports: PortTable,
        host: ReplicaHost,
        on_sendfile_fetch: Callable[[bytes, Header, memoryview], None] | None = None,
    ) -> None:
        """Only the Kafka listener's rings carry requests of the kind `SENDFILE_FETCH`."""

    @property
    def has_room(self) -> bool: ...
    def send(self, client: bytes, header: bytes, body: bytes | bytearray | memoryview) -> None: ...
    def send_from_cache(self, caller: Caller, response: FetchResponse) -> None: ...
    def drain(self) -> None: ...
