"""`mq topic`: create, list, describe, alter, grow, move and delete."""

from functools import partial
from typing import Annotated

import typer

from mq import Admin, AlterationPreview, TopicDescription
from mq.cli import reassignment
from mq.cli.options import Config, Json, Servers, Timeout, Yes, connect, parse_numbers, parse_pairs
from mq.cli.output import (
    approximate_bytes,
    command,
    confirm,
    counted,
    joined,
    say,
    show,
    show_json,
    show_table,
)
from mq.cli.reassignment import DryRun, NoWait, PlanOptions, Throttle
from mq.protocol.errors import InvalidConfig, UnknownTopic
from mq.protocol.metadata import is_internal
from mq.protocol.moves import DEFAULT_THROTTLE, SetReplicas
from mq.protocol.settings import find_setting

app = typer.Typer(name="topic", help="Create, inspect, change and delete topics.")

Name = Annotated[str, typer.Argument(metavar="TOPIC", help="The topic's name.")]

_TWO_REPLICAS = "Warning: With two replicas, writes stop while either is down. Three avoid that."


@app.command()
def create(
    name: Name,
    partitions: Annotated[
        int | None,
        typer.Option("-p", "--partitions", min=1, metavar="N", help="How many. Default: 1."),
    ] = None,
    replicas: Annotated[
        int | None,
        typer.Option(
            "-r",
            "--replicas",
            min=1,
            metavar="N",
            help="Copies of each partition. Default: 3, reached as nodes join.",
        ),
    ] = None,
    config: Config = None,
    exist_ok: Annotated[
        bool,
        typer.Option(
            "--exist-ok",
            help="Leave a topic that exists as it is, say how it differs, and succeed.",
        ),
    ] = False,
    servers: Servers = None,
    timeout: Timeout = None,
    as_json: Json = False,
) -> None:
    """Create a topic, and wait until it can be written."""
    settings = dict(parse_pairs(config, "-c"))
    with connect(servers, timeout) as admin:
        is_new = admin.create_topic(name, partitions, replicas, settings, exist_ok)
        topic = admin.describe_topic(name)
    replication = counted(_replica_count(topic), "replica")
    size = counted(len(topic.partitions), "partition")
    state = "is ready" if is_new else "is left as it was"
    _conclude(topic, f"Topic {name} {state}, with {size} and {replication}.", as_json)


@app.command("list")
def list_topics(
    internal: Annotated[bool, typer.Option("--internal", help="Include mq's own topics.")] = False,
    servers: Servers = None,
    timeout: Timeout = None,
    as_json: Json = False,
) -> None:
    """List the topics."""
    with connect(servers, timeout) as admin:
        topics = [t for t in admin.describe_cluster().topics if internal or not is_internal(t.name)]
    rows = [(t.name, len(t.partitions), _replica_count(t)) for t in topics]
    columns = ("name", "partitions", "replicas")
    if as_json:
        show_json([dict(zip(columns, row, strict=True)) for row in rows])
    elif rows:
        show_table([[column.upper() for column in columns], *rows])
    else:
        say(f"There are no topics. Create one with `{command('topic create NAME', servers)}`.")


@app.command()
def describe(
    name: Name, servers: Servers = None, timeout: Timeout = None, as_json: Json = False
) -> None:
    """Show a topic's partitions and settings."""
    with connect(servers, timeout) as admin:
        topic = admin.describe_topic(name)
    if as_json:
        show_json(topic)
        return
    rows = [
        (
            *(each.partition, each.leader, joined(each.replicas), joined(each.isr)),
            *(each.start_offset, each.end_offset),
            None if each.size_bytes is None else approximate_bytes(each.size_bytes),
        )
        for each in topic.partitions
    ]
    show_table([("PARTITION", "LEADER", "REPLICAS", "ISR", "START", "END", "SIZE"), *rows])
    show()
    settings = [
        (setting, find_setting(setting).spell(value)) for setting, value in topic.config.items()
    ]
    show_table([("SETTING", "VALUE"), *settings])


@app.command()
def alter(
    name: Name,
    config: Config = None,
    reset: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A setting to put back to its default. May be repeated."),
    ] = None,
    replicas: Annotated[
        int | None,
        typer.Option("-r", "--replicas", min=1, metavar="N", help="Copies of each partition."),
    ] = None,
    throttle: Throttle = None,
    dry_run: DryRun = False,
    no_wait: NoWait = False,
    yes: Yes = False,
    servers: Servers = None,
    timeout: Timeout = None,
    as_json: Json = False,
) -> None:
    """Change a topic's settings, or with -r its number of replicas.

    A change that would remove stored records says how many, and asks first.
    """
    changes = dict.fromkeys(reset or ()) | dict(parse_pairs(config, "-c"))
    if replicas is not None:
        if changes:
            raise InvalidConfig("Change the replicas and the settings in separate commands.")
        options = PlanOptions(throttle, dry_run, no_wait, yes, servers, as_json)
        _set_replicas(name, replicas, options, timeout)
        return
    if throttle is not None or no_wait:
        raise InvalidConfig("--throttle and --no-wait go with -r only.")
    if not changes:
        raise InvalidConfig("Name a setting to change, as in -c retention.ms=3d, or give -r.")
    names = [find_setting(setting).name for setting in changes]
    with connect(servers, timeout) as admin:
        preview = admin.preview_alter_topic(name, changes)
        values = ", ".join(f"{n}={find_setting(n).spell(preview.config[n])}" for n in names)
        loss = _loss(preview)
        if dry_run:
            if as_json:
                show_json(preview)
            else:
                say(f"With {values}, topic {name} would lose {loss or 'no stored record'}.")
            return
        if loss:
            confirm(f"With {values}, topic {name} loses {loss} for good. Go on?", yes)
        admin.alter_topic(name, changes)
        topic = admin.describe_topic(name)
    outcome = f"{values}, and loses {loss}" if loss else values
    _conclude(topic, f"Topic {name} now has {outcome}.", as_json)


