"""The page's tables of figures, in Markdown."""

from collections.abc import Iterable, Iterator, Sequence

from perf.cell import Driver, System
from perf.results import Figure, Measurement, Results
from perf.scenarios import CURVE_FRACTIONS, curve_point

Row = Sequence[str]

COMPARISONS = {
    "Ingest": ("mq", "mq-shm", "kafka-java", "kafka-confluent", "nats", "bare"),
    "Keys over 64 partitions": ("mq-keyed", "kafka-keyed"),
    "Three nodes": ("mq-3", "kafka-java-3", "kafka-confluent-3"),
    "200 waiting producers": ("mq-waiting", "kafka-waiting"),
}
"""The first cell of each is mq's, which the peers are held against."""

LIMITS = {
    "On tmpfs": ("mq-tmpfs", "mq-shm-tmpfs", "kafka-tmpfs"),
    "On the disk, syncing as mq does": ("bare-syncing",),
}

SAME_CLIENT = {
    "produce-java": ("Produce", "the Java perf tool"),
    "produce-confluent": ("Produce", "confluent-kafka"),
    "produce-untuned": ("Produce in the default batches of 16 KiB", "the Java perf tool"),
    "consume-java": ("Consume from the page cache", "the Java perf tool"),
    "consume-confluent": ("Consume from the page cache", "confluent-kafka"),
    "cold-java": ("Consume from the disk", "the Java perf tool"),
}
"""Work and client, by what the names of a pair of cells begin with."""

_PROMISES = {
    "ingest": "Ingest",
    "keyed": "Ingest, random keys over 64 partitions",
    "replicated": "Ingest, three nodes and replicas",
    "waiting": "200 waiting producers",
    "paced": "10,000 msg/s produced and consumed, three nodes and replicas",
}

_STEADY = "100,000 msg/s produced and consumed"
_GROWTH = {
    **{f"partitions-{n}": f"Ingest, random keys over {n:,} partitions" for n in (10, 100, 1000)},
    **{f"connections-{n}": f"{n:,} connections, each a waiting producer" for n in (10, 100, 1000)},
    "steady": _STEADY,
    "steady-replay": "The same while another consumer replays 2 GiB from the disk",
    "steady-groups": "The same with two groups reading",
    "both-shm": "Producing flat out with a consumer following",
    "json-lz4": "Ingest of JSON with LZ4",
    "small": "Ingest, 100 B",
    "consume": "Consuming `Record`s from the page cache",
}

_PAPER_CORES = 32
_PAPER_SHARDS = 30


def quantity(value: float, unit: str) -> str:
    """Three digits, or the whole number if that has more."""
    number = f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
    return f"{number}{unit}" if unit.startswith("%") else f"{number} {unit}".rstrip()


def table(header: Row, rows: Iterable[Row]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in rows]
    if not lines:
        return "Not measured."
    return "\n".join([f"| {' | '.join(header)} |", "|---" * len(header) + "|", *lines])


def throughput(results: Results, groups: dict[str, tuple[str, ...]]) -> str:
    def rows() -> Iterator[Row]:
        for work, cells in groups.items():
            for cell in filter(results.rate, cells):
                first = results.runs_of(cell)[0].cell
                who = str(first.broker.system)
                if first.broker.system not in (System.MQ, System.BARE):
                    who += f", {first.driver}"
                yield (
                    work,
                    who,
                    _path(results, cell),
                    _spread(results.rate(cell), ",.0f"),
                    _standing(results, cells[0], cell),
                    _median(results.figure(cell, _device_megabytes), ",.0f"),
                    _median(results.figure(cell, Measurement.cpu_microseconds), ".2f"),
                    _median(results.figure(cell, _client_microseconds), ".2f"),
                    _runs(results, cell),
                )
                work = ""

    header = "Work", "System", "Path", "msg/s", "mq over TCP is", "Device MB/s", "Broker µs/msg"
    return table((*header, "Client µs/msg", "Runs; steal"), rows())


def durability(results: Results) -> str:
    def rows() -> Iterator[Row]:
        for stem, work in _PROMISES.items():
            cells = f"{stem}-synced", f"{stem}-cached"
            is_paced = any(map(results.p99, cells))
            synced, cached = map(results.p99 if is_paced else results.rate, cells)
            if synced and cached:
                unit, spec = ("p99 ms", ",.1f") if is_paced else ("msg/s", ",.0f")
                ratio = f"{synced.median / cached.median:.2f}×"
                figures = _spread(synced, spec), _spread(cached, spec)
                yield work, unit, *figures, ratio, _runs(results, cells[0])

    return table(("Work", "In", "Synced", "Page cache", "Ratio", "Runs; steal"), rows())


def same_client(results: Results) -> str:
    def rows() -> Iterator[Row]:
        for stem, (work, client) in SAME_CLIENT.items():
            title = f"{work}, with {client}"
            for cell in filter(results.rate, (f"{stem}-mq", f"{stem}-kafka")):
                yield (
                    title,
                    results.runs_of(cell)[0].cell.broker.system,
                    _spread(results.rate(cell), ",.0f"),
                    _standing(results, f"{stem}-mq", cell),
                    _median(results.figure(cell, _device_megabytes), ",.0f"),
                    _median(results.figure(cell, _device_read_megabytes), ",.0f"),
                    _median(results.figure(cell, Measurement.cpu_microseconds), ".2f"),
                    _median(results.figure(cell, _client_microseconds), ".2f"),
                    _runs(results, cell),
                )
                title = ""

    header = "Work", "Broker", "msg/s", "mq is", "Device MB/s written", "read", "Broker µs/msg"
    return table((*header, "Client µs/msg", "Runs; steal"), rows())


