"""`mq store`: moves the cluster's metadata to another store, or makes it again from the disks."""

import time
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from random import SystemRandom
from typing import Annotated

import typer

from mq.cli.node_flags import ConfigFile
from mq.cli.options import Json, Yes
from mq.cli.output import confirm, counted, joined, say, show, show_json
from mq.coordinator.offline import transfer
from mq.coordinator.offline.inventory import INVENTORY, Inventory
from mq.coordinator.offline.rebuild import Rebuilt, rebuild
from mq.coordinator.store import Store, open_location
from mq.coordinator.store.location import Location, SqliteLocation, parse_location
from mq.node import NodeConfig, load_config, stopped
from mq.node.folder import STORE_FILE
from mq.protocol.errors import CorruptRecord, Error, InvalidConfig
from mq.protocol.metadata import Change

app = typer.Typer(name="store", help="Move or rebuild the cluster's metadata, with nodes stopped.")

_MAX_INVENTORY_BYTES = 512 << 20
_SHOWN_LINES = 50
_NOWHERE = SqliteLocation(Path(":memory:"))
_NOT_ON_DISK = (
    "Allowed keys and ACLs. The cluster key still administers, so add them again with it.",
    "Revocations of certificates. Revoke them again before their names get rules.",
    "An unfinished move, rebalance or removal. Ask for it again.",
    "The lists of removed nodes and of earlier possible losses.",
)


def _file(flag: str, meaning: str) -> object:
    return typer.Option(flag, metavar="FILE", help=meaning)


_To = Annotated[
    str | None,
    typer.Option("--to", metavar="STORE", help="sqlite:PATH or etcd://a:2379,b:2379[/NAME]."),
]
_CaFile = Annotated[Path | None, _file("--store-ca-file", "Who signed etcd's certificates.")]
_CertFile = Annotated[Path | None, _file("--store-cert-file", "The certificate to show to etcd.")]
_KeyFile = Annotated[Path | None, _file("--store-key-file", "That certificate's key.")]
_DryRun = Annotated[bool, typer.Option("--dry-run", help="Check and report, but write nothing.")]


@dataclass(frozen=True)
class _Stores:
    """A node's settings, under the flags. The TLS files are for whichever store is etcd."""

    config: NodeConfig
    ca_file: Path | None
    cert_file: Path | None
    key_file: Path | None

    @property
    def in_data_dir(self) -> SqliteLocation:
        return SqliteLocation((self.config.data_dir / STORE_FILE).absolute())

    def open(self, location: Location) -> "closing[Store]":
        config = self.config
        files = (
            self.ca_file or config.store_ca_file,
            self.cert_file or config.store_cert_file,
            self.key_file or config.store_key_file,
        )
        if files[2] and not files[1]:
            raise InvalidConfig("--store-key-file is given without --store-cert-file. Give both.")
        if isinstance(location, SqliteLocation) and location != _NOWHERE:
            stopped.check_owner(location.path.parent)
        ca_file, cert_file, key_file = (str(file) if file else None for file in files)
        return closing(open_location(location, ca_file, cert_file, key_file))

    def open_target(self, location: Location, dry_run: bool) -> "closing[Store]":
        """Opening a SQLite store makes its file, which a dry run must not."""
        is_new = isinstance(location, SqliteLocation) and not location.path.exists()
        return self.open(_NOWHERE if dry_run and is_new else location)


@app.command()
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
    ca_file: _CaFile = None,
    cert_file: _CertFile = None,
    key_file: _KeyFile = None,
    dry_run: _DryRun = False,
    yes: Yes = False,
    as_json: Json = False,
) -> None:
    """Move a cluster to another store, as from one node's SQLite file to etcd.

    Stop every node first. The copy is verified, and nodes refuse the old store from then on. After
    an interruption, run the same command again.

    If the node's settings name the new store already, --to may be left out, and the old one is
    store.db in its data folder.
    """
    stores = _Stores(load_config(config, {"data_dir": data_dir}), ca_file, cert_file, key_file)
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
        places = {"from": str(old), "to": str(new)}
        show_json(places | _counts(change) | {"dry_run": dry_run, "was_done": result.was_done})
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
    found = stopped.take_inventory(data_dir)
    if output.is_file() and output.stat().st_size:
        _check_replaceable(output, found)
    output.write_bytes(INVENTORY.encode(found))
    replicas = counted(len(found.copies), "replica")
    say(f"{output} describes node {found.node_id}: {replicas}, as of revision {found.revision}.")


@app.command("rebuild")
def rebuild_store(
    sources: Annotated[
        list[Path],
        typer.Argument(metavar="NODE...", help="Each node's data folder, or its inventory."),
    ],
    to: _To = None,
    config: ConfigFile = None,
    ca_file: _CaFile = None,
    cert_file: _CertFile = None,
    key_file: _KeyFile = None,
    accept_loss: Annotated[
        bool,
        typer.Option("--accept-loss", help="Go on although a node is missing or records may be."),
    ] = False,
    dry_run: _DryRun = False,
    yes: Yes = False,
    as_json: Json = False,
) -> None:
    """Make a lost store again from the disks of all the nodes, which must be stopped.

    The new store must be empty. It is --to, or the one that the node's settings name, or for one
    data folder alone the store.db in it. No data folder's records are changed.
    """
    stores = _Stores(load_config(config, {}), ca_file, cert_file, key_file)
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
        return stopped.take_inventory(path)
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


def _counts(change: Change) -> dict[str, object]:
    return {
        "cluster_id": change.cluster_id,
        "revision": change.revision,
        "nodes": [node.id for node in change.nodes],
        "topics": {topic.name: topic.partition_count for topic in change.topics},
    }


def _summary(change: Change) -> str:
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
