"""Takes the topics that a principal may not see out of the coordinator's replies."""

from msgspec import Struct
from msgspec.structs import replace

from mq.auth.authorizer import Rights
from mq.protocol.classic_groups import FetchedOffsets
from mq.protocol.groups import GroupInfo, GroupSummary
from mq.protocol.transactions import TransactionDescription

Reply = Struct | tuple[Struct | None, ...]


def visible_part(reply: Reply, rights: Rights) -> Reply:
    """The coordinator's core has already left out the groups and ids that it may not see."""
    if not rights.limited:
        return reply
    if isinstance(reply, GroupInfo):
        return _visible_group(reply, rights)
    if isinstance(reply, FetchedOffsets):
        offsets = (each for each in reply.offsets if rights.sees_topic(each[0].topic_id))
        unstable = (each for each in reply.unstable if rights.sees_topic(each.topic_id))
        return FetchedOffsets(tuple(offsets), tuple(unstable))
    if isinstance(reply, tuple):
        return tuple(_visible_entry(entry, rights) for entry in reply)
    return reply


def _visible_entry(entry: Struct | None, rights: Rights) -> Struct | None:
    if isinstance(entry, GroupSummary):
        return replace(entry, topics=_seen(entry.topics, rights))
    if isinstance(entry, TransactionDescription):
        seen = (each for each in entry.partitions if rights.sees("topic", each[0]))
        return replace(entry, partitions=tuple(seen))
    return entry


def _visible_group(group: GroupInfo, rights: Rights) -> GroupInfo:
    names = {
        topic_id: name for topic_id, name in group.topic_names.items() if rights.sees("topic", name)
    }
    return replace(
        group,
        members=tuple(replace(each, topics=_seen(each.topics, rights)) for each in group.members),
        partitions=tuple(each for each in group.partitions if each.partition.topic_id in names),
        topic_names=names,
    )


def _seen(topics: tuple[str, ...], rights: Rights) -> tuple[str, ...]:
    return tuple(name for name in topics if rights.sees("topic", name))
