"""`mq plan`: how many nodes a workload needs, which limit decides that, and on what assumptions."""

import textwrap
from collections.abc import Callable, Iterator
from dataclasses import asdict
from fractions import Fraction
from typing import Annotated, Any

import typer

from mq.cli.options import Json, parser
from mq.cli.output import counted, show, show_json, show_table
from mq.sizing import quantities
from mq.sizing.cluster import (
    DEFAULT_HEADROOM,
    FRAMING_BYTES,
    Limit,
    NodeCapacity,
    PlannedWorkload,
    Sizing,
    size_cluster,
)
from mq.sizing.costs import MEASURED

app = typer.Typer()


def _option(parse: Callable[[str], Fraction], metavar: str, meaning: str) -> Any:
    return typer.Option(parser=parser(parse), metavar=f"<{metavar}>", help=meaning)


@app.command()
def plan(
    rate: Annotated[
        Fraction, _option(quantities.parse_rate, "rate", "Messages a second, as in 1M or 250k.")
    ],
    size: Annotated[
        Fraction,
        _option(quantities.parse_message_size, "size", "A message as stored, as in 1KB (1,000 B)."),
    ],
    retention: Annotated[
        Fraction, _option(quantities.parse_duration, "time", "How long it is kept, as in 7d.")
    ],
    disk: Annotated[
        Fraction, _option(quantities.parse_size, "size", "One node's disk space, as in 20TB.")
    ],
    replicas: Annotated[
        int, typer.Option("-r", "--replicas", min=1, max=99, metavar="N", help="Copies kept.")
    ] = 3,
    readers: Annotated[
        int, typer.Option(min=0, max=10**6, metavar="N", help="Groups that read every message.")
    ] = 1,
    nic: Annotated[
        Fraction | None,
        _option(quantities.parse_speed, "speed", "One node's network speed, as in 25Gbit."),
    ] = None,
    disk_speed: Annotated[
        Fraction | None,
        _option(quantities.parse_speed, "speed", "One node's sustained writes, as in 2GB/s."),
    ] = None,
    node_rate: Annotated[
        Fraction | None,
        _option(quantities.parse_rate, "rate", "One node's messages a second, from `mq bench`."),
    ] = None,
    cores: Annotated[
        int | None, typer.Option(min=1, max=10**4, metavar="N", help="One node's cores.")
    ] = None,
    headroom: Annotated[
        Fraction | None,
        _option(
            quantities.parse_share, "percent", "What stays unused of each limit. Default: 30%."
        ),
    ] = None,
    lose_nodes: Annotated[
        int, typer.Option(min=0, max=99, metavar="N", help="How many nodes may be gone.")
    ] = 1,
    as_json: Json = False,
) -> None:
    """Size a cluster for a workload, and name the limit that binds.

    For example: mq plan --rate 1M --size 1KB --retention 7d --disk 20TB --nic 25Gbit
    """
    workload = PlannedWorkload(
        messages_per_second=rate,
        message_bytes=size,
        retention_seconds=retention,
        replicas=replicas,
        readers=readers,
    )
    node = NodeCapacity(
        disk_bytes=disk,
        disk_bytes_per_second=disk_speed,
        nic_bytes_per_second=nic,
        messages_per_second=node_rate,
        cores=Fraction(cores) if cores else None,
    )
    headroom = DEFAULT_HEADROOM if headroom is None else headroom
    sizing = size_cluster(workload, node, headroom, lose_nodes, MEASURED)
    assumptions = list(_assumptions(workload, node, lose_nodes))
    if as_json:
        margins = {"headroom": float(headroom), "lose_nodes": lose_nodes}
        show_json(asdict(sizing) | margins | {"assumptions": assumptions})
        return
    _show_sizing(sizing, workload, f"{float(headroom) * 100:g}% headroom", lose_nodes)
    show()
    show("Assumptions:")
    for assumption in assumptions:
        print(textwrap.fill(assumption, 100, initial_indent="- ", subsequent_indent="  "))


