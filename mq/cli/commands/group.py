"""`mq group`: list, describe, seek, skip and delete."""

import sys
from collections import Counter
from datetime import datetime
from typing import Annotated, Literal

import typer

from mq import Admin, GroupDescription, OffsetChange, PartitionProgress
from mq.cli.offset_spec import END, FORMS, BeforeEnd, Earliest, offset_option
from mq.cli.options import Json, Servers, Timeout, Yes, connect, parse_numbers
from mq.cli.output import (
    approximate_seconds,
    command,
    confirm,
    counted,
    json_line,
    say,
    show,
    show_json,
    show_table,
)
from mq.cli.record_json import as_json_record
from mq.protocol.errors import GroupInUse, InvalidConfig

app = typer.Typer(name="group", help="Inspect, move and delete consumer groups.")

Name = Annotated[str, typer.Argument(metavar="GROUP", help="The group's name.")]


@app.command("list")
def list_groups(servers: Servers = None, timeout: Timeout = None, as_json: Json = False) -> None:
    """List the groups."""
    with connect(servers, timeout) as admin:
        groups = admin.summarize_groups()
    if as_json:
        show_json(groups)
    elif groups:
        rows = [(g.name, g.kind, g.members, ",".join(g.topics) or None) for g in groups]
        show_table([("NAME", "KIND", "MEMBERS", "TOPICS"), *rows])
    else:
        say(f"There are no groups. Start one with `{command('consume TOPIC -g NAME', servers)}`.")


@app.command()
def describe(
    name: Name, servers: Servers = None, timeout: Timeout = None, as_json: Json = False
) -> None:
    """Show each partition's owner and lag, the worst first, and then the members."""
    with connect(servers, timeout) as admin:
        group = admin.describe_group(name)
    if as_json:
        show_json(group)
        return
    names = Counter(member.name for member in group.members)
    owners = {
        member.id: member.instance_id or (member.name if names[member.name] == 1 else member.id)
        for member in group.members
    }
    rows = [
        (
            *(each.topic, each.partition, each.committed, each.end_offset, each.lag),
            None if each.lag_seconds is None else approximate_seconds(each.lag_seconds),
            owners.get(each.member or ""),
            _remark(each),
        )
        for each in group.partitions
    ]
    show_table([("TOPIC", "PARTITION", "COMMITTED", "END", "LAG", "BEHIND", "OWNER", ""), *rows])
    show()
    _show_members(group)


@app.command()
def seek(
    name: Name,
    to: Annotated[
        str,
        typer.Option(
            "--to",
            metavar="PLACE",
            help=f"Where to: {FORMS}. `retained` passes only the records that are gone, "
            "also while members run.",
        ),
    ],
    topics: Annotated[
        list[str] | None,
        typer.Option("-t", "--topic", metavar="TOPIC,...", help="Default: all of the group's."),
    ] = None,
    partitions: Annotated[
        list[str] | None,
        typer.Option("-p", "--partition", metavar="N,...", help="Only these partitions."),
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show it, and change nothing.")
    ] = False,
    yes: Yes = False,
    servers: Servers = None,
    timeout: Timeout = None,
    as_json: Json = False,
) -> None:
    """Set the offsets of a group that has no members, and show them before and after."""
    target = _target(to)
    names = [part.strip() for text in topics for part in text.split(",")] if topics else None
    numbers = parse_numbers(partitions, "-p") if partitions else None
    with connect(servers, timeout) as admin:
        members = sum(group.members for group in admin.summarize_groups() if group.name == name)
        members = 0 if target == "retained" else members
        if dry_run and members:
            say(f"Warning: Group {name} has {counted(members, 'member')} to stop before a seek.")
        if not (dry_run or members or _is_agreed(yes)):
            preview = admin.seek_group(name, target, names, partitions=numbers, dry_run=True)
            confirm(f"Move group {name}? {_consequence(preview)}", yes)
        changes = admin.seek_group(name, target, names, partitions=numbers, dry_run=dry_run)
    if as_json:
        show_json(changes)
    else:
        rows = [(each.topic, each.partition, each.before, each.after) for each in changes]
        show_table([("TOPIC", "PARTITION", "BEFORE", "AFTER"), *rows])
    say("This was a dry run: nothing was changed." if dry_run else _consequence(changes))


