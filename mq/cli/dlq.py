"""`mq dlq`: the records that consumers gave up on."""

import sys
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from itertools import islice
from typing import Annotated

import typer
from msgspec import Struct, json

from mq import Consumer, DeadLetter, Record
from mq.cli.options import Json, Servers, Timeout, connect, working_seconds
from mq.cli.output import counted, say, show_table, visible_json
from mq.cli.record_json import RecordJson, as_json_record

app = typer.Typer(name="dlq", help="Inspect dead letters.")

_TABLE_ROWS = 1000
"""Columns are aligned for so many rows at a time, so that a large topic takes little memory."""

_SHOWN_CHARACTERS = 100
_HEADINGS = ("PLACE", "FAILED", "ORIGIN", "GROUP", "ATTEMPTS", "KEY", "VALUE", "ERROR")


class LetterJson(Struct):
    partition: int
    offset: int
    timestamp: int
    """These three are the dead letter's own."""

    group: str | None
    attempts: int
    error: str
    record: RecordJson


@app.command("list")
def list_letters(
    topic: Annotated[str, typer.Argument(metavar="TOPIC", help="The dead-letter topic.")],
    group: Annotated[
        str | None, typer.Option("-g", "--group", metavar="GROUP", help="Only this group's.")
    ] = None,
    count: Annotated[
        int | None, typer.Option("-n", "--count", min=0, metavar="COUNT", help="At most so many.")
    ] = None,
    servers: Servers = None,
    timeout: Timeout = None,
    as_json: Json = False,
) -> None:
    """List dead letters, with their origins and errors. With --json each is one whole line."""
    with (
        connect(servers, timeout),
        Consumer(servers, topic, until="end", timeout=working_seconds(timeout)) as consumer,
    ):
        letters = islice(_letters(consumer, group), count)
        if as_json:
            for stored, letter in letters:
                sys.stdout.buffer.write(_line(stored, letter))
            return
        rows = (_row(*pair) for pair in letters)
        if not (first := list(islice(rows, _TABLE_ROWS))):
            say(f"Topic {topic} has no dead letters{f' of group {group}' if group else ''}.")
            return
        show_table([_HEADINGS, *first])
        while more := list(islice(rows, _TABLE_ROWS)):
            show_table(more)


def _letters(consumer: Consumer, group: str | None) -> Iterator[tuple[Record, DeadLetter]]:
    others = 0
    for stored in consumer:
        if (letter := DeadLetter.of(stored)) is None:
            others += 1
        elif group in (None, letter.group):
            yield stored, letter
    if others:
        say(f"Warning: Left out {counted(others, 'record')} without a dead letter's headers.")


def _line(stored: Record, letter: DeadLetter) -> bytes:
    whole = LetterJson(
        stored.partition,
        stored.offset,
        stored.timestamp,
        letter.group,
        letter.attempts,
        letter.error,
        as_json_record(letter.record),
    )
    return visible_json(json.encode(whole).decode()).encode() + b"\n"


def _row(stored: Record, letter: DeadLetter) -> tuple[object, ...]:
    record = letter.record
    return (
        f"{stored.partition}@{stored.offset}",
        _local_time(stored.timestamp),
        f"{record.topic}/{record.partition}@{record.offset}",
        *(letter.group, letter.attempts, _excerpt(record.key), _excerpt(record.value)),
        _shortened(letter.error, _SHOWN_CHARACTERS),
    )


def _local_time(timestamp_ms: int) -> str:
    try:
        moment = datetime.fromtimestamp(0, UTC) + timedelta(milliseconds=timestamp_ms)
        return moment.astimezone().strftime("%Y-%m-%dT%H:%M:%S")
    except (OverflowError, ValueError):
        return str(timestamp_ms)


def _excerpt(payload: bytes | None) -> str | None:
    if payload is None:
        return None
    return _shortened(payload[:200].decode(errors="backslashreplace"), 32)


def _shortened(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[: length - 3]}..."
