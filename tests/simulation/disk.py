"""A disk in memory that loses what was not synced, and I/O threads that run when told."""

import errno
import os
import random
from contextlib import ExitStack
from pathlib import Path

from mq.log import IoPool
from mq.log.errors import SyncFailed

SECTOR_BYTES = 512
PAGE_BYTES = 4096


class PowerCut(BaseException):
    """Raised by every change once `SimulatedDisk.steps_left` has run out."""


class _Inode:
    def __init__(self):
        self.data = bytearray()
        self.durable = bytearray()
        self.clean_bytes = 0  # The prefix in which the two agree.
        self.bad_pages = set()  # Where each begins.
        self.allocated_bytes = 0
        self.modified = None  # Only a journal's files have a time, which counts the disk's syncs.

    @property
    def used_bytes(self):
        return max(len(self.data), self.allocated_bytes)

    def bad_pages_in(self, start, end):
        end = min(end, len(self.data))
        return {page for page in self.bad_pages if start < end and start - PAGE_BYTES < page < end}

    def sync(self):
        self.durable[self.clean_bytes :] = self.data[self.clean_bytes :]
        self.clean_bytes = len(self.data)

    def crash(self, rng):
        """Either length or one between, and each changed sector old or new."""
        start = self.clean_bytes
        old, new = self.durable[start:], self.data[start:]
        if not old and not new:
            return
        size = rng.choice((len(old), len(new), rng.randint(*sorted((len(old), len(new))))))
        tail = (new + old[len(new) :])[:size]
        if size and rng.random() < 0.5:
            old = old.ljust(size, b"\0")
            for _ in range(rng.randint(1, 3)):
                first = rng.randrange(-(start % SECTOR_BYTES), size, SECTOR_BYTES)
                end = first + SECTOR_BYTES * rng.choice((1, 8, 1 << 20))
                lost = slice(max(first, 0), min(size, end))
                tail[lost] = old[lost]
        self.data[start:] = tail
        self.sync()


class _Folder:
    def __init__(self):
        self.entries = {}
        self.durable = {}


class _SimulatedFile:
    def __init__(self, disk, inode):
        self._disk = disk
        self._boot = disk.boots
        self._open_inode = inode
        disk.open_files += 1

    @property
    def _inode(self):
        assert self._open_inode is not None, "the file is closed"
        assert self._boot == self._disk.boots, "the file was opened before a crash"
        return self._open_inode

    def modified_ms(self):
        return self._inode.modified

    def size(self):
        return len(self._inode.data)

    def read_into(self, buffer, position):
        if self._disk.failing_reads or self._inode.bad_pages_in(position, position + len(buffer)):
            raise _error(errno.EIO)
        data = self._inode.data[position : position + len(buffer)]
        buffer[: len(data)] = data
        self._disk.bytes_read += len(data)
        return len(data)

    def read_cached_into(self, buffer, position):
        if self._disk.cold or self._inode.bad_pages_in(position, position + len(buffer)):
            return 0
        return self.read_into(buffer, position)

    def write(self, data, position):
        inode, disk = self._inode, self._disk
        disk.step()
        if disk.failing_writes:
            raise _error(errno.EIO)
        for page in inode.bad_pages_in(position, end := position + len(data)):
            if page < position or end < min(page + PAGE_BYTES, len(inode.data)):
                raise _error(errno.EIO)  # The kernel would have to read the rest of the page.
            inode.bad_pages.remove(page)
        if inode.modified is not None:
            inode.modified = disk.syncs
        fitting = len(data)
        if disk.capacity_bytes is not None:
            fitting = min(fitting, max(inode.used_bytes + disk.free_bytes() - position, 0))
        if fitting:
            inode.clean_bytes = min(inode.clean_bytes, position)
            inode.data += bytes(max(position - len(inode.data), 0))
            inode.data[position : position + fitting] = data[:fitting]
        if fitting < len(data):
            raise _error(errno.ENOSPC)

    def allocate(self, position, length):
        inode = self._inode
        if self._disk.failing_writes:
            raise _error(errno.EIO)
        if position + length > inode.used_bytes + self._disk.free_bytes():
            raise _error(errno.ENOSPC)
        inode.allocated_bytes = max(inode.allocated_bytes, position + length)

    def truncate(self, size):
        inode = self._inode
        inode.allocated_bytes = 0
        if size != len(inode.data):
            self._disk.step()
            inode.clean_bytes = min(inode.clean_bytes, size)
            inode.data[size:] = b""
            inode.data += bytes(size - len(inode.data))

    def sync(self):
        self._disk.begin_sync()
        self._inode.sync()

    def write_back(self, position, length, *, wait):
        if wait and self._disk.failing_syncs:
            raise SyncFailed(errno.EIO, os.strerror(errno.EIO))

    def drop_cached(self, position, length):
        self._disk.bytes_dropped += length

    def share(self):
        return 0

    def is_shared(self):
        return False

    def close(self):
        assert self._open_inode is not None, "the file is closed"
        self._open_inode = None
        self._disk.open_files -= self._boot == self._disk.boots


