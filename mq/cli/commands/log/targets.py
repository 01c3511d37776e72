"""Finds the logs that a path and a `TOPIC/PARTITION` name."""

import os
from pathlib import Path
from typing import NamedTuple

from mq.cli.output import say
from mq.log import Disk, layout
from mq.log.offline import ReplayedDisk, StoredLog, read_label
from mq.node import offline
from mq.process.supervision import PARTITIONS_FOLDER
from mq.protocol.errors import InvalidConfig
from mq.protocol.metadata import ReplicaLabel


class LogTarget(NamedTuple):
    disk: ReplayedDisk
    folder: Path
    label: ReplicaLabel | None
    segment: str | None = None

    @property
    def name(self) -> str:
        if self.label:
            return f"{self.label.topic.name}/{self.label.number}"
        return self.segment or self.folder.name

    def open(self, disk: Disk | None = None) -> StoredLog:
        return StoredLog(disk or self.disk, self.folder, self.segment)


def data_dir_of(path: Path) -> Path | None:
    """The data folder that the path is, or lies in."""
    resolved = path.resolve()
    return next(filter(offline.is_data_folder, (resolved, *resolved.parents[:3])), None)


def warn_if_running(path: Path) -> bool:
    data_dir = data_dir_of(path)
    if is_running := data_dir is not None and offline.is_running(data_dir):
        say(
            f"Warning: A node is running on {data_dir}. Files that it changes meanwhile can look "
            "torn or damaged: stop it to be sure."
        )
    return is_running


def find_logs(path: Path, wanted: str | None) -> list[LogTarget]:
    targets = _under(path)
    if wanted is None:
        return targets
    name, slash, number = wanted.strip().partition("/")
    if slash and not (number.isascii() and number.isdecimal() and len(number) < 10):
        raise InvalidConfig(f"{wanted[:80]!r} is no partition. Write it as in orders/0.")
    # A folder whose own label is lost is known by its name, which has the topic's id.
    ids = {each.label.topic.id for each in targets if each.label and each.label.topic.name == name}
    chosen = [
        each
        for each in targets
        if (parsed := layout.parse_folder(each.folder.name))
        and parsed[0].topic_id in ids
        and (not slash or parsed[0].number == int(number))
    ]
    if not chosen:
        raise InvalidConfig(
            f"{path} holds no replica of {wanted[:300]!r}. Without that word, "
            "`mq log verify` lists what it holds."
        )
    return chosen


def _under(path: Path) -> list[LogTarget]:
    if not path.exists():
        raise InvalidConfig(f"{path} does not exist. Give a node's data folder, such as mq-data.")
    if offline.is_data_folder(path):
        disk, folders = (
            ReplayedDisk(path / PARTITIONS_FOLDER),
            offline.partition_folders(path).values(),
        )
        targets = [LogTarget(disk, folder, read_label(disk, folder)) for folder in folders]
        return sorted(targets, key=lambda each: each.label.topic.name if each.label else "")
    if path.is_file() and path.suffix == layout.BATCHES and layout.parse_segment_file(path.name):
        disk = ReplayedDisk(path.resolve().parents[1])
        return [LogTarget(disk, path.parent, read_label(disk, path.parent), path.name)]
    if path.is_dir() and any(map(_belongs_to_a_log, os.listdir(path))):
        disk = ReplayedDisk(path.resolve().parent)
        return [LogTarget(disk, path.resolve(), read_label(disk, path))]
    raise InvalidConfig(
        f"{path} is not a data folder, a partition's folder or a segment's {layout.BATCHES} file."
    )


def _belongs_to_a_log(name: str) -> bool:
    return name in (layout.CHECKPOINT, layout.LABEL) or bool(layout.parse_segment_file(name))
