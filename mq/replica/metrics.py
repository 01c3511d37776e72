"""What a shard counts as it serves: plain numbers, touched once for a request or a batch."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable

from mq.protocol.errors import Error
from mq.protocol.metadata import PartitionId
from mq.protocol.stats import LATENCY_BOUNDS_SECONDS, Latencies, Traffic
from mq.replica.fetch_response import PartitionRead


class ShardMetrics:
    def __init__(self) -> None:
        self.traffic: defaultdict[int, dict[int, Traffic]] = defaultdict(dict)
        """By topic id and number, for each partition that has been led here."""

        self.kafka_topics: set[int] = set()
        """The ids of those that Kafka's clients have written or read here."""

        self.of_deleted_topics = Traffic()
        self.replication_bytes_in = 0
        self.replication_bytes_out = 0
        self.produce_latencies = Latencies([0] * (len(LATENCY_BOUNDS_SECONDS) + 1))
        self.fetch_latencies = Latencies([0] * (len(LATENCY_BOUNDS_SECONDS) + 1))
        self.errors: Counter[str] = Counter()

    def traffic_of(self, partition: PartitionId) -> Traffic:
        """The same for each of the partition's leaders here, so that its counts never fall."""
        return self.traffic[partition.topic_id].setdefault(partition.number, Traffic())

    def fetched(self, reads: list[PartitionRead], seconds: float) -> None:
        for read in reads:
            if read.next_offset is not None:
                read.source.traffic.messages_out += read.next_offset - read.position.offset
                read.source.traffic.bytes_out += read.size_bytes
        if reads:
            observe(self.fetch_latencies, seconds)

    def refused(self, error: Error) -> None:
        self.errors[type(error).__name__] += 1

    def forget(self, topic_ids: Iterable[int]) -> None:
        for topic_id in topic_ids:
            self.kafka_topics.discard(topic_id)
            for traffic in self.traffic.pop(topic_id, {}).values():
                self.of_deleted_topics.add(traffic)


def observe(latencies: Latencies, seconds: float) -> None:
    latencies.counts[bisect_left(LATENCY_BOUNDS_SECONDS, seconds)] += 1
    latencies.total_seconds += seconds
