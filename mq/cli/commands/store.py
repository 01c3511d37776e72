"""`mq store`: moves the cluster's metadata to another store, or makes it again from the disks."""

import time
from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from random import SystemRandom
from typing import Annotated

import typer

from mq.cli.node_flags import ConfigFile, with_flags
from mq.cli.options import Json, Yes
from mq.cli.output import confirm, counted, joined, say, show, show_json
from mq.coordinator.offline import transfer
from mq.coordinator.offline.inventory import INVENTORY, Inventory
from mq.coordinator.offline.rebuild import Rebuilt, rebuild
from mq.coordinator.store import Store, open_store
from mq.coordinator.store.location import Location, SqliteLocation, parse_location
from mq.node import SETTINGS, NodeConfig, load_config, offline
from mq.node.config_sources import read_flags
from mq.node.folder import STORE_FILE
from mq.process.supervision import StoreCredentials
from mq.protocol.errors import CorruptRecord, Error, InvalidConfig
from mq.protocol.metadata import MetadataDelta

app = typer.Typer(name="store", help="Move or rebuild the cluster's metadata, with nodes stopped.")

_MAX_INVENTORY_BYTES = 512 << 20
_SHOWN_LINES = 50
_ETCD_SETTINGS = [name for name in SETTINGS if name.startswith("store_")]
_NOWHERE = SqliteLocation(Path(":memory:"))
_NOT_ON_DISK = (
    "Allowed keys and ACLs. The cluster key still administers, so add them again with it.",
    "Revocations of certificates. Revoke them again before their names get rules.",
    "An unfinished move, rebalance or removal. Ask for it again.",
    "The lists of removed nodes and of earlier possible losses.",
)


_To = Annotated[
    str | None,
    typer.Option("--to", metavar="STORE", help="sqlite:PATH or etcd://a:2379,b:2379[/NAME]."),
]
_DryRun = Annotated[bool, typer.Option("--dry-run", help="Check and report, but write nothing.")]


class _Stores:
    """A node's settings, under the flags. The credentials are for whichever store is etcd."""

    def __init__(self, config: NodeConfig, flags: Mapping[str, object]) -> None:
        self.config = config
        self._flags = read_flags(flags)

    @property
    def in_data_dir(self) -> SqliteLocation:
        return SqliteLocation((self.config.data_dir / STORE_FILE).absolute())

    def open(self, location: Location) -> "closing[Store]":
        if isinstance(location, SqliteLocation):
            if location != _NOWHERE:
                offline.check_owner(location.path.parent)
            return closing(open_store(location, StoreCredentials()))
        as_node = replace(self.config, store=location, **self._flags)
        return closing(open_store(location, as_node.store_credentials))

    def open_target(self, location: Location, dry_run: bool) -> "closing[Store]":
        """Opening a SQLite store makes its file, which a dry run must not."""
        is_new = isinstance(location, SqliteLocation) and not location.path.exists()
        return self.open(_NOWHERE if dry_run and is_new else location)


@app.command()
@with_flags(*_ETCD_SETTINGS)
def migrate(
    source: Annotated[
        str | None,
        typer.Option("--from", metavar="STORE", help="Default: the store that the node has used."),
    ] = None,
    to: _To = None,
    config: ConfigFile = None,
    data_dir: Annotated[
        str | None,
        typer.Option("--data-dir", metavar="FOLDER", help="That of a node with no store setting."),
    ] = None,
    dry_run: _DryRun = False,
    yes: Yes = False,
    as_json: Json = False,
    **flags: object,
) -> None:
    """Move a cluster to another store, as from one node's SQLite file to etcd.

    Stop every node first. The copy is verified, and nodes refuse the old store from then on. After
    an interruption, run the same command again.

    If the node's settings name the new store already, --to may be left out, and the old one is
    store.db in its data folder.
    """
    stores = _Stores(load_config(config, {"data_dir": data_dir}), flags)
    configured = stores.config.store and _absolute(stores.config.store)
    if (new := _location(to) or configured) is None:
        raise InvalidConfig("Name the new store, as in --to etcd://a:2379,b:2379,c:2379.")
    old = _location(source) or (configured if configured != new else None) or stores.in_data_dir
    if old == new:
        raise InvalidConfig(f"The cluster would move from {old} to itself. Check --from and --to.")
    if isinstance(old, SqliteLocation) and not old.path.is_file():
        raise InvalidConfig(f"There is no store {old}. Give --from, --config or --data-dir.")
    with stores.open(old) as origin:
        if dry_run or not yes:
            with stores.open_target(new, dry_run=True) as target:
                result = transfer.migrate(origin, target, dry_run=True)
        if not dry_run:
            confirm(f"Move the cluster from {old} to {new}, and retire the old store?", yes)
            with stores.open(new) as target:
                result = transfer.migrate(origin, target, dry_run=False)
    change = result.state.view.snapshot()
    if as_json:
        locations = {"from": str(old), "to": str(new)}
        show_json(locations | _counts(change) | {"dry_run": dry_run, "was_done": result.was_done})
    elif dry_run and not result.was_done:
        say(f"{_summary(change)} would move from {old} to {new}. Nothing was written.")
    else:
        say(f"{_summary(change)} {'had moved already' if result.was_done else 'has moved'}.")
        say(f'Start every node with store = "{new}".')


@app.command()
def inventory(
    data_dir: Annotated[Path, typer.Argument(metavar="FOLDER", help="A node's data folder.")],
    output: Annotated[Path, typer.Argument(metavar="FILE", help="Where to write.")],
) -> None:
    """Describe a stopped node's folder in a small file, for a rebuild on another machine."""
    found = offline.take_inventory(data_dir)
    if output.is_file() and output.stat().st_size:
        _check_replaceable(output, found)
    output.touch(0o600)
    if output.is_file():
        output.chmod(0o600)
    output.write_bytes(INVENTORY.encode(found))
    replicas = counted(len(found.copies), "replica")
    say(f"{output} describes node {found.node_id}: {replicas}, as of revision {found.revision}.")


