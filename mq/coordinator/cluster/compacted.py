"""Keeps compaction and growth apart.

Compaction works within a partition. A key that growth has moved would keep its old value in the
partition that it left, and have it again once its tombstone was gone from the other.
"""

from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import msgspec

from mq.coordinator.leader_requests import LeaderRequests, leader_shard
from mq.protocol.control import AddPartitions, AlterTopic, ListOffsets, NoOffsets, Offsets
from mq.protocol.errors import Error, InvalidConfig, InvalidPartitionCount, Unavailable
from mq.protocol.metadata import Partition, Topic
from mq.protocol.view import View
from mq.protocol.wire import Kind

Done = Callable[[Error | None], None]
_Check = Callable[[Topic, Offsets], Error | None]


def check(view: View, leaders: LeaderRequests, request: object, done: Done) -> None:
    """Tell `done` why the request is refused, if it is. That may take a reply from each leader."""
    topic = view.topics.get(request.id) if isinstance(request, AddPartitions | AlterTopic) else None
    if topic is None or topic.internal:
        done(None)
    elif isinstance(request, AddPartitions) and _grows_compacted(topic, request):
        _check_on_leaders(view, leaders, topic, _check_empty, done)
    elif isinstance(request, AlterTopic) and topic.growths and _begins_compaction(topic, request):
        _check_on_leaders(view, leaders, topic, _check_all_since_growth, done)
    else:
        done(None)


def _grows_compacted(topic: Topic, request: AddPartitions) -> bool:
    return topic.config.compacts and request.total > topic.partition_count


def _begins_compaction(topic: Topic, request: AlterTopic) -> bool:
    with suppress(Error):  # Drafting the change will say what is wrong with it.
        config = topic.config.altered(request.config)
        config = config.with_policies(request.add_policies, request.drop_policies)
        return config.compacts and not topic.config.compacts
    return False


def _check_empty(topic: Topic, offsets: Offsets) -> Error | None:
    if offsets.epoch_end is None:
        return Unavailable(f"A leader of topic {topic.name!r} is changing. Try again shortly.")
    if offsets.start >= offsets.epoch_end[1]:  # Records that are not yet committed count too.
        return None
    return InvalidPartitionCount(
        f"Topic {topic.name!r} is compacted and holds records, so it cannot grow: a key that moved "
        "would keep its old value in the partition that it left, even after its deletion. Create "
        "a topic with more partitions, copy the records into it, and switch the clients over."
    )


def _check_all_since_growth(topic: Topic, offsets: Offsets) -> Error | None:
    last = offsets.boundaries[-1] if offsets.boundaries else None
    if last is None or last.leader_epoch < topic.growths[-1].leader_epoch:
        return Unavailable(f"Topic {topic.name!r} has only just grown. Try again shortly.")
    if offsets.start >= last.offset:
        return None
    return InvalidConfig(
        f"Topic {topic.name!r} holds records from before it grew, so it cannot be compacted: a "
        "key that moved would keep its old value in the partition that it left, even after its "
        "deletion. Wait until retention has removed them, or copy the records into a new topic."
    )


def _check_on_leaders(
    view: View, leaders: LeaderRequests, topic: Topic, check: _Check, done: Done
) -> None:
    by_shard: dict[object, list[Partition]] = defaultdict(list)
    for partition in view.partitions_of(topic):
        by_shard[leader_shard(view, partition), partition.leader_epoch].append(partition)
    waiting = set(by_shard)
    errors: list[Error] = []

    def on_reply(shard: object, request: ListOffsets, reply: bytes | Error) -> None:
        if isinstance(reply, Error):
            errors.append(_unknown(topic, reply))
        else:
            for found in request.decode_reply(reply):
                if isinstance(found, NoOffsets):
                    errors.append(_unknown(topic, found.failure.error()))
                elif error := check(topic, found):
                    errors.append(error)
        waiting.remove(shard)
        if not waiting:
            done(min(errors, key=lambda error: error.retriable, default=None))

    for shard, share in by_shard.items():
        request = ListOffsets(tuple(each.id for each in share), leader_epoch=share[0].leader_epoch)
        body = msgspec.json.encode(request)
        leaders.send(share[0], Kind.CONTROL, body, partial(on_reply, shard, request))


def _unknown(topic: Topic, cause: Error) -> Unavailable:
    return Unavailable(f"It is not known which records topic {topic.name!r} holds. {cause}")
