"""The ports that a shard now serves, and the way from a reply back to its client's port."""

from itertools import count

from mq.log import IoThreads
from mq.replica.effects import Reply, SendFetchResponse
from mq.shard.ports.port import KEY_BYTES, RequestPort
from mq.shard.response_queue import ResponseQueue


class PortTable:
    def __init__(self, workers: IoThreads) -> None:
        self._workers = workers
        self._numbers = count()
        self._ports: dict[bytes, RequestPort] = {}
        self._answering: dict[bytes, ResponseQueue] = {}
        self._answers: dict[bytes, ResponseQueue] = {}

    def add(self, port: RequestPort) -> bytes:
        """Returns the port's key, which is never given again."""
        key = next(self._numbers).to_bytes(KEY_BYTES, "little")
        self._ports[key], self._answers[key] = port, ResponseQueue(port, self._workers)
        return key

    def remove(self, key: bytes) -> None:
        """Replies to its clients are dropped from now on."""
        del self._ports[key]
        self._answering.pop(key, None)
        self._answers.pop(key).abandon()

    def reply(self, reply: Reply) -> None:
        if port := self._ports.get(reply.client[:KEY_BYTES]):
            port.send(*reply)

    def answer(self, effect: SendFetchResponse) -> None:
        key = effect.caller.client[:KEY_BYTES]
        if answers := self._answers.get(key):
            answers.add(effect)
            self._answering[key] = answers
        else:
            effect.answer.finish()

    @property
    def can_proceed(self) -> bool:
        return any(answers.can_proceed for answers in self._answering.values())

    def proceed(self) -> None:
        """Answer the fetches of each port that has room."""
        for key, answers in list(self._answering.items()):
            answers.proceed()
            if answers.is_idle:
                self._answering.pop(key, None)

    def drain(self) -> None:
        for port in list(self._ports.values()):
            port.drain()
