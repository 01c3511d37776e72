"""Reads a topic's offsets, and single records, without a consumer."""

from collections import defaultdict

from mq.client.net import calls
from mq.client.net.metadata import Destination, PartitionLeader
from mq.client.net.requests import Backoff
from mq.client.runtime.session import Operation, Session
from mq.protocol import fetch
from mq.protocol.control import Offsets, TopicInfo
from mq.protocol.errors import Error, Unavailable
from mq.protocol.fetch import Expired, Fetch, Position, Records, Refused
from mq.protocol.metadata import PartitionId
from mq.protocol.wire import Kind
from mq.records import Record, RecordCursor

_PEEK_BYTES = 16 << 10


def topic_offsets(
    session: Session,
    name: str,
    deadline: float,
    timestamp_ms: int | None = None,
    changes: dict[str, str | None] | None = None,
) -> Operation[tuple[TopicInfo, dict[int, Offsets]]]:
    """A topic, and the offsets of each partition that has a leader. Retries until the deadline."""
    backoff = Backoff()
    offsets: dict[int, Offsets] = {}
    session.metadata.watch([name])
    try:
        while True:
            topic = yield from calls.find_topic(session, name, deadline)
            by_shard: dict[Destination, dict[int, PartitionLeader]] = defaultdict(dict)
            for number in range(len(topic.partitions)):
                if number not in offsets and (leader := session.metadata.leader(topic, number)):
                    by_shard[leader.shard][number] = leader
            results: dict[int, Offsets | Error] = {}
            for leaders in by_shard.values():
                results |= yield from calls.list_offsets(
                    session, topic, leaders, timestamp_ms, deadline, changes
                )
            offsets |= {n: found for n, found in results.items() if isinstance(found, Offsets)}
            errors = {n: error for n, error in results.items() if isinstance(error, Error)}
            if not errors:
                return topic, offsets
            retry_at = session.now + backoff.next()
            for number, error in errors.items():
                if not calls.is_transient(error) or retry_at >= deadline:
                    raise session.metadata.explain(topic, number, error)
            yield from calls.sleep(session, retry_at)
    finally:
        session.metadata.unwatch([name])


def first_record(
    session: Session, topic: TopicInfo, number: int, offsets: range
) -> Operation[Record | None]:
    """The first record in a range below the partition's end, if one is there and has a leader."""
    offset = offsets.start
    while offset < offsets.stop:
        found = yield from fetch_from(session, topic, number, offset, _PEEK_BYTES)
        if found is None:
            break
        if isinstance(found, Expired):
            offset = found.start_offset
        elif record := next(RecordCursor(found.batches, topic.name, number, offset), None):
            return record if record.offset in offsets else None
        else:
            offset = found.next_offset
    return None


def fetch_from(
    session: Session,
    topic: TopicInfo,
    number: int,
    offset: int,
    max_bytes: int,
    *,
    committed: bool = False,
) -> Operation[Records | Expired | None]:
    """Fetch from an offset below the partition's end. `None` means that it has no leader."""
    deadline, backoff = session.now + session.timeout, Backoff()
    while leader := session.metadata.leader(topic, number):
        position = Position(PartitionId(topic.id, number), leader.epoch, offset, None)
        request = Fetch(0, max_bytes, [position], committed)
        try:
            return (yield from _fetch_once(session, leader, request, deadline))
        except Error as error:
            if not calls.is_transient(error) or session.now >= deadline:
                raise
        yield from calls.sleep(session, session.now + backoff.next())
        topic = yield from calls.find_topic(session, topic.name, deadline)
    return None


def _fetch_once(
    session: Session, leader: PartitionLeader, request: Fetch, deadline: float
) -> Operation[Records | Expired]:
    body = fetch.encode_request(request)
    reply = yield from calls.send(session, leader.shard, Kind.FETCH, body, deadline, lambda: True)
    for _, found in fetch.decode_reply(reply):
        if isinstance(found, Refused):
            raise found.failure.error()
        if isinstance(found, Records | Expired):
            return found
    raise Unavailable(f"The node at {leader.shard.address} has yet to serve this offset.")