class SimulatedDisk:
    """An `mq.log.Disk`. Set its attributes to inject faults; read the counters to see its work."""

    def __init__(self, seed=0, capacity_bytes=None):
        self._rng = random.Random(seed)
        self.capacity_bytes = capacity_bytes
        self.failing_syncs = self.failing_writes = self.failing_reads = False
        self.cold = False  # Whether reads that may not wait find nothing in memory.
        self.steps_left = None  # The changes allowed before a `PowerCut`.
        self.steps = self.syncs = self.bytes_read = self.bytes_dropped = self.boots = 0
        self.wipe()

    # Faults.

    def wipe(self):
        self._top = _Folder()
        self._unsynced = []  # Each is atomic: a list of (folder, name, node or None).
        self.kill()

    def kill(self):
        """The process dies; the page cache survives."""
        self.boots += 1
        self.open_files = 0
        self.steps_left = None

    def crash(self):
        """The power fails: any of the unsynced changes to bytes and names may be lost."""
        for change in self._unsynced:
            if self._rng.random() < 0.5:
                self._persist(change)
        self._unsynced = []
        self._restore(self._top, set())
        self.kill()

    def write_out(self, folder):
        """The kernel happens to have written all of this folder's files and names."""
        if self.exists(folder):
            for path in self.files(folder):
                self._get(path).sync()
            self._persist_names({self._get(folder), self._get(folder.parent)})

    def files(self, under=Path("/")):
        """The paths of all files, sorted."""
        node = self._find(under)
        if isinstance(node, _Inode):
            return [under]
        return [path for name in sorted(node.entries) for path in self.files(under / name)]

    def contents(self, path):
        return bytes(self._get(path).data)

    def flip_bit(self, path, position=None, bit=None):
        inode = self._get(path)
        position = self._rng.randrange(len(inode.data)) if position is None else position
        mask = 1 << (self._rng.randrange(8) if bit is None else bit)
        inode.data[position] ^= mask
        if position < inode.clean_bytes:
            inode.durable[position] ^= mask

    def spoil_page(self, path, position):
        """The device cannot read it until all of it is written again."""
        self._get(path).bad_pages.add(position - position % PAGE_BYTES)

    def cut_file(self, path, size=None):
        inode = self._get(path)
        size = self._rng.randrange(len(inode.data)) if size is None else size
        del inode.data[size:], inode.durable[size:]
        inode.clean_bytes = min(inode.clean_bytes, size)

    def used_bytes(self):
        def total(node):
            if isinstance(node, _Inode):
                return node.used_bytes
            return sum(map(total, node.entries.values()))

        return total(self._top)

    # The `Disk` interface.

    def pin(self, file, position, length):
        return ExitStack()

    def open(self, path, *, create=False):
        if create and not self.exists(path):
            self._change((self._get(path.parent), path.name, _Inode()))
        return _SimulatedFile(self, self._get(path))

    def create_synced(self, path):
        assert not self.exists(path)
        file = self.open(path, create=True)
        self._get(path).modified = self.syncs
        return file

    def exists(self, path):
        return self._find(path) is not None

    def is_folder(self, path):
        return isinstance(self._find(path), _Folder)

    def names(self, folder):
        return sorted(self._get(folder).entries)

    def make_folder(self, path):
        if not self.exists(path):
            if not self.exists(path.parent):
                self.make_folder(path.parent)
                self.sync_folder(path.parent.parent)
            self._change((self._get(path.parent), path.name, _Folder()))

    def rename(self, source, target):
        if self.is_folder(target) and self.names(target):
            raise _error(errno.ENOTEMPTY, target)
        self._change(
            (self._get(source.parent), source.name, None),
            (self._get(target.parent), target.name, self._get(source)),
        )

    def remove(self, path):
        node = self._get(path)
        if isinstance(node, _Folder) and node.entries:
            raise _error(errno.ENOTEMPTY, path)
        self._change((self._get(path.parent), path.name, None))

    def sync_folder(self, path):
        folders = {self._get(path)}
        self.begin_sync()
        self._persist_names(folders)

    def _persist_names(self, folders):
        # A rename between folders takes along the earlier changes of the other folder.
        needed, rest = [], []
        for change in reversed(self._unsynced):
            touched = {folder for folder, _, _ in change}
            if touched & folders:
                folders |= touched
                needed.append(change)
            else:
                rest.append(change)
        for change in reversed(needed):
            self._persist(change)
        self._unsynced = rest[::-1]

    def free_bytes(self, path=None):
        if self.capacity_bytes is None:
            return 1 << 50
        return max(self.capacity_bytes - self.used_bytes(), 0)

    # For its files.

    def step(self):
        if self.steps_left is not None:
            if self.steps_left == 0:
                raise PowerCut
            self.steps_left -= 1
        self.steps += 1

    def begin_sync(self):
        self.step()
        self.syncs += 1
        if self.failing_syncs:
            raise SyncFailed(errno.EIO, os.strerror(errno.EIO))

    def _find(self, path):
        node = self._top
        for name in path.parts:
            if name != "/":
                node = node.entries.get(name)
                if node is None:
                    return None
        return node

    def _get(self, path):
        node = self._find(path)
        if node is None:
            raise _error(errno.ENOENT, path)
        return node

    def _change(self, *change):
        self.step()
        for folder, name, node in change:
            _set(folder.entries, name, node)
        self._unsynced.append(change)

    def _persist(self, change):
        for folder, name, node in change:
            _set(folder.durable, name, node)

    def _restore(self, folder, seen):
        # Losing one of two renames of a file must not leave it with two names.
        for name, node in sorted(folder.durable.items()):
            if node in seen:
                del folder.durable[name]
                continue
            seen.add(node)
            if isinstance(node, _Inode):
                node.crash(self._rng)
            else:
                self._restore(node, seen)
        folder.entries = dict(folder.durable)


