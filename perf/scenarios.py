"""Everything that the report runs, the most important first."""

from typing import Any

from msgspec.structs import replace

from mq.bench import Settings, Values, Workload
from perf.cell import BrokerSpec, Cell, Driver, Scenario, Share, System
from perf.features import aio, compaction, coordinator, groups, node, transactions
from perf.peers import tuning

KEEP_BYTES = 4 << 30
"""What retention keeps of each replica of a topic, in every system."""

BACKLOG_BYTES = 2 << 30
BACKLOG_HOT_TAIL = "4GiB"
"""With this mq leaves the whole backlog in the page cache, as Kafka does."""

_MQ, _MQ_3 = BrokerSpec(System.MQ), BrokerSpec(System.MQ, nodes=3)
_KAFKA, _KAFKA_3 = BrokerSpec(System.KAFKA), BrokerSpec(System.KAFKA, nodes=3)
_LISTENER = replace(_MQ, variant="listener")
_CACHING = replace(_LISTENER, config=(("hot_tail", BACKLOG_HOT_TAIL),))

KAFKA_PEAKS = {1: ("kafka-java", "kafka-confluent"), 3: ("kafka-java-3", "kafka-confluent-3")}
"""By the number of nodes. Kafka's peak is the better of the two."""

REQUIREMENT = "requirement"
"""The scenario that has no cells, but is the search of `perf.requirement`."""

CURVE_FRACTIONS = (0.2, 0.5)


def _load(**changes: Any) -> Settings:
    return replace(Settings(keep_bytes=KEEP_BYTES, transport="tcp", read_back=False), **changes)


def _mq(name: str, broker: BrokerSpec = _MQ, **changes: Any) -> Cell:
    return Cell(name, broker, Driver.BENCH, _load(**changes))


def _java(name: str, broker: BrokerSpec, **changes: Any) -> Cell:
    return Cell(name, broker, Driver.JAVA_TOOL, _load(**changes), tuning.JAVA_INGEST)


def _confluent(name: str, broker: BrokerSpec) -> Cell:
    return Cell(name, broker, Driver.CONFLUENT, _load(), tuning.CONFLUENT_INGEST)


def _waiting(name: str, producers: int) -> Cell:
    return Cell(name, _MQ, Driver.WAITING, _load(), waiting=producers)


def curve_point(system: System, nodes: int, fraction: float) -> str:
    return f"{system.lower()}-{nodes}-at-{fraction * 100:.0f}"


def _curve_points(nodes: int, fraction: float) -> tuple[Cell, Cell]:
    def point(system: System, driver: Driver, settings: dict[str, str]) -> Cell:
        name, share = curve_point(system, nodes, fraction), Share(fraction, KAFKA_PEAKS[nodes])
        return Cell(name, BrokerSpec(system, nodes), driver, _load(**_BOTH), settings, share)

    return point(System.MQ, Driver.BENCH, {}), point(System.KAFKA, Driver.JAVA, tuning.JAVA_TIMED)


def _same_client(
    work: str,
    driver: Driver,
    load: Settings,
    settings: dict[str, str],
    ours: BrokerSpec = _LISTENER,
) -> tuple[Cell, Cell]:
    """Two cells that differ in nothing but the broker."""
    cell = Cell(f"{work}-mq", ours, driver, load, settings)
    return cell, replace(cell, name=f"{work}-kafka", broker=_KAFKA)


def _both_promises(cell: Cell) -> tuple[Cell, Cell]:
    synced = replace(cell.broker, variant="synced")
    return (
        replace(cell, name=f"{cell.name}-synced", broker=synced),
        replace(cell, name=f"{cell.name}-cached"),
    )


_BACKLOG = _load(workload=Workload.CONSUME, keep_bytes=BACKLOG_BYTES)
_KEYED: dict[str, Any] = {"partitions": 64, "keys": 10_000}
_BOTH: dict[str, Any] = {"workload": Workload.BOTH}
_STEADY: dict[str, Any] = _BOTH | {"rate": 100_000}
_BRIEF: dict[str, Any] = {"keep_bytes": 1 << 30}
_IN_MEMORY: dict[str, Any] = {"keep_bytes": 256 << 20}

