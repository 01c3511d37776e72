from mq.monitor.overview import overview
from mq.protocol.stats import LATENCY_BOUNDS_SECONDS, Latencies
from tests.monitor.samples import metadata, sample, written


def test_rates_come_from_the_nodes_own_clocks_and_the_hottest_partition_is_first():
    counts = [0] * (len(LATENCY_BOUNDS_SECONDS) + 1)
    counts[0], counts[3], counts[-1] = 900, 95, 5
    old = sample(at=10, topics=written("t", 100, 100, 7))
    new = sample(at=12, topics=written("t", 120, 300, 7), produce_latencies=Latencies(counts))
    seen = overview(metadata(1), {1: old}, {1: new}, [])
    assert [(p.partition, p.per_second.messages_in) for p in seen.partitions] == [(1, 100), (0, 10)]
    assert (seen.per_second.messages_in, seen.per_second.bytes_in) == (110, 110_000)
    assert (seen.shards[0].cpu_cores, seen.shards[0].produce_p99_seconds) == (0.5, 0.001)


def test_a_node_that_restarted_or_does_not_answer_shows_no_rates():
    before = {n: sample(n, shards=2, topics=written("t", 5)) for n in range(1, 5)}
    after = {1: sample(1, shards=2, at=1, epoch=2), 2: sample(2, shards=2, at=1)}
    del after[2].shards[0]
    seen = overview(metadata(4, dead=[4]), before, after, [])
    assert [node.state for node in seen.nodes] == ["up", "stalled", "silent", "down"]
    assert [node.load for node in seen.nodes] == [None] * 4
    assert [(shard.node, shard.shard) for shard in seen.shards] == [(2, 1)]
