"""Passing records through the user's deserializers, on the thread that reads.

A record is deserialized from a copy of its cursor, and counts as returned only afterwards. So one
that fails, or is interrupted, is still the next in its partition, and no commit passes it.
"""

from collections.abc import Callable, Sequence
from typing import Any

from mq.client.consumer.buffer import take
from mq.client.consumer.dead_letters import describe_error
from mq.client.consumer.unfinished import UnfinishedRecords
from mq.protocol.errors import DeserializationError
from mq.records import Record, RecordCursor
from mq.records.record import deserialized

AnyRecord = Record[Any, Any]
Function = Callable[[bytes], object] | None


class Deserializer:
    def __init__(self, of_key: Function, of_value: Function) -> None:
        self._of_key = of_key
        self._of_value = of_value

    def convert(self, raw: Record) -> AnyRecord:
        """A key or a value that is `None` stays so."""
        part, of_key, of_value = "key", self._of_key, self._of_value
        try:
            key = raw.key if of_key is None or raw.key is None else of_key(raw.key)
            part = "value"
            value = raw.value if of_value is None or raw.value is None else of_value(raw.value)
        except Exception as error:
            raise _failure(raw, part, error) from error
        return deserialized(raw, key, value)

    def ahead_of(self, handler: Callable[[AnyRecord], object]) -> Callable[[Record], object]:
        """For `run`, which retries and dead-letters the record as it is stored."""
        return lambda raw: handler(self.convert(raw))

    def take(self, cursors: Sequence[RecordCursor], most: int) -> list[AnyRecord]:
        """Take a list. A failure is raised only when no good record comes before it."""
        counts: list[int] = []
        converted: list[AnyRecord] = []
        try:
            for raw in take((cursor.copy() for cursor in cursors), most, counts):
                converted.append(self.convert(raw))
        except DeserializationError:
            if not converted:
                raise
        returned = 0
        for cursor, count in zip(cursors, counts, strict=False):
            # It skips fewer if it has been suspended meanwhile.
            skipped = cursor.skip(min(count, len(converted) - returned))
            returned += skipped
            if skipped < count:
                break
        return converted[:returned]

    def take_next(self, unfinished: UnfinishedRecords) -> AnyRecord | None:
        """The next record of the current poll, or `None` if it has no more."""
        cursor = unfinished.iterated
        while cursor is not None:
            if (raw := next(cursor.copy(), None)) is not None:
                record = self.convert(raw)
                return record if cursor.skip(1) else None
            cursor = unfinished.move_on()
        return None

    def try_next(self, unfinished: UnfinishedRecords) -> AnyRecord | None:
        """A failure is left to the next poll, by when the record before it counts as done."""
        try:
            return self.take_next(unfinished)
        except DeserializationError:
            return None


def _failure(raw: Record, part: str, cause: Exception) -> DeserializationError:
    error = DeserializationError(
        f"The {part} at offset {raw.offset} of partition {raw.partition} of topic {raw.topic!r} "
        f"cannot be deserialized: {describe_error(cause)[:500]!r}. To pass it, call "
        f"seek({raw.topic!r}, {raw.partition}, {raw.offset + 1}), or give run() a dead_letter."
    )
    error.record = raw
    return error
