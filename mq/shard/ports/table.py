"""The ports that a shard serves, and the way from a response back to its client's port."""

from itertools import count
from typing import Protocol

from mq.log import IoThreads
from mq.protocol.wire import Buffer
from mq.replica.effects import Caller, SendFetchResponse
from mq.replica.fetch_response import FetchResponse
from mq.shard.response_queue import ResponseQueue

KEY_BYTES = 8
"""A client's name in a shard begins with its port's key, so no port can speak for another's."""


class RequestPort(Protocol):
    """What a shard needs of anything that brings it requests."""

    max_cold_reads: int
    """Each holds a reply in memory, where a planned response holds next to nothing."""

    @property
    def has_room(self) -> bool:
        """Whether every earlier reply has left."""

    def send(self, client: bytes, header: bytes, body: Buffer) -> None:
        """Reply. The body must not change afterwards. A port that has closed drops it."""

    def send_from_cache(self, caller: Caller, response: FetchResponse) -> None:
        """Fill the response and reply with it, or send nothing and raise `WouldBlock`."""

    def drain(self) -> None:
        """Hand the shard one turn's worth of the requests that have come."""


class PortTable:
    def __init__(self, threads: IoThreads) -> None:
        self._threads = threads
        self._numbers = count()
        self.by_key: dict[bytes, RequestPort] = {}
        self._queues: dict[bytes, ResponseQueue] = {}
        self.pending: dict[bytes, ResponseQueue] = {}
        """The queues that are not empty."""

    def add(self, port: RequestPort) -> bytes:
        """Returns the port's key, which is never given again."""
        key = next(self._numbers).to_bytes(KEY_BYTES, "little")
        self.by_key[key], self._queues[key] = port, ResponseQueue(port, self._threads)
        return key

    def remove(self, key: bytes) -> None:
        """Replies to its clients are dropped from now on."""
        del self.by_key[key]
        self.pending.pop(key, None)
        self._queues.pop(key).abandon()

    def queue_response(self, effect: SendFetchResponse) -> None:
        key = effect.caller.client[:KEY_BYTES]
        if queue := self._queues.get(key):
            queue.add(effect)
            self.pending[key] = queue
        else:
            effect.response.finish()

    @property
    def can_proceed(self) -> bool:
        return any(queue.can_proceed for queue in self.pending.values())

    def proceed(self) -> None:
        """Send the waiting responses of each port that has room."""
        for key, queue in list(self.pending.items()):
            queue.proceed()
            if queue.is_idle:
                self.pending.pop(key, None)

    def drain(self) -> None:
        for port in list(self.by_key.values()):
            port.drain()
