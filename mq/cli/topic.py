"""`mq topic`: create, list, describe, alter, grow, move and delete."""

import click

from mq import TopicDescription
from mq.cli import options
from mq.cli.options import connect, parse_numbers, parse_pairs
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
from mq.protocol.errors import InvalidConfig, UnknownTopic
from mq.protocol.settings import SettingValue, find_setting

_name = click.argument("name", metavar="TOPIC")


@click.group()
def topic() -> None:
    """Create, inspect, change and delete topics."""


@topic.command()
@_name
@options.count("-p", "--partitions", least=1, default="1", help="How many partitions.")
@options.count(
    "-r",
    "--replicas",
    least=1,
    help="Copies of each partition. Default: 3, or every node if fewer.",
)
@options.config
@click.option("--exist-ok", is_flag=True, help="Leave a topic that exists as it is, and succeed.")
@options.client
def create(
    name: str,
    partitions: int,
    replicas: int | None,
    config: tuple[str, ...],
    exist_ok: bool,
    servers: str | None,
    timeout: float | None,
    as_json: bool,
) -> None:
    """Create a topic, and wait until it can be written."""
    settings = dict(parse_pairs(config, "-c"))
    with connect(servers, timeout) as admin:
        admin.create_topic(name, partitions, replicas, settings, exist_ok)
        described = admin.describe_topic(name)
    copies = counted(len(described.partitions[0].replicas), "replica")
    size = counted(len(described.partitions), "partition")
    _conclude(described, f"Topic {name} is ready, with {size} and {copies}.", as_json)


@topic.command("list")
@options.client
def list_topics(servers: str | None, timeout: float | None, as_json: bool) -> None:
    """List the topics."""
    with connect(servers, timeout) as admin:
        topics = admin.describe_cluster().topics
    rows = [(t.name, len(t.partitions), len(t.partitions[0].replicas)) for t in topics]
    columns = ("name", "partitions", "replicas")
    if as_json:
        show_json([dict(zip(columns, row, strict=True)) for row in rows])
    elif rows:
        show_table([[column.upper() for column in columns], *rows])
    else:
        say(f"There are no topics. Create one with `{command('topic create NAME', servers)}`.")


@topic.command()
@_name
@options.client
def describe(name: str, servers: str | None, timeout: float | None, as_json: bool) -> None:
    """Show a topic's partitions and settings."""
    with connect(servers, timeout) as admin:
        described = admin.describe_topic(name)
    if as_json:
        show_json(described)
        return
    rows = [
        (
            *(each.partition, each.leader, joined(each.replicas), joined(each.isr)),
            *(each.start_offset, each.end_offset),
            None if each.size_bytes is None else approximate_bytes(each.size_bytes),
        )
        for each in described.partitions
    ]
    show_table([("PARTITION", "LEADER", "REPLICAS", "ISR", "START", "END", "SIZE"), *rows])
    show()
    settings = [(setting, _spelled(setting, value)) for setting, value in described.config.items()]
    show_table([("SETTING", "VALUE"), *settings])


@topic.command()
@_name
@options.config
@click.option(
    "--reset", multiple=True, metavar="NAME", help="A setting to put back to its default."
)
@options.client
def alter(
    name: str,
    config: tuple[str, ...],
    reset: tuple[str, ...],
    servers: str | None,
    timeout: float | None,
    as_json: bool,
) -> None:
    """Change a topic's settings."""
    changes = dict.fromkeys(reset) | dict(parse_pairs(config, "-c"))
    if not changes:
        raise InvalidConfig("Name a setting to change, as in -c retention.ms=3d.")
    names = [find_setting(setting).name for setting in changes]
    with connect(servers, timeout) as admin:
        admin.alter_topic(name, changes)
        described = admin.describe_topic(name)
    values = ", ".join(f"{each}={_spelled(each, described.config[each])}" for each in names)
    _conclude(described, f"Topic {name} now has {values}.", as_json)


@topic.command("add-partitions")
@_name
@options.count("-p", "--partitions", "total", least=1, required=True, help="How many in all.")
@options.client
def add_partitions(
    name: str, total: int, servers: str | None, timeout: float | None, as_json: bool
) -> None:
    """Raise a topic's number of partitions. Most keys then go to another one."""
    with connect(servers, timeout) as admin:
        before = len(admin.describe_topic(name).partitions)
        if total < before:
            raise InvalidConfig(
                f"Topic {name} has {before} partitions already. -p is the total to reach."
            )
        admin.add_partitions(name, total)
        described = admin.describe_topic(name)
    if total > before:
        say(
            "Warning: Most keys now move to another partition, so a key's new records may be "
            "read before its old ones."
        )
    _conclude(described, f"Topic {name} has {counted(total, 'partition')}.", as_json)


@topic.command()
@_name
@options.count("-p", "--partition", least=0, required=True, help="The partition to move.")
@click.option(
    "-r",
    "--replicas",
    required=True,
    metavar="ID,...",
    help="Its nodes, the preferred leader first.",
)
@options.client
def move(
    name: str,
    partition: int,
    replicas: str,
    servers: str | None,
    timeout: float | None,
    as_json: bool,
) -> None:
    """Move a partition to other nodes. New replicas catch up before old ones are dropped."""
    nodes = parse_numbers([replicas], "--replicas")
    with connect(servers, timeout) as admin:
        admin.move_replicas(name, partition, nodes)
        described = admin.describe_topic(name)
    if len(nodes) == 2:
        say("Warning: With two replicas, writes stop while either is down. Three avoid that.")
    _conclude(
        described,
        f"Partition {partition} of {name} is moving to {joined(nodes)}. "
        f"Follow it with `{command(f'topic describe {name}', servers)}`.",
        as_json,
    )


@topic.command()
@_name
@options.yes
@options.client
def delete(name: str, yes: bool, servers: str | None, timeout: float | None, as_json: bool) -> None:
    """Delete a topic and all its records."""
    with connect(servers, timeout) as admin:
        if name not in admin.list_topics():
            raise UnknownTopic(f"There is no topic {name[:80]!r}. See `mq topic list`.")
        confirm(f"Delete topic {name} and all its records?", yes)
        admin.delete_topic(name)
    if as_json:
        show_json({"deleted": name})
    else:
        say(f"Topic {name} is deleted.")


def _conclude(described: TopicDescription, sentence: str, as_json: bool) -> None:
    if as_json:
        show_json(described)
    else:
        say(sentence)


def _spelled(setting: str, value: SettingValue | None) -> str:
    return "unset" if value is None else find_setting(setting).show(value)
