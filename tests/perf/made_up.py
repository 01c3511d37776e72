"""Results with figures of a test's choosing."""

from datetime import UTC, datetime

from msgspec.structs import replace

from mq.bench.latency import Latency
from mq.bench.usage import DeviceTraffic, ProcessUsage, Usage
from perf.machine import Machine
from perf.results import Measurement, Results, Run
from perf.scenarios import CELLS


def no_results():
    return Results([Machine("Some CPU", 2, True, 24 << 30, "ext4", {"mq": "abc"})])


def measured(rate=1000, p99_ms=None, held=None, ready_seconds=None, router=50.0, shard=50.0):
    brokers = ProcessUsage("router", router, 1 << 20), ProcessUsage("shard-0", shard, 1 << 20)
    return Measurement(
        messages=rate * 10,
        seconds=10.0,
        path="tcp",
        usage=Usage((), brokers, 2, 0.0, DeviceTraffic(0, rate * 10_000)),
        held=held,
        latency=Latency(1, p99_ms / 2, p99_ms, p99_ms, p99_ms) if p99_ms else None,
        ready_seconds=ready_seconds,
    )


def results_with(outcomes):
    """`outcomes` has a list for each cell's name, one for each round."""
    results = no_results()
    for name, rounds in outcomes.items():
        cell = CELLS[name]
        if cell.share:
            cell = replace(cell, load=replace(cell.load, rate=1000))
        for number, outcome in enumerate(rounds, 1):
            results.add(Run(cell, number, datetime(2026, 1, 1, tzinfo=UTC), outcome))
    return results
