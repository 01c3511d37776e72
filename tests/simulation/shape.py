"""The cluster, the topics and the load of one run."""

from dataclasses import dataclass

from msgspec.structs import replace

from mq.coordinator.internal_topics.creation import CONFIG

TOPIC = "simulated"
LEDGER = "ledger"  # Written in transactions.
TABLE = "table"  # Compacted.

MOST_PARTITIONS = 8  # That a topic grows to.

_EAGER = {"segment_ms": 500, "delete_retention_ms": 100, "min_cleanable_dirty_ratio": 0.1}


@dataclass(frozen=True)
class Shape:
    nodes: int
    shards: int
    partitions: int
    replicas: int
    min_isr: int
    """The lowest that the run sets."""

    flush_messages: int | None
    """`None` leaves the topics with the default."""

    segment_ms: int | None
    retention: tuple[str, str] | None
    lag_seconds: float
    sync_interval_ms: int
    latency_seconds: float
    disk_seconds: float
    metadata_seconds: float
    """How late a client gets its metadata. Late is staler, and much cheaper to simulate."""

    value_bytes: int
    client_timeout_seconds: float
    reserve_bytes: int
    journal_file_bytes: int
    tails_bytes: int

    # Only a mix changes these.
    topics: tuple[str, ...] = (TOPIC,)
    session_seconds: float = 2.0
    transaction_seconds: float = 3.0
    compaction_keys: int = 1000
    compacts_internal_topics: bool = False

    @classmethod
    def draw(cls, random):
        pick = random.choice
        nodes = pick((1, *[3] * 12, 4, 4, 4, 4, 5, 5, 5))
        replicas = min(nodes, pick((1, 2, 2, *[3] * 11, 4, 5)))
        return cls(
            nodes=nodes,
            shards=pick((1, 1, 2)),
            partitions=pick((1, 1, 2, 2, 3)),
            replicas=replicas,
            min_isr=min(replicas, pick((1, 2, 2, 2, 2, 2, 2, 3))),
            flush_messages=pick((None, None, None, -1, -1, -1, 5)),
            segment_ms=pick((None, None, 1000)),
            retention=pick((*[None] * 4, ("retention.bytes", "64KiB"), ("retention.ms", "1500"))),
            lag_seconds=pick((0.5, 0.5, 1.0, 5.0)),
            sync_interval_ms=pick((1000, 3000, 3000)),
            latency_seconds=pick((0.0005, 0.002, 0.01)),
            disk_seconds=pick((0.001, 0.005, 0.02)),
            metadata_seconds=pick((0.0, *[0.22] * 9)),
            value_bytes=pick((16, 16, 3000, 12_000)),
            client_timeout_seconds=pick((1.5, 4.0, 30.0)),
            reserve_bytes=pick((0, 64 << 10)),
            journal_file_bytes=pick((64 << 10, 1 << 20)),
            tails_bytes=pick((16 << 10, 1 << 20, 1 << 20)),
        )

    @property
    def streams(self):
        """The topics that keep every record, and so belong in the history."""
        return [topic for topic in self.topics if topic != TABLE]

    def place(self, topic, number):
        """The history's number for a partition."""
        return self.topics.index(topic) * MOST_PARTITIONS + number

    def topic_config(self, topic):
        settings = {
            "segment.bytes": "64KiB",
            "segment.ms": self.segment_ms,
            "min.insync.replicas": self.min_isr,
            "flush.messages": self.flush_messages,
        }
        settings.update([self.retention] if self.retention else [])
        if topic == TABLE:
            settings |= {name.replace("_", "."): value for name, value in _EAGER.items()}
            settings["cleanup.policy"] = "compact"
        return {name: str(value) for name, value in settings.items() if value is not None}

    def internal_config(self):
        """The usual segments of internal topics take far longer than a run to fill."""
        return replace(CONFIG, **_EAGER) if self.compacts_internal_topics else CONFIG
