"""One scrape's figures, summed and cut down to the series that it shows."""

import heapq
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from mq.exporter.gathering import NodeReadings
from mq.monitor.lag import GroupLag
from mq.protocol.stats import KafkaCounts, RouterStats, ShardStats, Traffic

MAX_TOPICS = 1000
MAX_GROUP_TOPICS = 5000


@dataclass
class TopicTotals:
    size_bytes: int = 0
    traffic: Traffic = field(default_factory=Traffic)


class Scrape:
    def __init__(self, gathered: NodeReadings) -> None:
        self.gathered = gathered
        sample = gathered.sample
        self.router: RouterStats | None = sample.router if sample else None
        self.kafka: KafkaCounts | None = self.router.kafka_counts if self.router else None
        self.shards: dict[int, ShardStats] = sample.shards if sample else {}
        # A sum that lacked a shard would fall, which Prometheus takes for a restart.
        whole = [*self.shards.values()] if sample and not sample.silent_shards else []
        self.errors: Counter[str] = Counter(self.router.errors if self.router and whole else {})
        self.errors.update(self.kafka.errors if self.kafka and whole else {})
        topics: defaultdict[str, TopicTotals] = defaultdict(TopicTotals)
        for shard in whole:
            self.errors.update(shard.errors)
            for name, stats in shard.topics.items():
                totals = topics[name]
                totals.size_bytes += stats.size_bytes
                for traffic in stats.partitions.values():
                    totals.traffic.add(traffic)
        self.has_totals = bool(whole)
        self.topics = dict(heapq.nlargest(MAX_TOPICS, topics.items(), key=_weight))
        lags = gathered.lag.lags if gathered.lag else []
        self.lags: list[GroupLag] = lags[:MAX_GROUP_TOPICS]
        self.omitted = {
            "topics": len(topics) - len(self.topics),
            "groups": len(lags) - len(self.lags),
        }


def _weight(named: tuple[str, TopicTotals]) -> int:
    totals = named[1]
    return totals.size_bytes + totals.traffic.bytes_in + totals.traffic.bytes_out
