"""The group coordinator: dispatches each group request, and runs the timers of all groups."""

import math
from collections.abc import Callable
from functools import partial
from random import Random

from mq.auth.authorizer import Sees, sees_all
from mq.coordinator.effects import Reply, Turn
from mq.coordinator.groups import (
    admin,
    classic_group,
    growth_progress,
    limits,
    native_group,
    offsets,
    ownership,
    records,
    validation,
)
from mq.coordinator.groups.context import GroupContext, ServiceClock
from mq.coordinator.groups.offsets import TransactionalOffsets
from mq.coordinator.groups.ownership import Balancer
from mq.coordinator.groups.pending import PendingOffsetIndex
from mq.coordinator.groups.state import StoredGroups
from mq.coordinator.internal_topics.creation import OFFSETS, TRANSACTIONS
from mq.coordinator.internal_topics.service import InternalTopicService
from mq.coordinator.internal_topics.state_log import StateLog
from mq.coordinator.leader_requests import LeaderRequests
from mq.protocol.classic_groups import (
    ClassicHeartbeat,
    ClassicRequest,
    CommitClassic,
    DeleteOffsets,
    FetchOffsets,
    JoinClassic,
    LeaveClassic,
    SyncClassic,
)
from mq.protocol.control import Done
from mq.protocol.errors import Error
from mq.protocol.groups import (
    BLANK_GROUP_RETENTION_MS,
    CommitOffsets,
    DeleteGroup,
    DescribeGroup,
    GroupHeartbeat,
    GroupRequest,
    JoinGroup,
    LeaveGroup,
    ListGroups,
    ShareGrowthProgress,
    SkipLost,
    SkipRecord,
)
from mq.protocol.metadata import MetadataDelta
from mq.protocol.view import View

REVIEW_INTERVAL = 0.1
CLEANUP_INTERVAL = 60.0
CONFIRM_INTERVAL = 1.0
STALL_SECONDS = 0.25
"""A write that takes longer holds up replies, and with them members' next heartbeats."""

_PARTITIONS_PER_REVIEW = 2000
"""How many may lose their owner or their offset, beyond those of one member or group."""