@app.command()
def skip(
    name: Name,
    topic: Annotated[str, typer.Argument(metavar="TOPIC", help="The record's topic.")],
    partition: Annotated[
        int, typer.Option("-p", "--partition", min=0, metavar="N", help="Its partition.")
    ],
    offset: Annotated[int, typer.Option("--offset", min=0, metavar="OFFSET", help="Its offset.")],
    yes: Yes = False,
    servers: Servers = None,
    timeout: Timeout = None,
    as_json: Json = False,
) -> None:
    """Pass the one record that a group is stuck on, and print it as JSON.

    Members may stay, unless they are Kafka clients.
    """
    where = f"offset {offset} of partition {partition} of {topic}"
    with connect(servers, timeout) as admin:
        confirm(f"Have group {name} skip {where}?", _is_agreed(yes))
        record = admin.skip_record(name, topic, partition, offset)
    if record is not None:
        sys.stdout.buffer.write(json_line(as_json_record(record)).encode() + b"\n")
    elif as_json:
        show_json(None)
    say(f"Group {name} has skipped {where}{'' if record else ', which cannot be read'}.")


@app.command()
def delete(
    name: Name,
    topic: Annotated[
        list[str] | None,
        typer.Option(
            "-t",
            "--topic",
            metavar="TOPIC",
            help="Drop only its offsets for this topic, which no member may read.",
        ),
    ] = None,
    yes: Yes = False,
    servers: Servers = None,
    timeout: Timeout = None,
    as_json: Json = False,
) -> None:
    """Delete a group that has no members, and its offsets."""
    if topic:
        with connect(servers, timeout) as admin:
            _delete_offsets(admin, name, topic, yes, as_json)
        return
    with connect(servers, timeout) as admin:
        if not yes:
            if members := [each for each in admin.describe_group(name).members if not each.away]:
                raise GroupInUse(
                    f"Group {name!r} has {counted(len(members), 'member')}. "
                    "Stop them first: `mq group describe` names them."
                )
            confirm(f"Delete group {name} and its offsets?", yes)
        admin.delete_group(name)
    if as_json:
        show_json({"deleted": name})
    else:
        say(f"Group {name} is deleted.")


def _delete_offsets(admin: Admin, name: str, topics: list[str], yes: bool, as_json: bool) -> None:
    topic, *others = topics
    if others:
        raise InvalidConfig("Give -t once: offsets are dropped for one topic at a time.")
    confirm(f"Drop the offsets of group {name} for topic {topic}?", yes)
    dropped = admin.delete_group_offsets(name, topic)
    if as_json:
        show_json([{"topic": topic, "partition": n, "committed": at} for n, at in dropped.items()])
    else:
        rows = [(topic, number, offset) for number, offset in dropped.items()]
        show_table([("TOPIC", "PARTITION", "WAS"), *rows])
    say(f"Group {name} has no offsets for topic {topic} any more.")


def _is_agreed(yes: bool) -> bool:
    """A seek or a skip prints what is needed to undo it, so only a person is asked first."""
    return yes or not sys.stdin.isatty()


def _target(to: str) -> Literal["earliest", "latest", "retained"] | int | datetime:
    if to == "retained":
        return "retained"
    spec = offset_option(to, "--to")
    if isinstance(spec, Earliest):
        return "earliest"
    if isinstance(spec, BeforeEnd):
        return "latest" if spec == END else -spec.count
    return spec


def _consequence(changes: list[OffsetChange]) -> str:
    moves = [each.after - each.before for each in changes if each.before is not None]
    repeated = counted(sum(-move for move in moves if move < 0), "offset")
    return f"It reads {repeated} again, and passes over {sum(max(move, 0) for move in moves):,}."


def _remark(progress: PartitionProgress) -> str:
    if progress.stuck_at is not None:
        return f"stuck at {progress.stuck_at}"
    if progress.lag is None:
        return "no leader"
    return "moving" if progress.moving else ""


def _show_members(group: GroupDescription) -> None:
    if not group.members:
        show("The group has no members.")
        return
    owners = [each.member for each in group.partitions]
    rows = [
        (each.id, each.name, each.instance_id, owners.count(each.id), "away" if each.away else "")
        for each in group.members
    ]
    show_table([("MEMBER", "PROCESS", "INSTANCE", "PARTITIONS", ""), *rows])