SCENARIOS = (
    Scenario(
        "durability",
        (
            *_both_promises(_mq("ingest", **_BRIEF)),
            *_both_promises(_mq("keyed", **_KEYED, **_BRIEF)),
            *_both_promises(_mq("replicated", _MQ_3, **_BRIEF)),
            *_both_promises(_waiting("waiting", 200)),
            *_both_promises(_mq("paced", _MQ_3, **_BOTH, **_BRIEF, rate=10_000)),
        ),
        seconds=5,
    ),
    Scenario(
        "one-node",
        (
            Cell("bare", BrokerSpec(System.BARE), Driver.BARE, _load()),
            _mq("mq-shm", transport="shm"),
            _waiting("mq-waiting", 200),
            _mq("mq-keyed", **_KEYED),
            _mq("mq"),
            _java("kafka-java", _KAFKA),
            _confluent("kafka-confluent", _KAFKA),
            Cell("kafka-keyed", _KAFKA, Driver.CONFLUENT, _load(**_KEYED), tuning.CONFLUENT_KEYED),
            Cell("kafka-waiting", _KAFKA, Driver.JAVA, _load(), tuning.JAVA_WAITING, waiting=200),
        ),
    ),
    Scenario(
        "three-nodes",
        (
            _mq("mq-3", _MQ_3),
            _java("kafka-java-3", _KAFKA_3),
            _confluent("kafka-confluent-3", _KAFKA_3),
        ),
    ),
    Scenario(
        "latency", (_mq("mq-keyed-200k", **_KEYED, **_BOTH, rate=200_000), *_curve_points(1, 0.5))
    ),
    Scenario("latency-3", _curve_points(3, 0.5)),
    Scenario(
        "start",
        (
            Cell("mq-start", _MQ, Driver.NONE, _load()),
            Cell("kafka-start", _KAFKA, Driver.NONE, _load()),
        ),
    ),
    Scenario(
        "listener-produce",
        (
            *_same_client("produce-java", Driver.JAVA_TOOL, _load(), tuning.JAVA_INGEST),
            *_same_client("produce-confluent", Driver.CONFLUENT, _load(), tuning.CONFLUENT_INGEST),
            *_same_client("produce-untuned", Driver.JAVA_TOOL, _load(), tuning.KAFKA_DURABILITY),
        ),
    ),
    Scenario(
        "listener-consume",
        (
            *_same_client(
                "consume-java", Driver.JAVA_TOOL, _BACKLOG, tuning.JAVA_BACKLOG, _CACHING
            ),
            *_same_client(
                "consume-confluent", Driver.CONFLUENT, _BACKLOG, tuning.CONFLUENT_BACKLOG, _CACHING
            ),
        ),
    ),
    Scenario(
        "listener-cold",
        tuple(
            replace(cell, from_disk=True)
            for cell in _same_client("cold-java", Driver.JAVA_TOOL, _BACKLOG, tuning.JAVA_BACKLOG)
        ),
        seconds=10,
    ),
    Scenario("same-host", (_mq("mq-shm-1m", **_BOTH, rate=1e6, transport="shm"),), 60, 1),
    Scenario("nats", (Cell("nats", BrokerSpec(System.NATS), Driver.JNATS, _load(), tuning.JNATS),)),
    Scenario(
        "costs",
        (
            _mq("mq-metrics", replace(_MQ, variant="metrics")),
            _mq("mq-plain"),
            _mq("mq-curve", replace(_MQ, variant="curve")),
        ),
        seconds=4,
    ),
    Scenario(
        "growth",
        (
            *(_mq(f"partitions-{n}", partitions=n, keys=10_000) for n in (10, 100, 1000)),
            *(_waiting(f"connections-{n}", n) for n in (10, 100, 1000)),
            *(
                Cell(f"restart-{n}gb", _MQ, Driver.RESTART, _load(keep_bytes=n * 10**9))
                for n in (2, 20)
            ),
            _mq("steady", **_STEADY),
            Cell("steady-replay", _MQ, Driver.REPLAY, _load(**_STEADY, keep_bytes=2 << 30)),
            _mq("steady-groups", **_STEADY, group="after", groups=2),
            _mq("json-lz4", values=Values.JSON, compression="lz4"),
            _mq("small", size_bytes=100),
            _mq("consume", workload=Workload.CONSUME, keep_bytes=100 << 20),
            _mq("both-shm", **_BOTH, transport="shm"),
        ),
        seconds=5,
        rounds=1,
    ),
    Scenario(
        "limits",
        (
            Cell("bare-syncing", BrokerSpec(System.BARE, variant="syncing"), Driver.BARE, _load()),
            _mq("mq-tmpfs", replace(_MQ, in_memory=True), **_IN_MEMORY),
            _mq("mq-shm-tmpfs", replace(_MQ, in_memory=True), **_IN_MEMORY, transport="shm"),
            _java("kafka-tmpfs", replace(_KAFKA, in_memory=True), **_IN_MEMORY),
        ),
        seconds=10,
        rounds=1,
    ),
    Scenario(REQUIREMENT),
    Scenario("curve", _curve_points(1, 0.2)),
    Scenario("curve-3", _curve_points(3, 0.2)),
    Scenario("at-rest", seconds=8, feature=node.at_rest),
    Scenario("one-at-a-time", seconds=10, feature=node.one_at_a_time),
    Scenario("deleting", seconds=15, feature=node.deleting),
    Scenario("failover", seconds=6, feature=node.failover),
    Scenario("many-partitions", seconds=8, feature=node.many_partitions),
    Scenario("large-cluster", seconds=15, feature=coordinator.large_cluster),
    Scenario("group-rate", seconds=24, feature=groups.rate),
    Scenario("rebalance", seconds=12, feature=groups.rebalance),
    Scenario("members", seconds=20, feature=groups.members),
    Scenario("takeover", seconds=8, feature=groups.takeover),
    Scenario("compaction", seconds=5, feature=compaction.compaction),
    Scenario("transaction-ingest", seconds=14, feature=transactions.ingest),
    Scenario("transaction-latency", seconds=10, feature=transactions.latency),
    Scenario("asyncio", seconds=30, feature=aio.against_blocking),
)


