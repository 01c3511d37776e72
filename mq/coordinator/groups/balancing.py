"""Brings groups in line with their members and topics, one at a time and a slice at a time.

Requests are served between slices, so each step checks its plan against the present. Whatever
spoils a plan also marks the group as unbalanced again.
"""

from collections.abc import Iterator

from mq.coordinator.groups import assignor, ownership
from mq.coordinator.groups.context import GroupContext
from mq.coordinator.groups.records import TopicKey, TopicStart
from mq.coordinator.groups.state import Group

STEPS_PER_SLICE = 10_000
"""A step takes about a microsecond."""

_STEPS_PER_WRITE = 10


class Balancer:
    def __init__(self, context: GroupContext) -> None:
        self._context = context
        self._work: Iterator[int] = iter(())
        self.current: str | None = None
        """The group in hand. Its members hear nothing new until it is done."""

    @property
    def has_work(self) -> bool:
        return self.current is not None or bool(self._context.unbalanced)

    def run_slice(self) -> None:
        context, steps = self._context, 0
        while self.has_work and steps < STEPS_PER_SLICE:
            if self.current is None:
                self.current = next(iter(context.unbalanced))
                del context.unbalanced[self.current]
                self._work = self._balance(self.current)
            taken = next(self._work, None)
            if taken is None:
                self.current = None
            steps += taken or 1

    def _balance(self, name: str) -> Iterator[int]:
        context = self._context
        if (group := context.state.groups.get(name)) is None:
            return
        yield from self._drop_deleted_topics(group)
        sessions = [context.sessions[name, member_key] for member_key in group.native_members]
        topics = {
            member_key: context.topics_named(each.topics)
            for member_key, each in group.native_members.items()
        }
        counts = {topic.id: topic.partition_count for each in topics.values() for topic in each}
        for topic_id in counts:
            if topic_id not in group.topics:  # It was made after the group subscribed.
                context.write(TopicKey(name, topic_id), TopicStart(0))
        owners = {each: member_key for member_key, held in group.assigned.items() for each in held}
        revoked = [each for held in group.revoking.values() for each in held]
        next_owners = {
            each: next_owner
            for each in revoked
            if (next_owner := group.partitions[each].next_owner)
        }
        subscriptions = {
            member_key: [topic.id for topic in each] for member_key, each in topics.items()
        }
        target = yield from assignor.assign(
            subscriptions, counts, owners | next_owners, next_owners
        )

        for partition in [*target, *(each for each in (*owners, *revoked) if each not in target)]:
            member_key = target.get(partition)
            if member_key is not None and member_key == owners.get(partition):
                yield 1
                continue
            if member_key is None or ownership.may_own(context, group, member_key, partition):
                if context.state.groups.get(name) is not group:
                    return
                ownership.move_towards(context, group, partition, member_key)
            yield _STEPS_PER_WRITE
        for session in sessions:
            if not session.version and context.sessions.get((name, session.member_key)) is session:
                context.changed_assignments.get(name, {}).pop(session.member_key, None)
                ownership.publish_assignment(context, group, session)
                yield _STEPS_PER_WRITE + len(group.assigned.get(session.member_key, ()))

    def _drop_deleted_topics(self, group: Group) -> Iterator[int]:
        context = self._context
        existing = context.view.topics
        for partition in [each for each in group.partitions if each.topic_id not in existing]:
            if partition in group.partitions:
                context.write_partition(group, partition, None)
                yield _STEPS_PER_WRITE
        for topic_id in [each for each in group.topics if each not in existing]:
            context.write(TopicKey(group.name, topic_id), None)
            yield _STEPS_PER_WRITE
