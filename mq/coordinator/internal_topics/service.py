"""What the group coordinator and the transaction coordinator share: serving from an internal topic.

Requests wait until the topic has been replayed, and replies wait until what they show is durable.
"""

import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from functools import partial
from logging import INFO, WARNING
from typing import NamedTuple

from mq.coordinator.effects import LogLine, Reply, Result, Turn
from mq.coordinator.internal_topics.state_log import LoadState, StateLog
from mq.protocol.errors import Busy, Error, Unavailable

MAX_WAIT_SECONDS = 4.0
"""Longer than a failover. After it a client is told why the topic is unavailable."""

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


class InternalTopicService(ABC):
    """One term's service. The caller's duties, for each event and in order:

    1. Pass the event on: a request, a change of the metadata, or `tick` once `due` has come.
    2. Call `end`, which sends the replies that have become durable and starts the next write.

    When the term ends, call `close`.
    """

    def __init__(self, turn: Turn, log: StateLog) -> None:
        self._turn = turn
        self._log = log
        self._requests: deque[_HeldRequest] = deque()
        self._replies: deque[_HeldReply] = deque()
        self._has_warned = False
        self._is_open = False
        """True from the `end` that follows the replay until `close`."""

    @property
    def due(self) -> float:
        if self._requests and self._log.state is LoadState.LOADED:
            return -math.inf
        deadlines = (queue[0].deadline for queue in (self._requests, self._replies) if queue)
        return min(self._log.due, self._work_due() if self._is_open else math.inf, *deadlines)

    @property
    def refusal(self) -> Error | None:
        """What every request gets while the state log has failed or is stalled."""
        is_stalled = self._log.stalled_seconds >= MAX_WAIT_SECONDS
        return self._log.failure or (self._unavailable() if is_stalled else None)

    def tick(self) -> None:
        now, log, requests, replies = self._turn.now, self._log, self._requests, self._replies
        if log.state is LoadState.LOADED:
            for _ in range(min(len(requests), _REQUESTS_PER_TICK)):
                request = requests.popleft()
                self._admit(request.caller, request.serve)
        for held in (requests, replies):
            while held and held[0].deadline <= now:
                self._turn.emit(Reply(held.popleft().caller, self._unavailable()))
        is_stalled = log.stalled_seconds >= MAX_WAIT_SECONDS and not log.failure
        if is_stalled and not self._has_warned:
            self._turn.emit(LogLine(WARNING, str(self._unavailable())))
        elif self._has_warned and not is_stalled and not log.failure:
            self._turn.emit(LogLine(INFO, f"{log.topic} is available again"))
        self._has_warned = is_stalled
        if self._is_open:
            self._do_timed_work()

    def end(self) -> None:
        if self._log.failure:
            self.close(self._log.failure)
            return
        if not self._is_open and self._log.state is LoadState.LOADED:
            self._is_open = True
            self._resume()
        if self._is_open:
            self._advance()
        self._log.advance()

    def close(self, error: Error) -> None:
        """Fail every request that waits."""
        self._is_open = False
        for held in (self._requests, self._replies):
            while held:
                self._turn.emit(Reply(held.popleft().caller, error))

    @abstractmethod
    def _resume(self) -> None:
        """The replay is over: take up what the previous coordinator left unfinished."""

    @abstractmethod
    def _advance(self) -> None:
        """Do what an event has made possible, `_release_replies` included."""

    @abstractmethod
    def _work_due(self) -> float:
        """When `_do_timed_work` has something to do."""

    @abstractmethod
    def _do_timed_work(self) -> None: ...

    @property
    def _is_congested(self) -> bool:
        """While this is true, nothing more should be appended."""
        backlog_bytes = self._log.backlog_bytes
        return backlog_bytes >= MAX_BACKLOG_BYTES or len(self._replies) >= MAX_HELD_REPLIES

    def _admit(self, caller: object, serve: Callable[[], None]) -> None:
        """Call `serve`, now or after the replay, or else refuse. What it raises is the reply."""
        if refusal := self.refusal:
            self._turn.emit(Reply(caller, refusal))
        elif self._is_congested or len(self._requests) >= MAX_HELD_REQUESTS:
            self._turn.emit(Reply(caller, Busy(f"Too much is waiting for {self._log.topic}.")))
        elif self._log.state is LoadState.LOADED:
            try:
                serve()
            except Error as error:
                self._reply(caller, error)
        else:
            self._requests.append(_HeldRequest(caller, serve, self._turn.now + MAX_WAIT_SECONDS))

    def _reply(self, caller: object, result: Result) -> None:
        """Send the result once all that has been appended so far is durable."""
        self._hold(caller, partial(self._turn.emit, Reply(caller, result)))

    def _hold(self, caller: object, send: Callable[[], None]) -> None:
        """As `_reply`, but then call `send`, which takes on the duty to reply."""
        deadline = self._turn.now + MAX_WAIT_SECONDS
        self._replies.append(_HeldReply(caller, send, self._log.appended, deadline))

    def _release_replies(self) -> None:
        log, replies = self._log, self._replies
        held = len(replies)
        while replies and replies[0].appended <= log.durable:
            replies.popleft().send()
        log.note_released(held - len(replies))

    def _unavailable(self) -> Unavailable:
        log = self._log
        if not log.exists:
            cause = (
                "It has yet to be made, which takes the store, and a second node unless the first "
                "runs with --standalone."
            )
        else:
            cause = str(log.last_error or "It is busy. Try again shortly.")
        return Unavailable(f"The coordinator is waiting for the topic {log.topic}. {cause}")
