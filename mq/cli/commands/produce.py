"""`mq produce`: one record for each line of a file or of stdin."""

import os
import signal
from collections.abc import Callable, Iterable
from typing import Annotated

import msgspec
import typer

from mq import Delivery, Producer
from mq.cli import record_json
from mq.cli.lines import LineBatch, read_lines, too_long
from mq.cli.options import (
    Acks,
    AcksOption,
    Compression,
    CompressionOption,
    Servers,
    Timeout,
    connect,
    parse_pairs,
    parse_separator,
    working_seconds,
)
from mq.cli.output import counted, say
from mq.protocol.errors import DeliveryError, Error, InvalidConfig, MessageTooLarge, UnknownTopic

app = typer.Typer()

_FLUSH_BYTES = 16 << 20
"""No more than this is sent after a record that fails."""

Headers = list[tuple[str, bytes | str | None]]
SendLine = Callable[[bytes], Delivery | None]
"""Sends a line's record, or returns `None` for a line that is only blanks and holds none."""


class _BadLine(Exception):
    """Its text finishes a sentence that begins with the line's number."""


@app.command()
def produce(
    topic: Annotated[str, typer.Argument(metavar="TOPIC", help="The topic to write to.")],
    file: Annotated[
        typer.FileBinaryRead, typer.Argument(metavar="FILE", help="The file to read; - is stdin.")
    ] = "-",  # type: ignore[assignment]
    key: Annotated[
        str | None, typer.Option("-k", "--key", metavar="KEY", help="The key of every record.")
    ] = None,
    separator: Annotated[
        str | None,
        typer.Option(
            "-K",
            "--key-separator",
            metavar="SEPARATOR",
            help="Each line is a key, this, and a value. \\t means a tab.",
        ),
    ] = None,
    header: Annotated[
        list[str] | None,
        typer.Option(
            "-H", "--header", metavar="NAME=VALUE", help="A header for all. May be repeated."
        ),
    ] = None,
    partition: Annotated[
        int | None,
        typer.Option("-p", "--partition", min=0, metavar="N", help="The partition for all."),
    ] = None,
    compression: CompressionOption = Compression.NONE,
    acks: AcksOption = Acks.ALL,
    as_json: Annotated[
        bool, typer.Option("--json", help="Each line is a record as `consume --json` prints it.")
    ] = False,
    keep_partitions: Annotated[
        bool,
        typer.Option("--keep-partitions", help="With --json: use each line's partition number."),
    ] = False,
    servers: Servers = None,
    timeout: Timeout = None,
) -> None:
    """Write one record for each line that is not empty."""
    if (key is not None) + (separator is not None) + as_json > 1:
        raise InvalidConfig("-k, -K and --json each say where keys come from. Use one of them.")
    if keep_partitions and (partition is not None or not as_json):
        raise InvalidConfig("--keep-partitions needs --json, and cannot go with -p.")
    split_at = None if separator is None else parse_separator(separator)
    headers: Headers = [(name, os.fsencode(value)) for name, value in parse_pairs(header, "-H")]
    if not all(name.isprintable() for name, _ in headers):
        raise InvalidConfig("A header's name is printable text. Check -H.")

    with connect(servers, timeout) as admin:
        described = admin.describe_topic(topic)
    if partition is not None and partition >= len(described.partitions):
        raise UnknownTopic(
            f"Topic {topic!r} has no partition {partition}. "
            f"Use one from 0 to {len(described.partitions) - 1}."
        )
    max_record_bytes = int(described.config["max.message.bytes"] or 0)
    max_line_bytes = max_record_bytes + len(split_at or b"")
    if file.isatty():
        say("Type one record a line. Ctrl-D ends.")
    with Producer(
        servers,
        acks=acks.argument,
        compression=compression.argument,
        timeout=working_seconds(timeout),
    ) as producer:
        if as_json:
            send = _json_sender(producer, topic, headers, partition, keep_partitions)
            max_line_bytes = record_json.longest_line(max_record_bytes)
        elif split_at:
            send = _keyed_sender(producer, topic, headers, partition, split_at)
        else:
            send = _plain_sender(producer, topic, headers, partition, key)
        feed = _LineSender(producer, send, max_record_bytes)
        feed.end_on_interrupt(file.fileno())
        feed.run(read_lines(file.fileno(), max_record_bytes, max_line_bytes))
    say(f"{'Sent' if acks is Acks.NONE else 'Wrote'} {counted(feed.sent, 'record')} to {topic}.")
    if feed.interrupted:
        raise KeyboardInterrupt