def _set(entries, name, node):
    if node is None:
        entries.pop(name, None)
    else:
        entries[name] = node


def _error(code, path=None):
    return OSError(code, os.strerror(code), path and str(path))


class _JobResult:
    def __init__(self, job):
        self._value = self._error = None
        try:
            self._value = job()
        except Exception as error:
            self._error = error

    def result(self):
        if self._error is not None:
            raise self._error
        return self._value


class SimulatedIoThreads:
    """`mq.log.IoThreads` whose jobs and callbacks run in a seeded order that threads could give.

    After a crash, make a new one: the jobs of the old die with it.
    """

    def __init__(self, seed=0):
        self._rng = random.Random(seed)
        self._queued = {}
        self._finished = []
        self.paused = set()  # The pools whose jobs do not start.

    @property
    def pending(self):
        """The jobs and callbacks that have yet to run."""
        return len(self._finished) + sum(map(len, self._queued.values()))

    def submit(self, job, done, pool=IoPool.READ):
        self._queued.setdefault(pool, []).append((job, done))

    def write_synced(self, file, data, position, done):
        def write():
            try:
                file.write(data, position)
                file.sync()
            except OSError as error:
                return error
            return None

        self.submit(write, lambda job: done(job.result()), IoPool.SYNC)

    def step(self):
        """Run one job or one callback. Return whether there was any."""
        pools = [pool for pool in self._queued if pool not in self.paused]
        choices = len(pools) + bool(self._finished)
        if not choices:
            return False
        choice = self._rng.randrange(choices)
        if choice == len(pools):
            done, finished = self._finished.pop(0)
            done(finished)
            return True
        pool = pools[choice]
        queue = self._queued[pool]
        job, done = queue.pop(self._rng.randrange(min(len(queue), pool.threads)))
        if not queue:
            del self._queued[pool]
        self._finished.append((done, _JobResult(job)))
        return True

    def drain(self):
        while self.step():
            pass
