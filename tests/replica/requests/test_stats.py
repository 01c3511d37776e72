"""What a shard counts, and how it tells."""

import msgspec
import pytest
from msgspec.structs import replace

from mq.protocol.errors import Busy, InvalidRequest
from mq.protocol.metadata import PartitionId
from mq.protocol.stats import (
    LATENCY_BOUNDS_SECONDS,
    MAX_BACKLOGS,
    Backlog,
    GetShardStats,
    MeasureBacklogs,
)
from mq.protocol.wire import Kind
from tests.replica.stage import PARTITION, Stage


def ask(stage, request, node_id=1):
    return stage.call(node_id, Kind.CONTROL, msgspec.json.encode(request), request.decode_reply)


def test_a_retry_counts_once_and_replication_is_not_consumption():
    stage = Stage()
    for _ in range(2):
        stage.produce(1, b"a", b"b", producer_id=5, producer_epoch=0, base_sequence=0)
    leader, follower = (ask(stage, GetShardStats(), node_id).result for node_id in (1, 2))
    size = stage[1].log.size_bytes
    assert msgspec.structs.astuple(leader.traffic) == (2, size, 0, 0)
    assert (leader.replication_bytes_out, follower.replication_bytes_in) == (2 * size, size)
    assert (follower.traffic.messages_in, follower.leaders, follower.replicas) == (0, 0, 1)


def test_counts_outlive_a_change_of_leader():
    stage = Stage()
    stage.produce(1, b"a")
    stage.elect(2)
    stage.produce(1, b"refused")
    stage.elect(1)
    stage.produce(1, b"b")
    stats = ask(stage, GetShardStats()).result
    assert (stats.topics["orders"].partitions[0].messages_in, stats.errors) == (2, {"NotLeader": 1})


def test_the_latency_of_a_write_includes_the_wait_for_replicas():
    stage = Stage()
    stage.cut_off.add(3)
    stage.produce(1, b"a")
    stage.now += 0.3
    stage.decide(isr=(1, 2))
    stats = ask(stage, GetShardStats()).result
    assert stats.produce_latencies.counts[LATENCY_BOUNDS_SECONDS.index(0.5)] == 1
    assert stats.produce_latencies.total_seconds == pytest.approx(0.3)
    assert stats.under_replicated == 1


def test_many_replicas_are_counted_between_other_requests_and_for_few_callers():
    stage = Stage(nodes=1, min_isr=1, flush_messages=-1)
    states = tuple(replace(stage.state, id=PartitionId(7, number)) for number in range(300))
    stage.publish(topics=(replace(stage.topic, partition_count=300),), partitions=states)
    stage.slow_disks.add(1)
    calls = [ask(stage, GetShardStats()) for _ in range(40)]
    assert (calls[0].result, stage.produce(1, b"a").result) == (None, 0)
    assert isinstance(calls[-1].result, Busy)
    stage.slow_disks.clear()
    stage.settle()
    assert calls[0].result.leaders == calls[1].result.leaders == 300
    assert list(calls[0].result.topics["orders"].partitions) == [0]


def test_a_backlog_is_dated_from_any_offset_in_any_segment():
    stage = Stage(nodes=1, min_isr=1, segment_bytes=128 << 10)
    written_ms = []
    for number in range(60):
        stage.now += 1
        stage.produce(1, b"a", b"x" * (40_000 if number % 13 == 0 else 2000))
        written_ms += [int(stage.now * 1000)] * 2
    places = (*((PARTITION, offset) for offset in range(122)), (PartitionId(8, 0), 0))
    expected = [Backlog(120 - offset, at) for offset, at in enumerate(written_ms)]
    nothing = Backlog(0, None)
    assert len(stage[1].segment_files()) > 1
    assert list(ask(stage, MeasureBacklogs(places)).result) == [*expected, nothing, nothing, None]


def test_a_request_for_too_many_backlogs_is_refused():
    request = MeasureBacklogs(((PARTITION, 0),) * (MAX_BACKLOGS + 1))
    assert isinstance(ask(Stage(), request).result, InvalidRequest)
