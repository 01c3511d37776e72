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
        sessions = [context.sessions[name, seat] for seat in group.seats]
        topics = {seat: context.topics_named(each.topics) for seat, each in group.seats.items()}
        counts = {topic.id: topic.partition_count for each in topics.values() for topic in each}
        for topic_id in counts:
            if topic_id not in group.topics:  # It was made after the group subscribed.
                context.write(TopicKey(name, topic_id), TopicStart(0))
        owners = {each: seat for seat, held in group.granted.items() for each in held}
        revoked = [each for held in group.revoked.values() for each in held]
        heirs = {each: heir for each in revoked if (heir := group.partitions[each].heir)}
        subscriptions = {seat: [topic.id for topic in each] for seat, each in topics.items()}
        target = yield from assignor.assign(subscriptions, counts, owners | heirs, heirs)

        for partition in [*target, *(each for each in (*owners, *revoked) if each not in target)]:
            seat = target.get(partition)
            if seat is not None and seat == owners.get(partition):
                yield 1
                continue
            if seat is None or ownership.may_own(context, group, seat, partition):
                if context.state.groups.get(name) is not group:
                    return
                ownership.steer(context, group, partition, seat)
            yield _STEPS_PER_WRITE
        for session in sessions:
            if not session.version and context.sessions.get((name, session.seat)) is session:
                context.news.get(name, {}).pop(session.seat, None)
                ownership.announce(context, group, session)
                yield _STEPS_PER_WRITE + len(group.granted.get(session.seat, ()))

    def _drop_deleted_topics(self, group: Group) -> Iterator[int]:
        context = self._context
        existing = context.view.topics
        for partition in [each for each in group.partitions if each.topic_id not in existing]:
            if partition in group.partitions:
                context.write_progress(group, partition, None)
                yield _STEPS_PER_WRITE
        for topic_id in [each for each in group.topics if each not in existing]:
            context.write(TopicKey(group.name, topic_id), None)
            yield _STEPS_PER_WRITE