def _show_sizing(sizing: Sizing, workload: PlannedWorkload, headroom: str, lose_nodes: int) -> None:
    rate = _amount(float(workload.messages_per_second), "msg/s")
    size = _amount(float(workload.message_bytes), "B")
    margins = f"framing, {headroom} and {counted(lose_nodes, 'node')} lost"
    bare, planned = counted(sizing.bare_nodes, "node"), counted(sizing.nodes, "node")
    show_table(
        [
            ("Ingest", f"{_amount(sizing.ingest_bytes_per_second, 'B/s')}: {rate} of {size}"),
            ("Retained", _amount(sizing.retained_bytes, "B")),
            (
                "On disk",
                f"{_amount(sizing.stored_bytes, 'B')} with {counted(workload.replicas, 'replica')}",
            ),
            ("At least", f"{bare} before headroom, bound by {sizing.bare_bound_by}"),
            ("Plan for", f"{planned} with {margins}, bound by {sizing.bound_by}"),
        ]
    )
    show()
    each = f"LOAD ON EACH OF {sizing.nodes - lose_nodes:,}"
    header = ("LIMIT", "CLUSTER NEEDS", "A NODE HAS", "AT LEAST", "PLAN FOR", each)
    show_table([header, *map(_row, sizing.limits)])


def _row(limit: Limit) -> tuple[object, ...]:
    load, capacity = _amount(limit.load, limit.unit), None
    if limit.capacity:
        load += f" ({limit.load / limit.capacity:.0%})"
        capacity = _amount(limit.capacity, limit.unit)
    demand = _amount(limit.demand, limit.unit)
    return limit.name, demand, capacity, limit.bare_nodes, limit.nodes, load


def _assumptions(workload: PlannedWorkload, node: NodeCapacity, lose_nodes: int) -> Iterator[str]:
    yield "1 KB is 1,000 B and 1 TB is 10^12 B. The rate holds day and night."
    yield (
        "The size is that of key, value and headers after compression, in full batches. Framing "
        f"adds about {FRAMING_BYTES} B to each message."
    )
    yield "Partitions and their leaders are spread evenly over equal nodes. Nothing is compacted."
    yield (
        f"Each message is read {counted(workload.readers, 'time')}, over the network and from the "
        "page cache. The network is full duplex."
    )
    yield (
        "CPU and disk writes are scaled from a measurement with keys over 64 partitions: for 1 KB "
        f"with three replicas and two readers, {MEASURED.router_microseconds:g} microseconds in "
        f"routers and {MEASURED.shard_microseconds:g} in shards, and "
        f"{MEASURED.write_amplification:g} bytes written for each byte stored. Large batches cost "
        "less."
    )
    yield (
        "Headroom covers peaks, readers and replicas that catch up, TCP and file system overhead, "
        "and up to one segment a partition beyond retention."
    )
    if lose_nodes:
        yield "The other nodes take on the traffic of a lost one and, once you move it, its data."
    if lose_nodes and workload.replicas <= lose_nodes:
        yield "With so few replicas, losing that many nodes at once loses data."
    elif lose_nodes and workload.replicas - lose_nodes < 2:
        yield "With so few replicas, some partitions take no writes while those nodes are gone."
    given = {
        "--nic": node.nic_bytes_per_second,
        "--disk-speed": node.disk_bytes_per_second,
        "--node-rate": node.messages_per_second,
        "--cores": node.cores,
    }
    if missing := [flag for flag, capacity in given.items() if capacity is None]:
        yield f"Not given, so taken to be enough for the load shown: {', '.join(missing)}."


def _amount(amount: float, unit: str) -> str:
    """Three digits, with a decimal prefix."""
    amount = float(f"{amount:.3g}")
    if unit == "cores":
        return f"{amount:,g} {unit}"
    prefixes = ["", *"KMGTPE"]
    while amount >= 1000 and len(prefixes) > 1:
        amount /= 1000
        del prefixes[0]
    if unit == "msg/s":
        return f"{amount:g}{prefixes[0]} {unit}"
    return f"{amount:g} {prefixes[0]}{unit}"
