"""The cluster under load and the topic made on it: set up, found on this machine, and removed."""

import logging
import os
import secrets
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import psutil

from mq import Admin
from mq.bench.settings import Settings
from mq.process.discovery import processes_under
from mq.protocol.errors import DiskFull, Error, InvalidConfig, UnknownGroup
from mq.testing import Cluster
from mq.transport.address import Address

log = logging.getLogger("mq")

_SPARE_BYTES = 512 << 20
"""Room for the nodes' own reserve, their indexes and the store."""


@dataclass(frozen=True)
class Target:
    servers: str
    credentials: str | None
    admin: Admin
    topic: str
    replicas: int
    cluster: Cluster | None
    """The temporary one, if there is one."""

    ready_seconds: float | None
    directory: Path | None
    """Where the data goes, if that is on this machine."""

    broker_pids: Callable[[], dict[str, int]]

    def offsets(self) -> list[range]:
        """Those that each partition holds."""
        held = []
        for partition in self.admin.describe_topic(self.topic).partitions:
            if partition.start_offset is None or partition.end_offset is None:
                raise Error(f"Partition {partition.partition} of {self.topic} has lost its leader.")
            held.append(range(partition.start_offset, partition.end_offset))
        return held


@contextmanager
def open_target(settings: Settings) -> Iterator[Target]:
    topic = f"bench-{secrets.token_hex(4)}"
    with ExitStack() as cleanup:
        cluster = ready_seconds = None
        credentials = settings.credentials
        if settings.servers:
            servers = settings.servers
            connect = partial(Admin, servers, credentials=settings.credentials)
            admin = cleanup.enter_context(connect())
            nodes = admin.describe_cluster().nodes
            pids, directory = _find_here({node.id: Address.parse(node.address) for node in nodes})
            broker_pids = pids.copy
            if directory:
                _check_disk(settings, directory, _copies(settings, len(nodes)))
            cleanup.callback(_delete_topic, connect, topic)
            for group in settings.group_names(topic):
                cleanup.callback(_delete_group, connect, group)
        else:
            # Many systems keep /tmp in memory; /var/tmp is on a disk.
            directory = Path(settings.directory or os.environ.get("TMPDIR") or "/var/tmp")
            _check_disk(settings, directory, _copies(settings, settings.nodes))
            began = time.monotonic()
            cluster = Cluster(
                settings.nodes, settings.shards, directory=directory, secure=settings.secure
            )
            servers = cleanup.enter_context(cluster).servers
            ready_seconds = round(time.monotonic() - began, 2)
            admin = cleanup.enter_context(Admin(servers, credentials=cluster.credentials or ""))
            credentials = cluster.new_key("bench") if settings.secure else ""
            if settings.secure:
                admin.add_acl("bench", "admin", topics=topic, groups="*")
            broker_pids = partial(pids_of, cluster)
        admin.create_topic(topic, settings.partitions, settings.replicas, settings.topic_config())
        replicas = len(admin.describe_topic(topic).partitions[0].replicas)
        yield Target(
            servers,
            credentials,
            admin,
            topic,
            replicas,
            cluster,
            ready_seconds,
            directory,
            broker_pids,
        )


def _copies(settings: Settings, nodes: int) -> int:
    return min(settings.replicas or 3, nodes)


def _check_disk(settings: Settings, directory: Path, copies: int) -> None:
    if not directory.is_dir():
        raise InvalidConfig(f"There is no folder {directory}. Name one on a disk with --dir.")
    needed, free = settings.disk_bytes() * copies + _SPARE_BYTES, shutil.disk_usage(directory).free
    if free < needed:
        raise DiskFull(
            f"The run can take {needed / 2**30:,.1f} GiB in {directory}, which has "
            f"{free / 2**30:,.1f} GiB free. Lower --keep or --rate, or use another --dir."
        )
    mounts = [m for m in psutil.disk_partitions(all=True) if _is_within(directory, m.mountpoint)]
    if max(reversed(mounts), key=lambda mount: len(mount.mountpoint)).fstype in ("tmpfs", "ramfs"):
        log.warning("%s is in memory, so the figures say nothing about a disk.", directory)


def _is_within(directory: Path, mount_point: str) -> bool:
    return directory.resolve().is_relative_to(mount_point)


def _delete_topic(connect: Callable[..., Admin], topic: str) -> None:
    try:
        with connect(timeout=5.0) as admin:
            if topic in admin.list_topics():
                admin.delete_topic(topic)
    except Error as error:
        log.warning("Remove the benchmark's topic with `mq topic delete %s`. %s", topic, error)


def _delete_group(connect: Callable[..., Admin], group: str) -> None:
    try:
        with suppress(UnknownGroup), connect(timeout=5.0) as admin:
            admin.delete_group(group)
    except Error as error:
        log.warning("Remove the benchmark's group with `mq group delete %s`. %s", group, error)


def pids_of(cluster: Cluster) -> dict[str, int]:
    return {
        f"node {node_id} {role}": pid
        for node_id in cluster.ids
        for role, pid in cluster.processes(node_id).items()
    }


def _find_here(nodes: dict[int, Address]) -> tuple[dict[str, int], Path | None]:
    """The processes of those nodes that this user runs on this machine, and one's data folder."""
    pids: dict[str, int] = {}
    directory = None
    by_address = {(address.host, address.port): node_id for node_id, address in nodes.items()}
    for process in psutil.process_iter(["cmdline"]):
        if "mq.router" not in (process.info["cmdline"] or ()):
            continue
        with suppress(psutil.Error):
            listening = [c.laddr for c in process.net_connections() if c.status == "LISTEN"]
            for node_id in [by_address[at[:2]] for at in listening if at[:2] in by_address]:
                # A supervisor's children run in its data folder.
                directory = Path(process.cwd())
                for role, pid in processes_under(process.ppid()).items():
                    pids[f"node {node_id} {role}"] = pid
    return pids, directory
