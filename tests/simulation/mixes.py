"""Which faults a run uses: some at random times, and some aimed at dangerous moments."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

from tests.simulation import changes, faults, program_faults
from tests.simulation.classic import Counting
from tests.simulation.deletions import Deleting
from tests.simulation.faults import (
    crash,
    hold_metadata,
    hold_reports,
    kill_data_plane,
    starve,
    wipe,
)
from tests.simulation.groups import Grouping
from tests.simulation.growth import Growing, KeyedScribe, ProducingKeys, ProducingWatchfully
from tests.simulation.moments import Ambush, Blow, Moment, Role
from tests.simulation.program_faults import (
    double_program,
    kill_program,
    pause_program,
    stall_program,
    strand_requests,
)
from tests.simulation.shape import LEDGER, TABLE, TOPIC
from tests.simulation.tables import Updating, UpdatingInTransactions
from tests.simulation.transactions import Piping, Transacting
from tests.simulation.workloads import Consuming, Producing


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

    workloads: tuple[Callable, ...] = (Producing, Producing, Consuming)


def _aimed(*ambushes, workloads=Mix.workloads, **shape):
    usual = {"nodes": 3, "shards": 1, "partitions": 1, "replicas": 3, "min_isr": 2}
    quick = {"flush_messages": -1, "retention": None, "lag_seconds": 0.5}
    return Mix({}, 1.2, ambushes=ambushes, shape=usual | quick | shape, workloads=workloads)


_LEADER, _OTHER = Role.LEADER, Role.OTHER
_LAG = Blow(starve, _OTHER, lasts_seconds=1.2)  # Long enough to be dropped from the ISR.
_ECHO = Blow(faults.echo, _LEADER)
_STARVE = Ambush(Moment.RANDOM, 1.0, (_LAG,))
_SCATTER = (
    Ambush(Moment.RANDOM, 1.0, (Blow(faults.flip_everywhere, _LEADER),)),
    Ambush(Moment.RANDOM, 0.4, (Blow(kill_data_plane, _LEADER, 0.3),)),
    Ambush(Moment.RANDOM, 0.3, (Blow(crash, _OTHER, 0.3),)),
)
_WITH_LEDGER = {"topics": (TOPIC, LEDGER)}
_WITH_TABLE = {"topics": (TOPIC, TABLE)}
_BRISK = {
    "latency_seconds": 0.002,
    "disk_seconds": 0.001,
    "metadata_seconds": 0.22,
    "value_bytes": 16,
    "client_timeout_seconds": 30.0,
    "session_seconds": 1.0,
    "transaction_seconds": 5.0,
}

_AT_REPLICATION = {
    # A leader dies while one follower has more than the other, and neither knows what is committed.
    "diverging-logs": _aimed(
        Ambush(
            Moment.RANDOM,
            1.0,
            (
                Blow(faults.hold_replica_fetches, _OTHER, lasts_seconds=0.1),
                Blow(starve, _OTHER, 0.08, lasts_seconds=0.2),
                Blow(kill_data_plane, _LEADER, 0.25, lasts_seconds=0.1),
            ),
        ),
        lag_seconds=5.0,
    ),
    # The leader does not know how its proposal fared, and the follower concerned falls behind.
    "open-proposals": _aimed(
        _STARVE,
        Ambush(Moment.JOINING, 0.9, (Blow(hold_metadata, _LEADER, lasts_seconds=1.5), _LAG)),
        Ambush(Moment.LEAVING, 0.7, (Blow(hold_reports, _LEADER),)),
    ),
    # Copies of old proposals arrive long after the ISR has moved on.
    "repeated-proposals": _aimed(
        _STARVE,
        Ambush(Moment.LEAVING, 1.0, (_ECHO, Blow(starve, _OTHER, lasts_seconds=0.1))),
        Ambush(Moment.JOINING, 1.0, (_ECHO, Blow(starve, _OTHER, 0.05, lasts_seconds=3.0))),
        **_BRISK,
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
    # Every replica has a bad batch, and nodes die while they patch each other.
    "damage-everywhere": _aimed(*_SCATTER),
    # Disks fill one after another, while leaders hand over and followers are dropped.
    "full-disks": _aimed(
        Ambush(Moment.RANDOM, 1.0, (Blow(faults.fill_disk, _LEADER),)),
        Ambush(Moment.ELECTED, 0.3, (Blow(faults.fill_disk, _OTHER),)),
        Ambush(Moment.LEAVING, 0.3, (Blow(kill_data_plane, _LEADER),)),
        partitions=3,
        lag_seconds=5.0,
    ),
    # Everything goes down, and one node comes back with less than it had.
    "blackouts": _aimed(
        Ambush(Moment.RANDOM, 0.4, (Blow(faults.crash_all, _LEADER),)),
        Ambush(Moment.RANDOM, 0.2, (Blow(wipe, _OTHER), Blow(faults.crash_all, _LEADER))),
        sync_interval_ms=30_000,
    ),
    # The same with the default, under which no replica may come back with less than it reported.
    "synced-blackouts": _aimed(
        Ambush(Moment.RANDOM, 0.8, (Blow(faults.crash_all, _LEADER, lasts_seconds=0.1),)),
        flush_messages=None,
        disk_seconds=0.02,
    ),
}


_AT_GROUPS = {
    # A member dies, or sleeps past its session, with records in hand.
    f"busy-members-{commit}": _aimed(
        Ambush(Moment.HANDLING, 0.25, (Blow(kill_program, _LEADER, lasts_seconds=0.1),)),
        Ambush(Moment.HANDLING, 0.15, (Blow(pause_program, _LEADER, lasts_seconds=2.0),)),
        workloads=(Producing, Producing, partial(Grouping, commit=commit)),
        **_BRISK | {"partitions": 2},
    )
    for commit in ("after", "before")
}

_AT_COMPACTION = {
    # Every replica has a bad batch, and each has compacted at its own pace.
    "damaged-tables": _aimed(*_SCATTER, workloads=(Updating,), **_BRISK | _WITH_TABLE),
    # A replica stays away while keys are deleted and their tombstones grow old, and then leads.
    "missed-tombstones": _aimed(
        Ambush(Moment.RANDOM, 1.0, (Blow(faults.stay_away, _LEADER, lasts_seconds=4.5),)),
        workloads=(Updating,),
        **_BRISK | _WITH_TABLE,
    ),
}

_AT_TRANSACTIONS = {
    # A write arrives again during a later transaction.
    "late-writes": _aimed(
        Ambush(Moment.WRITING, 0.7, (Blow(strand_requests, _LEADER, 0.01, lasts_seconds=0.4),)),
        workloads=(Transacting,),
        **_BRISK | _WITH_LEDGER,
    ),
    # So does a commit or an abort.
    "late-ends": _aimed(
        Ambush(Moment.ENDING, 0.7, (Blow(strand_requests, Role.COORDINATOR, lasts_seconds=0.4),)),
        workloads=(Transacting,),
        **_BRISK | _WITH_LEDGER,
    ),
    # The same for a producer of Kafka's kind, whose requests do not name their transaction.
    "late-kafka-ends": _aimed(
        Ambush(Moment.ENDING, 0.7, (Blow(strand_requests, Role.COORDINATOR, lasts_seconds=0.4),)),
        workloads=(Counting,),
        **_BRISK | _WITH_LEDGER,
    ),
    # A marker arrives again during a later transaction of the same epoch.
    "late-markers": _aimed(
        Ambush(Moment.ENDING, 0.3, (Blow(faults.echo, _LEADER, lasts_seconds=0.1),)),
        workloads=(Counting,),
        **_BRISK | _WITH_LEDGER,
    ),
    # The power fails everywhere just after a commit, on topics that ask for the page cache alone.
    "unsynced-commits": _aimed(
        Ambush(Moment.ENDING, 0.2, (Blow(faults.crash_all, _LEADER, 0.1, lasts_seconds=0.1),)),
        workloads=(Producing, Piping, Counting),
        **_BRISK | _WITH_LEDGER | {"sync_interval_ms": 30_000},
    ),
    # A worker's commit arrives after its partitions have gone to the other.
    "former-owners": _aimed(
        Ambush(Moment.ENDING, 0.3, (Blow(stall_program, _LEADER, lasts_seconds=2.5),)),
        workloads=(Producing, Piping),
        **_BRISK | _WITH_LEDGER | {"partitions": 2},
    ),
    # A worker dies while its commit is slow to become durable.
    "pending-offsets": _aimed(
        Ambush(
            Moment.ENDING,
            0.3,
            (
                Blow(starve, _OTHER, lasts_seconds=2.5),
                Blow(kill_program, _LEADER, 0.02, lasts_seconds=0.1),
            ),
        ),
        workloads=(Producing, Piping),
        **_BRISK | _WITH_LEDGER | {"lag_seconds": 5.0},
    ),
}

_GROWING = (ProducingKeys, ProducingKeys, Growing)
_AT_GROWTH = {
    # A leader dies as the topic grows, and its followers' logs end in different places.
    "open-boundaries": _aimed(
        Ambush(
            Moment.GROWING,
            1.0,
            (
                Blow(starve, _OTHER, lasts_seconds=0.3),
                Blow(kill_data_plane, _LEADER, 0.15, lasts_seconds=0.1),
            ),
        ),
        workloads=(*_GROWING, Consuming),
        **_BRISK | {"partitions": 2},
    ),
    # One node hears of the growth long after the others.
    "late-growth": _aimed(
        Ambush(Moment.GROWING, 1.0, (Blow(hold_metadata, _LEADER, lasts_seconds=1.0),)),
        workloads=(*_GROWING, Consuming),
        **_BRISK | {"partitions": 2},
    ),
    # The same, but other partitions commit without that node.
    "uneven-growth": _aimed(
        Ambush(Moment.GROWING, 1.0, (Blow(hold_metadata, _LEADER, lasts_seconds=1.0),)),
        workloads=(*_GROWING, ProducingWatchfully, ProducingWatchfully, Consuming),
        **_BRISK | {"replicas": 1, "min_isr": 1},
    ),
    # The pause before a growth meets a node that hears nothing, or a coordinator that dies.
    "broken-pauses": _aimed(
        Ambush(Moment.ASKED_TO_GROW, 0.5, (Blow(hold_metadata, _LEADER, lasts_seconds=1.0),)),
        Ambush(Moment.ASKED_TO_GROW, 0.5, (Blow(faults.kill_coordinator, Role.COORDINATOR, 0.02),)),
        workloads=(*_GROWING, Consuming),
        **_BRISK | {"partitions": 2},
    ),
    # The coordinator and a member die while the members wait for each other's partitions.
    "waiting-members": _aimed(
        Ambush(Moment.GROWING, 0.7, (Blow(faults.kill_coordinator, Role.COORDINATOR, 0.3),)),
        Ambush(Moment.HANDLING, 0.1, (Blow(kill_program, _LEADER, lasts_seconds=0.1),)),
        workloads=(*_GROWING, partial(Grouping, commit="after")),
        **_BRISK | {"partitions": 2},
    ),
}

_AT_INSTANCES = {
    # A second process takes the instance id of a member that is cut off, and has records left.
    "takeovers": _aimed(
        Ambush(Moment.HANDLING, 0.1, (Blow(double_program, _LEADER, lasts_seconds=1.5),)),
        workloads=(Producing, Producing, partial(Grouping, commit="after", static_share=1)),
        **_BRISK | {"partitions": 2, "session_seconds": 2.0},
    ),
}

AIMED = _AT_REPLICATION | _AT_GROUPS | _AT_COMPACTION | _AT_TRANSACTIONS | _AT_GROWTH
AIMED |= _AT_INSTANCES


def _draw_faults(random, aimed):
    """Each run leaves out some kinds of fault, so that the others meet more often."""
    share = random.choice((0.25, 0.5, 1.0))
    weights = {fault: n for fault, n in faults.WEIGHTS.items() if random.random() < share}
    ambushes = random.choice(list(aimed.values())).ambushes if random.random() < 0.4 else ()
    gap_seconds = random.choice((0.8, 1.5) if ambushes else (0.3, 0.6))
    return Mix(weights or faults.WEIGHTS, gap_seconds, random.choice((0.15, 0.4)), ambushes)


def _with_programs(random, mix, workloads, **shape):
    """A quarter to three quarters of the faults fall on programs. Retention would excuse skips."""
    odds = random.choice((1 / 3, 1, 3))
    scale = odds * sum(mix.weights.values()) / sum(program_faults.WEIGHTS.values())
    weights = {fault: n * scale for fault, n in program_faults.WEIGHTS.items()}
    shape |= {
        "retention": None,
        "session_seconds": random.choice((1.0, 2.0, 4.0)),
        "transaction_seconds": random.choice((1.0, 3.0)),
        "compacts_internal_topics": random.random() < 0.5,
    }
    return replace(mix, weights={**mix.weights, **weights}, workloads=workloads, shape=shape)


def _groups(random):
    group = partial(Grouping, commit=random.choice(("after", "before")))
    mix = _draw_faults(random, random.choice((_AT_REPLICATION, _AT_GROUPS)))
    workloads = (Producing, Producing, group)
    return _with_programs(random, mix, workloads, partitions=random.randint(2, 4))


def _compaction(random):
    mix = _draw_faults(random, random.choice((_AT_REPLICATION, _AT_COMPACTION)))
    shape = _WITH_TABLE | {"retention": None, "compaction_keys": random.choice((4, 1000))}
    if random.random() < 0.6:
        return replace(mix, workloads=(Updating,), shape=shape)
    return _with_programs(random, mix, (UpdatingInTransactions,), **shape)


def _transactions(random):
    mix = _draw_faults(random, random.choice((_AT_REPLICATION, _AT_TRANSACTIONS)))
    writers = random.choice(
        (
            (Transacting, Transacting),
            (Transacting, Counting),
            (Producing, Piping),
            (Producing, Piping, Transacting),
            (Producing, Piping, Counting),
        )
    )
    shape = _WITH_LEDGER | {"partitions": random.randint(2, 3)}
    return _with_programs(random, mix, (*writers, Consuming), **shape)


def _deletions(random):
    """Retention is on, so that readers may find the start risen, but it is never due."""
    shape = {"retention": ("retention.ms", "7d")}
    mix = _draw_faults(random, _AT_REPLICATION)
    return replace(mix, workloads=(*mix.workloads, Deleting), shape=shape)


def _moves(random):
    """An operator's requests fall among the faults of any other mix, on a cluster with room."""
    mix = random.choice((GENERAL["replication"], _groups, _compaction, _transactions))(random)
    scale = random.choice((0.5, 2)) * sum(mix.weights.values()) / sum(changes.WEIGHTS.values())
    weights = {change: n * scale for change, n in changes.WEIGHTS.items()}
    weights[faults.kill_coordinator] = mix.weights.get(faults.kill_coordinator, 0) + scale
    room = {"nodes": random.randint(4, 5), "replicas": 3, "min_isr": 2}
    return replace(
        mix,
        weights={**mix.weights, **weights},
        gap_seconds=min(mix.gap_seconds, 0.6),
        shape={**mix.shape, **room, "partitions": random.randint(2, 4)},
        workloads=(*mix.workloads, changes.Operating),
    )


def _growth(random):
    """Any kind of reader follows the keys of plain and transactional producers."""
    mix = _draw_faults(random, random.choice((_AT_REPLICATION, _AT_GROWTH)))
    workloads = (*_GROWING, Producing, Consuming)
    group = partial(Grouping, commit=random.choice(("after", "before")))
    scribe = partial(Transacting, program=KeyedScribe)
    programs = random.choice(((), (group,), (group, scribe), (scribe,), (Piping,)))
    if not programs:
        return replace(mix, workloads=workloads)
    if Piping in programs:  # Its workers are too slow for more than one producer.
        return _with_programs(random, mix, (ProducingKeys, Growing, Piping), **_WITH_LEDGER)
    return _with_programs(random, mix, (*workloads, *programs))


GENERAL = {
    "replication": partial(_draw_faults, aimed=_AT_REPLICATION),
    "groups": _groups,
    "compaction": _compaction,
    "transactions": _transactions,
    "deletions": _deletions,
    "moves": _moves,
    "growth": _growth,
}


def draw(name, random):
    """An aimed mix is the same for every seed, unlike a general one."""
    return AIMED[name] if name in AIMED else GENERAL[name](random)
