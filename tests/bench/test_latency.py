import pytest

from mq import Record
from mq.bench import Settings
from mq.bench.latency import LatencyCounts, summarise
from mq.bench.messages import Messages, pool_length


def test_tallies_add_up_and_keep_the_maximum():
    quick, slow = LatencyCounts(), LatencyCounts()
    for _ in range(999):
        quick.add(0.000_495)
    slow.add(0.049_955)
    latency = summarise([quick.encode(), slow.encode()])
    assert (latency.count, latency.p50_ms, latency.p99_ms) == (1000, 0.5, 0.5)
    assert 49.955 <= latency.max_ms <= 50.01
    assert summarise([LatencyCounts().encode()]) is None


def test_a_stall_counts_against_every_message_that_was_due_during_it():
    settings = Settings(size_bytes=1_000_000)
    messages = Messages(settings, 0)
    records = [Record(value=bytes(messages.take(1)[0][:8])) for _ in range(1000)]
    tally = LatencyCounts()
    tally.add_ages(records, now=1.0, interval=0.001, lap_length=pool_length(settings))
    latency = summarise([tally.encode()])
    assert latency.count == 1000
    figures = (latency.p50_ms, latency.p99_ms, latency.max_ms)
    assert figures == pytest.approx((500, 990, 1000), rel=0.002)
