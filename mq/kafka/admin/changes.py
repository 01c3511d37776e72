"""What the requests that change topics share: a time limit, and a result for each entry."""

import time
from collections import Counter
from collections.abc import Callable, Coroutine, Hashable, Sequence
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

from kio.schema.errors import ErrorCode

from mq.kafka.broker import Broker
from mq.kafka.call import ApiCall
from mq.kafka.encoding import array
from mq.kafka.error_codes import admin_code_of
from mq.protocol.control import Done, Request
from mq.protocol.errors import Error, InvalidRequest, TimedOut
from mq.protocol.metadata import Topic
from mq.transport.futures import gather

Entry = TypeVar("Entry")
Result = TypeVar("Result")

RETRY_SECONDS = 0.1
_USUAL_SECONDS = 25.0
"""Less than the 30 s for which clients wait by default."""

_LONGEST_SECONDS = 300.0
_AT_ONCE = 32
_STEPS_AT_ONCE = 4 * _AT_ONCE
_MESSAGE_CHARACTERS = 1000


class ChangeResult(NamedTuple):
    code: ErrorCode = ErrorCode.none
    message: str | None = None

    @classmethod
    def of(cls, error: Error | None) -> "ChangeResult":
        if error is None:
            return cls()
        return cls(admin_code_of(error), str(error)[:_MESSAGE_CHARACTERS])


def deadline_of(timeout: timedelta | None) -> float:
    """With a timeout of 0, Kafka replies before it knows the result. mq waits for it anyway."""
    seconds = timeout.total_seconds() if timeout else 0
    return time.monotonic() + (min(seconds, _LONGEST_SECONDS) if seconds > 0 else _USUAL_SECONDS)


class TopicChanges:
    """The changes that one call asks for."""

    def __init__(self, broker: Broker, call: ApiCall, timeout: timedelta | None = None) -> None:
        self._broker = broker
        self._call = call
        self._deadline = deadline_of(timeout)

    async def each(
        self,
        entries: Sequence[Entry],
        subject: Callable[[Entry], Hashable],
        change: Callable[[Entry], Coroutine[Any, Any, None]],
        describe: Callable[[Entry, ChangeResult], Result],
    ) -> tuple[Result, ...]:
        """Make the changes, and return the response's array, with an entry for each subject.

        This raises no `Error`. A subject that is named twice is left as it is, as in Kafka.
        """
        mentions = Counter(map(subject, entries))
        distinct = list({subject(entry): entry for entry in entries}.values())

        async def change_once(entry: Entry) -> None:
            if mentions[subject(entry)] > 1:
                raise InvalidRequest("The request names this more than once. Name it once.")
            await change(entry)

        results: list[ChangeResult] = []
        async for first in self._call.pacer.over(range(0, len(distinct), _AT_ONCE), _STEPS_AT_ONCE):
            failures = await gather(map(change_once, distinct[first : first + _AT_ONCE]))
            results += map(ChangeResult.of, failures)
        return array(lambda pair: describe(*pair), list(zip(distinct, results, strict=True)))

    def topic(self, name: str) -> Topic:
        """Rights come first, so that only those who have some learn whether it exists."""
        self._broker.rights(self._call).require("admin", "topic", name)
        return self._broker.topic(name)

    async def make(self, request: Request[Done]) -> None:
        """The very same request is repeated, which the coordinator tells from another like it."""
        broker, connection = self._broker, self._call.connection
        problem = "The request's timeout ran out."
        while (left := self._deadline - time.monotonic()) > 0:
            try:
                await broker.coordinator.ask_active(connection, request, left)
            except Error as error:
                if not error.retriable or connection.closed:
                    raise
                problem = str(error)
            else:
                return
            await broker.loop.sleep(RETRY_SECONDS)
        raise TimedOut(f"{problem} The change may still be made: check before you repeat it.")
