"""`mq bench`: its options, its live progress and its report."""

import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated, Any

import typer

from mq.bench import Fault, Report, Settings, Status, Values, Workload, run
from mq.bench.usage import ProcessUsage
from mq.bench.verification import Check
from mq.cli.options import (
    Acks,
    AcksOption,
    Compression,
    CompressionOption,
    Config,
    Json,
    Timeout,
    connect,
    parse_pairs,
    parse_seconds,
    parser,
)
from mq.cli.output import approximate_bytes, counted, say, show, show_json, show_table
from mq.protocol.errors import Error, InvalidConfig
from mq.protocol.settings import find_setting
from mq.protocol.units import format_bytes, parse_bytes
from mq.sizing.quantities import parse_rate

app = typer.Typer()

Row = tuple[str, ...]

_PATHS = {"tcp": "TCP", "shm": "shared memory"}
_DEFAULT_RATES = {Workload.BOTH: 100_000.0, Workload.SINGLE: 200.0}


def _number(*names: str, help: str) -> Any:
    return typer.Option(*names, metavar="N", help=help)


def _size(name: str, help: str) -> Any:
    return typer.Option(name, parser=parser(parse_bytes), metavar="SIZE", help=help)


def _time(*names: str, help: str) -> Any:
    return typer.Option(*names, parser=parser(parse_seconds), metavar="SECONDS", help=help)


@app.command()
def bench(
    workload: Annotated[Workload, typer.Argument(case_sensitive=False)] = Workload.INGEST,
    duration: Annotated[float, _time("-d", "--duration", help="How long to measure.")] = 10,
    rate: Annotated[
        str | None,
        typer.Option(
            metavar="N",
            help="Messages a second in all, such as 300k, or max. "
            "Default: 100k for both, 200 for single, otherwise max.",
        ),
    ] = None,
    size: Annotated[int, _size("--size", "Bytes in each value.")] = 1000,
    values: Annotated[
        Values, typer.Option(case_sensitive=False, help="Incompressible, or like JSON.")
    ] = Values.RANDOM,
    keys: Annotated[int, _number("--keys", help="Distinct keys; 0 sends none.")] = 0,
    producers: Annotated[int, _number("--producers", help="Producer processes.")] = 1,
    consumers: Annotated[int, _number("--consumers", help="Consumer processes.")] = 1,
    group: Annotated[
        bool, typer.Option("-g", "--group", help="Make the consumers the members of one group.")
    ] = False,
    groups: Annotated[
        int | None, _number("--groups", help="As many groups, each with --consumers members.")
    ] = None,
    commit_before: Annotated[
        bool, typer.Option("--commit-before", help="The same, and commit before handing out.")
    ] = False,
    acks: AcksOption = Acks.ALL,
    compression: CompressionOption = Compression.NONE,
    linger: Annotated[float, _time("--linger", help="Each producer's linger.")] = 0.005,
    buffer: Annotated[
        int | None, _size("--buffer", "Each producer's buffer. Default: 64MiB.")
    ] = None,
    partitions: Annotated[int, _number("-p", "--partitions", help="Of the topic.")] = 1,
    replicas: Annotated[
        int | None, _number("-r", "--replicas", help="Default: 3, or every node if fewer.")
    ] = None,
    config: Config = None,
    keep: Annotated[
        int | None,
        _size("--keep", "What retention keeps, and what consume reads. Default: 1GiB."),
    ] = None,
    read_back: Annotated[
        bool, typer.Option(help="Read what was kept and check it, or check only the count.")
    ] = True,
    transport: Annotated[
        str | None,
        typer.Option(metavar="auto|tcp|shm", help="Default: $MQ_TRANSPORT, or auto."),
    ] = None,
    servers: Annotated[
        str | None,
        typer.Option(
            "-s",
            "--servers",
            metavar="HOST:PORT,...",
            help="Load this cluster instead of a temporary one.",
        ),
    ] = None,
    nodes: Annotated[int, _number("--nodes", help="Nodes of the temporary cluster.")] = 1,
    shards: Annotated[int, _number("--shards", help="Shards on each of them.")] = 1,
    directory: Annotated[
        str | None,
        typer.Option(
            "--dir", metavar="FOLDER", help="Where their data goes. Default: $TMPDIR, or /var/tmp."
        ),
    ] = None,
    fault: Annotated[
        Fault | None, typer.Option(case_sensitive=False, help="Harm them a quarter into the run.")
    ] = None,
    secure: Annotated[
        bool, typer.Option("--secure", help="Give them a key, so that TCP is encrypted.")
    ] = False,
    timeout: Timeout = None,
    as_json: Json = False,
) -> None:
    """Measure throughput and latency, and check what was stored.

    \b
    ingest   producers alone (the default)
    consume  fill the topic, then read it over and over
    both     producers at a fixed rate with consumers following, timed end to end
    single   the same, but each send waits for its acknowledgement
    idle     no load: what the broker costs at rest
    """
    defaults = Settings()
    settings = Settings(
        workload=workload,
        duration_seconds=duration,
        rate=_DEFAULT_RATES.get(workload) if rate is None else _parse_rate(rate),
        size_bytes=size,
        values=values,
        keys=keys,
        producers=producers,
        consumers=consumers,
        group="before" if commit_before else "after" if group or groups else None,
        groups=1 if groups is None else groups,
        acks=acks.argument,
        compression=compression.argument,
        linger_seconds=linger,
        buffer_bytes=defaults.buffer_bytes if buffer is None else buffer,
        partitions=partitions,
        replicas=replicas,
        config=dict(parse_pairs(config, "-c")),
        keep_bytes=defaults.keep_bytes if keep is None else keep,
        read_back=read_back,
        transport=transport,
        servers=servers,
        nodes=nodes,
        shards=shards,
        directory=directory,
        fault=fault,
        secure=secure,
    )
    if servers:
        with connect(servers, timeout):
            pass
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, _interrupt_once)
    with _progress() as on_status:
        report = run(settings, on_status)
    if as_json:
        show_json(report)
    else:
        _show_report(report)
    if report.check.problems:
        raise Error(f"The check failed: {report.check.problems[0]}.")


