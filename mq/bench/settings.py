"""What a run is asked to do, and what follows from that: who reads what, and the disk it takes."""

import math
from enum import StrEnum
from typing import Literal

from msgspec import Struct, field

from mq.protocol.errors import InvalidConfig
from mq.protocol.limits import MAX_PARTITIONS, MAX_RECORD_BYTES
from mq.protocol.settings import UNLIMITED, TopicConfig, find_setting

STAMP_BYTES = 8
"""The start of every value, which says who sent it and its number."""

KEY_BYTES = 16
_FRAMING_BYTES = 80
"""What the log adds to a message that is alone in its batch."""

_BATCHED_FRAMING_BYTES = 12
_WARM_UP_KEYS_A_PARTITION = 8
_MOST_WARM_UP_BYTES = 16 << 20
_RETENTION_LAG_BYTES = 4 << 30
"""What a replica can write between a segment being due for deletion and its space coming back."""


class Workload(StrEnum):
    INGEST = "ingest"
    CONSUME = "consume"
    BOTH = "both"
    SINGLE = "single"
    IDLE = "idle"


class Values(StrEnum):
    RANDOM = "random"
    JSON = "json"


class Fault(StrEnum):
    KILL_LEADER = "kill-leader"
    ROLLING_RESTART = "rolling-restart"


