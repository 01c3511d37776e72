"""`mq consume`: one line for each record of some topics."""

import os
import re
import select
import shlex
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from functools import partial
from typing import Annotated, Literal

import typer

from mq import Admin, Consumer, Record, TopicDescription
from mq.cli import record_json
from mq.cli.offset_spec import (
    END,
    FORMS,
    BeforeEnd,
    Earliest,
    OffsetSpec,
    offset_option,
    timestamp_spelling,
)
from mq.cli.options import (
    Json,
    Servers,
    Timeout,
    connect,
    parse_numbers,
    parse_separator,
    working_seconds,
)
from mq.cli.output import visible, visible_json
from mq.client.tooling import topic_pattern
from mq.protocol.errors import InvalidConfig, OffsetOutOfRange, Unavailable

app = typer.Typer()

_RECORDS_A_WRITE = 4096

TopicPartition = tuple[str, int]


@app.command()
def consume(
    topics: Annotated[
        list[str] | None, typer.Argument(metavar="TOPIC...", help="The topics to read.")
    ] = None,
    pattern: Annotated[
        str | None,
        typer.Option(
            metavar="REGEX",
            help="Read each topic whose whole name matches, as in 'orders-.*', new ones too.",
        ),
    ] = None,
    group: Annotated[
        str | None,
        typer.Option(
            "-g",
            "--group",
            metavar="GROUP",
            help="Share the partitions with this group, go on from its offsets, and commit what "
            "has been printed. -o then applies only where nothing is committed.",
        ),
    ] = None,
    partitions: Annotated[
        list[str] | None,
        typer.Option("-p", "--partition", metavar="N,...", help="Only these partitions."),
    ] = None,
    offset: Annotated[
        str,
        typer.Option(
            "-o", "--offset", metavar="PLACE", help=f"Where to begin in each partition: {FORMS}."
        ),
    ] = "start",
    until: Annotated[
        str | None,
        typer.Option(metavar="PLACE", help="Exit before this place, spelled as for -o."),
    ] = None,
    count: Annotated[
        int | None,
        typer.Option("-n", "--count", min=0, metavar="COUNT", help="Exit after so many records."),
    ] = None,
    to_end: Annotated[
        bool, typer.Option("-e", "--exit", help="Exit at the end, instead of waiting for more.")
    ] = False,
    separator: Annotated[
        str | None,
        typer.Option(
            "-K", "--key-separator", metavar="SEPARATOR", help="Print the key and this first."
        ),
    ] = None,
    on_data_loss: Annotated[
        Literal["raise", "log"],
        typer.Option(help="If records are gone before they are read: fail, or warn and go on."),
    ] = "raise",
    as_json: Json = False,
    servers: Servers = None,
    timeout: Timeout = None,
) -> None:
    """Print each record's value on a line."""
    if bool(topics) == (pattern is not None):
        raise InvalidConfig("Name the topics to read, or else give --pattern.")
    if pattern is not None and partitions:
        raise InvalidConfig("A pattern chooses whole topics. Leave out -p.")
    matcher = topic_pattern(pattern)
    if as_json and separator is not None:
        raise InvalidConfig("--json prints the keys already. Leave out -K.")
    render = _renderer(as_json, None if separator is None else parse_separator(separator))
    start = offset_option(offset, "-o")
    stop = None if until is None else offset_option(until, "--until")
    numbers = parse_numbers(partitions, "-p") if partitions else None
    if group is not None:
        _check_for_group(start, stop, to_end, numbers)
        # Leaving the group spares the other members a session timeout.
        for ending in signal.SIGTERM, signal.SIGHUP:
            signal.signal(ending, lambda received, _: sys.exit(128 + received))
    with connect(servers, timeout) as admin:
        relative = _counts_from_end(start, stop)
        has_offset = isinstance(start, int) or isinstance(stop, int)
        described = _describe(admin, topics, matcher) if relative or has_offset else []
    _check_offsets(described, numbers, start, stop, to_end)
    offsets_before_end = partial(_offsets_before_end, described, numbers)

    # A consumer takes one offset for all its partitions. Any other is applied to what it returns.
    bound: Literal["end"] | int | datetime | tuple[Literal["end"], datetime] | None = "end"
    is_wanted: Callable[[Record], bool] | None = None
    if isinstance(stop, Earliest):
        bound = 0
    elif isinstance(stop, BeforeEnd):
        is_wanted = _before_offsets(offsets_before_end(stop.count)) if stop != END else None
    elif not to_end:
        bound = stop
    elif isinstance(stop, datetime):
        bound = "end", stop
    elif stop is not None:
        is_wanted = _before_offset(stop)

    consumer = Consumer(
        servers,
        topics,
        pattern=matcher,
        group=group,
        partitions=numbers,
        start=_consumer_start(start),
        until=bound,
        on_data_loss=on_data_loss,
        timeout=working_seconds(timeout),
    )
    with suppress(BrokenPipeError), _advice_on_loss(servers), consumer:
        assigned = consumer.assignment()
        if isinstance(start, BeforeEnd) and start != END:
            for (topic, number), first in offsets_before_end(start.count).items():
                if (topic, number) in assigned:
                    consumer.seek(topic, number, first)
        threading.Thread(target=_stop_when_unread, args=[consumer], daemon=True).start()
        _write(_batches(consumer, count, is_wanted), render)


