"""A data folder as commands see it while its node is stopped."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mq.coordinator.offline.inventory import Inventory, LogExtent, ReplicaInventory
from mq.log import layout
from mq.log.leader_epochs import epochs_below
from mq.log.offline import ReadOnlyDisk, ReplayedDisk, StoredLog, ValidBatch
from mq.log.offline.stored import read_label
from mq.node.folder import (
    RECORD_FILE,
    NodeRecord,
    has_record,
    load_record,
    new_record,
    write_record,
)
from mq.process.supervision import PARTITIONS_FOLDER
from mq.protocol.errors import Error, InvalidConfig, StorageFailed
from mq.protocol.metadata import PartitionId


def is_data_folder(path: Path) -> bool:
    return has_record(path)


def is_running(data_dir: Path) -> bool:
    with _locked(data_dir, fcntl.LOCK_SH) as is_ours:
        return not is_ours


@contextmanager
def kept_stopped(data_dir: Path) -> Iterator[None]:
    """No node can start on the folder meanwhile."""
    with _locked(data_dir, fcntl.LOCK_EX) as is_ours:
        if not is_ours:
            raise Error(f"A node is running on {data_dir}. Stop it first.")
        yield


def check_owner(folder: Path) -> None:
    """Call before making files in a node's folder."""
    if os.geteuid() == 0 and folder.stat().st_uid != 0:
        raise InvalidConfig(
            f"{folder} belongs to user {folder.stat().st_uid}, whose node could not use files "
            "that root makes there. Run this as that user."
        )


def partition_folders(data_dir: Path) -> dict[PartitionId, Path]:
    """Those that a node would open: no drafts, trash or copies set aside."""
    root = data_dir / PARTITIONS_FOLDER
    found = filter(None, map(layout.parse_folder, os.listdir(root) if root.is_dir() else ()))
    return {id: layout.partition_folder(root, id) for id, suffix in sorted(found) if not suffix}


def repair_record(data_dir: Path, node_id: int | None) -> NodeRecord:
    """Write a lost record anew, from the partitions' labels.

    It has a new folder id, so the cluster counts on these logs no more than on an empty disk.
    """
    if not (data_dir / PARTITIONS_FOLDER).is_dir():
        raise InvalidConfig(f"{data_dir} is not an mq data folder: it has no {PARTITIONS_FOLDER}/.")
    check_owner(data_dir)
    with kept_stopped(data_dir):
        with suppress(StorageFailed):
            load_record(data_dir)
            raise Error(f"{data_dir} has a sound {RECORD_FILE}, or a copy of it. Start the node.")
        found = (read_label(ReadOnlyDisk(), each) for each in partition_folders(data_dir).values())
        labels = [label for label in found if label]
        clusters = {label.cluster_id for label in labels}
        if len(clusters) > 1:
            raise Error(
                f"{data_dir} has partitions of the clusters {', '.join(sorted(clusters))}. "
                "Move the foreign ones away."
            )
        if labels:  # A node erases the partitions of which it is no replica.
            holders = sorted(set.intersection(*(set(label.replicas) for label in labels)))
            if node_id is None and len(holders) == 1:
                (node_id,) = holders
            if node_id not in holders:
                raise InvalidConfig(
                    f"The nodes that are replicas of all partitions in {data_dir} are {holders}. "
                    "Give --node-id the id that this one had."
                )
        if node_id is None:
            raise InvalidConfig("Give --node-id the id that the node had.")
        write_record(data_dir, record := new_record(node_id, next(iter(clusters), None)))
        return record


def take_inventory(data_dir: Path) -> Inventory:
    """Reads labels, checkpoints, and only those batches that follow a checkpoint."""
    if not is_data_folder(data_dir):
        raise InvalidConfig(f"{data_dir} is not an mq data folder: it has no {RECORD_FILE}.")
    with kept_stopped(data_dir):
        record = load_record(data_dir)
        if record.cluster_id is None:
            raise InvalidConfig(f"{data_dir} has never been part of a cluster. Leave it out.")
        if not record.nodes:
            raise InvalidConfig(
                f"{data_dir} knows no nodes, since it has not run after `mq store repair-node`. "
                "Leave it out, and start it on the rebuilt store."
            )
        disk, folders = ReplayedDisk(data_dir / PARTITIONS_FOLDER), partition_folders(data_dir)
        return Inventory(
            record.cluster_id,
            record.node_id,
            record.folder_id,
            record.incarnation,
            record.highest_revision,
            record.coordinator_epoch,
            record.nodes,
            record.deleted_topics,
            tuple(_describe(disk, id, folder) for id, folder in folders.items()),
        )


def _describe(disk: ReplayedDisk, id: PartitionId, folder: Path) -> ReplicaInventory:
    aside = folder.with_suffix(layout.FIRST_ASIDE)
    log = StoredLog(disk, folder)
    if log.is_guessed or log.is_cut_short or log.lost_journal:
        return ReplicaInventory(id, log.label, None)
    end = log.segments[-1].next_offset
    for _, piece in log.tail():
        end = piece.header.next_offset if isinstance(piece, ValidBatch) else end
    saved = log.checkpoint
    reach = LogExtent(epochs_below(log.epochs, end), end, saved.high_watermark, saved.deleted_below)
    is_thinned = log.was_repaired and not (log.label and len(log.label.replicas) == 1)
    return ReplicaInventory(id, log.label, reach, is_partial=is_thinned or aside.exists())


@contextmanager
def _locked(data_dir: Path, mode: int) -> Iterator[bool]:
    descriptor = os.open(data_dir, os.O_RDONLY | os.O_DIRECTORY)
    try:
        try:
            fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
        except BlockingIOError:
            is_ours = False
        else:
            is_ours = True
        yield is_ours
    finally:
        os.close(descriptor)
