"""The wait before a member with `until` ends, for partitions that a dead member may still hold.

Without it a job that is started again after a crash would get nothing, and take that for the end.
"""

from collections.abc import Iterable
from contextlib import suppress

from mq.client.consumer.group.member import GroupMember
from mq.client.consumer.group.settings import GroupSettings
from mq.client.net import calls
from mq.client.net.offsets import topic_offsets
from mq.client.runtime.session import Operation, Session
from mq.protocol.errors import Error
from mq.protocol.groups import CommittedOffset, DescribeGroup, ProgressInfo
from mq.protocol.metadata import PartitionId

_CHECK_SECONDS = 0.25
_EXPIRY_SECONDS = 1.0
"""How late the coordinator may notice that a session has run out, and say so."""


def wait_for_dead_members(
    session: Session, member: GroupMember, settings: GroupSettings
) -> Operation[None]:
    """Return once each other owner has caught up or committed, or would have expired by now."""
    deadline = member.membership.joined_at + settings.session_timeout + _EXPIRY_SECONDS
    first_seen: dict[PartitionId, CommittedOffset | None] = {}
    alive: set[str] = set()
    while session.now < deadline and member.lost is None:
        with suppress(Error):  # The request is repeated, and the deadline ends any outage.
            request = DescribeGroup(settings.group)
            group = yield from calls.ask_coordinator(session, request, deadline)
            others = [
                each
                for each in group.partitions
                if each.partition not in member.owned
                and member.subscription.covers(group.topic_names[each.partition.topic_id])
            ]
            for each in others:
                has_moved = first_seen.setdefault(each.partition, each.committed) != each.committed
                if has_moved and each.owner is not None:
                    alive.add(each.owner)
            silent = [each for each in others if each.owner not in alive]
            if not (yield from _any_lags(session, silent, group.topic_names, deadline)):
                return
        yield from calls.sleep(session, min(session.now + _CHECK_SECONDS, deadline))


def _any_lags(
    session: Session, partitions: Iterable[ProgressInfo], names: dict[int, str], deadline: float
) -> Operation[bool]:
    committed = {
        each.partition: each.committed.offset if each.committed else 0 for each in partitions
    }
    for topic_id in sorted({partition.topic_id for partition in committed}):
        _, offsets = yield from topic_offsets(session, names[topic_id], deadline)
        for number, found in offsets.items():
            if committed.get(PartitionId(topic_id, number), found.end) < found.end:
                return True
    return False
