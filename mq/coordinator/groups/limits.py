"""Keeps groups within the cluster's limits, by dropping throwaway ones when room runs out.

Time alone never takes an offset. Even one whose records have expired tells its group what it lost.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import lru_cache
from itertools import chain, islice
from logging import WARNING

from mq.coordinator.effects import LogLine
from mq.coordinator.groups.context import GroupContext
from mq.coordinator.groups.records import Dropped, DroppedKey, GenerationKey, GroupKey, TopicKey
from mq.coordinator.groups.state import Group
from mq.protocol.errors import InvalidConfig, MessageTooLarge
from mq.protocol.groups import (
    MAX_CLUSTER_METADATA_BYTES,
    MAX_DROPPED_GROUPS,
    MAX_GROUP_METADATA_BYTES,
    MAX_GROUPS,
    MAX_OFFSETS,
    REPLAY_GROUP_PREFIX,
)
from mq.protocol.metadata import Topic

_LASTING_MS = 3_600_000
"""A group that was in use for so long is no throwaway, unless its name was plainly drawn."""

_LEAST_ALIKE = 10
_CROWD_PARTS = 100
"""Groups that look alike are a crowd only if they take a hundredth of the limit."""

_LEAST_UNLIKE = 1000
"""This many groups that ran once were not named by hand, however much their names differ."""

_SPARE_PARTS = 100
"""A hundredth of the limit is freed beyond the need, so that groups are ranked only so often."""

_SPARE_PARTITIONS = 2000
_GENERATED = re.compile(r"[^\W_]*\d[^\W_]*|[^\W_]{20,}|(?<![^\W_])[a-f]{4}(?![^\W_])", re.I)
_UUID = re.compile(r"[0-9a-f]{8}(?:[-_]?[0-9a-f]{4}){6}", re.I)
_ADVICE = "Delete groups that are no longer needed."


def make_room(context: GroupContext, name: str, topics: Iterable[Topic]) -> None:
    """Before a group comes into being, or begins on topics. Raises if there can be none."""
    groups = context.state.groups
    begun = groups[name].topics if name in groups else {}
    added = sum(topic.partition_count for topic in topics if topic.id not in begun)
    if name not in groups and not _free(context, name, len(groups) + 1, MAX_GROUPS, lambda _: 1):
        raise InvalidConfig(f"The cluster has its limit of {MAX_GROUPS:,} groups. {_ADVICE}")
    if added:
        total = added + sum(each.size for each in groups.values())
        if not _free(context, name, total, MAX_OFFSETS, lambda each: each.size):
            raise InvalidConfig(
                f"Groups would have more than their limit of {MAX_OFFSETS:,} offsets. {_ADVICE}"
            )


def make_room_for_metadata(context: GroupContext, group: Group, growth_bytes: int) -> None:
    if growth_bytes <= 0:
        return
    total, limit = context.state.offset_metadata_bytes + growth_bytes, MAX_CLUSTER_METADATA_BYTES
    whose = "all groups"
    if group.offset_metadata_bytes + growth_bytes > MAX_GROUP_METADATA_BYTES:
        whose, limit = f"group {group.name!r}", MAX_GROUP_METADATA_BYTES
    elif _free(context, group.name, total, limit, lambda each: each.offset_metadata_bytes):
        return
    raise MessageTooLarge(
        f"The metadata of {whose} would pass its limit of {limit:,} bytes. Commit less of it."
    )


def refuse_dropped(context: GroupContext, name: str) -> None:
    """A group that was taken for a throwaway must not start afresh as if it were new."""
    if name in context.state.dropped:
        raise InvalidConfig(
            f"The offsets of group {name!r} were dropped to make room: it had run only once, "
            "among many such groups. Say where it resumes, with `mq group seek`."
        )


def erase(context: GroupContext, group: Group) -> None:
    """The token goes last, so that a request that was cut short can be repeated."""
    for partition in list(group.partitions):
        context.write_partition(group, partition, None)
    for topic_id in list(group.topics):
        context.write(TopicKey(group.name, topic_id), None)
    if group.generation:
        context.write(GenerationKey(group.name), None)
    context.write(GroupKey(group.name), None)


def _free(
    context: GroupContext, name: str, total: int, limit: int, share: Callable[[Group], int]
) -> bool:
    """Bring the total within the limit for the named group, or else drop nothing."""
    if total <= limit:
        return True
    context.pending.refuse_change(name, [])  # Until then, any group may be in use.
    doomed, partitions = [], 0
    for group in _throwaways(context, name, limit, share):
        if total <= limit and (
            total <= limit - limit // _SPARE_PARTS or partitions >= _SPARE_PARTITIONS
        ):
            break
        doomed.append(group)
        total, partitions = total - share(group), partitions + group.size
    if total > limit:
        return False
    _drop(context, doomed)
    return True


def _throwaways(
    context: GroupContext, spared: str, limit: int, share: Callable[[Group], int]
) -> list[Group]:
    """The stopped groups that ran once, and have no offsets or are one of a crowd.

    A program that draws a new name for each run leaves such a crowd. The crowd that takes the most
    of the limit goes first, and of it those that have been idle longest for their time in use.
    """
    now_ms = context.wall_clock_ms()
    idleness: dict[Group, float] = {}
    for name, group in context.state.groups.items():
        metadata = group.metadata
        if metadata is None or metadata.empty_since_ms is None or metadata.resumed:
            continue
        used_ms = max(metadata.empty_since_ms - metadata.made_ms, 1000)
        is_lasting = used_ms >= _LASTING_MS and group.has_offsets and not _UUID.search(name)
        in_use = name == spared or name in context.pending.by_group or group.member_count
        if share(group) and not (is_lasting or in_use or name.startswith(REPLAY_GROUP_PREFIX)):
            idleness[group] = (now_ms - metadata.empty_since_ms) / used_ms
    ranked = sorted(idleness, key=idleness.__getitem__, reverse=True)
    by_pattern: defaultdict[str, list[Group]] = defaultdict(list)
    for group in ranked:
        if group.has_offsets:
            by_pattern[_pattern(group.name)].append(group)
    crowds = [
        alike
        for alike in by_pattern.values()
        if len(alike) >= _LEAST_ALIKE and sum(map(share, alike)) >= limit // _CROWD_PARTS
    ]
    in_crowds = set(chain(*crowds))
    unlike = [group for group in ranked if group.has_offsets and group not in in_crowds]
    if len(unlike) >= _LEAST_UNLIKE:
        crowds.append(unlike)
    crowds.sort(key=lambda crowd: sum(map(share, crowd)), reverse=True)
    return [*(group for group in ranked if not group.has_offsets), *chain(*crowds)]


@lru_cache(2 * MAX_GROUPS)
def _pattern(name: str) -> str:
    """The name without its numbers, times, hashes and the parts of a UUID."""
    return _GENERATED.sub("*", name)


def _drop(context: GroupContext, groups: list[Group]) -> None:
    """Each name is noted first, so that no crash leaves a group with a part of its offsets."""
    dropped = context.state.dropped
    noted = [group.name for group in groups if group.has_offsets]
    for name in noted:
        context.write(DroppedKey(name), Dropped())
    for group in groups:
        erase(context, group)
    for name in list(islice(dropped, max(len(dropped) - MAX_DROPPED_GROUPS, 0))):
        context.write(DroppedKey(name), None)
    if noted:
        line = (
            f"Groups are at a limit, so the offsets of {len(noted):,} that ran only once are "
            f"dropped, such as {noted[0]!r}"
        )
        context.turn.emit(LogLine(WARNING, line))
