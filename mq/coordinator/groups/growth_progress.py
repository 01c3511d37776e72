"""Tells a group's members how far each partition has been read past its topic's growths.

A member needs that to keep a key's records in order when another member owns the key's former
partition. None of it is stored: members report it to each coordinator, and a new owner works it
out from its committed offset.
"""

from mq.coordinator.groups import native_group
from mq.coordinator.groups.context import GroupContext
from mq.coordinator.groups.state import Group
from mq.protocol.groups import GroupGrowthProgress, GrowthProgress, ShareGrowthProgress
from mq.protocol.metadata import PartitionId


def share(context: GroupContext, request: ShareGrowthProgress) -> GroupGrowthProgress:
    group, session = native_group.identify(context, request.sender)
    for reported in request.passed:
        stored = group.partitions.get(reported.partition)
        owner = stored and (stored.owner, stored.ownership_number)
        if owner == (session.member_key, reported.ownership_number):
            # A late request must not take back what a later one said.
            known = _reported(context, group, reported.partition) or reported
            session.growth_progress[reported.partition] = max(
                known, reported, key=lambda each: (each.leader_epoch, each.has_ended)
            )
    epochs, ended = {}, []
    names = set(group.native_members[session.member_key].topics)
    for topic_id in dict.fromkeys(request.topic_ids):
        if (topic := context.view.topics.get(topic_id)) and topic.name in names:
            partitions = [PartitionId(topic_id, n) for n in range(topic.partition_count)]
            epochs[topic_id] = tuple(_epoch_passed(context, group, each) for each in partitions)
            ended += [
                p for p in partitions if (its := _reported(context, group, p)) and its.has_ended
            ]
    return GroupGrowthProgress(epochs, tuple(ended))


def _epoch_passed(context: GroupContext, group: Group, partition: PartitionId) -> int:
    """A commit after a batch of some leader epoch proves that much, even without an owner."""
    stored, reported = group.partitions.get(partition), _reported(context, group, partition)
    committed = stored.committed.leader_epoch if stored and stored.committed else None
    return max(committed or 0, reported.leader_epoch if reported else 0)


def _reported(context: GroupContext, group: Group, partition: PartitionId) -> GrowthProgress | None:
    """What its present owner has reported."""
    stored = group.partitions.get(partition)
    if stored is None or stored.owner is None:
        return None
    session = context.sessions.get((group.name, stored.owner))
    reported = session.growth_progress.get(partition) if session else None
    return reported if reported and reported.ownership_number == stored.ownership_number else None
