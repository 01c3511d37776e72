"""Which faults a run uses: some at random times, and some aimed at dangerous moments."""

import enum
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from tests.simulation import faults, workloads
from tests.simulation.faults import crash, hold_news, hold_reports, kill_data_plane, starve, wipe


class Moment(enum.Enum):
    """Each concerns a partition, its leader and one other replica."""

    RANDOM = "a random time"
    ELECTED = "just after an election"
    JOINING = "a proposal to add the other replica is open"
    LEAVING = "a proposal to drop the other replica is open"
    BELOW_MINIMUM = "the ISR has just fallen below the minimum"
    LEADERLESS = "nobody leads; the last leader stands for the leader"


class Role(enum.Enum):
    LEADER = enum.auto()
    OTHER = enum.auto()
    COORDINATOR = enum.auto()


@dataclass(frozen=True)
class Blow:
    fault: Callable
    role: Role
    within_seconds: float = 0.0
    """It falls at a random time from half of this to all of it."""

    lasts_seconds: float | None = None


@dataclass(frozen=True)
class Ambush:
    moment: Moment
    chance: float
    blows: tuple[Blow, ...]


@dataclass(frozen=True)
class Mix:
    weights: Mapping[Callable, int]
    """The faults that strike alone."""

    gap_seconds: float
    """The mean time between random moments."""

    aim: float = 0.0
    """The chance that one of those faults also strikes at any other moment."""

    ambushes: tuple[Ambush, ...] = ()
    shape: Mapping[str, object] = field(default_factory=dict)
    """What it fixes of the shape."""

    workloads: tuple[Callable, ...] = workloads.PLAIN


def _aimed(*ambushes, **shape):
    usual = {"nodes": 3, "shards": 1, "partitions": 1, "replicas": 3, "min_isr": 2}
    quick = {"flush_messages": None, "retention": None, "lag_seconds": 0.5}
    return Mix({}, gap_seconds=1.2, ambushes=ambushes, shape=usual | quick | shape)


_LEADER, _OTHER = Role.LEADER, Role.OTHER
_LAG = Blow(starve, _OTHER, lasts_seconds=1.2)  # Long enough to be dropped from the ISR.
_STARVE = Ambush(Moment.RANDOM, 1.0, (_LAG,))

AIMED = {
    # A leader dies while one follower has more than the other, and neither knows what is committed.
    "diverging-logs": _aimed(
        Ambush(
            Moment.RANDOM,
            1.0,
            (
                Blow(faults.hold_pulls, _OTHER, lasts_seconds=0.1),
                Blow(starve, _OTHER, 0.08, lasts_seconds=0.2),
                Blow(kill_data_plane, _LEADER, 0.25, lasts_seconds=0.1),
            ),
        ),
        lag_seconds=5.0,
    ),
    # The leader does not know how its proposal fared, and the follower concerned falls behind.
    "open-proposals": _aimed(
        _STARVE,
        Ambush(Moment.JOINING, 0.9, (Blow(hold_news, _LEADER, lasts_seconds=1.5), _LAG)),
        Ambush(Moment.LEAVING, 0.7, (Blow(hold_reports, _LEADER),)),
    ),
    # Copies of old proposals arrive long after the ISR has moved on.
    "repeated-proposals": _aimed(
        _STARVE,
        Ambush(Moment.JOINING, 1.0, (Blow(faults.echo, _LEADER), _LAG)),
        Ambush(Moment.LEAVING, 1.0, (Blow(faults.echo, _LEADER),)),
    ),
    # A follower loses its records while the proposal to admit it is on its way.
    "stale-progress": _aimed(
        _STARVE,
        Ambush(
            Moment.JOINING,
            0.8,
            (
                Blow(hold_reports, _LEADER, lasts_seconds=0.8),
                Blow(crash, _OTHER, lasts_seconds=0.05),
                Blow(starve, _OTHER, lasts_seconds=1.0),
            ),
        ),
        sync_interval_ms=30_000,
    ),
    # A new leader's high watermark trails, while a follower outside the ISR comes back.
    "trailing-watermark": _aimed(
        _STARVE,
        Ambush(Moment.LEAVING, 1.0, (Blow(faults.stop_cleanly, _LEADER, 0.2),)),
        Ambush(Moment.ELECTED, 0.7, (Blow(starve, _OTHER),)),
        nodes=4,
        replicas=4,
    ),
    # The leader is left alone, with a write under way.
    "too-few-replicas": _aimed(
        _STARVE,
        Ambush(Moment.LEAVING, 0.8, (Blow(starve, _OTHER),)),
        Ambush(Moment.BELOW_MINIMUM, 0.5, (Blow(crash, _LEADER, 1.0),)),
    ),
    # Damage comes to light while few replicas may lead.
    "latent-damage": _aimed(
        _STARVE,
        Ambush(Moment.RANDOM, 0.5, (Blow(faults.flip_bit, _LEADER),)),
        Ambush(Moment.LEAVING, 0.7, (Blow(kill_data_plane, _OTHER), Blow(starve, _OTHER))),
        Ambush(Moment.BELOW_MINIMUM, 0.7, (Blow(faults.stop_cleanly, _LEADER, 0.5),)),
        Ambush(Moment.LEADERLESS, 0.7, (Blow(faults.flip_bit, _LEADER, 0.1),)),
    ),
    # Everything goes down, and one node comes back with less than it had.
    "blackouts": _aimed(
        Ambush(Moment.RANDOM, 0.4, (Blow(faults.crash_all, _LEADER),)),
        Ambush(Moment.RANDOM, 0.2, (Blow(wipe, _OTHER), Blow(faults.crash_all, _LEADER))),
        sync_interval_ms=30_000,
    ),
}


def draw(random):
    """Each run leaves out some kinds of fault, so that the others meet more often."""
    share = random.choice((0.25, 0.5, 1.0))
    weights = {fault: n for fault, n in faults.WEIGHTS.items() if random.random() < share}
    ambushes = random.choice(list(AIMED.values())).ambushes if random.random() < 0.4 else ()
    gap_seconds = random.choice((0.8, 1.5) if ambushes else (0.3, 0.6))
    return Mix(weights or faults.WEIGHTS, gap_seconds, random.choice((0.15, 0.4)), ambushes)
