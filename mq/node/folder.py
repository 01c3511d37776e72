"""A node's data folder: its lock, and what it remembers from one start to the next."""

import errno
import fcntl
import logging
import os
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import cache, partial
from pathlib import Path
from typing import Self

from msgspec import Struct, structs

from mq.log import LocalDisk, SpareFile, replace_file, replay_journals
from mq.log.layout import parse_folder
from mq.process.supervision import PARTITIONS_FOLDER
from mq.protocol import checked_json
from mq.protocol.errors import InvalidConfig, StorageFailed, Unavailable, UnsupportedVersion
from mq.protocol.metadata import Node
from mq.protocol.view import View

logger = logging.getLogger(__name__)

FORMAT_VERSION = 2
RECORD_FILE = "node.json"
_RECORD_COPY = "node.json.copy"
STORE_FILE = "store.db"

_SPARE_FILE = "spare"
_REPLAY_THREADS = 8
_SPARE_BYTES = 4 << 20
"""For a start on a full disk, which must write before anything can be deleted."""

_WRONG_PLACE = (PermissionError, NotADirectoryError, FileExistsError, FileNotFoundError)

_LOCK_WAIT_SECONDS = 2.0
"""Long enough for the processes of a node that was just killed to go."""


class CleanStop(Struct, frozen=True):
    node_epoch: int
    partitions: tuple[str, ...]


class _Versioned(Struct, frozen=True):
    version: int


class NodeRecord(_Versioned, frozen=True):
    node_id: int
    folder_id: str
    incarnation: int = 0
    pid: int = 0
    """The latest supervisor, for the message that a second one gets."""

    cluster_id: str | None = None
    highest_revision: int = 0
    term_id: int = 0
    settled_revision: int = 0
    """Each replica that this revision gave the node has had its folder here."""

    clean_stop: CleanStop | None = None
    boot_id: str | None = None
    """From the first write until a clean stop: the kernel whose page cache may hold records."""

    coordinator_epoch: int = 0
    nodes: tuple[Node, ...] = ()
    deleted_topics: tuple[int, ...] = ()
    """These three are what rebuilding a lost store needs beyond the partitions' labels."""


