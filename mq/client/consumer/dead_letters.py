"""Dead letters: the headers that say where one came from, and sending one.

A dead letter has its record's key, value and headers, and then these, in this order and as text:

    mq.dlq.version  mq.dlq.topic  mq.dlq.partition  mq.dlq.offset  mq.dlq.timestamp
    mq.dlq.group (null without one)  mq.dlq.attempts  mq.dlq.error
"""

import math
import traceback
from collections.abc import Callable
from typing import NamedTuple

from mq.client.net import calls
from mq.client.producer.accumulator import ProducerSettings, RecordAccumulator
from mq.client.producer.append import PendingRecord
from mq.client.producer.sender import Sender
from mq.client.runtime.session import Operation, Session
from mq.protocol.errors import Error, InvalidConfig, MessageTooLarge, UnsupportedVersion
from mq.protocol.metadata import is_internal
from mq.records import Record, encode_headers

MAX_ERROR_BYTES = 2048
_VERSION = b"1"
_FIELDS = ("version", "topic", "partition", "offset", "timestamp", "group", "attempts", "error")
_NAMES = [f"mq.dlq.{field}" for field in _FIELDS]

Header = tuple[str, bytes | None]


class DeadLetter(NamedTuple):
    """A record that a consumer gave up, and why."""

    record: Record
    """As its consumer read it."""

    group: str | None
    attempts: int
    error: str

    @classmethod
    def of(cls, stored: Record) -> "DeadLetter | None":
        """What a record of a dead-letter topic says, unless something else wrote it."""
        headers = stored.headers
        starts = [index for index, (name, _) in enumerate(headers) if name == _NAMES[0]]
        if not starts:
            return None
        own, added = headers[: starts[-1]], dict(headers[starts[-1] :])
        if (version := added[_NAMES[0]]) != _VERSION:
            raise UnsupportedVersion(
                f"The dead letter at offset {stored.offset} of partition {stored.partition} is "
                f"in version {(version or b'')[:20]!r}, and this release reads 1. Upgrade mq."
            )
        try:
            texts = [(added[name] or b"").decode() for name in _NAMES[1:]]
            topic, partition, offset, timestamp, group, attempts, error = texts
            place = int(partition), int(offset), int(timestamp)
            record = Record(topic, *place, stored.key, stored.value, own)
            return cls(record, group or None, int(attempts), error)
        except (KeyError, ValueError, OverflowError):
            return None

    def headers(self, error_bytes: int) -> list[Header]:
        """Those of the copy, with the error cut to size."""
        record = self.record
        place = record.topic, record.partition, record.offset, record.timestamp
        values = [
            _VERSION,
            *(str(part).encode() for part in place),
            None if self.group is None else self.group.encode(),
            str(self.attempts).encode(),
            _cut(self.error, error_bytes).encode(),
        ]
        return [*record.headers, *zip(_NAMES, values, strict=True)]


def describe_error(error: BaseException) -> str:
    return _cut("".join(traceback.format_exception_only(error)).strip(), MAX_ERROR_BYTES)


def _cut(text: str, size: int) -> str:
    return text[:size].encode(errors="backslashreplace")[:size].decode(errors="ignore")


class DeadLetterSender:
    """Sends on the consumer's own session."""

    def __init__(
        self,
        session: Session,
        is_read: Callable[[str], bool],
        group: str | None,
        wall_clock_ms: Callable[[], int],
    ) -> None:
        self._session = session
        self._is_read = is_read
        self._group = group
        self._wall_clock_ms = wall_clock_ms
        self._buffer: RecordAccumulator | None = None

    def check(self, name: str) -> Operation[None]:
        """Refuse a topic that would not keep dead letters."""
        if self._is_read(name) or is_internal(name):
            reason = "is read by this consumer" if self._is_read(name) else "is internal"
            raise InvalidConfig(f"Topic {name!r} {reason}. Give `dead_letter` a topic of its own.")
        session = self._session
        topic = yield from calls.find_topic(session, name, session.now + session.timeout)
        if topic.config.compacts:
            raise InvalidConfig(
                f"Topic {name!r} is compacted, so a dead letter would replace others of its key. "
                "Give `dead_letter` a topic with cleanup.policy=delete."
            )

    def send(self, name: str, record: Record, error: str, attempts: int) -> Operation[None]:
        """Return once the copy is acknowledged."""
        try:
            yield from self._send(name, DeadLetter(record, self._group, attempts, error))
        except Error as failure:
            raise type(failure)(
                f"Offset {record.offset} of partition {record.partition} of topic "
                f"{record.topic!r} failed with {_cut(error, 200)!r}, and is not committed because "
                f"it could not be copied to topic {name!r}. {failure}",
                maybe_written=failure.maybe_written,
            ) from None

    def _send(self, name: str, letter: DeadLetter) -> Operation[None]:
        session, record = self._session, letter.record
        topic = yield from calls.find_topic(session, name, session.now + session.timeout)
        payload_bytes = len(record.key or b"") + len(record.value or b"")
        least = payload_bytes + len(encode_headers(letter.headers(0)))
        room = topic.config.max_message_bytes - least
        if room < 0:
            raise MessageTooLarge(
                f"With its headers it takes {least:,} bytes. Make room with "
                f"`mq topic alter {name} -c max.message.bytes={least + MAX_ERROR_BYTES}`, "
                "or pass it with `mq group skip`."
            )
        # The length of a longer text takes one more byte to write.
        headers = encode_headers(letter.headers(min(max(room - 1, 0), MAX_ERROR_BYTES)))
        if self._buffer is None:
            self._buffer = Sender(session, ProducerSettings(), lambda *_: None).accumulator
        entry = PendingRecord(record.value, record.key, headers, None, self._wall_clock_ms())
        delivery = yield from self._buffer.send(name, entry)
        yield from self._buffer.flush(math.inf)
        if failure := delivery.exception():
            raise failure
