"""Holds requests until a journal is replayed, and replies until what they show is durable."""

import math
from collections import deque
from collections.abc import Callable
from functools import partial
from logging import INFO, WARNING
from typing import NamedTuple

from mq.coordinator.effects import LogLine, Reply, Result, Turn
from mq.coordinator.internal_topics.state_log import StateLog
from mq.protocol.errors import Busy, Error, Unavailable

PATIENCE_SECONDS = 4.0
"""Longer than a failover. After it a client is told what the journal waits for."""

MAX_HELD_REPLIES = 30_000
MAX_HELD_REQUESTS = 4096
MAX_BACKLOG_BYTES = 32 << 20
_REQUESTS_PER_TICK = 64


class _Request(NamedTuple):
    caller: object
    serve: Callable[[], None]
    deadline: float


class _Reply(NamedTuple):
    caller: object
    send: Callable[[], None]
    appended: int
    deadline: float


class Gate:
    def __init__(self, turn: Turn, journal: StateLog) -> None:
        self._turn = turn
        self._journal = journal
        self._requests: deque[_Request] = deque()
        self._replies: deque[_Reply] = deque()
        self._complained = False

    @property
    def congested(self) -> bool:
        """While it is, nothing more should be appended."""
        backlog_bytes = self._journal.backlog_bytes
        return backlog_bytes >= MAX_BACKLOG_BYTES or len(self._replies) >= MAX_HELD_REPLIES

    @property
    def due(self) -> float:
        if self._requests and self._journal.loaded:
            return -math.inf
        queues = (self._requests, self._replies)
        return min((queue[0].deadline for queue in queues if queue), default=math.inf)

    @property
    def refusal(self) -> Error | None:
        """What every request gets while the journal has failed or stands still."""
        is_stalled = self._journal.stalled_seconds >= PATIENCE_SECONDS
        return self._journal.failure or (self._delay() if is_stalled else None)

    def admit(self, caller: object, serve: Callable[[], None]) -> None:
        """Call `serve`, now or once the journal is replayed, or else refuse the caller."""
        journal = self._journal
        if refusal := self.refusal:
            self._turn.emit(Reply(caller, refusal))
        elif self.congested or len(self._requests) >= MAX_HELD_REQUESTS:
            self._turn.emit(Reply(caller, Busy(f"Too much is waiting for {journal.topic}.")))
        elif journal.loaded:
            serve()
        else:
            self._requests.append(_Request(caller, serve, self._turn.now + PATIENCE_SECONDS))

    def reply(self, caller: object, result: Result) -> None:
        """Send it once all that has been appended so far is durable."""
        self.then(caller, partial(self._turn.emit, Reply(caller, result)))

    def then(self, caller: object, send: Callable[[], None]) -> None:
        """As `reply`, but hand the caller on to `send`, which sees to the answer."""
        deadline = self._turn.now + PATIENCE_SECONDS
        self._replies.append(_Reply(caller, send, self._journal.appended, deadline))

    def release(self) -> None:
        """Call after every event."""
        journal, replies = self._journal, self._replies
        held = len(replies)
        while replies and replies[0].appended <= journal.durable:
            replies.popleft().send()
        journal.served(held - len(replies))
        if journal.failure:
            self.fail_all(journal.failure)

    def tick(self) -> None:
        now, requests, replies = self._turn.now, self._requests, self._replies
        if self._journal.loaded:
            for _ in range(min(len(requests), _REQUESTS_PER_TICK)):
                request = requests.popleft()
                self.admit(request.caller, request.serve)
        while requests and requests[0].deadline <= now:
            self._turn.emit(Reply(requests.popleft().caller, self._delay()))
        while replies and replies[0].deadline <= now:
            self._turn.emit(Reply(replies.popleft().caller, self._delay()))
        stalled = self._journal.stalled_seconds >= PATIENCE_SECONDS and not self._journal.failure
        if stalled and not self._complained:
            self._turn.emit(LogLine(WARNING, str(self._delay())))
        elif self._complained and not stalled and not self._journal.failure:
            self._turn.emit(LogLine(INFO, f"{self._journal.topic} is available again"))
        self._complained = stalled

    def fail_all(self, error: Error) -> None:
        while self._requests:
            self._turn.emit(Reply(self._requests.popleft().caller, error))
        while self._replies:
            self._turn.emit(Reply(self._replies.popleft().caller, error))

    def _delay(self) -> Unavailable:
        journal = self._journal
        if not journal.exists:
            cause = (
                "It has yet to be made, which takes the store, and a second node unless the first "
                "runs with --standalone."
            )
        else:
            cause = str(journal.hindrance or "It is busy. Try again shortly.")
        return Unavailable(f"The coordinator is waiting for the topic {journal.topic}. {cause}")
