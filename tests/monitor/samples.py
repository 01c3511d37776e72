"""Made-up samples of a node."""

from msgspec import structs

from mq.monitor.samples import NodeSample
from mq.protocol import stats
from mq.protocol.control import Metadata, NodeInfo
from mq.protocol.stats import ClusterCounts, Latencies, RingFill, TopicStats, Traffic, Usage


def sample(node_id=1, *, shards=1, at=0.0, epoch=1, topics=None, kafka=None, **changes):
    """Every shard has the `topics` and the `changes`."""
    usage = Usage(at, at / 2, 30 << 20)
    counts = ClusterCounts(3, 0, 12, 0, 0, 0, 0, 0, 0)
    rings = (RingFill(0.25, 0.0, 0),) * shards
    router = stats.RouterStats(node_id, epoch, True, 1, usage, rings, {}, counts, kafka)
    total, none = Traffic(), Latencies([0] * (len(stats.LATENCY_BOUNDS_SECONDS) + 1))
    for topic in (topics or {}).values():
        for traffic in topic.partitions.values():
            total.add(traffic)
    shard = stats.ShardStats(
        *(
            epoch,
            True,
            usage,
            total,
            0,
            0,
            none,
            none,
            {},
            12,
            4,
            0,
            0,
            1 << 40,
            False,
            topics or {},
        )
    )
    return NodeSample(router, dict.fromkeys(range(shards), structs.replace(shard, **changes)))


def metadata(count, dead=()):
    ids = range(1, count + 1)
    nodes = tuple(NodeInfo(n, 1, f"mq{n}.example.net:7650", n not in dead, 1, None) for n in ids)
    return Metadata("c", 1, 1, 1, 1, nodes, ())


def written(name, *messages):
    return {name: TopicStats(0, {n: Traffic(m, 1000 * m) for n, m in enumerate(messages)})}
