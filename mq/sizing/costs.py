"""What a message costs the brokers in CPU and in writes, as measured."""

from dataclasses import dataclass

MESSAGE_BYTES = 1000
_REPLICAS = 3
_READERS = 2


@dataclass(frozen=True, kw_only=True)
class Costs:
    """Of all nodes together, for a keyed message of 1,000 B with three replicas and two readers."""

    router_microseconds: float
    shard_microseconds: float
    write_amplification: float
    """The bytes that a disk takes for each byte of a replica."""

    def cpu_seconds(self, message_bytes: float, replicas: int, readers: int) -> float:
        """Scaled to another workload.

        A router's cost is shared evenly by the write and the reads, and a shard's by the replicas
        and the reads. A larger message costs more in proportion, and a smaller one no less.
        """
        routers = self.router_microseconds * (1 + readers) / (1 + _READERS)
        shards = self.shard_microseconds * (replicas + readers) / (_REPLICAS + _READERS)
        return (routers + shards) * max(1.0, message_bytes / MESSAGE_BYTES) / 1e6


# `scripts/perf report` rewrites this line.
MEASURED = Costs(router_microseconds=4.05, shard_microseconds=24.03, write_amplification=2.53)