@app.command("repair-node")
def repair_node(
    data_dir: Annotated[Path, typer.Argument(metavar="FOLDER", help="A node's data folder.")],
    node_id: Annotated[
        int | None,
        typer.Option("--node-id", min=1, help="The id that it had, unless its partitions tell."),
    ] = None,
) -> None:
    """Write a stopped node's node.json anew, if that and its copy are lost. No log is changed."""
    record = offline.repair_record(data_dir, node_id)
    say(f"{data_dir} is node {record.node_id}'s again. Start it with the store that it had.")


@app.command("rebuild")
@with_flags(*_ETCD_SETTINGS)
def rebuild_store(
    sources: Annotated[
        list[Path],
        typer.Argument(metavar="NODE...", help="Each node's data folder, or its inventory."),
    ],
    to: _To = None,
    config: ConfigFile = None,
    accept_loss: Annotated[
        bool,
        typer.Option("--accept-loss", help="Go on although a node is missing or records may be."),
    ] = False,
    dry_run: _DryRun = False,
    yes: Yes = False,
    as_json: Json = False,
    **flags: object,
) -> None:
    """Make a lost store again from the disks of all the nodes, which must be stopped.

    The new store must be empty. It is --to, or the one that the node's settings name, or for one
    data folder alone the store.db in it. No data folder's records are changed.
    """
    stores = _Stores(load_config(config, {}), flags)
    built = rebuild(list(map(_read, sources)), int(time.time() * 1000), SystemRandom())
    change = built.entry.change
    if (new := _location(to) or stores.config.store) is None:
        if len(change.nodes) > 1 or not sources[0].is_dir():
            raise InvalidConfig("Name the new store, as in --to etcd://a:2379,b:2379,c:2379.")
        new = SqliteLocation((sources[0] / STORE_FILE).absolute())
    with stores.open_target(new, dry_run=True) as target:
        transfer.check_vacant(target, change.cluster_id)
    if as_json:
        show_json({"to": str(new), **_counts(change), "dry_run": dry_run, **_details(built)})
    else:
        _report(built)
    if (built.missing_nodes or built.losses) and not accept_loss:
        raise Error(
            "A node is missing, or acknowledged records may be lost, so nothing was written. "
            "Give every node's folder or inventory, or add --accept-loss."
        )
    if dry_run:
        say(f"Nothing was written to {new}.")
        return
    confirm(f"Write this to {new}?", yes)
    with stores.open(new) as target:
        transfer.fill(target, *built.contents())
    say(f'The store is rebuilt. Start every node with store = "{new}".')


def _location(text: str | None) -> Location | None:
    return None if text is None else _absolute(parse_location(text))


def _absolute(location: Location) -> Location:
    if isinstance(location, SqliteLocation):
        return SqliteLocation(location.path.expanduser().absolute())
    return location


def _read(path: Path) -> Inventory:
    if path.is_dir():
        return offline.take_inventory(path)
    try:
        if path.stat().st_size > _MAX_INVENTORY_BYTES:
            raise CorruptRecord("it is too large")
        return INVENTORY.decode(path.read_bytes().replace(b"\r\n", b"\n"))
    except CorruptRecord as error:
        raise InvalidConfig(
            f"{path} is no sound inventory: {error}. `mq store inventory` makes one."
        ) from None


def _check_replaceable(path: Path, new: Inventory) -> None:
    with suppress(InvalidConfig):
        old = _read(path)
        if (old.cluster_id, old.node_id) == (new.cluster_id, new.node_id):
            return
    raise InvalidConfig(
        f"{path} exists, and is no earlier inventory of node {new.node_id}. Name another file."
    )


def _counts(change: MetadataDelta) -> dict[str, object]:
    return {
        "cluster_id": change.cluster_id,
        "revision": change.revision,
        "nodes": [node.id for node in change.nodes],
        "topics": {topic.name: topic.partition_count for topic in change.topics},
    }


def _summary(change: MetadataDelta) -> str:
    records = (change.nodes, "node"), (change.topics, "topic"), (change.partitions, "partition")
    parts = ", ".join(counted(len(found), noun) for found, noun in records)
    return f"Cluster {change.cluster_id} ({parts})"


def _details(built: Rebuilt) -> dict[str, object]:
    return {
        "missing_nodes": built.missing_nodes,
        "possible_losses": built.losses,
        "remarks": built.remarks,
        "not_recovered": _NOT_ON_DISK,
    }


def _report(built: Rebuilt) -> None:
    show(f"{_summary(built.entry.change)}, from revision {built.entry.change.revision:,} on.")
    absent = (
        f"{joined(built.missing_nodes)}. A topic that only they hold is left out. "
        "Make sure that they do not run on the old store."
    )
    topics = built.entry.change.topics
    for title, lines in (
        (
            "Topics",
            [f"{each.name}: {counted(each.partition_count, 'partition')}" for each in topics],
        ),
        ("Remarks", built.remarks),
        ("Not recovered", _NOT_ON_DISK),
        ("Missing nodes", [absent] if built.missing_nodes else []),
        ("Possible loss", built.losses),
    ):
        if lines:
            show(f"{title}:")
            for line in lines[:_SHOWN_LINES]:
                show(f"  {line}")
            if len(lines) > _SHOWN_LINES:
                show(f"  ...and {len(lines) - _SHOWN_LINES:,} more, which --json lists.")
