"""Results with figures of a test's choosing."""

from datetime import UTC, datetime

from mq.bench.latency import Latency
from mq.bench.usage import DeviceTraffic, ProcessUsage, Usage
from perf.machine import Machine
from perf.results import Attempt, Measurement, Results, Run
from perf.scenarios import CELLS


def no_results():
    return Results([Machine("Some CPU", 2, True, 24 << 30, "ext4", {"mq": "abc"})])


def measured(rate=1000, p99_ms=5.0, held=True, router=50.0, shard=50.0):
    percent = {"router": router, "kafka": router, "shard-0": shard}
    brokers = tuple(ProcessUsage(name, cpu, 1 << 20) for name, cpu in percent.items())
    clients = (ProcessUsage("producer 0", 10.0, 1 << 20),)
    return Measurement(
        messages=rate * 10,
        seconds=10.0,
        path="tcp",
        usage=Usage(clients, brokers, 2, 0.0, DeviceTraffic(0, rate * 60_000)),
        held=held,
        latency=Latency(1, p99_ms / 2, p99_ms, p99_ms, p99_ms),
        attempts=(Attempt(rate, 10.0, p99_ms, None if held else "too slow"),),
        busiest_thread_percent={name: cpu / 2 for name, cpu in percent.items()},
    )


def results_with(outcomes):
    """`outcomes` has a list for each cell's name, one for each round."""
    results = no_results()
    for name, rounds in outcomes.items():
        for number, outcome in enumerate(rounds, 1):
            results.add(Run(CELLS[name], number, datetime(2026, 1, 1, tzinfo=UTC), outcome))
    return results
