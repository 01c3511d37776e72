"""`mq dlq`: the records that consumers gave up on."""

import sys
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from itertools import groupby, islice
from typing import Annotated

import typer
from msgspec import Struct

from mq import Admin, Consumer, DeadLetter, Error, Fenced, InvalidConfig, Record
from mq.cli.commands.dlq.replay import PendingLetters, Replay
from mq.cli.options import Json, Servers, Timeout, Yes, connect, working_seconds
from mq.cli.output import confirm, counted, json_line, say, show_json, show_table
from mq.cli.record_json import RecordJson, as_json_record

app = typer.Typer(name="dlq", help="List and replay dead letters.")

Topic = Annotated[str, typer.Argument(metavar="TOPIC", help="The dead-letter topic.")]
Group = Annotated[
    str | None, typer.Option("-g", "--group", metavar="GROUP", help="Only this group's.")
]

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
    topic: Topic,
    group: Group = None,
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


@app.command()
def replay(
    topic: Topic,
    to: Annotated[
        str | None, typer.Option("--to", metavar="TOPIC", help="Default: each letter's origin.")
    ] = None,
    group: Group = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would go.")] = False,
    yes: Yes = False,
    servers: Servers = None,
    timeout: Timeout = None,
    as_json: Json = False,
) -> None:
    """Send back the dead letters that are there now. Each goes once, however often this is run."""
    with connect(servers, timeout) as admin:
        if to is not None:
            admin.describe_topic(to)
        job = Replay(admin, servers, working_seconds(timeout), topic, to)
        with Consumer(servers, topic, until="end", timeout=job.timeout) as consumer:
            pending = job.find(_letters(consumer, group))
            ends = {number: consumer.position(topic, number) for _, number in consumer.assignment()}
        counts = job.preview(pending)
        if topic in counts.sent:
            raise InvalidConfig(f"{topic!r} holds the dead letters. Name another topic with --to.")
        shared = to is None and _warn_of_other_groups(admin, pending)
        if pending and not dry_run:
            confirm("Replay all the same?", yes or not shared or not sys.stdin.isatty())
            _send_all(job, pending, ends)
            counts = job.counts
    if as_json:
        totals = {"replayed": counts.sent.total(), "outdated": counts.outdated}
        show_json(totals | {"topics": dict(counts.sent), "dry_run": dry_run})
        return
    replayed, left = ("Would replay", "Would leave") if dry_run else ("Replayed", "Left")
    for name, count in sorted(counts.sent.items()):
        say(f"{replayed} {counted(count, 'dead letter')} to {name}.")
    if counts.outdated:
        letters = counted(counts.outdated, "dead letter")
        say(f"{left} out {letters}, whose key has been written or deleted since.")
    if not pending:
        say(f"Topic {topic} has no dead letters{f' of group {group}' if group else ''} to replay.")


def _warn_of_other_groups(admin: Admin, pending: dict[str | None, PendingLetters]) -> bool:
    """Name the groups that have had these records already, and say whether there are any."""
    others = sorted(
        {
            (origin, summary.name)
            for summary in admin.summarize_groups()
            for group, found in pending.items()
            for origin in found.origins
            if origin in summary.topics and summary.name != group
        }
    )
    for origin, pairs in groupby(others, lambda pair: pair[0]):
        names = ", ".join(name for _, name in pairs)
        say(
            f"Warning: Other groups read {origin}, and will see the records again: {names}. "
            "To spare them, replay --to another topic."
        )
    return bool(others)


def _send_all(job: Replay, pending: dict[str | None, PendingLetters], ends: dict[int, int]) -> None:
    try:
        for group in pending:
            job.send(group, ends)
    except Fenced:
        raise Error(f"Another replay of {job.topic!r} has taken over. Let it finish.") from None
    except Error as error:
        sent = counted(job.counts.sent.total(), "dead letter")
        raise type(error)(
            f"The replay stopped after {sent}. Run it again to go on: none is sent twice. {error}"
        ) from None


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
    return json_line(whole).encode() + b"\n"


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
