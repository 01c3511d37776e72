"""Reads planned responses into the buffers that carry them.

The loop reads what is in the page cache at once. For anything else an I/O thread fills a buffer,
and the loop then sends it.
"""

from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING

from mq.log import IoThreads, JobResult, WouldBlock
from mq.protocol.errors import Busy
from mq.records import scratch
from mq.replica.effects import SendFetchResponse, SendPeerResponse
from mq.replica.fetch_response import FetchResponse
from mq.shard.peers import Peers

if TYPE_CHECKING:
    from mq.shard.ports.table import RequestPort

_MAX_WAITING = 4096


class ResponseQueue:
    """The responses to the fetches of one port, which wait here until it has room."""

    def __init__(self, port: "RequestPort", threads: IoThreads) -> None:
        self._port = port
        self._threads = threads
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
        caller, response = effect
        busy = Busy("Too many fetches wait for this shard.")
        self._port.send(caller.client, *caller.header.refusal(busy))
        response.finish()

    def proceed(self) -> None:
        """Send responses for as long as the port has room."""
        while self.can_proceed:
            if self._may_read_cold:
                self._start_cold_read(self._awaiting_disk.popleft())
                continue
            effect = self._awaiting_room.popleft()
            try:
                self._port.send_from_cache(effect.caller, effect.response)
            except WouldBlock:
                self._awaiting_disk.append(effect)
            else:
                effect.response.finish()

    def abandon(self) -> None:
        """Let go of what the waiting responses hold."""
        for waiting in (self._awaiting_room, self._awaiting_disk):
            while waiting:
                waiting.popleft().response.finish()

    @property
    def _may_read_cold(self) -> bool:
        return bool(self._awaiting_disk) and self._cold_reads < self._port.max_cold_reads

    def _start_cold_read(self, effect: SendFetchResponse) -> None:
        caller, response = effect

        def send(body: memoryview) -> None:
            self._cold_reads -= 1
            self._port.send(caller.client, caller.header.reply(len(body)), body)

        self._cold_reads += 1
        _read_cold(self._threads, response, scratch(response.size), send)


def send_to_peer(effect: SendPeerResponse, peers: Peers, threads: IoThreads) -> None:
    peer, response = effect
    buffer = scratch(response.size)
    try:
        length = response.fill(buffer, wait=False)
    except WouldBlock:
        _read_cold(threads, response, buffer, lambda message: peers.send_response(peer, message))
    else:
        peers.send_response(peer, buffer[:length])
        response.finish()


def _read_cold(
    threads: IoThreads,
    response: FetchResponse,
    buffer: memoryview,
    send: Callable[[memoryview], None],
) -> None:
    def filled(job: JobResult[int]) -> None:
        send(buffer[: job.result()])
        response.finish()

    threads.submit(lambda: response.fill(buffer, wait=True), filled)