def latency(results: Results) -> str:
    def row(work: str, cell: str) -> Row:
        first = results.runs_of(cell)[0].cell
        return (
            work,
            first.broker.system,
            _path(results, cell),
            f"{first.load.rate:,.0f}" + ("" if results.held(cell) else ", **not held**"),
            _median(
                results.figure(cell, lambda m: m.latency.p50_ms if m.latency else None), ",.1f"
            ),
            _spread(results.p99(cell), ",.1f"),
            _runs(results, cell),
        )

    cells = [
        (f"{name}, {fraction:.0%} of Kafka's peak", curve_point(system, nodes, fraction))
        for nodes, name in ((1, "One node"), (3, "Three nodes"))
        for fraction in CURVE_FRACTIONS
        for system in (System.MQ, System.KAFKA)
    ]
    cells += [("Keys over 64 partitions", "mq-keyed-200k"), ("Same host", "mq-shm-1m")]
    header = "Work", "System", "Path", "msg/s", "p50 ms", "p99 ms", "Runs; steal"
    return table(header, (row(work, cell) for work, cell in cells if results.p99(cell)))


def growth(results: Results) -> str:
    rows = (
        (
            work,
            _path(results, cell),
            _median(results.rate(cell), ",.0f")
            + (", **not held**" if results.p99(cell) and not results.held(cell) else ""),
            _median(results.p99(cell), ",.1f"),
            _median(results.figure(cell, Measurement.cpu_microseconds), ".2f"),
            _median(results.figure(cell, lambda each: each.broker_bytes / 2**20), ",.0f"),
            _runs(results, cell),
        )
        for cell, work in _GROWTH.items()
        if results.rate(cell)
    )
    return table(
        ("Work", "Path", "msg/s", "p99 ms", "Broker µs/msg", "Broker MiB", "Runs; steal"), rows
    )


def restarts(results: Results) -> str:
    rows = (
        (f"{run.cell.load.keep_bytes / 1e9:g} GB", f"{run.outcome.ready_seconds:.2f} s")
        for run in results.runs
        if run.cell.driver is Driver.RESTART and isinstance(run.outcome, Measurement)
    )
    return table(
        ("Stored at a SIGKILL under load", "From the new start to an acknowledgement"), rows
    )


def saturation(results: Results) -> str:
    def rows() -> Iterator[Row]:
        works = {
            "mq": "Ingest",
            "mq-keyed": "Keys over 64 partitions",
            "mq-waiting": "Waiting producers",
            "mq-shm": "Ingest, same host",
        }
        for cell, work in works.items():
            router = results.figure(cell, lambda each: each.cpu_microseconds("router"))
            shard = results.figure(cell, lambda each: each.cpu_microseconds("shard"))
            if router and shard:
                # The time that each message takes of the busiest core.
                cost, limit = max(
                    (router.median, "the router"), (shard.median / _PAPER_SHARDS, "the shards")
                )
                costs = f"{router.median:.2f}", f"{shard.median:.2f}"
                yield work, *costs, f"{float(f'{1e6 / cost:.2g}'):,.0f} msg/s, by {limit}"

    return table(
        ("Work", "Router µs/msg", "Shard µs/msg", f"{_PAPER_CORES} cores saturate at"), rows()
    )


def _client_microseconds(each: Measurement) -> float:
    return sum(client.cpu_percent for client in each.usage.clients) * 1e4 / each.rate


def _device_megabytes(each: Measurement) -> float | None:
    return each.usage.device.written_bytes / each.seconds / 1e6 if each.usage.device else None


def _device_read_megabytes(each: Measurement) -> float | None:
    return each.usage.device.read_bytes / each.seconds / 1e6 if each.usage.device else None


def _path(results: Results, cell: str) -> str:
    return ", ".join(sorted({each.path for each in results.measurements(cell)}))


def _median(figure: Figure | None, spec: str) -> str:
    return format(figure.median, spec) if figure else ""


def _spread(figure: Figure | None, spec: str) -> str:
    if figure and figure.lowest < figure.highest:
        return f"{figure.median:{spec}} ({figure.lowest:{spec}} to {figure.highest:{spec}})"
    return _median(figure, spec)


def _runs(results: Results, cell: str) -> str:
    measured, seconds = (
        results.measurements(cell),
        results.runs_of(cell)[0].cell.load.duration_seconds,
    )
    steal = max(each.usage.steal_percent for each in measured)
    return f"{len(measured)} × {seconds:g} s; {steal:.0f}%"


def _standing(results: Results, ours: str, cell: str) -> str:
    mine, theirs = results.rate(ours), results.rate(cell)
    if (
        not (mine and theirs)
        or cell == ours
        or results.runs_of(cell)[0].cell.broker.system is System.MQ
    ):
        return ""
    ratio = mine.median / theirs.median
    return f"{ratio:.2f}×, faster" if ratio > 1 else f"**{ratio:.2f}×, slower**"