class Settings(Struct, frozen=True, kw_only=True):
    workload: Workload = Workload.INGEST
    duration_seconds: float = 10.0
    rate: float | None = None
    """Messages a second from all producers together, or `None` for as many as possible."""

    untimed_seconds: float = 0.0
    """At a fixed rate: what is due this early is counted and checked, but is in no latency."""

    most_bytes: int | None = None
    """Without a rate: the run ends early once the producers have sent about this much."""

    size_bytes: int = 1000
    values: Values = Values.RANDOM
    keys: int = 0
    """How many distinct keys each producer goes through; with 0, messages have none."""

    producers: int = 1
    consumers: int = 1
    group: Literal["after", "before"] | None = None
    """With a commit mode, the consumers are the members of one group."""

    groups: int = 1
    """How many such groups read the topic, each with `consumers` members of its own."""

    acks: Literal["all", 1, 0] = "all"
    compression: Literal["lz4"] | None = None
    linger_seconds: float = 0.005
    buffer_bytes: int = 64 << 20
    transport: str | None = None
    credentials: str | None = None

    partitions: int = 1
    replicas: int | None = None
    config: dict[str, str] = field(default_factory=dict)
    keep_bytes: int = 1 << 30
    """What retention keeps of all partitions together, and what `consume` fills them with."""

    read_back: bool = True
    """Without it the check is of the count alone."""

    servers: str | None = None
    """With `None` the run starts a temporary cluster, which the fields below describe."""

    nodes: int = 1
    shards: int = 1
    directory: str | None = None
    fault: Fault | None = None
    secure: bool = False
    """Give it a key, and run the load under a client's key and rules."""

    def __post_init__(self) -> None:
        _check("The duration in seconds", self.duration_seconds, 0.01, 86_400)
        _check("The untimed seconds", self.untimed_seconds, 0, self.duration_seconds)
        _check("The size in bytes", self.size_bytes, STAMP_BYTES, MAX_RECORD_BYTES - KEY_BYTES)
        _check("The number of keys", self.keys, 0, 1_000_000)
        _check("The number of producers", self.producers, 1, 256)
        _check("The number of consumers", self.consumers, 1, 256)
        _check("The number of groups", self.groups, 1, 256 // self.consumers)
        _check("The number of partitions", self.partitions, 1, MAX_PARTITIONS)
        _check("The number of nodes", self.nodes, 1, 9)
        _check("The bytes to keep", self.keep_bytes, 64 << 10, 1 << 50)
        if self.rate is not None:
            _check("The rate", self.rate, 1, 1e9)
            if self.workload in (Workload.CONSUME, Workload.IDLE):
                raise InvalidConfig(f"The {self.workload} workload has no rate. Leave it out.")
        if self.group and not self.has_consumers:
            raise InvalidConfig(f"The {self.workload} workload has no consumers to form a group.")
        if self.groups > 1 and not self.group:
            raise InvalidConfig("Several groups need a commit mode.")
        shapes_cluster = self.nodes > 1 or self.shards > 1 or self.directory or self.secure
        if self.servers and (shapes_cluster or self.fault):
            raise InvalidConfig(
                "Nodes, shards, a directory, a fault and --secure are for a temporary cluster. "
                "Leave them out, or leave out the servers."
            )
        if self.fault and self.nodes < 3:
            raise InvalidConfig("Writes outlive a fault only with 3 nodes or more. Ask for 3.")
        if self.expected_bytes() is None and self.topic().retention_bytes == UNLIMITED:
            raise InvalidConfig("Nothing would bound the disk. Set retention.bytes or a rate.")

    @property
    def has_consumers(self) -> bool:
        return self.workload in (Workload.CONSUME, Workload.BOTH, Workload.SINGLE)

    @property
    def warm_up_messages(self) -> int:
        """What each producer sends before the start, so that connecting to the partitions' leaders
        is not timed. They are checked but not counted."""
        enough = _WARM_UP_KEYS_A_PARTITION * (self.partitions - 1)
        return max(1, min(self.keys, enough, _MOST_WARM_UP_BYTES // self.size_bytes))

    @property
    def messages_per_producer(self) -> int | None:
        """How many each producer is to send, unless it is as many as it can."""
        if self.workload is Workload.CONSUME:
            return math.ceil(self.keep_bytes / self.size_bytes / self.producers)
        if self.rate is not None:
            return math.ceil(self.rate * self.duration_seconds / self.producers)
        return 0 if self.workload is Workload.IDLE else None

    def held(self, acknowledged: int, seconds: float) -> bool:
        """Whether a fixed rate's messages were all sent, and done with in time."""
        assert self.messages_per_producer
        in_time = seconds <= self.duration_seconds * 1.01 + 0.1
        return in_time and acknowledged >= self.messages_per_producer * self.producers

    def group_names(self, topic: str) -> list[str]:
        return [f"{topic}-{number}" for number in range(self.groups)] if self.group else []

    def partitions_of(self, consumer: int) -> list[int]:
        """Partitions are dealt out. With more consumers than partitions, several read each."""
        return list(range(consumer % self.partitions, self.partitions, self.consumers))

    def topic_config(self) -> dict[str, str]:
        """The topic's settings: those asked for, over those that bound its size."""
        share = max(self.keep_bytes // self.partitions, 64 << 10)
        config = {"segment.bytes": min(share, TopicConfig().segment_bytes)}
        if self.workload is not Workload.CONSUME:
            config["retention.bytes"] = share
        if self.size_bytes + KEY_BYTES > TopicConfig().max_message_bytes:
            config["max.message.bytes"] = self.size_bytes + KEY_BYTES
        asked = {find_setting(name).name: text for name, text in self.config.items()}
        return {name: str(size) for name, size in config.items()} | asked

    def topic(self) -> TopicConfig:
        return TopicConfig().altered(self.topic_config())

    def expected_bytes(self) -> int | None:
        """About how much the run writes to each replica, where that is known beforehand."""
        if self.messages_per_producer is None:
            return self.most_bytes
        framing = _BATCHED_FRAMING_BYTES if self.rate is None else _FRAMING_BYTES
        message_bytes = self.size_bytes + KEY_BYTES + framing
        return self.messages_per_producer * self.producers * message_bytes

    def disk_bytes(self) -> int:
        """The most that one copy of the topic takes on disk."""
        topic = self.topic()
        bounds = [] if (expected := self.expected_bytes()) is None else [expected]
        if topic.retention_bytes != UNLIMITED:
            kept = (topic.retention_bytes + topic.segment_bytes) * self.partitions
            bounds.append(kept + _RETENTION_LAG_BYTES)
        return min(bounds)


def _check(what: str, value: float, low: float, high: float) -> None:
    if not low <= value <= high:
        raise InvalidConfig(f"{what} must be between {low:,} and {high:,}, not {value:,}.")
