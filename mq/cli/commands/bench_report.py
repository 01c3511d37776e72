"""A benchmark's report, for people."""

from collections.abc import Iterator, Sequence

from mq.bench import Report, Workload
from mq.bench.usage import ProcessUsage
from mq.bench.verification import Check
from mq.cli.output import approximate_bytes, counted, show, show_table
from mq.protocol.settings import find_setting
from mq.protocol.units import format_bytes

Row = tuple[str, ...]

_PATHS = {"tcp": "TCP", "shm": "shared memory"}


def show_report(report: Report) -> None:
    show_table(_settings(report))
    for rows in (_results(report), _latencies(report), _processes(report), _machine(report)):
        if table := list(rows):
            show()
            show_table(table)


def _settings(report: Report) -> Iterator[Row]:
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


def _results(report: Report) -> Iterator[Row]:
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
    yield from _check(report.check)


def _check(check: Check) -> Iterator[Row]:
    for problem in check.problems:
        yield "Check", f"FAILED: {problem}"
    if not check.problems and not check.read_back:
        yield "Check", f"passed: {check.stored:,} stored; none read back"
    elif not check.problems:
        part = "all" if check.read_back == check.stored else f"the last {check.read_back:,}"
        yield "Check", f"passed: {check.stored:,} stored; {part} read back, in order and intact"


def _latencies(report: Report) -> Iterator[Row]:
    kinds = (("End to end", report.end_to_end), ("Acknowledgement", report.acknowledgement))
    if report.end_to_end or report.acknowledgement:
        yield "LATENCY (ms)", "p50", "p99", "p99.9", "max", "SAMPLES"
    for label, latency in kinds:
        if latency:
            figures = (latency.p50_ms, latency.p99_ms, latency.p999_ms, latency.max_ms)
            yield label, *(f"{figure:.2f}" for figure in figures), f"{latency.count:,}"


def _processes(report: Report) -> Iterator[Row]:
    usage = report.usage
    yield "PROCESS", "CPU", "MEMORY"
    for process in (*usage.clients, *usage.brokers):
        yield _usage_row(process.name, [process])
    if usage.brokers:
        yield _usage_row("broker in all", usage.brokers)


def _usage_row(name: str, processes: Sequence[ProcessUsage]) -> Row:
    cpu_percent = sum(process.cpu_percent for process in processes)
    return name, f"{cpu_percent:.1f}%", approximate_bytes(sum(p.memory_bytes for p in processes))


def _machine(report: Report) -> Iterator[Row]:
    usage = report.usage
    yield "Machine", f"{counted(usage.cores, 'core')}, {usage.steal_percent}% CPU steal"
    if device := usage.device:
        written, read = map(approximate_bytes, (device.written_bytes, device.read_bytes))
        yield "Device", f"{written} written and {read} read during the run"
    else:
        yield "Device", "not measured: the data is on no block device of this machine"
