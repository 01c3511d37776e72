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

MAX_WAIT_SECONDS = 4.0
"""Longer than a failover. After it a client is told what the journal waits for."""

MAX_HELD_REPLIES = 30_000
MAX_HELD_REQUESTS = 4096
MAX_BACKLOG_BYTES = 32 << 20
_REQUESTS_PER_TICK = 64


class _HeldRequest(NamedTuple):
    caller: object
    serve: Callable[[], None]
    deadline: float


class _HeldReply(NamedTuple):
    caller: object
    send: Callable[[], None]
    appended: int
    deadline: float


class Gate:
    def __init__(self, turn: Turn, log: StateLog) -> None:
        self._turn = turn
        self._log = log
        self._requests: deque[_HeldRequest] = deque()
        self._replies: deque[_HeldReply] = deque()
        self._has_warned = False

    @property
    def congested(self) -> bool:
        """While it is, nothing more should be appended."""
        backlog_bytes = self._log.backlog_bytes
        return backlog_bytes >= MAX_BACKLOG_BYTES or len(self._replies) >= MAX_HELD_REPLIES

    @property
    def due(self) -> float:
        if self._requests and self._log.loaded:
            return -math.inf
        queues = (self._requests, self._replies)
        return min((queue[0].deadline for queue in queues if queue), default=math.inf)

    @property
    def refusal(self) -> Error | None:
        """What every request gets while the journal has failed or stands still."""
        is_stalled = self._log.stalled_seconds >= MAX_WAIT_SECONDS
        return self._log.failure or (self._delay() if is_stalled else None)

    def admit(self, caller: object, serve: Callable[[], None]) -> None:
        """Call `serve`, now or once the journal is replayed, or else refuse the caller."""
        log = self._log
        if refusal := self.refusal:
            self._turn.emit(Reply(caller, refusal))
        elif self.congested or len(self._requests) >= MAX_HELD_REQUESTS:
            self._turn.emit(Reply(caller, Busy(f"Too much is waiting for {log.topic}.")))
        elif log.loaded:
            serve()
        else:
            self._requests.append(_HeldRequest(caller, serve, self._turn.now + MAX_WAIT_SECONDS))

    def reply(self, caller: object, result: Result) -> None:
        """Send it once all that has been appended so far is durable."""
        self.then(caller, partial(self._turn.emit, Reply(caller, result)))

    def then(self, caller: object, send: Callable[[], None]) -> None:
        """As `reply`, but hand the caller on to `send`, which sees to the answer."""
        deadline = self._turn.now + MAX_WAIT_SECONDS
        self._replies.append(_HeldReply(caller, send, self._log.appended, deadline))

    def release(self) -> None:
        """Call after every event."""
        log, replies = self._log, self._replies
        held = len(replies)
        while replies and replies[0].appended <= log.durable:
            replies.popleft().send()
        log.served(held - len(replies))
        if log.failure:
            self.fail_all(log.failure)

    def tick(self) -> None:
        now, requests, replies = self._turn.now, self._requests, self._replies
        if self._log.loaded:
            for _ in range(min(len(requests), _REQUESTS_PER_TICK)):
                request = requests.popleft()
                self.admit(request.caller, request.serve)
        while requests and requests[0].deadline <= now:
            self._turn.emit(Reply(requests.popleft().caller, self._delay()))
        while replies and replies[0].deadline <= now:
            self._turn.emit(Reply(replies.popleft().caller, self._delay()))
        stalled = self._log.stalled_seconds >= MAX_WAIT_SECONDS and not self._log.failure
        if stalled and not self._has_warned:
            self._turn.emit(LogLine(WARNING, str(self._delay())))
        elif self._has_warned and not stalled and not self._log.failure:
            self._turn.emit(LogLine(INFO, f"{self._log.topic} is available again"))
        self._has_warned = stalled

    def fail_all(self, error: Error) -> None:
        while self._requests:
            self._turn.emit(Reply(self._requests.popleft().caller, error))
        while self._replies:
            self._turn.emit(Reply(self._replies.popleft().caller, error))

    def _delay(self) -> Unavailable:
        log = self._log
        if not log.exists:
            cause = (
                "It has yet to be made, which takes the store, and a second node unless the first "
                "runs with --standalone."
            )
        else:
            cause = str(log.last_error or "It is busy. Try again shortly.")
        return Unavailable(f"The coordinator is waiting for the topic {log.topic}. {cause}")