class GroupCoordinator(InternalTopicService):
    """All groups, for one term. Besides the base class's duties, call `begin` before each event."""

    def __init__(
        self,
        turn: Turn,
        view: View,
        leaders: LeaderRequests,
        random: Random,
        wall_clock_ms: Callable[[], int],
        want_topic: Callable[[str], None],
    ) -> None:
        state = StoredGroups()

        def replay(key: bytes, value: bytes | None) -> None:
            state.apply(*records.decode(key, value))

        log = StateLog(OFFSETS, turn, view, leaders, random, wall_clock_ms, replay)
        super().__init__(turn, log)
        clock = ServiceClock(turn.now)
        pending = PendingOffsetIndex(is_known=TRANSACTIONS not in view.topic_ids)
        self._context = GroupContext(
            turn, view, clock, wall_clock_ms, random, state, pending, log, self._reply
        )
        self.transactional = TransactionalOffsets(self._context)
        self._balancer = Balancer(self._context)
        self._want_topic = want_topic
        self._review_at = self._cleanup_at = self._confirm_at = -math.inf

    def begin(self, *, sure_of_lease: bool) -> None:
        """Advance the sessions' clock, and append a barrier now and then if the lease is in doubt.

        Without the lease, only a write to `__offsets` can show that nobody has taken over.
        """
        context, log = self._context, self._log
        now = context.turn.now
        is_keeping_up = log.stalled_seconds < STALL_SECONDS and not self._is_congested
        context.clock.advance(now, serving=self._is_open and is_keeping_up)
        idle = log.durable == log.appended
        if not sure_of_lease and self._is_open and idle and now >= self._confirm_at:
            self._confirm_at = now + CONFIRM_INTERVAL
            log.append_barrier()

    def request(
        self, caller: object, request: GroupRequest | ClassicRequest, sees: Sees = sees_all
    ) -> None:
        turn, log = self._turn, self._log
        try:
            validation.check(request)
            if not log.exists:
                if isinstance(
                    request, ListGroups | DescribeGroup | DeleteGroup | SkipRecord | SkipLost
                ):
                    turn.emit(Reply(caller, admin.decide(self._context, request, sees)))
                    return
                self._want_topic(OFFSETS)
        except Error as error:
            turn.emit(Reply(caller, error))
        else:
            self._admit(caller, partial(self._serve, caller, request, sees))

    def follow(self, change: MetadataDelta) -> None:
        """Act on a change that the view has taken in."""
        if not self._is_open or not (change.topics or change.deleted_topics):
            return
        names = {topic.name for topic in change.topics}
        for group in self._context.state.groups.values():
            deleted = any(topic_id in group.topics for topic_id in change.deleted_topics)
            members = group.native_members.values()
            if deleted or any(not names.isdisjoint(each.topics) for each in members):
                self._context.unbalanced[group.name] = None

    def close(self, error: Error) -> None:
        if self._is_open:
            for session in self._context.sessions.values():
                native_group.end_poll(self._context, session, error)
            for rebalance in self._context.rebalances.values():
                for classic_session in rebalance.sessions.values():
                    classic_group.end_wait(self._context, classic_session, error)
        super().close(error)

    def _serve(self, caller: object, request: GroupRequest | ClassicRequest, sees: Sees) -> None:
        context = self._context
        match request:
            case GroupHeartbeat():
                native_group.heartbeat(context, caller, request)
            case CommitOffsets():
                context.reply(caller, offsets.commit_native(context, request))
            case ShareGrowthProgress():
                context.reply(caller, growth_progress.share(context, request))
            case JoinGroup():
                native_group.join(context, caller, request)
            case LeaveGroup():
                native_group.leave(context, request)
                context.reply(caller, Done())
            case ClassicHeartbeat():
                classic_group.heartbeat(context, request.sender)
                context.reply(caller, Done())
            case CommitClassic():
                context.reply(caller, offsets.commit_classic(context, request))
            case FetchOffsets():
                self._log.append_barrier()  # A successor would have later offsets.
                context.reply(caller, offsets.fetch(context, request))
            case DeleteOffsets():
                context.reply(caller, offsets.delete(context, request))
            case JoinClassic():
                classic_group.join(context, caller, request)
            case SyncClassic():
                classic_group.sync(context, caller, request)
            case LeaveClassic():
                context.reply(caller, classic_group.leave(context, request))
            case _:
                context.reply(caller, admin.decide(context, request, sees))

    def _resume(self) -> None:
        """Start every member's clock, and finish what the last coordinator left half done."""
        context = self._context
        for group in list(context.state.groups.values()):
            if group.name in context.state.dropped:
                limits.erase(context, group)
                continue
            empty = not group.member_count
            if group.metadata is None or empty != (group.metadata.empty_since_ms is not None):
                context.write_metadata(group.name, context.log.draw_number(), empty=empty)
            for key in group.native_members:
                native_group.open_session(context, group, key)
            if group.classic_members:
                classic_group.resume(context, group)
            if group.assigned or any(each not in context.view.topics for each in group.topics):
                context.unbalanced[group.name] = None

    def _advance(self) -> None:
        self.transactional.write_committed()
        self._log.run_durable_actions()
        self._publish_assignments()
        self._release_replies()

    def _work_due(self) -> float:
        has_members = self._context.sessions or self._context.rebalances
        review_at = self._review_at if has_members else math.inf
        if self._is_congested:
            return review_at
        return -math.inf if self._balancer.has_work else min(review_at, self._cleanup_at)

    def _do_timed_work(self) -> None:
        now = self._turn.now
        if now >= self._review_at:
            self._review_at = now + REVIEW_INTERVAL
            self._review_sessions()
        if not self._is_congested:
            if now >= self._cleanup_at:
                self._erase_blank_groups()
            self._balancer.run_slice()

    def _publish_assignments(self) -> None:
        context = self._context
        changed = context.changed_assignments
        for name in [name for name in changed if name != self._balancer.current]:
            for key in changed.pop(name):
                if (session := context.sessions.get((name, key))) and session.version:
                    ownership.publish_assignment(context, context.state.groups[name], session)

    def _review_sessions(self) -> None:
        context = self._context
        limit = self._log.appended + _PARTITIONS_PER_REVIEW
        for session in list(context.sessions.values()):
            if reason := native_group.overdue(context, session):
                if self._log.appended < limit and not self._is_congested:
                    native_group.remove(context, session, reason)
            elif session.poll and session.poll.deadline <= context.turn.now:
                native_group.end_poll(context, session)
        for name in list(context.rebalances):
            may_write = self._log.appended < limit and not self._is_congested
            classic_group.review(context, context.state.groups[name], may_write=may_write)

    def _erase_blank_groups(self) -> None:
        context = self._context
        limit = self._log.appended + _PARTITIONS_PER_REVIEW
        now_ms = context.wall_clock_ms()
        for group in list(context.state.groups.values()):
            since_ms = group.metadata.empty_since_ms if group.metadata else None
            if group.topics or since_ms is None:
                continue
            if now_ms - since_ms >= BLANK_GROUP_RETENTION_MS:
                limits.erase(context, group)
                if self._log.appended >= limit:
                    return
        self._cleanup_at = context.turn.now + CLEANUP_INTERVAL
