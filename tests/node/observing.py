"""What tests can see of a node from outside."""

import json
import os
from contextlib import suppress
from pathlib import Path

import psutil

import mq


def is_gone(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


def rings_of(pid):
    """The files in /dev/shm that a process has mapped, by inode."""
    with open(f"/proc/{pid}/maps") as maps:
        rows = [line.split(maxsplit=5) for line in maps if "/dev/shm/" in line]
    return {row[4]: row[5].strip() for row in rows}


def open_paths(pid):
    paths = set()
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            paths.add(os.readlink(link))
    return paths


def record_of(cluster, node_id=1):
    return json.loads((cluster.data_dir(node_id) / "node.json").read_text())


def alive_nodes(cluster, asking):
    with mq.Admin(cluster.address(asking)) as admin:
        return {node.id for node in admin.describe_cluster().nodes if node.alive}


def create_topic(cluster, name, **options):
    with mq.Admin(cluster.servers) as admin:
        admin.create_topic(name, **options)
