"""When a segment is old enough to roll, and when it leaves the log.

Age counts from when this replica stored the batches. Record timestamps play no part, so a
producer's wrong clock can neither delete records early nor keep them for ever.
"""

from typing import NamedTuple

from mq.log.contents import Contents
from mq.log.segment import Segment
from mq.protocol.settings import UNLIMITED, TopicConfig


class Expiry(NamedTuple):
    segments: int
    """How many of the oldest segments go now. It may include the active one."""

    next_ms: int | None
    """When the next is due. In the past if only the stable offset keeps it."""


def date_recovered_segments(contents: Contents, now_ms: int) -> None:
    """Recovery has no clock, so what it found counts as written at the next tick."""
    for segment in contents.unsaved:
        if segment.size_bytes and segment.first_append_ms is None:
            segment.first_append_ms = now_ms
        if segment.size_bytes and segment.last_append_ms is None:
            segment.last_append_ms = now_ms


def roll_due_ms(active: Segment, config: TopicConfig) -> int | None:
    """No segment stays active beyond `retention.ms`, or a trickle would keep it from expiring."""
    if active.size_bytes == 0 or active.first_append_ms is None:
        return None
    if config.retention_ms == UNLIMITED or not config.deletes:
        return active.first_append_ms + config.segment_ms
    return active.first_append_ms + min(config.segment_ms, config.retention_ms)


def find_expired(contents: Contents, config: TopicConfig, below: int, now_ms: int) -> Expiry:
    left_bytes = contents.size_bytes
    for count, segment in enumerate(contents.segments):
        left_bytes -= segment.size_bytes
        if segment.size_bytes == 0:
            return Expiry(count, None)
        if segment.next_offset <= contents.deleted_below:
            due_ms = now_ms
        elif not config.deletes:
            return Expiry(count, None)
        elif config.retention_bytes != UNLIMITED and left_bytes >= config.retention_bytes:
            due_ms = now_ms
        elif config.retention_ms != UNLIMITED:
            if segment.last_append_ms is None:
                segment.last_append_ms = now_ms
            due_ms = segment.last_append_ms + config.retention_ms
        else:
            return Expiry(count, None)
        if due_ms > now_ms or segment.next_offset > below:
            return Expiry(count, due_ms)
    return Expiry(len(contents.segments), None)