def _parse_rate(text: str) -> float | None:
    if text.strip().lower() == "max":
        return None
    try:
        return float(parse_rate(text))
    except ValueError as error:
        raise InvalidConfig(f"--rate: {error}, or max.") from None


def _interrupt_once(*_: object) -> None:
    """A second Ctrl-C would cut the cleaning short, and leave gigabytes behind."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    raise KeyboardInterrupt


@contextmanager
def _progress() -> Iterator[Callable[[Status], None]]:
    """A bar on a terminal, and otherwise a line a second."""
    if not sys.stderr.isatty():
        yield lambda status: say(f"{status.phase} {status.fraction:4.0%}  {_speed(status)}")
        return

    from rich.console import Console
    from rich.progress import BarColumn, Progress

    columns = ("{task.description:9}", BarColumn(), "{task.fields[speed]}")
    with Progress(
        *columns, console=Console(stderr=True), transient=True, auto_refresh=False
    ) as bar:
        task = bar.add_task("starting", total=1, speed="")
        yield lambda status: bar.update(
            task,
            description=status.phase,
            completed=status.fraction,
            speed=_speed(status),
            refresh=True,
        )


def _speed(status: Status) -> str:
    return f"{status.messages_per_second:,.0f} msg/s"


def _show_report(report: Report) -> None:
    show_table(_settings_rows(report))
    for rows in (
        _result_rows(report),
        _latency_rows(report),
        _process_rows(report),
        _machine_rows(report),
    ):
        if table := list(rows):
            show()
            show_table(table)


def _settings_rows(report: Report) -> Iterator[Row]:
    settings = report.settings
    pace = "flat out" if settings.rate is None else f"at {settings.rate:,.0f} msg/s"
    load = [f"{settings.workload} for {settings.duration_seconds:g} s"]
    if settings.workload is not Workload.IDLE:
        load += [pace, counted(settings.producers, "producer")]
    if settings.has_consumers:
        load.append(counted(settings.consumers, "consumer"))
    if settings.group:
        groups = f"each of {settings.groups} groups" if settings.groups > 1 else "a group"
        load.append(f"in {groups} with commit={settings.group}")
    yield "Workload", ", ".join(load)
    keys = counted(settings.keys, "key") if settings.keys else "no keys"
    yield (
        "Messages",
        f"{settings.size_bytes:,} B {settings.values}, {keys}, acks={settings.acks}, "
        f"{settings.compression or 'uncompressed'}, linger {settings.linger_seconds * 1000:g} ms, "
        f"buffer {format_bytes(settings.buffer_bytes)}",
    )
    topic = [counted(settings.partitions, "partition"), counted(report.replicas, "replica")]
    for name, text in report.topic_config.items():
        setting = find_setting(name)
        topic.append(f"{name}={setting.show(setting.read(text))}")
    yield "Topic", ", ".join(topic)
    temporary = (
        f"temporary, {'secured, ' if settings.secure else ''}"
        f"{counted(settings.nodes, 'node')} of {counted(settings.shards, 'shard')} "
        f"in {report.directory}, ready in {report.ready_seconds} s"
    )
    paths = " and ".join(_PATHS[name] for name in report.transports)
    yield "Cluster", f"{settings.servers or temporary}, over {paths}"
    if settings.fault:
        yield "Fault", f"{settings.fault}, {settings.duration_seconds / 4:g} s into the run"


def _result_rows(report: Report) -> Iterator[Row]:
    produced = "Stored" if report.settings.acks == 0 else "Acknowledged"
    for label, flow in ((produced, report.produced), ("Consumed", report.consumed)):
        if flow:
            yield (
                label,
                f"{flow.messages_per_second:,.0f} msg/s, {flow.megabytes_per_second:,.1f} MB/s "
                f"({counted(flow.messages, 'message')} in {flow.seconds:.2f} s)",
            )
    if report.schedule and report.produced:
        unsent = report.schedule.messages - report.produced.messages
        why = "the work ran past its schedule"
        if unsent:
            why = f"{unsent:,} of {report.schedule.messages:,} messages were never sent or timed"
        yield "Rate", "held" if report.schedule.held else f"NOT HELD: {why}"
    if rereads := report.rereads:
        source = "what a page cache can hold may have come from there"
        if device := report.usage.device:
            share = min(device.read_bytes / max(rereads.stored_bytes * rereads.passes, 1), 1)
            source = f"{share:.0%} came from the device and {1 - share:.0%} from the page cache"
        size = approximate_bytes(rereads.stored_bytes)
        yield "Data", f"{size}, read {rereads.passes:g} times over; {source}"
    if seen := report.upheaval:
        changes = counted(seen.leader_changes, "leader change")
        yield "Upheaval", f"{changes} and {counted(seen.isr_changes, 'ISR change')} seen"
    yield from _check_rows(report.check)


def _check_rows(check: Check) -> Iterator[Row]:
    for problem in check.problems:
        yield "Check", f"FAILED: {problem}"
    if not check.problems and not check.read_back:
        yield "Check", f"passed: {check.stored:,} stored; none read back"
    elif not check.problems:
        part = "all" if check.read_back == check.stored else f"the last {check.read_back:,}"
        yield "Check", f"passed: {check.stored:,} stored; {part} read back, in order and intact"


def _latency_rows(report: Report) -> Iterator[Row]:
    kinds = (("End to end", report.end_to_end), ("Acknowledgement", report.acknowledgement))
    if report.end_to_end or report.acknowledgement:
        yield "LATENCY (ms)", "p50", "p99", "p99.9", "max", "SAMPLES"
    for label, latency in kinds:
        if latency:
            figures = (latency.p50_ms, latency.p99_ms, latency.p999_ms, latency.max_ms)
            yield label, *(f"{figure:.2f}" for figure in figures), f"{latency.count:,}"


def _process_rows(report: Report) -> Iterator[Row]:
    usage = report.usage
    yield "PROCESS", "CPU", "MEMORY"
    for process in (*usage.clients, *usage.brokers):
        yield _usage_row(process.name, [process])
    if usage.brokers:
        yield _usage_row("broker in all", usage.brokers)


def _usage_row(name: str, processes: Sequence[ProcessUsage]) -> Row:
    cpu_percent = sum(process.cpu_percent for process in processes)
    return name, f"{cpu_percent:.1f}%", approximate_bytes(sum(p.memory_bytes for p in processes))


def _machine_rows(report: Report) -> Iterator[Row]:
    usage = report.usage
    yield "Machine", f"{counted(usage.cores, 'core')}, {usage.steal_percent}% CPU steal"
    if device := usage.device:
        written, read = map(approximate_bytes, (device.written_bytes, device.read_bytes))
        yield "Device", f"{written} written and {read} read during the run"
    else:
        yield "Device", "not measured: the data is on no block device of this machine"
