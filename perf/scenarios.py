"""Everything that the report runs: the goals first, and then what each feature costs."""

from typing import Any

from msgspec.structs import replace

from mq.bench import Settings, Workload
from perf import requirement
from perf.cell import Cell, Driver, Scenario, System
from perf.features import aio, compaction, coordinator, groups, node, transactions
from perf.mq_runs import BACKLOG_BYTES
from perf.peers import tuning

_KEYED: dict[str, Any] = {"partitions": requirement.PARTITIONS, "keys": requirement.KEYS}


def with_sync(cell: Cell, synced: bool) -> Cell:
    """Both systems call the setting `flush.messages`. A default is left unsaid."""
    if synced == (cell.system is System.MQ):
        return replace(cell, synced=synced)
    config = cell.load.config | {"flush.messages": "1" if synced else "-1"}
    return replace(cell, synced=synced, load=replace(cell.load, config=config))


def _load(**changes: Any) -> Settings:
    return replace(Settings(transport="tcp", read_back=False), **changes)


def _mq(work: str, driver: Driver, load: Settings, **rest: Any) -> tuple[Cell, Cell]:
    """With its default first."""
    cell = Cell(work, driver, load, **rest)
    return with_sync(cell, True), with_sync(cell, False)


def _kafka(work: str, driver: Driver, load: Settings, **rest: Any) -> tuple[Cell, Cell]:
    """With its default first, on which it warms up."""
    cell = Cell(work, driver, load, System.KAFKA, **rest)
    return with_sync(cell, False), with_sync(cell, True)


def _both(work: str, driver: Driver, load: Settings, **rest: Any) -> tuple[Cell, ...]:
    """Kafka comes first, so that it and a Java client share one warm-up."""
    return *_kafka(work, driver, load, **rest), *_mq(work, driver, load, **rest)


def _required(work: str, partitions: int, first_rate: int) -> tuple[Cell, Cell]:
    load = replace(requirement.workload(partitions), rate=first_rate)
    return _mq(work, Driver.SEARCH, load, nodes=requirement.REPLICAS)


_SMALL = _load(size_bytes=100)
_REQUIRED, _REQUIRED_UNSYNCED = zip(
    _required("required", requirement.PARTITIONS, requirement.FIRST_RATE),
    _required("required-1p", 1, 100_000),
    strict=True,
)
_16_KIB: dict[str, Any] = {"waiting": 50, "batch_records": 16}

GOALS = (
    Scenario(
        "small-requests",
        (
            *_both("listener", Driver.LIGHT_KAFKA, _SMALL, waiting=200, warm_up_seconds=80),
            *_mq("router", Driver.LIGHT_NATIVE, _SMALL, waiting=200),
        ),
        seconds=2,
        rounds=3,
    ),
    Scenario("required", _REQUIRED, seconds=30, rounds=1),
    Scenario("required-unsynced", _REQUIRED_UNSYNCED, requirement.PROBE_SECONDS, rounds=1),
    # Near the most that keeps up. At a lower rate the costs would be of turns, not messages.
    Scenario(
        "keyed-costs",
        (
            Cell(
                "keyed-costs",
                Driver.BENCH,
                replace(requirement.workload(requirement.PARTITIONS), rate=40_000),
                nodes=requirement.REPLICAS,
            ),
        ),
        seconds=10,
        rounds=1,
    ),
    Scenario("java", _both("java", Driver.JAVA_PRODUCER, _load(), warm_up_seconds=44)),
    Scenario(
        "16k-requests",
        (
            Cell("listener-16k", Driver.LIGHT_KAFKA, _load(), **_16_KIB),
            Cell("router-16k", Driver.LIGHT_NATIVE, _load(), **_16_KIB),
        ),
        seconds=2,
    ),
    Scenario(
        "waiting-clients",
        (
            *_kafka(
                "send",
                Driver.CONFLUENT,
                _SMALL,
                tuning=tuning.CONFLUENT_ONE_BY_ONE,
                waiting=1,
                warm_up_seconds=12,
            ),
            *_mq("send", Driver.ONE_BY_ONE, _SMALL),
            *_mq("aio", Driver.WAITING, _load(), waiting=200),
        ),
        seconds=2,
    ),
    Scenario(
        "ingest",
        (
            *_kafka(
                "ingest",
                Driver.JAVA_PRODUCER,
                _load(),
                tuning=tuning.JAVA_INGEST,
                warm_up_seconds=16,
            ),
            *_mq("ingest", Driver.BENCH, _load()),
            Cell("device", Driver.DIRECT_WRITES, _load(), System.DEVICE),
            *_mq("same-host", Driver.BENCH, _load(transport="shm")),
            *_mq("ingest-1000p", Driver.BENCH, _load(partitions=1000, keys=requirement.KEYS)),
            *_mq("ingest-keyed", Driver.BENCH, _load(**_KEYED)),
            *_kafka(
                "ingest-keyed",
                Driver.CONFLUENT,
                _load(**_KEYED),
                tuning=tuning.CONFLUENT_KEYED,
                warm_up_seconds=16,
            ),
        ),
    ),
    Scenario(
        "records",
        _mq("records", Driver.BENCH, _load(workload=Workload.CONSUME, keep_bytes=100 << 20)),
        seconds=2,
    ),
    Scenario(
        "cold",
        _both(
            "cold",
            Driver.JAVA_CONSUMER,
            _load(workload=Workload.CONSUME, keep_bytes=BACKLOG_BYTES),
            tuning=tuning.JAVA_BACKLOG,
            warm_up_seconds=20,
        ),
        seconds=2,
    ),
    Scenario("replay", _mq("replay", Driver.REPLAY, _load(workload=Workload.BOTH, rate=100_000))),
    Scenario("idle", _both("idle", Driver.NONE, _load()), seconds=4, rounds=1),
)

FEATURES = tuple(
    Scenario(name, seconds=seconds, feature=feature, set_up_seconds=set_up_seconds)
    for name, feature, seconds, set_up_seconds in (
        ("one-at-a-time", node.one_at_a_time, 3, 3),
        ("failover", node.failover, 5, 19),
        ("deleting", node.deleting, 6, 4),
        ("encryption", node.encryption, 2, 8),
        ("transaction-ingest", transactions.ingest, 4, 2),
        ("transaction-latency", transactions.latency, 2, 3),
        ("asyncio", aio.against_blocking, 4, 5),
        ("group-rate", groups.rate, 3, 2),
        ("rebalance", groups.rebalance, 4, 7),
        ("takeover", groups.takeover, 6, 10),
        ("compaction", compaction.compaction, 2, 25),
        ("command-line", node.command_line, 2, 1),
        ("scrape", node.scrape, 3, 1),
        ("members", groups.members, 4, 20),
        ("large-cluster", coordinator.large_cluster, 1, 19),
        ("many-partitions", node.many_partitions, 7, 25),
    )
)

SCENARIOS = GOALS + FEATURES
CELLS = {cell.name: cell for scenario in GOALS for cell in scenario.cells}
QUICK = ("listener-mq", "router-mq", "required-mq", "aio-mq", "ingest-mq", "ingest-keyed-mq")
