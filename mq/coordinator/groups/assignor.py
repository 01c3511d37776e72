"""Decides which member should own each partition of a group: balanced first, then sticky.

Balanced means that no chain of hand-overs could take a partition from one member and leave one
more with a member that has two fewer. With equal subscriptions, counts differ by one at most, and
no more partitions move than must. An assignment that is balanced already stays as it is.

Topics with the same subscribers form a pool. The work is done on each member's count in each pool,
and only then are partitions named.
"""

import heapq
from collections import Counter, deque
from collections.abc import Collection, Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from mq.protocol.metadata import PartitionId

_LEVELLING_ROUNDS = 8

Owners = dict[PartitionId, str]


@dataclass(eq=False)
class _Pool:
    members: tuple[str, ...]
    unowned: list[PartitionId] = field(default_factory=list)
    held: dict[str, list[PartitionId]] = field(default_factory=dict)
    quotas: Counter[str] = field(default_factory=Counter)


def assign(
    subscriptions: Mapping[str, Iterable[int]],
    partition_counts: Mapping[int, int],
    owners: Mapping[PartitionId, str],
    in_transit: Collection[PartitionId],
) -> Generator[int, None, Owners]:
    """Yields the steps taken since it last yielded, so that the caller can pause it.

    Subscriptions are topic ids. Partitions `in_transit` to their owner are the first to be moved.
    """
    pools = yield from _make_pools(subscriptions, partition_counts, owners)
    loads = dict.fromkeys(subscriptions, 0)
    for pool in pools:
        for member, held in pool.held.items():
            pool.quotas[member] = len(held)
            loads[member] += len(held)
    for pool in pools:
        _fill(pool, loads)
        yield len(pool.members) + len(pool.unowned)
    for _ in range(_LEVELLING_ROUNDS):
        moved = 0
        for pool in pools:
            moved += (steps := _level(pool, loads))
            yield len(pool.members) + steps
        if not moved:
            break
    if len(pools) > 1:
        yield from _shift_along_chains(pools, loads)

    def urge_to_move(partition: PartitionId) -> tuple[bool, float]:
        """Interleaves the topics, so that a member gives up a share of each."""
        return partition in in_transit, partition.number / partition_counts[partition.topic_id]

    target: Owners = {}
    for pool in pools:
        for member, held in pool.held.items():
            quota = pool.quotas[member]
            if quota < len(held):
                held.sort(key=urge_to_move)
                pool.unowned += held[quota:]
            target.update(dict.fromkeys(held[:quota], member))
            yield len(held)
        target.update(_deal(pool))
        yield len(pool.members) + len(pool.unowned)
    return target


def _make_pools(
    subscriptions: Mapping[str, Iterable[int]],
    partition_counts: Mapping[int, int],
    owners: Mapping[PartitionId, str],
) -> Generator[int, None, list[_Pool]]:
    """Those with the fewest members, and so the least choice, come first."""
    subscribers: dict[int, dict[str, None]] = {}
    for member in sorted(subscriptions):
        for topic_id in subscriptions[member]:
            subscribers.setdefault(topic_id, {})[member] = None
    pools: dict[tuple[str, ...], _Pool] = {}
    for topic_id, members in sorted(subscribers.items()):
        pool = pools.setdefault(tuple(members), _Pool(tuple(members)))
        for number in range(partition_counts[topic_id]):
            partition = PartitionId(topic_id, number)
            owner = owners.get(partition)
            if owner is not None and owner in members:
                pool.held.setdefault(owner, []).append(partition)
            else:
                pool.unowned.append(partition)
        yield len(members) + partition_counts[topic_id]
    return sorted(pools.values(), key=lambda pool: len(pool.members))


def _fill(pool: _Pool, loads: dict[str, int]) -> None:
    lightest = sorted((loads[member], member) for member in pool.members)
    for _ in pool.unowned:
        load, member = lightest[0]
        heapq.heapreplace(lightest, (load + 1, member))
        pool.quotas[member] += 1
        loads[member] += 1


def _level(pool: _Pool, loads: dict[str, int]) -> int:
    """Move from the heaviest to the lightest while that helps, and return how often.

    Nobody both gives and takes in one call, so neither heap needs to hear of the other's changes.
    """
    lightest = sorted((loads[member], member) for member in pool.members)
    heaviest = sorted((-loads[member], member) for member, quota in pool.quotas.items() if quota)
    moves = 0
    while heaviest and -heaviest[0][0] - lightest[0][0] >= 2:
        (_, giver), (_, taker) = heapq.heappop(heaviest), lightest[0]
        _move(pool, giver, taker, loads)
        heapq.heapreplace(lightest, (loads[taker], taker))
        if pool.quotas[giver]:
            heapq.heappush(heaviest, (-loads[giver], giver))
        moves += 1
    return moves


def _shift_along_chains(pools: list[_Pool], loads: dict[str, int]) -> Iterator[int]:
    """Relieve the heaviest member through others, by the shortest chain, until none can be."""
    pools_of: dict[str, list[_Pool]] = {member: [] for member in loads}
    for pool in pools:
        for member in pool.members:
            pools_of[member].append(pool)
    unsettled = dict.fromkeys(sorted(loads))
    while unsettled:
        heaviest = max(unsettled, key=loads.__getitem__)
        reached: dict[str, tuple[_Pool, str] | None] = {heaviest: None}
        queue, searched, steps = deque([heaviest]), set(), len(unsettled)
        taker = heaviest
        while queue and loads[heaviest] - loads[taker] < 2:
            giver = queue.popleft()
            steps += len(pools_of[giver])
            for pool in pools_of[giver]:
                if pool not in searched and pool.quotas[giver]:
                    searched.add(pool)
                    found = [each for each in pool.members if each not in reached]
                    found = [each for each in found if each in unsettled]
                    reached.update(dict.fromkeys(found, (pool, giver)))
                    queue += found
                    taker = min([taker, *found], key=loads.__getitem__)
                    steps += len(pool.members)
        if loads[heaviest] - loads[taker] < 2:
            # No chain leads out of these members, so none that passes through them can help.
            for member in reached:
                del unsettled[member]
        else:
            while link := reached[taker]:
                _move(link[0], link[1], taker, loads)
                taker = link[1]
        yield steps


def _move(pool: _Pool, giver: str, taker: str, loads: dict[str, int]) -> None:
    pool.quotas[giver] -= 1
    pool.quotas[taker] += 1
    loads[giver] -= 1
    loads[taker] += 1


def _deal(pool: _Pool) -> Iterator[tuple[PartitionId, str]]:
    """Give out the unowned partitions like cards, so that each topic is spread."""
    wants = (
        (member, quota - len(pool.held.get(member, ()))) for member, quota in pool.quotas.items()
    )
    turns = sorted(((card + 0.5) / want, member) for member, want in wants for card in range(want))
    return zip(sorted(pool.unowned), (member for _, member in turns), strict=True)
