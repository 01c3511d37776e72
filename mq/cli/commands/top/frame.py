"""Draws an overview as lines of styled text: cut to fit a screen, or whole for a pipe."""

from collections.abc import Sequence
from itertools import cycle, islice
from typing import NamedTuple

from rich.cells import cell_len
from rich.text import Text

from mq.cli.output import approximate_bytes, approximate_seconds, counted, visible
from mq.monitor.lag import GroupLag
from mq.monitor.overview import NodeRow, Overview, Rates, ShardRow
from mq.protocol.stats import LATENCY_BOUNDS_SECONDS

Cell = str | Text

_TRAFFIC = ("IN/s", "BYTES", "OUT/s", "BYTES")
_STATE_STYLES = {"up": "green", "starting": "yellow", "drained": "yellow"}
_VERDICT_STYLES = {"healthy": "green", "degraded": "bold yellow", "failing": "bold red"}
_SHORTEST_NAME = 8
_WIDEST = 120
"""Any wider, and the eye loses the row between a name and its figures."""

_GAUGE_CELLS = 5
_LATE_SECONDS = 60.0


class _Section(NamedTuple):
    headings: Sequence[str]
    rows: list[Sequence[Cell]]
    if_empty: str
    names: int = 1
    """So many columns hold names, which may be cut. The others hold figures."""


def screen(overview: Overview, remark: Text, width: int, height: int) -> list[Text]:
    """No more lines than `height`, and none wider than `width`. The rows that matter most stay."""
    summary, sections = _summary(overview), _sections(overview)
    wanted = [max(len(section.rows), 1) for section in sections]
    room = height - len(summary) - len(sections) - 1
    is_spaced = room >= 3 * len(sections)
    shares = _divide_rows(room - is_spaced * len(sections), wanted)
    lines = summary
    for section, share in zip(sections, shares, strict=True):
        lines += [Text()] * is_spaced + _table(section, share, min(width, _WIDEST))
    lines += [Text()] * height
    lines[height - 1 :] = [remark.copy()]
    for line in lines:
        line.truncate(width, overflow="ellipsis")
    return lines


def report(overview: Overview) -> list[str]:
    """Every row, with nothing cut."""
    lines = _summary(overview)
    for section in _sections(overview):
        lines += [Text(), *_table(section, max(len(section.rows), 1), None)]
    return [line.plain.rstrip() for line in lines]


def _summary(overview: Overview) -> list[Text]:
    up = sum(node.state == "up" for node in overview.nodes)
    style = "" if up == len(overview.nodes) else "bold red"
    state = [Text(f"{up} of {counted(len(overview.nodes), 'node')} up", style)]
    if counts := overview.cluster:
        problems = [
            Text(f"{count:,} {what}", style)
            for count, what, style in (
                (counts.offline, "offline", "bold red"),
                (counts.below_min_isr, "below minimum ISR", "bold red"),
                (counts.under_replicated, "under-replicated", "bold yellow"),
            )
            if count
        ]
        state += [Text(counted(counts.partitions, "partition"))]
        state += problems
    findings = []
    if health := overview.health:
        style = _VERDICT_STYLES[health.verdict]
        state.append(Text(health.verdict, style))
        findings = [Text(visible(finding.cause), style) for finding in health.findings[:1]]
    messages_in, bytes_in, messages_out, bytes_out = _traffic(overview.per_second)
    return [
        Text(", ").join(state),
        *findings,
        Text.assemble(
            *("In ", (f"{messages_in} msg/s", "bold"), f", {bytes_in}/s. "),
            *("Out ", (f"{messages_out} msg/s", "bold"), f", {bytes_out}/s."),
        ),
    ]


def _sections(overview: Overview) -> list[_Section]:
    nodes = sorted(overview.nodes, key=lambda node: node.state == "up")
    # In steps of a tenth, so that shards which are about as busy keep their places.
    shards = sorted(overview.shards, key=lambda shard: -int(10 * shard.cpu_cores))
    has_kafka = any(node.load and node.load.kafka_cpu_cores is not None for node in nodes)
    listeners = ("ROUTER", "KAFKA") if has_kafka else ("ROUTER",)
    return [
        _Section(
            ("NODE", "STATE", "IN/s", "OUT/s", "ERR/s", *listeners, "MEM", "LOGS", "FREE"),
            [_node_cells(node, len(listeners)) for node in nodes],
            "No nodes.",
        ),
        _Section(
            ("SHARD", *_TRAFFIC, "P99", "LEADS", "CPU", "RING"),
            list(map(_shard_cells, shards)),
            "Measuring...",
        ),
        _Section(
            ("HOT PARTITION", "NODE", *_TRAFFIC),
            [
                (f"{row.topic}/{row.partition}", str(row.node), *_traffic(row.per_second))
                for row in overview.partitions
            ],
            "No traffic." if shards else "Measuring...",
        ),
        _Section(
            ("GROUP", "TOPIC", "MEMBERS", "LAG", "BEHIND"),
            list(map(_group_cells, overview.groups)),
            overview.groups_error or "No groups.",
            names=2,
        ),
    ]


