"""Reads planned answers into the buffers that carry them: from the page cache at once, and from
the disk on a helper thread."""

from collections import deque
from collections.abc import Callable

from mq.log import IoThreads, JobResult, WouldBlock
from mq.protocol.errors import Busy
from mq.records import scratch
from mq.replica.effects import SendFetchResponse, SendPeerResponse
from mq.replica.fetch_response import FetchResponse
from mq.shard.peers import Peers
from mq.shard.ports.port import RequestPort

_MAX_WAITING = 4096


class ResponseQueue:
    """The answers to the fetches of one port, which wait here until it has room."""

    def __init__(self, port: RequestPort, workers: IoThreads) -> None:
        self._port = port
        self._workers = workers
        self._awaiting_room: deque[SendFetchResponse] = deque()
        self._awaiting_disk: deque[SendFetchResponse] = deque()
        self._cold_reads = 0

    @property
    def is_idle(self) -> bool:
        return not (self._awaiting_room or self._awaiting_disk)

    @property
    def can_proceed(self) -> bool:
        return self._port.has_room and bool(self._awaiting_room or self._may_read_cold)

    def add(self, effect: SendFetchResponse) -> None:
        if len(self._awaiting_room) + len(self._awaiting_disk) < _MAX_WAITING:
            self._awaiting_room.append(effect)
            return
        caller, answer = effect
        busy = Busy("Too many fetches wait for this shard.")
        self._port.send(caller.client, *caller.header.refusal(busy))
        answer.finish()

    def proceed(self) -> None:
        """Answer for as long as the port has room."""
        while self.can_proceed:
            if self._may_read_cold:
                self._start_cold_read(self._awaiting_disk.popleft())
                continue
            effect = self._awaiting_room.popleft()
            try:
                self._port.send_from_cache(effect.caller, effect.answer)
            except WouldBlock:
                self._awaiting_disk.append(effect)
            else:
                effect.answer.finish()

    def abandon(self) -> None:
        """Let go of what the waiting answers hold."""
        for waiting in (self._awaiting_room, self._awaiting_disk):
            while waiting:
                waiting.popleft().answer.finish()

    @property
    def _may_read_cold(self) -> bool:
        return bool(self._awaiting_disk) and self._cold_reads < self._port.max_cold_reads

    def _start_cold_read(self, effect: SendFetchResponse) -> None:
        caller, answer = effect

        def send(body: memoryview) -> None:
            self._cold_reads -= 1
            self._port.send(caller.client, caller.header.reply(len(body)), body)

        self._cold_reads += 1
        _read_cold(self._workers, answer, scratch(answer.size), send)


def answer_follower(effect: SendPeerResponse, peers: Peers, workers: IoThreads) -> None:
    peer, answer = effect
    buffer = scratch(answer.size)
    try:
        length = answer.fill(buffer, wait=False)
    except WouldBlock:
        _read_cold(workers, answer, buffer, lambda message: peers.answer(peer, message))
    else:
        peers.answer(peer, buffer[:length])
        answer.finish()


def _read_cold(
    workers: IoThreads,
    answer: FetchResponse,
    buffer: memoryview,
    send: Callable[[memoryview], None],
) -> None:
    def filled(outcome: JobResult[int]) -> None:
        send(buffer[: outcome.result()])
        answer.finish()

    workers.submit(lambda: answer.fill(buffer, wait=True), filled)