@app.command("add-partitions")
def add_partitions(
    name: Name,
    total: Annotated[
        int,
        typer.Option(
            "-p", "--partitions", min=1, metavar="TOTAL", help="How many it is to have in all."
        ),
    ],
    yes: Yes = False,
    servers: Servers = None,
    timeout: Timeout = None,
    as_json: Json = False,
) -> None:
    """Raise a topic's number of partitions. For mq's own clients each key keeps its order."""
    with connect(servers, timeout) as admin:
        topic = admin.describe_topic(name)
        before = len(topic.partitions)
        if total < before:
            raise InvalidConfig(
                f"Topic {name} has {before} partitions already. -p is the total to reach."
            )
        if total > before and not yes and _has_kafka_clients(admin, topic):
            confirm(
                f"Kafka clients have been using topic {name}. Most keys will move to another "
                "partition, and with those clients a key's new records may be read before its old "
                "ones. Add partitions all the same?",
                yes,
            )
        admin.add_partitions(name, total)
        topic = admin.describe_topic(name)
    _conclude(topic, f"Topic {name} has {counted(total, 'partition')}.", as_json)


@app.command()
def move(
    name: Name,
    partition: Annotated[
        int, typer.Option("-p", "--partition", min=0, metavar="N", help="The partition to move.")
    ],
    replicas: Annotated[
        str,
        typer.Option(
            "-r", "--replicas", metavar="ID,...", help="Its nodes, the preferred leader first."
        ),
    ],
    throttle: Throttle = None,
    servers: Servers = None,
    timeout: Timeout = None,
    as_json: Json = False,
) -> None:
    """Move a partition to other nodes. New replicas catch up before old ones are dropped."""
    nodes = parse_numbers([replicas], "--replicas")
    with connect(servers, timeout) as admin:
        rate = DEFAULT_THROTTLE if throttle is None else throttle
        admin.move_replicas(name, partition, nodes, throttle=rate)
        topic = admin.describe_topic(name)
    if len(nodes) == 2:
        say(_TWO_REPLICAS)
    _conclude(
        topic,
        f"Partition {partition} of {name} is moving to {joined(nodes)}. "
        f"Follow it with `{command('cluster moves --wait', servers)}`.",
        as_json,
    )


@app.command()
def delete(
    name: Name,
    yes: Yes = False,
    servers: Servers = None,
    timeout: Timeout = None,
    as_json: Json = False,
) -> None:
    """Delete a topic and all its records."""
    with connect(servers, timeout) as admin:
        if name not in admin.list_topics(internal=True):
            raise UnknownTopic(f"There is no topic {name[:80]!r}. See `mq topic list`.")
        confirm(f"Delete topic {name} and all its records?", yes)
        admin.delete_topic(name)
    if as_json:
        show_json({"deleted": name})
    else:
        say(f"Topic {name} is deleted.")


def _set_replicas(name: str, replicas: int, options: PlanOptions, timeout: float | None) -> None:
    with connect(options.servers, timeout) as admin:
        topic = next((each for each in admin.describe_cluster().topics if each.name == name), None)
        lowers = topic is not None and any(len(p.replicas) > replicas for p in topic.partitions)
        question = f"Keep only {counted(replicas, 'replica')} of {name}?" if lowers else None
        if replicas == 2 and topic and topic.config["min.insync.replicas"] != 1:
            say(_TWO_REPLICAS)
        start = partial(admin.set_replicas, name, replicas)
        reassignment.run_plan(admin, SetReplicas(name, replicas), start, options, question)


def _has_kafka_clients(admin: Admin, topic: TopicDescription) -> bool:
    """Leaders forget them when they restart, but a group's offsets stay."""
    return topic.has_kafka_clients or any(
        group.kind == "kafka" and topic.name in group.topics for group in admin.summarize_groups()
    )


def _loss(preview: AlterationPreview) -> str:
    parts = []
    if preview.removed_records:
        limit = "" if preview.exact else "up to "
        parts.append(limit + counted(preview.removed_records, "stored record"))
    if preview.uncounted:
        parts.append(
            f"an unknown number of records in {counted(len(preview.uncounted), 'partition')}"
        )
    return " and ".join(parts)


def _replica_count(topic: TopicDescription) -> int:
    first = topic.partitions[0]
    return len(first.replicas) - len(first.newcomers)


def _conclude(topic: TopicDescription, sentence: str, as_json: bool) -> None:
    if as_json:
        show_json(topic)
    else:
        say(sentence)
