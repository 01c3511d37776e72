"""Refuses the group requests that are wrong whatever the state."""

from mq.protocol import groups
from mq.protocol.errors import InvalidConfig, MessageTooLarge
from mq.protocol.groups import (
    CommitOffsets,
    GroupRequest,
    JoinGroup,
    ListGroups,
    MemberRequest,
    check_name,
)
from mq.protocol.settings import check_topic_name


def check(request: GroupRequest) -> None:
    if isinstance(request, MemberRequest):
        check_name(request.sender.group, "group")
        if request.sender.instance_id is not None:
            check_name(request.sender.instance_id, "instance")
    elif not isinstance(request, ListGroups):
        check_name(request.group, "group")
    if isinstance(request, JoinGroup):
        _check_join(request)
    elif isinstance(request, CommitOffsets):
        check_commits(request.commits)


def check_commits(commits: tuple[groups.Commit, ...]) -> None:
    for each in commits:
        if (size := len(each.bookmark.metadata.encode())) > groups.MAX_METADATA_BYTES:
            raise MessageTooLarge(
                f"An offset's metadata has {size:,} bytes, above the limit of "
                f"{groups.MAX_METADATA_BYTES:,}. Keep it elsewhere."
            )


def _check_join(request: JoinGroup) -> None:
    check_name(request.name, "member")
    if not 1 <= len(request.topics) <= groups.MAX_MEMBER_TOPICS:
        raise InvalidConfig(
            f"A member reads 1 to {groups.MAX_MEMBER_TOPICS:,} topics, not {len(request.topics):,}."
        )
    for name in request.topics:
        check_topic_name(name)
    for name, value_ms, (low_ms, high_ms) in (
        ("session_timeout", request.session_timeout_ms, groups.SESSION_TIMEOUT_MS),
        ("max_poll_interval", request.max_poll_interval_ms, groups.MAX_POLL_INTERVAL_MS),
    ):
        if not low_ms <= value_ms <= high_ms:
            raise InvalidConfig(f"{name} must be {low_ms / 1000:g} to {high_ms / 1000:g} seconds.")