def _node_cells(node: NodeRow, listeners: int) -> list[Cell]:
    name = f"{node.id}{'*' if node.coordinator else ' '} {node.address}"
    state = "drained" if node.drained and node.state == "up" else node.state
    cells: list[Cell] = [name, Text(state, _STATE_STYLES.get(state, "bold red"))]
    if (load := node.load) is None:
        return cells + ["-"] * (6 + listeners)
    return [
        *cells,
        _count(load.per_second.messages_in),
        _count(load.per_second.messages_out),
        Text(_count(load.errors_per_second), "yellow" if load.errors_per_second else ""),
        *map(_share_of_core, (load.router_cpu_cores, load.kafka_cpu_cores)[:listeners]),
        _size(load.resident_bytes),
        _size(load.log_bytes),
        Text("full", "bold red") if load.disk_full else _size(load.disk_free_bytes),
    ]


def _shard_cells(shard: ShardRow) -> list[Cell]:
    return [
        f"{shard.node}/{shard.shard}",
        *_traffic(shard.per_second),
        _latency(shard.produce_p99_seconds),
        f"{shard.leaders}/{shard.replicas}",
        _gauge(shard.cpu_cores),
        _gauge(max(shard.request_ring_fill, shard.reply_ring_fill)),
    ]


def _group_cells(lag: GroupLag) -> list[Cell]:
    at_least = "+" if lag.unmeasured_partitions else ""
    return [
        lag.group,
        lag.topic,
        Text(str(lag.members), "yellow" if lag.messages and not lag.members else ""),
        f"{lag.messages:,}{at_least}",
        Text(approximate_seconds(lag.seconds), "bold red" if lag.seconds >= _LATE_SECONDS else ""),
    ]


def _traffic(rates: Rates) -> tuple[str, str, str, str]:
    return (
        *(_count(rates.messages_in), _size(rates.bytes_in)),
        *(_count(rates.messages_out), _size(rates.bytes_out)),
    )


def _count(number: float) -> str:
    for unit, size in (("M", 1e6), ("k", 1e3)):
        if number >= 0.9995 * size:
            return f"{number / size:.3g}{unit}"
    return f"{number:.1f}" if 0 < number < 1 else f"{number:.0f}"


def _size(size_bytes: float) -> str:
    """As `approximate_bytes`, but with no more than three digits where that can be."""
    number, point, rest = approximate_bytes(int(size_bytes)).partition(".")
    return number + (rest[1:] if len(number) > 2 else point + rest)


def _latency(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    if seconds == LATENCY_BOUNDS_SECONDS[-1]:
        return f">{LATENCY_BOUNDS_SECONDS[-2]:g}s"
    return f"<{seconds:g}s" if seconds >= 1 else f"<{seconds * 1000:g}ms"


def _share_of_core(cores: float | None) -> Cell:
    return "-" if cores is None else Text(f"{cores:.0%}", _heat(cores))


def _gauge(share: float) -> Text:
    lit = min(round(share * _GAUGE_CELLS + 0.4), _GAUGE_CELLS)
    bar = ("|" * lit, _heat(share) or "green"), ("." * (_GAUGE_CELLS - lit), "dim")
    return Text.assemble(f"{share:4.0%} ", *bar)


def _heat(share: float) -> str:
    return "bold red" if share >= 0.9 else "yellow" if share >= 0.7 else ""


def _divide_rows(room: int, wanted: list[int]) -> list[int]:
    """Deal out rows, one to each section in turn."""
    shares = [0] * len(wanted)
    for number in islice(cycle(range(len(wanted))), max(room, 0) * len(wanted)):
        if sum(shares) < room and shares[number] < wanted[number]:
            shares[number] += 1
    return shares


def _table(section: _Section, most_rows: int, width: int | None) -> list[Text]:
    headings = list(section.headings)
    if len(section.rows) > most_rows:
        headings[0] += f" +{len(section.rows) - most_rows:,}"
    rows = [
        [
            Text(visible(cell).replace("\t", r"\t")) if isinstance(cell, str) else cell
            for cell in row
        ]
        for row in (headings, *section.rows[:most_rows])
    ]
    widths = [max(cell_len(cell.plain) for cell in column) for column in zip(*rows, strict=True)]
    gap = 2
    if width is not None:
        gap = _fit(widths, section.names, width)
    lines = []
    for row in rows:
        del row[len(widths) :]
        for number, cell in enumerate(row):
            cell.truncate(widths[number], overflow="ellipsis")
            cell.align("left" if number < section.names else "right", widths[number])
        lines.append(Text(" " * gap).join(row))
    lines[0].stylize("reverse")
    if most_rows and not section.rows:
        lines.append(Text(visible(section.if_empty), "dim"))
    return lines


def _fit(widths: list[int], names: int, width: int) -> int:
    """Change the columns to fill the width, and return the gap between them.

    Figures get equal room where there is enough, so that columns stay put as figures change.
    Where there is too little, names are cut, and then the last columns are dropped whole.
    """
    for_names = sum(min(each, _SHORTEST_NAME) + 1 for each in widths[:names])
    while len(widths) > names + 1 and for_names + sum(w + 1 for w in widths[names:]) > width + 1:
        widths.pop()
    gaps = len(widths) - 1
    gap = 2 if sum(widths) + 2 * gaps <= width else 1
    spare = width - gap * gaps - sum(widths)
    while spare < 0 and (widest := max(widths[:names])) > _SHORTEST_NAME:
        widths[widths.index(widest)] -= 1
        spare += 1
    while spare > 0 and (narrowest := min(widths[names:])) < width // 10:
        widths[widths.index(narrowest, names)] += 1
        spare -= 1
    widths[names - 1] += max(spare, 0)
    return gap