def _goal(name: str, driver: Driver, nodes: int = 1, **rest: Any) -> Scenario:
    listener = driver is Driver.LIGHT_KAFKA
    synced = BrokerSpec(System.MQ, nodes, variant="synced-listener" if listener else "synced")
    cell = Cell(f"{name}-mq", synced, driver, **rest)
    unsynced = replace(synced, variant="listener" if listener else None)
    return Scenario(name, (cell, replace(cell, name=f"{name}-mq-unsynced", broker=unsynced)), 3, 1)


_SMALL: dict[str, Any] = {"load": _load(size_bytes=100, **_BRIEF), "waiting": 200}
_16K: dict[str, Any] = {"load": _load(**_BRIEF), "waiting": 50, "batch_records": 16}
_REQUIRED: dict[str, Any] = _BOTH | _BRIEF | {"rate": 20_000, "group": "after", "groups": 2}
GOALS = (
    _goal("listener", Driver.LIGHT_KAFKA, **_SMALL),
    _goal("router", Driver.LIGHT_NATIVE, **_SMALL),
    _goal("listener-16k", Driver.LIGHT_KAFKA, **_16K),
    _goal("router-16k", Driver.LIGHT_NATIVE, **_16K),
    _goal("required", Driver.BENCH, 3, load=_load(**_REQUIRED, **_KEYED)),
    _goal("required-1p", Driver.BENCH, 3, load=_load(**_REQUIRED)),
    _goal("send", Driver.ONE_BY_ONE, load=_load(size_bytes=100, **_BRIEF)),
    _goal("aio", Driver.WAITING, load=_load(**_BRIEF), waiting=200),
    _goal("ingest", Driver.BENCH, load=_load(**_BRIEF)),
    _goal("ingest-keyed", Driver.BENCH, load=_load(**_BRIEF, **_KEYED)),
    _goal("records", Driver.BENCH, load=_load(workload=Workload.CONSUME, keep_bytes=100 << 20)),
)

CELLS = {cell.name: cell for scenario in SCENARIOS for cell in scenario.cells}
QUICK = ("bare", "mq", "ingest-synced", "mq-shm", "mq-keyed", "mq-keyed-200k", "mq-waiting", "mq-3")
