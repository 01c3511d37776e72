"""`Consumer.run` as a script: it calls the handler, retries a record, and dead-letters it."""

import logging
import math
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain

from mq.client.consumer.arguments import RetryPolicy
from mq.client.consumer.calls import ConsumerCalls
from mq.client.consumer.core import RetryWait
from mq.client.consumer.dead_letters import DeadLetterSender, describe_error
from mq.client.consumer.deserializer import AnyRecord
from mq.client.consumer.group.core import GroupConsumerCore
from mq.client.consumer.poller import PollRequest, PollResult
from mq.client.runtime.script import Script, call, perform
from mq.protocol import errors
from mq.records import Record

log = logging.getLogger("mq")

_DIED = "The consumer died, or stalled past max_poll_interval, while it handled this record."


_MISUSES = (
    errors.InvalidConfig,
    errors.ClientClosed,
    errors.Fenced,
    errors.Unauthorized,
    errors.UnknownTopic,
    errors.UnknownGroup,
    errors.UnsupportedVersion,
    errors.InvalidRequest,
)
_CALLERS = (
    *("mq.client.consumer.api", "mq.aio.consumer", "mq.client.consumer.deserializer"),
    "mq.client.producer.append.Appender._send",
)
"""A compiled function of the user's has no frame, so what it raises seems to come from these
modules and functions."""


class HandlerLoop:
    def __init__(
        self,
        calls: ConsumerCalls,
        dead_letters: DeadLetterSender,
        handler: Callable[[AnyRecord], object],
        policy: RetryPolicy,
    ) -> None:
        self._calls = calls
        self._dead_letters = dead_letters
        self._handler = calls.deserializer.ahead_of(handler) if calls.deserializer else handler
        self._policy = policy

    def run(self) -> Script[None]:
        calls, policy = self._calls, self._policy
        retries = None
        if policy.dead_letter is not None:
            yield from perform(self._dead_letters.check(policy.dead_letter))
            retries = policy.retries
        request = partial(PollRequest, math.inf, retries=retries, chained=True)
        try:
            while result := (yield from calls.poll_cursors(request())):
                yield from self._handle_all(result)
        except GeneratorExit:
            raise
        except BaseException:
            # Else the next poll, or the end of the `with` block, would mark the record as done.
            with suppress(errors.ClientClosed):
                yield from perform(calls.core.put_back())
            raise

    def _handle_all(self, result: PollResult) -> Script[None]:
        cursor, is_handled = result.cursors[0], True
        if result.is_fatal:
            if record := next(cursor, None):
                is_handled = yield from self._give_up(record, _DIED, result.attempts)
        else:
            following = iter(self._calls.core.unfinished.move_on, None)
            records = chain(cursor, chain.from_iterable(following))
            if raised := (yield from call(self._handler, records)):
                is_handled = yield from self._retry(raised.item, raised.error, result.attempts)
        if not is_handled:
            yield from perform(self._calls.core.put_back())

    def _retry(self, record: Record, error: Exception, attempts: int) -> Script[bool]:
        """Says whether the record was dealt with, and not stopped, skipped or moved first."""
        policy = self._policy
        pause = min(policy.backoff, policy.max_backoff)
        while True:
            if _is_misuse(error, policy.transient):
                raise error
            attempts += not policy.is_transient(error)
            if attempts > policy.retries and not policy.is_transient(error):
                if policy.dead_letter is None:
                    raise error
                return (yield from self._give_up(record, describe_error(error), attempts))
            log.warning(
                "%s failed, and is tried again in %g s: %r",
                *(_name(record), pause, describe_error(error)),
            )
            kept = None if policy.dead_letter is None else attempts
            wait = RetryWait(record, pause, kept, then_retry=True)
            if not (yield from self._calls.wait_to_retry(wait)):
                return False
            if not (raised := (yield from call(self._handler, [record]))):
                return True
            error, pause = raised.error, min(2 * pause, policy.max_backoff)

    def _give_up(self, record: Record, error: str, attempts: int) -> Script[bool]:
        topic = self._policy.dead_letter
        assert topic is not None
        wait = RetryWait(record, 0.0, None, then_retry=False)
        if not (yield from self._calls.wait_to_retry(wait)):
            return False
        yield from perform(self._dead_letters.send(topic, record, error, attempts))
        if isinstance(core := self._calls.core, GroupConsumerCore):
            yield from perform(core.commit_dead_lettered(record))
        log.warning("%s went to topic %r: %r", _name(record), topic, error)
        return True


def _name(record: Record) -> str:
    return f"Offset {record.offset} of partition {record.partition} of topic {record.topic!r}"


def _is_misuse(error: BaseException, transient: tuple[type[Exception], ...]) -> bool:
    """Whether the program is to blame for a handler's error, and not the record.

    Such an error would come with every record, so to retry and dead-letter would empty the topic
    into the dead letters. A kind that the user lists by name as `transient` is expected to pass.
    """
    expected = tuple(kind for kind in transient if issubclass(kind, _MISUSES))
    return any(
        _is_wrong_type(each) or (isinstance(each, _MISUSES) and not isinstance(each, expected))
        for each in _with_causes(error)
    )


def _is_wrong_type(error: BaseException) -> bool:
    """Whether it was the SDK that refused an argument."""
    if not isinstance(error, TypeError):
        return False
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if not frames:
        return False
    module, function = str(frames[-1].f_globals.get("__name__")), frames[-1].f_code.co_name
    return module.startswith("mq.") and module not in _CALLERS and function not in _CALLERS


def _with_causes(error: BaseException) -> Iterator[BaseException]:
    waiting, seen = [error], set()
    while waiting:
        if id(each := waiting.pop()) in seen:
            continue
        seen.add(id(each))
        yield each
        if each.__cause__ is not None:
            waiting.append(each.__cause__)
        if isinstance(each, BaseExceptionGroup):
            waiting += each.exceptions
        elif isinstance(each, errors.DeliveryError):
            waiting += each.failures
