"""What a shard needs of anything that brings it requests."""

from typing import Protocol

from mq.protocol.wire import Buffer
from mq.replica.effects import Caller
from mq.replica.fetch_response import FetchResponse

KEY_BYTES = 8
"""A client's name in a shard begins with its port's key, so no port can speak for another's."""


class RequestPort(Protocol):
    max_cold_reads: int
    """Each holds a reply in memory, where a planned answer holds next to nothing."""

    @property
    def has_room(self) -> bool:
        """Whether every earlier reply has left."""

    def send(self, client: bytes, header: bytes, body: Buffer) -> None:
        """Reply. The body must not change afterwards. A port that has closed drops it."""

    def send_from_cache(self, caller: Caller, response: FetchResponse) -> None:
        """Fill the answer and reply with it, or send nothing and raise `WouldBlock`."""

    def drain(self) -> None:
        """Hand the shard one turn's worth of the requests that have come."""