def _plain_sender(
    producer: Producer, topic: str, headers: Headers, partition: int | None, key: str | None
) -> SendLine:
    send, pairs, key_bytes = producer.send, headers or None, key and os.fsencode(key)
    return lambda line: send(topic, line, key_bytes, headers=pairs, partition=partition)


def _keyed_sender(
    producer: Producer, topic: str, headers: Headers, partition: int | None, separator: bytes
) -> SendLine:
    def send_line(line: bytes) -> Delivery | None:
        key, found, value = line.partition(separator)
        if not found:
            if line.isspace():
                return None
            raise _BadLine(f"has no {os.fsdecode(separator)!r} after a key. Check -K.")
        if not (key or value):  # A spreadsheet's empty row.
            return None
        return producer.send(topic, value, key, headers=headers or None, partition=partition)

    return send_line


def _json_sender(
    producer: Producer, topic: str, headers: Headers, partition: int | None, keep_partitions: bool
) -> SendLine:
    def send_line(line: bytes) -> Delivery | None:
        if line.isspace():
            return None
        try:
            record = record_json.decode(line)
            key, value = record_json.payload_of(record.key), record_json.payload_of(record.value)
            own_headers = record.header_pairs()
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise _BadLine(
                f"is not a record: {str(error)[:200]}. With --json a line is like "
                '{"key": "k", "value": "v"}; without it, each line is sent as it is.'
            ) from None
        return producer.send(
            topic,
            value,
            key,
            headers=own_headers + headers or None,
            partition=record.partition if keep_partitions else partition,
            timestamp=record.timestamp,
        )

    return send_line


class _LineSender:
    """Sends lines until they end or one fails, and keeps count of what was written."""

    def __init__(self, producer: Producer, send: SendLine, max_record_bytes: int) -> None:
        self.sent = 0
        self.interrupted = False
        self._producer = producer
        self._send = send
        self._max_record_bytes = max_record_bytes

    def end_on_interrupt(self, descriptor: int) -> None:
        """Ctrl-C ends the input, so that the count stays exact. A second one ends the process."""

        def end_input(*_: object) -> None:
            self.interrupted = True
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            os.dup2(os.open(os.devnull, os.O_RDONLY), descriptor)

        signal.signal(signal.SIGINT, end_input)

    def run(self, source: Iterable[LineBatch]) -> None:
        try:
            try:
                self._send_all(source)
            finally:
                self._producer.flush()
        except DeliveryError as error:
            unknown = sum(failure.maybe_written for failure in error.failures)
            raise self._with_count(error.failures[0], len(error.failures), unknown) from None
        except Error as error:
            raise self._with_count(error, 0, 0) from None

    def _send_all(self, source: Iterable[LineBatch]) -> None:
        unflushed_bytes = 0
        for lines in source:
            if self.interrupted:
                return
            self._send_lines(lines)
            unflushed_bytes += sum(map(len, lines.lines))
            if not lines.lines or unflushed_bytes > _FLUSH_BYTES:
                self._producer.flush()
                unflushed_bytes = 0

    def _send_lines(self, lines: LineBatch) -> None:
        send, number = self._send, lines.first_number
        try:
            for number, line in enumerate(lines.lines, lines.first_number):  # noqa: B007
                if line and send(line) is not None:
                    self.sent += 1
        except MessageTooLarge:
            raise too_long(number, self._max_record_bytes) from None
        except InvalidConfig as problem:
            raise Error(f"Line {number:,} cannot be sent. {problem}") from None
        except _BadLine as problem:
            raise Error(f"Line {number:,} {problem}") from None

    def _with_count(self, error: Error, failed: int, unknown: int) -> Error:
        count = f"Written so far: {counted(self.sent - failed, 'record')}"
        if unknown:
            count += f", and perhaps {unknown:,} more"
        return type(error)(f"{error} {count}.")
