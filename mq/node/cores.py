"""How many shards a node runs, and on which cores each of its processes may run."""

import re
from collections.abc import Collection
from dataclasses import dataclass

from mq.protocol.errors import InvalidConfig

MAX_SHARDS = 256
MAX_DEFAULT_SHARDS = 32
_FEWEST_CORES_TO_PIN = 4
_RANGE = re.compile(r"\s*([0-9]{1,4})\s*(?:-\s*([0-9]{1,4})\s*)?")

Cores = frozenset[int]


@dataclass(frozen=True)
class CorePlan:
    node: Cores
    """For the supervisor and the coordinator, which must run promptly wherever there is room."""

    router: Cores
    shards: tuple[Cores, ...]


def parse_cpus(text: str) -> tuple[int, ...]:
    cores: set[int] = set()
    for part in text.split(","):
        match = _RANGE.fullmatch(part)
        if not match or not (span := range(int(match[1]), int(match[2] or match[1]) + 1)):
            raise ValueError(f"{text[:80]!r} is not a list of cores such as 0-3,8")
        cores.update(span)
    return tuple(sorted(cores))


def plan_cores(
    cpus: Collection[int] | None, shards: int | None, allowed: Collection[int], ring_room: int
) -> CorePlan:
    """`allowed` is the affinity mask, and `ring_room` how many shards' rings would fit.

    Unless `cpus` is given, shards are pinned only when they and the router fill the machine
    exactly. Several such nodes still load all cores alike; smaller ones would all pick the same
    cores and leave the rest idle. A small machine is left to the scheduler, since clients and the
    kernel's own work take too large a part of it.
    """
    if cpus and (denied := set(cpus) - set(allowed)):
        raise InvalidConfig(
            f"cpus names core {min(denied)}, which this process may not use. "
            f"Choose from {','.join(map(str, sorted(allowed)))}."
        )
    cores = sorted(cpus or allowed)
    every = frozenset(cores)
    count = shards or max(1, min(len(cores) - 1, MAX_DEFAULT_SHARDS, ring_room))
    if not (cpus or count + 1 == len(cores) >= _FEWEST_CORES_TO_PIN):
        return CorePlan(every, every, (every,) * count)
    spare = max(len(cores) - count, 0)
    pins = tuple(frozenset([cores[(spare + number) % len(cores)]]) for number in range(count))
    return CorePlan(every, frozenset(cores[:spare]) or every, pins)
