"""Counts the stored records that a change to a topic's settings would remove.

The leaders say where retention would cut. Markers and compaction leave offsets without a record,
so the records are read and counted, up to a bound. Past it each offset counts, as an upper limit.
"""

import math
from contextlib import suppress

from mq.client.net.offsets import fetch_from
from mq.client.runtime.session import Operation, Session
from mq.protocol.control import Offsets, TopicInfo
from mq.protocol.errors import Error
from mq.protocol.fetch import Expired
from mq.protocol.settings import UNLIMITED, TopicConfig
from mq.records import RecordCursor

MAX_READ_RECORDS = 200_000
MAX_READ_BYTES = 64 << 20
_FETCH_BYTES = 1 << 20


def keeps_less(old: TopicConfig, new: TopicConfig) -> bool:
    return any(now < before for before, now in zip(_limits(old), _limits(new), strict=True))


def compacts_more(old: TopicConfig, new: TopicConfig) -> bool:
    is_sooner = new.min_compaction_lag_ms < old.min_compaction_lag_ms
    return new.compacts and (is_sooner or not old.compacts)


def _limits(config: TopicConfig) -> list[float]:
    limits = config.retention_ms, config.retention_bytes
    return [each if config.deletes and each != UNLIMITED else math.inf for each in limits]


class RemovedRecordCounter:
    def __init__(self, session: Session, topic: TopicInfo, new: TopicConfig) -> None:
        self._session = session
        self._topic = topic
        self._new = new
        self._records_left, self._bytes_left = MAX_READ_RECORDS, MAX_READ_BYTES
        self._deadline = session.now + session.timeout
        self.removed = 0
        self.exact = True

    def add(self, number: int, offsets: Offsets) -> Operation[None]:
        cut = min(max(offsets.start_if_changed or 0, offsets.start), offsets.end)
        compacts = compacts_more(self._topic.config, self._new)
        offset, stop = offsets.start, offsets.end if compacts else cut
        keys: set[int] = set()
        with suppress(Error):  # What cannot be read counts by its offsets.
            while offset < min(stop, offsets.stable) and self._may_read():
                found = yield from fetch_from(
                    self._session, self._topic, number, offset, _FETCH_BYTES, committed=True
                )
                if found is None:
                    break
                if isinstance(found, Expired):
                    offset = found.start_offset
                    continue
                self._bytes_left -= len(found.batches)
                records = RecordCursor(found.batches, self._topic.name, number, offset)
                offset = self._count(records, cut, stop, keys) or found.next_offset
        if offset < stop:
            self.removed += stop - offset
            self.exact = False

    def _count(self, records: RecordCursor, cut: int, stop: int, keys: set[int]) -> int | None:
        """Return the offset of the first record that is left uncounted, if any is."""
        for record in records:
            if record.offset >= stop or self._records_left <= 0:
                return record.offset
            self._records_left -= 1
            if record.offset < cut:
                self.removed += 1
            elif record.key is not None:
                if (key := hash(record.key)) in keys:
                    self.removed += 1
                    self.exact &= not self._new.min_compaction_lag_ms  # It may be too young.
                keys.add(key)
        return None

    def _may_read(self) -> bool:
        has_time = self._session.now < self._deadline
        return self._records_left > 0 and self._bytes_left > 0 and has_time
