"""Reads planned answers into the buffers that carry them: from the page cache at once, and from
the disk on a helper thread."""

from collections import deque
from collections.abc import Callable

from mq.cluster import envelope
from mq.log import Outcome, Workers, WouldBlock
from mq.protocol.errors import Busy
from mq.records import scratch
from mq.replica.answer import Answer
from mq.replica.effects import AnswerFetch, AnswerPull
from mq.ring import RingWriter
from mq.shard.peers import Peers

_MAX_COLD_READS = 4
"""For consumers. Each holds a reply in memory, where a planned answer holds next to nothing."""

_MAX_WAITING = 4096


class Answers:
    def __init__(self, replies: RingWriter, peers: Peers, workers: Workers) -> None:
        self._replies = replies
        self._peers = peers
        self._workers = workers
        self._awaiting_ring: deque[AnswerFetch] = deque()
        self._awaiting_disk: deque[AnswerFetch] = deque()
        self._cold_reads = 0

    @property
    def can_proceed(self) -> bool:
        return not self._replies.backlog_bytes and bool(self._awaiting_ring or self._may_read_cold)

    def to_consumer(self, effect: AnswerFetch) -> None:
        if len(self._awaiting_ring) + len(self._awaiting_disk) < _MAX_WAITING:
            self._awaiting_ring.append(effect)
            return
        (client, header), answer = effect
        refusal, body = header.refusal(Busy("Too many fetches wait for this shard."))
        self._replies.send(envelope.opening(client, refusal), body)
        answer.finish()

    def to_follower(self, effect: AnswerPull) -> None:
        peer, answer = effect
        buffer = scratch(answer.size)
        try:
            length = answer.fill(buffer, wait=False)
        except WouldBlock:
            self._read_cold(answer, buffer, lambda message: self._peers.answer(peer, message))
        else:
            self._peers.answer(peer, buffer[:length])
            answer.finish()

    def proceed(self) -> None:
        """Answer consumers for as long as the ring has room."""
        while self.can_proceed:
            if self._may_read_cold:
                self._start_cold_read(self._awaiting_disk.popleft())
                continue
            effect = self._awaiting_ring.popleft()
            try:
                self._send_hot(effect)
            except WouldBlock:
                self._replies.abort()
                self._awaiting_disk.append(effect)

    @property
    def _may_read_cold(self) -> bool:
        return bool(self._awaiting_disk) and self._cold_reads < _MAX_COLD_READS

    def _send_hot(self, effect: AnswerFetch) -> None:
        (client, header), answer = effect
        body_at = envelope.opening_bytes(client)
        slot = self._replies.reserve(body_at + answer.size)
        buffer = scratch(body_at + answer.size) if slot is None else slot
        length = answer.fill(buffer[body_at:], wait=False)
        buffer[:body_at] = envelope.opening(client, header.reply(length))
        if slot is None:
            self._replies.send(buffer[: body_at + length])
        else:
            self._replies.commit(body_at + length)
        answer.finish()

    def _start_cold_read(self, effect: AnswerFetch) -> None:
        (client, header), answer = effect

        def send(body: memoryview) -> None:
            self._cold_reads -= 1
            self._replies.send(envelope.opening(client, header.reply(len(body))), body)

        self._cold_reads += 1
        self._read_cold(answer, scratch(answer.size), send)

    def _read_cold(
        self, answer: Answer, buffer: memoryview, send: Callable[[memoryview], None]
    ) -> None:
        def filled(outcome: Outcome[int]) -> None:
            send(buffer[: outcome.result()])
            answer.finish()

        self._workers.submit(lambda: answer.fill(buffer, wait=True), filled)
