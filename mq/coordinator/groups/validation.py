"""Refuses the group requests that are wrong whatever the state."""

from mq.protocol import classic_groups, groups
from mq.protocol.classic_groups import (
    ClassicMemberRequest,
    ClassicRequest,
    CommitClassic,
    JoinClassic,
)
from mq.protocol.errors import InvalidConfig, MessageTooLarge, ProtocolMismatch
from mq.protocol.groups import (
    CommitOffsets,
    GroupHeartbeat,
    GroupRequest,
    JoinGroup,
    ListGroups,
    MemberRequest,
    SkipLost,
    check_name,
)
from mq.protocol.settings import check_topic_name


def check(request: GroupRequest | ClassicRequest) -> None:
    if isinstance(request, MemberRequest | ClassicMemberRequest):
        check_name(request.sender.group, "group")
        if request.sender.instance_id is not None:
            check_name(request.sender.instance_id, "instance")
    elif not isinstance(request, ListGroups):
        check_name(request.group, "group")
    if isinstance(request, JoinGroup):
        _check_join(request)
    elif isinstance(request, GroupHeartbeat) and request.matches:
        _check_topics(request.matches.topics, least=0)
    elif isinstance(request, SkipLost):
        check_offsets(request.offsets)
    elif isinstance(request, CommitOffsets):
        check_commits(request.commits)
    elif isinstance(request, JoinClassic):
        _check_classic_join(request)
    elif isinstance(request, CommitClassic):
        check_offsets(request.offsets)


def check_commits(commits: tuple[groups.Commit, ...]) -> None:
    for each in commits:
        _check_offset(each.committed)


def check_offsets(offsets: classic_groups.Offsets) -> None:
    for _, committed in offsets:
        if committed:
            _check_offset(committed)


def _check_offset(committed: groups.CommittedOffset) -> None:
    if (size := len(committed.metadata.encode())) > groups.MAX_METADATA_BYTES:
        raise MessageTooLarge(
            f"An offset's metadata has {size:,} bytes, above the limit of "
            f"{groups.MAX_METADATA_BYTES:,}. Keep it elsewhere."
        )


def _check_classic_join(request: JoinClassic) -> None:
    _check_range("session.timeout.ms", request.session_timeout_ms, groups.SESSION_TIMEOUT_MS)
    if not (request.protocol_type and 1 <= len(request.protocols) <= classic_groups.MAX_PROTOCOLS):
        raise ProtocolMismatch(
            f"A member names its protocol type, and 1 to {classic_groups.MAX_PROTOCOLS} assignors."
        )
    size = sum(len(each.subscription) for each in request.protocols)
    if size > classic_groups.MAX_SUBSCRIPTION_BYTES:
        raise MessageTooLarge(
            f"A member's subscription has {size:,} bytes, above the limit of "
            f"{classic_groups.MAX_SUBSCRIPTION_BYTES:,}. Give it fewer topics or assignors."
        )


def _check_join(request: JoinGroup) -> None:
    check_name(request.name, "member")
    _check_topics(request.topics, least=1 if request.pattern is None else 0)
    _check_range("session_timeout", request.session_timeout_ms, groups.SESSION_TIMEOUT_MS)
    _check_range("max_poll_interval", request.max_poll_interval_ms, groups.MAX_POLL_INTERVAL_MS)


def _check_topics(names: tuple[str, ...], least: int) -> None:
    if not least <= len(names) <= groups.MAX_MEMBER_TOPICS:
        raise InvalidConfig(
            f"A member reads 1 to {groups.MAX_MEMBER_TOPICS:,} topics, not {len(names):,}."
        )
    for name in names:
        check_topic_name(name)


def _check_range(name: str, value_ms: int, allowed_ms: tuple[int, int]) -> None:
    low_ms, high_ms = allowed_ms
    if not low_ms <= value_ms <= high_ms:
        raise InvalidConfig(f"{name} must be {low_ms / 1000:g} to {high_ms / 1000:g} seconds.")