class DataFolder:
    """A context manager. `record` changes at once; a helper thread takes it to the disk."""

    def __init__(self, path: Path, node_id: int | None) -> None:
        self.path = path.absolute()
        self._file = self.path / RECORD_FILE
        self._partitions = self.path / PARTITIONS_FOLDER
        self._spare = SpareFile(LocalDisk(), self.path / _SPARE_FILE, _SPARE_BYTES)
        self._saving: Future[None] | None = None
        self._upkeep: Future[None] | None = None
        self._vital_saves = self._vital_saves_done = 0
        with ExitStack() as cleanup:
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                self.lock_fd = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
                """Children inherit it: the folder stays locked while any of them could write."""
                cleanup.callback(os.close, self.lock_fd)
                self._lock()
                is_new = not has_record(self.path)
                self.record = self._create(node_id or 1) if is_new else load_record(self.path)
                self._check_node_id(node_id)
                if LocalDisk().free_bytes(self.path) < _SPARE_BYTES:
                    self._spare.give_all()
                self._spare.renew()
                self._partitions.mkdir(exist_ok=True)
            except OSError as error:
                if not isinstance(error, _WRONG_PLACE):
                    raise StorageFailed(
                        f"Cannot use the data folder {self.path}: {error.strerror}. "
                        "Check its disk, and that this user can write there."
                    ) from None
                raise InvalidConfig(
                    f"Cannot use the data folder {self.path}: {error.strerror}. "
                    "Give --data-dir a folder that this user can write."
                ) from None
            self._writer = cleanup.enter_context(ThreadPoolExecutor(1))
            self._cleanup = cleanup.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()

    @property
    def rebooted(self) -> bool:
        """Whether the machine has gone down since the node last wrote, before it could stop."""
        return self.record.boot_id not in (None, _boot_id())

    def check_clean_stop(self) -> None:
        """A node that has lost a partition since it stopped must return as after a crash."""
        stop = self.record.clean_stop
        if stop and (missing := set(stop.partitions) - set(os.listdir(self._partitions))):
            logger.warning(
                "%s is gone (%d missing in all), so the last stop does not count as clean.",
                self._partitions / min(missing),
                len(missing),
            )
            self.record = structs.replace(self.record, clean_stop=None)

    def begin_incarnation(self) -> Future[None]:
        """No message may carry the new incarnation, and no log may open, until this is done."""
        saved = self._save(incarnation=self.record.incarnation + 1, pid=os.getpid())
        return self._writer.submit(self._replay_after, saved)

    def begin_writing(self, view: View) -> Future[None]:
        """No shard may write until this is done, or a crash could pass for a clean stop.

        From here on, a release with an earlier format refuses the folder.
        """
        self.remember(view)
        return self._save(clean_stop=None, boot_id=_boot_id(), version=FORMAT_VERSION)

    def remember(self, view: View) -> None:
        """Nothing waits for this, and if it fails `keep_up` tries again."""
        if view.revision > self.record.highest_revision:
            self._save(
                vital=False,
                cluster_id=view.cluster_id,
                highest_revision=view.revision,
                term_id=view.term_id,
                coordinator_epoch=view.coordinator_epoch,
                nodes=tuple(view.nodes.values()),
                deleted_topics=tuple(view.deleted_topics),
            )

    def remember_settled(self, revision: int) -> None:
        if revision > self.record.settled_revision:
            self._save(vital=False, settled_revision=revision)

    def record_clean_stop(self, node_epoch: int) -> None:
        partitions = tuple(sorted(filter(_is_partition, os.listdir(self._partitions))))
        self._save(clean_stop=CleanStop(node_epoch, partitions), boot_id=None).result()

    def keep_up(self) -> None:
        """Call now and then, to make up for what a full disk has cost."""
        if self._saving and self._saving.done() and self._saving.exception():
            self._save(vital=False)
        if not self._upkeep or self._upkeep.done():
            self._upkeep = self._writer.submit(self._spare.renew)

    def _save(self, *, vital: bool = True, **changes: object) -> Future[None]:
        """What the node cannot go on without may use up the spare space."""
        self.record = structs.replace(self.record, **changes)
        self._vital_saves += vital
        # A save that has not begun will write the latest record, so at most one is ever queued.
        if not self._saving or self._saving.running() or self._saving.done():
            self._saving = self._writer.submit(self._write_latest)
        return self._saving

    def _replay_after(self, saved: Future[None]) -> None:
        saved.result()
        try:
            with ThreadPoolExecutor(_REPLAY_THREADS) as threads:
                replay = partial(replay_journals, LocalDisk(), self._partitions, threads.map)
                self._spare.spend_on(replay)
        except OSError as error:
            raise StorageFailed(
                f"Cannot replay the journal in {self._partitions}: {error}. Check the disk."
            ) from None

    def _write_latest(self) -> None:
        vital_saves, write = self._vital_saves, partial(write_record, self.path, self.record)
        try:
            if vital_saves > self._vital_saves_done:
                self._spare.spend_on(write)
            else:
                write()
            self._vital_saves_done = vital_saves
        except OSError as error:
            message = f"Cannot write {self._file}: {error.strerror}. Check the disk and its space."
            logger.warning("%s", message)
            raise StorageFailed(message) from None

    def _lock(self) -> None:
        deadline = time.monotonic() + _LOCK_WAIT_SECONDS
        while time.monotonic() < deadline:
            try:
                return fcntl.flock(self.lock_fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                time.sleep(0.02)
        pid = load_record(self.path).pid if has_record(self.path) else None
        holder = f" (process {pid} or its children)" if pid else ""
        raise Unavailable(
            f"The data folder {self.path} is in use by another broker{holder}. "
            "Stop that one, or give this one another --data-dir."
        )

    def _create(self, node_id: int) -> NodeRecord:
        # A mount point has lost+found, and a crash in the first write leaves a temporary file.
        for name in sorted(os.listdir(self.path)):
            if name != "lost+found" and not name.startswith(RECORD_FILE):
                raise InvalidConfig(
                    f"{self.path} is not an mq data folder: it holds {name!r} and no "
                    f"{RECORD_FILE}. Give --data-dir a new or empty folder. If a node has lost "
                    "that file, run `mq store repair-node`."
                )
        write_record(self.path, record := new_record(node_id))
        LocalDisk().sync_folder(self.path.parent)
        return record

    def _check_node_id(self, node_id: int | None) -> None:
        if node_id not in (None, self.record.node_id):
            raise InvalidConfig(
                f"The data folder {self.path} belongs to node {self.record.node_id}, not node "
                f"{node_id}. Leave out --node-id, or give node {node_id} its own --data-dir."
            )


def new_record(node_id: int, cluster_id: str | None = None) -> NodeRecord:
    folder_id = os.urandom(8).hex()
    return NodeRecord(FORMAT_VERSION, node_id, folder_id, pid=os.getpid(), cluster_id=cluster_id)


def has_record(data_dir: Path) -> bool:
    return any((data_dir / name).is_file() for name in (RECORD_FILE, _RECORD_COPY))


def write_record(data_dir: Path, record: NodeRecord) -> None:
    """Nothing relies on a record until both files have it, so either can stand for the other."""
    for name in RECORD_FILE, _RECORD_COPY:
        replace_file(LocalDisk(), data_dir / name, checked_json.encode(record) + b"\n")


def load_record(data_dir: Path) -> NodeRecord:
    try:
        return _read_record(data_dir / RECORD_FILE)
    except StorageFailed:
        with suppress(StorageFailed):
            record = _read_record(data_dir / _RECORD_COPY)
            logger.warning("%s is damaged or missing, so its copy counts.", data_dir / RECORD_FILE)
            return record
        raise


def _read_record(file: Path) -> NodeRecord:
    try:
        text = file.read_bytes()
        version = checked_json.decode(text, _Versioned, needs_crc=False).version
        if 1 <= version <= FORMAT_VERSION:
            return checked_json.decode(text, NodeRecord, needs_crc=version > 1)
    except (ValueError, OSError) as error:
        if isinstance(error, OSError) and error.errno not in (errno.ENOENT, errno.EIO):
            raise
        raise StorageFailed(
            f"{file} is damaged or not mq's: {error}. It has no sound copy. "
            "Check --data-dir, or run `mq store repair-node`, which keeps every record."
        ) from None
    raise UnsupportedVersion(
        f"The data folder {file.parent} has format version {version}, and this release reads "
        f"1 to {FORMAT_VERSION}. Run the release that wrote it."
    )


@cache
def _boot_id() -> str:
    """Where a sandbox hides it, any new start of the node may follow a reboot."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return os.urandom(16).hex()


def _is_partition(name: str) -> bool:
    """Trash, drafts and copies set aside may go at any time."""
    parsed = parse_folder(name)
    return parsed is not None and not parsed[1]
