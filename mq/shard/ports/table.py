"""The ports that a shard now serves, and the way from a reply back to its client's port."""

from itertools import count

from mq.log import IoThreads
from mq.replica.effects import Reply, SendFetchResponse
from mq.shard.ports.port import KEY_BYTES, RequestPort
from mq.shard.response_queue import ResponseQueue


class PortTable:
    def __init__(self, threads: IoThreads) -> None:
        self._threads = threads
        self._numbers = count()
        self._ports: dict[bytes, RequestPort] = {}
        self._pending: dict[bytes, ResponseQueue] = {}
        self._queues: dict[bytes, ResponseQueue] = {}

    def add(self, port: RequestPort) -> bytes:
        """Returns the port's key, which is never given again."""
        key = next(self._numbers).to_bytes(KEY_BYTES, "little")
        self._ports[key], self._queues[key] = port, ResponseQueue(port, self._threads)
        return key

    def remove(self, key: bytes) -> None:
        """Replies to its clients are dropped from now on."""
        del self._ports[key]
        self._pending.pop(key, None)
        self._queues.pop(key).abandon()

    def reply(self, reply: Reply) -> None:
        if port := self._ports.get(reply.client[:KEY_BYTES]):
            port.send(*reply)

    def queue_response(self, effect: SendFetchResponse) -> None:
        key = effect.caller.client[:KEY_BYTES]
        if queue := self._queues.get(key):
            queue.add(effect)
            self._pending[key] = queue
        else:
            effect.response.finish()

    @property
    def can_proceed(self) -> bool:
        return any(queue.can_proceed for queue in self._pending.values())

    def proceed(self) -> None:
        """Answer the fetches of each port that has room."""
        for key, queue in list(self._pending.items()):
            queue.proceed()
            if queue.is_idle:
                self._pending.pop(key, None)

    def drain(self) -> None:
        for port in list(self._ports.values()):
            port.drain()