def _describe(
    admin: Admin, topics: list[str] | None, matcher: re.Pattern[str] | None
) -> list[TopicDescription]:
    names = filter(matcher.fullmatch, admin.list_topics()) if matcher else topics or []
    return list(map(admin.describe_topic, names))


@contextmanager
def _advice_on_loss(servers: str | None) -> Iterator[None]:
    """The SDK's advice is to call `seek`, which is of no use at a shell."""
    try:
        yield
    except OffsetOutOfRange as error:
        if not error.loss:
            raise
        options = f"-s {shlex.quote(servers)}" if servers else ""
        raise OffsetOutOfRange(error.with_advice("add --on-data-loss log", options)) from None


def _check_for_group(
    start: OffsetSpec, stop: OffsetSpec | None, to_end: bool, partitions: object
) -> None:
    if partitions:
        raise InvalidConfig("A group shares out all partitions. Leave out -p, or -g.")
    if _counts_from_end(start, stop):
        raise InvalidConfig("With -g no place counts from the end. See `mq group seek --help`.")
    if to_end and stop not in (None, END):
        raise InvalidConfig("With -g, give either -e or --until.")


def _counts_from_end(*specs: OffsetSpec | None) -> bool:
    return any(isinstance(spec, BeforeEnd) and spec != END for spec in specs)


def _consumer_start(spec: OffsetSpec) -> Literal["earliest", "latest"] | int | datetime:
    if isinstance(spec, Earliest):
        return "earliest"
    return "latest" if isinstance(spec, BeforeEnd) else spec


def _offsets_before_end(
    topics: list[TopicDescription], numbers: list[int] | None, count: int
) -> dict[TopicPartition, int]:
    offsets = {}
    for topic in topics:
        for each in topic.partitions:
            if numbers and each.partition not in numbers:
                continue
            if each.start_offset is None or each.end_offset is None:
                raise Unavailable(
                    f"Partition {each.partition} of topic {topic.name!r} has no leader. "
                    "See `mq cluster health`."
                )
            offsets[topic.name, each.partition] = max(each.end_offset - count, each.start_offset)
    return offsets


def _check_offsets(
    topics: list[TopicDescription],
    numbers: list[int] | None,
    start: OffsetSpec,
    stop: OffsetSpec | None,
    to_end: bool,
) -> None:
    """An offset that no partition has reached is most often a time without its @."""
    ends = [
        each.end_offset
        for topic in topics
        for each in topic.partitions
        if not numbers or each.partition in numbers
    ]
    if not ends or None in ends:
        return
    end = max(filter(None, ends), default=0)
    for option, spec in ("-o", start), ("--until", stop):
        if isinstance(spec, int) and spec > end:
            past = f"{option} {spec} is past the end of every partition, which is {end:,} at most."
            if spec > 2 * end and (as_time := timestamp_spelling(spec)):
                raise InvalidConfig(f"{past} For a time, write {as_time}.")
            if to_end and option == "-o":
                raise InvalidConfig(f"{past} To wait for that offset, leave out -e.")


def _before_offsets(stops: dict[TopicPartition, int]) -> Callable[[Record], bool]:
    return lambda record: record.offset < stops.get((record.topic, record.partition), 0)


def _before_offset(stop: int) -> Callable[[Record], bool]:
    return lambda record: record.offset < stop


def _batches(
    consumer: Consumer, count: int | None, is_wanted: Callable[[Record], bool] | None
) -> Iterator[list[Record]]:
    """It takes no more than it yields, since a group would count the rest as done.

    A partition ends at its first record that is not wanted.
    """
    left = sys.maxsize if count is None else count
    while left and (batch := consumer.poll(None, min(left, _RECORDS_A_WRITE))):
        if is_wanted:
            for ended in {(r.topic, r.partition) for r in batch if not is_wanted(r)}:
                consumer.seek(*ended, "latest")
            batch = list(filter(is_wanted, batch))
        left -= len(batch)
        yield batch


def _renderer(as_json: bool, separator: bytes | None) -> Callable[[list[Record]], list[bytes]]:
    def exact(records: list[Record]) -> list[bytes]:
        if as_json:
            return list(map(record_json.encode, records))
        if separator:
            return [(record.key or b"") + separator + (record.value or b"") for record in records]
        return [record.value or b"" for record in records]

    def for_terminal(records: list[Record]) -> list[bytes]:
        escape = visible_json if as_json else visible
        return [escape(line.decode(errors="backslashreplace")).encode() for line in exact(records)]

    return for_terminal if sys.stdout.isatty() else exact


def _write(batches: Iterator[list[Record]], render: Callable[[list[Record]], list[bytes]]) -> None:
    """Each batch has left the process before the next is asked for, which makes it done."""
    for batch in batches:
        unwritten = memoryview(b"\n".join([*render(batch), b""]))
        while unwritten:
            unwritten = unwritten[os.write(sys.stdout.fileno(), unwritten) :]


def _stop_when_unread(consumer: Consumer) -> None:
    """`mq consume | head` should end when `head` does, even if no further record comes."""
    poller = select.poll()
    poller.register(sys.stdout, 0)
    poller.poll()
    consumer.stop()
