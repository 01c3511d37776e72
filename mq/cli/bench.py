"""`mq bench`: its options and its live progress."""

import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import StrEnum
from typing import Any

import click

from mq.bench import Fault, Settings, Status, Values, Workload, run
from mq.cli import options
from mq.cli.bench_report import show_report
from mq.cli.options import parse_pairs
from mq.cli.output import say, show_json
from mq.protocol.errors import Error, InvalidConfig
from mq.protocol.units import format_bytes, parse_bytes

_DEFAULT_RATES = {Workload.BOTH: 100_000.0, Workload.SINGLE: 200.0}
_SCALES = {"k": 1e3, "m": 1e6}
_DEFAULTS = Settings()


def _count(*names: str, help: str) -> options.Decorator:
    default = getattr(_DEFAULTS, names[-1].removeprefix("--"))
    return options.count(*names, least=0, default=default, help=help)


def _size(flag: str, field: str, help: str) -> options.Decorator:
    default = format_bytes(getattr(_DEFAULTS, field))
    return options.parsed(
        flag, field, parse=parse_bytes, default=default, metavar="SIZE", help=help
    )


def _time(*names: str, help: str) -> options.Decorator:
    default = f"{getattr(_DEFAULTS, names[-1]):g}"
    return options.parsed(
        *names, parse=options.parse_seconds, default=default, metavar="SECONDS", help=help
    )


def _one_of(kind: type[StrEnum]) -> dict[str, object]:
    return {member.value: member for member in kind}


@click.command()
@click.argument(
    "workload", type=click.Choice(list(_one_of(Workload)), case_sensitive=False), default="ingest"
)
@_time("-d", "--duration", "duration_seconds", help="How long to measure.")
@click.option(
    "--rate",
    metavar="N",
    help="Messages a second in all, such as 300k, or max. "
    "Default: 100k for both, 200 for single, otherwise max.",
)
@_size("--size", "size_bytes", help="Of each value.")
@options.choice("--values", among=_one_of(Values), default="random", help="Their contents.")
@_count("--keys", help="Distinct keys; 0 sends none.")
@_count("--producers", help="Producer processes.")
@_count("--consumers", help="Consumer processes.")
@options.acks
@options.compression
@_time("--linger", "linger_seconds", help="Each producer's linger.")
@_size("--buffer", "buffer_bytes", help="Each producer's buffer.")
@_count("-p", "--partitions", help="Of the topic.")
@_count("-r", "--replicas", help="Default: 3, or every node if fewer.")
@options.config
@_size("--keep", "keep_bytes", help="What retention keeps, and what consume reads.")
@click.option(
    "-s", "--servers", metavar="HOST:PORT,...", help="Load this cluster, not a temporary one."
)
@_count("--nodes", help="Nodes of the temporary cluster.")
@_count("--shards", help="Shards on each of them.")
@click.option(
    "--dir", "directory", metavar="FOLDER", help="For their data. Default: $TMPDIR, or /var/tmp."
)
@options.choice("--fault", among=_one_of(Fault), help="Harm them a quarter into the run.")
@options.as_json
def bench(
    workload: str, rate: str | None, config: tuple[str, ...], as_json: bool, **fields: Any
) -> None:
    """Measure throughput and latency, and check what was stored.

    \b
    ingest   producers alone (the default)
    consume  fill the topic, then read it over and over
    both     producers at a fixed rate with consumers following, timed end to end
    single   the same, but each send waits for its acknowledgement
    idle     no load: what the broker costs at rest
    """
    settings = Settings(
        workload=Workload(workload),
        rate=_DEFAULT_RATES.get(Workload(workload)) if rate is None else _parse_rate(rate),
        config=dict(parse_pairs(config, "-c")),
        **fields,
    )
    if settings.servers:
        options.make_contact(settings.servers, None)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, _interrupt_once)
    with _progress() as on_status:
        report = run(settings, on_status)
    if as_json:
        show_json(report)
    else:
        show_report(report)
    if report.check.problems:
        raise Error(f"The check failed: {report.check.problems[0]}.")


def _parse_rate(text: str) -> float | None:
    word = text.strip().lower()
    if word == "max":
        return None
    try:
        return float(word[:-1]) * _SCALES[word[-1]] if word[-1:] in _SCALES else int(word)
    except ValueError:
        raise InvalidConfig(f"--rate is as in 500, 300k, 1.5M or max, not {text[:80]!r}.") from None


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
