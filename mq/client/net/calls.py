"""Control requests as operations: to the routers, the coordinator and the leaders."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

import msgspec

from mq.client.net.metadata import Destination, PartitionLeader
from mq.client.net.requests import OVERDUE_SECONDS, Backoff, ReplyOrError, no_reply_error
from mq.client.runtime.session import Operation, Session
from mq.protocol.control import (
    GetMetadata,
    ListOffsets,
    Metadata,
    NoOffsets,
    Offsets,
    Request,
    TopicInfo,
)
from mq.protocol.errors import Error, InvalidRequest, Unavailable, UnknownTopic
from mq.protocol.metadata import PartitionId
from mq.protocol.wire import ROUTER, Kind

Reply = TypeVar("Reply")

_TIMEOUT_SECONDS = 7.0


def sleep(session: Session, until: float) -> Operation[None]:
    while session.now < until:
        yield until


def look_up(session: Session, names: Sequence[str], deadline: float) -> Operation[Metadata]:
    """Metadata, with these topics, that a node gave after this call began."""
    metadata = session.metadata
    metadata.watch(names)
    try:
        number = metadata.refresh()
        while not metadata.has_refreshed(number):
            if metadata.refusal and not metadata.refusal.retriable:
                raise metadata.refusal
            if session.now >= deadline:
                raise metadata.outage() or Unavailable("The cluster does not answer.")
            yield deadline
    finally:
        metadata.unwatch(names)
    assert metadata.latest is not None
    return metadata.latest


def find_topic(session: Session, name: str, deadline: float) -> Operation[TopicInfo]:
    yield from look_up(session, [name], deadline)
    if topic := session.metadata.topics.get(name):
        return topic
    raise session.metadata.missing_topic_error(name)


def add_topic(session: Session, name: str, deadline: float) -> Operation[TopicInfo]:
    """As `find_topic`, for a topic that the caller will watch from now on.

    It first asks one node about that topic alone, at a cost that does not grow with the others.
    """
    metadata = session.metadata
    node = metadata.latest.answered_by if metadata.latest else None
    if name not in metadata.topics and node in metadata.nodes:
        router = Destination(metadata.address_of(node), 0, ROUTER)
        soon = min(deadline, session.now + OVERDUE_SECONDS)
        with suppress(Error):
            reply = yield from ask(session, router, GetMetadata((name,)), soon, lambda: True)
            if topic := metadata.add_topic(reply):
                return topic
    return (yield from find_topic(session, name, deadline))


def ask(
    session: Session,
    destination: Destination,
    request: Request[Reply],
    deadline: float,
    is_current: Callable[[], bool],
    wait: float = 0.0,
    on_sent: Callable[[int], object] | None = None,
) -> Operation[Reply]:
    """One attempt, which ends early once the destination is no longer the right one.

    `on_sent` is told the request's id.
    """
    body = msgspec.json.encode(request)
    reply = yield from send(
        session, destination, Kind.CONTROL, body, deadline, is_current, wait, on_sent
    )
    return request.decode_reply(reply)


def send(
    session: Session,
    destination: Destination,
    kind: Kind,
    body: bytes,
    deadline: float,
    is_current: Callable[[], bool],
    wait: float = 0.0,
    on_sent: Callable[[int], object] | None = None,
) -> Operation[memoryview]:
    """As `ask`, for a request of any kind. The node may hold it for `wait` seconds."""
    requests, address = session.requests, destination.address
    replies: list[ReplyOrError] = []
    request_id = None
    try:
        while not replies:
            if session.now >= deadline or not is_current():
                raise Unavailable(str(no_reply_error(address)))
            if request_id is None and requests.ready(address):
                request_id = requests.send(
                    address,
                    kind,
                    destination.route,
                    [body],
                    replies.append,
                    timeout=_TIMEOUT_SECONDS + wait,
                    expected=wait,
                )
                if on_sent:
                    on_sent(request_id)
            elif request_id is None:
                session.metadata.request_update()
            yield deadline
    finally:
        if request_id is not None:
            requests.abandon(request_id)
    if isinstance(replies[0], Error):
        raise replies[0]
    return replies[0]


def ask_coordinator(
    session: Session, request: Request[Reply], deadline: float, wait: float = 0.0
) -> Operation[Reply]:
    """Repeat a request until the active coordinator has answered it, which may take it `wait`."""
    metadata, backoff = session.metadata, Backoff()
    if metadata.latest is None:
        yield from look_up(session, [], deadline)
    reason: Error = Unavailable("No coordinator answers. See `mq cluster health`.")
    while session.now < deadline:
        if destination := metadata.coordinator():

            def is_current(asked: Destination = destination) -> bool:
                return metadata.coordinator() == asked

            try:
                return (yield from ask(session, destination, request, deadline, is_current, wait))
            except Error as error:
                if not error.retriable:
                    raise
                if session.now < deadline:
                    reason = error
        metadata.request_update()
        yield from sleep(session, min(session.now + backoff.next(), deadline))
    raise metadata.outage() or reason


def list_offsets(
    session: Session,
    topic: TopicInfo,
    leaders: dict[int, PartitionLeader],
    timestamp_ms: int | None,
    deadline: float,
    changes: dict[str, str | None] | None = None,
) -> Operation[dict[int, Offsets | Error]]:
    """One attempt for some partitions of a watched topic, which one shard leads."""
    metadata = session.metadata
    version = metadata.version

    def is_current() -> bool:
        nonlocal version
        if version == metadata.version:
            return True
        version = metadata.version
        latest = metadata.topics.get(topic.name)
        if latest is None or latest.id != topic.id:
            return False
        return all(metadata.leader(latest, n) == leader for n, leader in leaders.items())

    shard = next(iter(leaders.values())).shard
    request = ListOffsets(
        tuple(PartitionId(topic.id, n) for n in leaders), timestamp_ms, changes=changes
    )
    try:
        reply = yield from ask(session, shard, request, deadline, is_current)
        if len(reply) != len(leaders):
            raise InvalidRequest(f"The node at {shard.address} answered for other partitions.")
    except Error as error:
        return dict.fromkeys(leaders, error)
    return {
        number: result.failure.error() if isinstance(result, NoOffsets) else result
        for number, result in zip(leaders, reply, strict=True)
    }


def is_transient(error: Error) -> bool:
    """Whether to retry after a shard's error. Only metadata can say that a topic is gone."""
    return error.retriable or isinstance(error, UnknownTopic)
