"""Holds administrators' requests: first for their turn, then until every node has the outcome."""

from collections import deque
from dataclasses import dataclass

from mq.coordinator.cluster import admin
from mq.coordinator.effects import Reply, Result, Turn
from mq.protocol.errors import Busy, Error, Unavailable

MAX_OPEN_REQUESTS = 1024
SETTLE_SECONDS = 30.0


@dataclass(frozen=True)
class _Stored:
    reply: Reply
    revision: int
    deadline: float


class AdminQueue:
    def __init__(self, turn: Turn) -> None:
        self._turn = turn
        self._queued: deque[tuple[object, admin.Request]] = deque()
        self._begun: list[object] = []
        """The caller whose request is being stored, unless it was failed meanwhile."""

        self._stored: deque[_Stored] = deque()

    @property
    def any_queued(self) -> bool:
        return bool(self._queued)

    @property
    def any_stored(self) -> bool:
        return bool(self._stored)

    def add(self, caller: object, request: admin.Request) -> None:
        if len(self._queued) + len(self._stored) < MAX_OPEN_REQUESTS:
            self._queued.append((caller, request))
        else:
            error = Busy("The coordinator has too many requests open. Try again shortly.")
            self._turn.emit(Reply(caller, error))

    def begin(self) -> admin.Request:
        caller, request = self._queued.popleft()
        self._begun = [caller]
        return request

    def finish(self, result: Result, revision: int) -> None:
        """The request last begun is decided, and the store has confirmed that as of `revision`."""
        for caller in self._begun:
            reply = Reply(caller, result)
            if isinstance(result, Error):
                self._turn.emit(reply)
            else:
                self._stored.append(_Stored(reply, revision, self._turn.now + SETTLE_SECONDS))
        self._begun = []

    def send_replies(self, settled: int) -> None:
        while self._stored and self._stored[0].revision <= settled:
            self._turn.emit(self._stored.popleft().reply)
        while self._stored and self._stored[0].deadline <= self._turn.now:
            error = Unavailable("The change is stored, but a node has yet to apply it. Try again.")
            self._turn.emit(Reply(self._stored.popleft().reply.caller, error))

    def fail_all(self, error: Error) -> None:
        """With a retriable error: some of them are stored, or may be."""
        stored = [each.reply.caller for each in self._stored]
        for caller in [*stored, *self._begun, *(caller for caller, _ in self._queued)]:
            self._turn.emit(Reply(caller, error))
        self._stored.clear()
        self._begun.clear()
        self._queued.clear()
