"""`Consumer.run` as a script: handling each record, retrying it, and giving it up."""

import logging
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from mq.client.consumer.core import PollRequest, PollResult, RetryWait
from mq.client.consumer.dead_letters import DeadLetterSender, describe_error
from mq.client.consumer.deserializer import AnyRecord
from mq.client.consumer.misuse import is_misuse
from mq.client.consumer.reading import Reading
from mq.client.runtime.script import Script, call, perform
from mq.protocol.errors import ClientClosed, DeserializationError
from mq.records import Record

log = logging.getLogger("mq")

_DIED = "The consumer died, or stalled past max_poll_interval, while it handled this record."


@dataclass(frozen=True)
class RetryPolicy:
    retries: int = 3
    backoff: float = 0.1
    max_backoff: float = 30.0
    transient: tuple[type[Exception], ...] = ()
    dead_letter: str | None = None

    def is_transient(self, error: Exception) -> bool:
        cause = error.__cause__ if isinstance(error, DeserializationError) else None
        return isinstance(cause or error, self.transient)


class HandlerLoop:
    def __init__(
        self,
        reading: Reading,
        dead_letters: DeadLetterSender,
        handler: Callable[[AnyRecord], object],
        policy: RetryPolicy,
    ) -> None:
        self._reading = reading
        self._dead_letters = dead_letters
        self._handler = reading.deserializer.ahead_of(handler) if reading.deserializer else handler
        self._policy = policy

    def run(self) -> Script[None]:
        reading, policy = self._reading, self._policy
        retries = None
        if policy.dead_letter is not None:
            yield from perform(self._dead_letters.check(policy.dead_letter))
            retries = policy.retries
        try:
            while result := (
                yield from reading.poll_cursors(PollRequest(math.inf, retries=retries))
            ):
                yield from self._handle_all(result)
        except GeneratorExit:
            raise
        except BaseException:
            # Else the caller's next read, or the end of its `with` block, would finish the record.
            with suppress(ClientClosed):
                yield from perform(reading.core.put_back())
            raise

    def _handle_all(self, result: PollResult) -> Script[None]:
        (cursor,) = result.cursors
        is_handled = True
        if result.is_fatal:
            if record := next(cursor, None):
                is_handled = yield from self._give_up(record, _DIED, result.attempts)
        elif raised := (yield from call(self._handler, cursor)):
            is_handled = yield from self._retry(raised.item, raised.error, result.attempts)
        if not is_handled:
            yield from perform(self._reading.core.put_back())

    def _retry(self, record: Record, error: Exception, attempts: int) -> Script[bool]:
        """Says whether the record was dealt with, and not stopped, skipped or moved first."""
        policy = self._policy
        pause = min(policy.backoff, policy.max_backoff)
        while True:
            if is_misuse(error, policy.transient):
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
            if not (
                yield from self._reading.wait_to_retry(
                    RetryWait(record, pause, kept, then_retry=True)
                )
            ):
                return False
            if not (raised := (yield from call(self._handler, [record]))):
                return True
            error, pause = raised.error, min(2 * pause, policy.max_backoff)

    def _give_up(self, record: Record, error: str, attempts: int) -> Script[bool]:
        topic = self._policy.dead_letter
        assert topic is not None
        if not (
            yield from self._reading.wait_to_retry(RetryWait(record, 0.0, None, then_retry=False))
        ):
            return False
        yield from perform(self._dead_letters.send(topic, record, error, attempts))
        yield from perform(self._reading.core.note_dead_lettered(record))
        log.warning("%s went to topic %r: %r", _name(record), topic, error)
        return True


def _name(record: Record) -> str:
    return f"Offset {record.offset} of partition {record.partition} of topic {record.topic!r}"
