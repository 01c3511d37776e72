"""Passes on, among a group's members, how far each partition is read past its topic's growths.

None of it is stored: members tell each coordinator, and a new owner works it out from its grant.
"""

from mq.coordinator.groups import native_group
from mq.coordinator.groups.context import GroupContext
from mq.coordinator.groups.state import Group
from mq.protocol.groups import GroupGrowthProgress, GrowthProgress, ShareGrowthProgress
from mq.protocol.metadata import PartitionId


def share(context: GroupContext, request: ShareGrowthProgress) -> GroupGrowthProgress:
    group, session = native_group.identify(context, request.sender)
    for told in request.passed:
        progress = group.partitions.get(told.partition)
        if progress and (progress.owner, progress.grant) == (session.seat, told.grant):
            # A late request must not take back what a later one said.
            known = _told(context, group, told.partition) or told
            session.passed[told.partition] = max(
                known, told, key=lambda each: (each.leader_epoch, each.has_ended)
            )
    epochs, ended = {}, []
    names = set(group.seats[session.seat].topics)
    for topic_id in dict.fromkeys(request.topic_ids):
        if (topic := context.view.topics.get(topic_id)) and topic.name in names:
            partitions = [PartitionId(topic_id, n) for n in range(topic.partition_count)]
            epochs[topic_id] = tuple(_passed(context, group, each) for each in partitions)
            ended += [p for p in partitions if (its := _told(context, group, p)) and its.has_ended]
    return GroupGrowthProgress(epochs, tuple(ended))


def _passed(context: GroupContext, group: Group, partition: PartitionId) -> int:
    """A commit after a batch of some leader epoch proves that much, even without an owner."""
    progress, told = group.partitions.get(partition), _told(context, group, partition)
    committed = progress.bookmark.leader_epoch if progress and progress.bookmark else None
    return max(committed or 0, told.leader_epoch if told else 0)


def _told(context: GroupContext, group: Group, partition: PartitionId) -> GrowthProgress | None:
    """What its owner has said under the present grant."""
    progress = group.partitions.get(partition)
    if progress is None or progress.owner is None:
        return None
    session = context.sessions.get((group.name, progress.owner))
    told = session.passed.get(partition) if session else None
    return told if told and told.grant == progress.grant else None
