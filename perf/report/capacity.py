"""From the measured cost of each process to what larger machines need and can do."""

import math
import re
from fractions import Fraction
from pathlib import Path

from mq.sizing import costs
from mq.sizing.cluster import DEFAULT_HEADROOM, NodeCapacity, PlannedWorkload, size_cluster
from mq.sizing.costs import MESSAGE_BYTES, Costs
from perf import requirement
from perf.report.goals import Verdict
from perf.report.tables import Row, table
from perf.results import Measurement, Results

NODE_CORES = 32
_DAY_SECONDS = 86_400
_ROLES = {
    "router": "Routers",
    "shard": "Shards",
    "producer": "The producer",
    "consumer": "The consumers of both groups",
}
_FRONT_ENDS = {
    "router-16k-mq": ("Router", "router"),
    "listener-16k-mq": ("Kafka listener", "kafka"),
}


def costs_of(results: Results) -> Costs | None:
    if not (run := _keyed_run(results)):
        return None
    stored = run.messages * MESSAGE_BYTES * requirement.REPLICAS
    written = run.usage.device.written_bytes if run.usage.device else 0
    return Costs(
        router_microseconds=round(run.cpu_microseconds("router"), 2),
        shard_microseconds=round(run.cpu_microseconds("shard"), 2),
        # What is still in memory at the end will be written too.
        write_amplification=round(max(1.0, written / stored), 2),
    )


def save_costs(results: Results, file: Path = Path(costs.__file__)) -> None:
    """Give them to `mq plan`."""
    if measured := costs_of(results):
        file.write_text(re.sub(r"(?m)^MEASURED = .*", f"MEASURED = {measured}", file.read_text()))


def needs(results: Results) -> str:
    run, measured = _keyed_run(results), costs_of(results)
    if not (run and measured):
        return "Not measured."
    rate = requirement.RATE
    rows = (
        (name, f"{(cost := run.cpu_microseconds(role)):.2f}", f"{cost * rate / 1e6:.1f}")
        for role, name in _ROLES.items()
    )
    by_process = table(("Processes", "µs of CPU a message", f"Cores at {rate:,} msg/s"), rows)
    workload = PlannedWorkload(
        messages_per_second=Fraction(rate),
        message_bytes=Fraction(MESSAGE_BYTES),
        retention_seconds=Fraction(_DAY_SECONDS),
        replicas=requirement.REPLICAS,
        readers=requirement.GROUPS,
    )
    node = NodeCapacity(disk_bytes=None, cores=Fraction(NODE_CORES))
    sizing = size_cluster(workload, node, DEFAULT_HEADROOM, 1, measured)
    limits = {limit.name: limit for limit in sizing.limits}
    writes = limits["disk writes"]
    sentences = [
        f"These are the costs at {run.rate:,.0f} msg/s.",
        f"The brokers need **{limits['CPU'].demand:.0f} cores** in all.",
        f"With {float(DEFAULT_HEADROOM):.0%} headroom and one node lost, that is "
        f"**{sizing.nodes} nodes of {NODE_CORES} cores**.",
        f"Each then writes {writes.load / 1e9:.1f} GB/s, at {measured.write_amplification:g} "
        "bytes for each byte of a replica,",
        f"and receives {limits['network in'].load / 1e9:.1f} and sends "
        f"{limits['network out'].load / 1e9:.1f} Gbit/s.",
    ]
    if device := results.rate("device"):
        speed = device.median * MESSAGE_BYTES
        disks = math.ceil(writes.load / speed / (1 - DEFAULT_HEADROOM))
        sentences.append(
            f"That takes **{disks} disk{'s' * (disks > 1)} a node** as fast as this one "
            f"({speed / 1e9:.2f} GB/s)."
        )
    sentences.append(f"A day of retention takes {sizing.stored_bytes / 1e12:.0f} TB in all.")
    return f"{by_process}\n\n" + "\n".join(sentences)


def caps(results: Results) -> str:
    rows = (_cap(results, cell, *names) for cell, names in _FRONT_ENDS.items())
    header = "Through", "µs of CPU a request", "In its busiest thread", "Caps a node at"
    return table((*header, f"Goal: {requirement.RATE:,}"), filter(None, rows))


def _cap(results: Results, cell: str, name: str, role: str) -> Row | None:
    process = results.median(cell, lambda run: run.cpu_microseconds(role))
    thread = results.median(cell, lambda run: run.thread_microseconds(role))
    if not (process and thread):
        return None
    records, cap = results.runs_of(cell)[0].cell.batch_records, 1e6 / thread
    figures = f"{process * records:.1f}", f"{thread * records:.1f}", f"{round(cap, -4):,.0f} msg/s"
    return name, *figures, Verdict.of(cap >= requirement.RATE)


def _keyed_run(results: Results) -> Measurement | None:
    return next(iter(results.measurements("keyed-costs-mq")), None)
