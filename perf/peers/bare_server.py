"""The bare pipeline's two processes, for one client. Nothing is decoded, checked or indexed.

usage: python -m perf.peers.bare_server HOST:PORT FOLDER KEEP_BYTES [sync]

The router receives each request into a slot of shared memory and passes its length down a pipe.
The writer appends the slot to a file, and sends a byte up another pipe to have it acknowledged.
"""

import ctypes
import mmap
import os
import sys
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import cycle
from pathlib import Path

import zmq

from mq.log.io.disk import LocalDisk
from mq.log.io.limits import StorageLimits

SLOT_BYTES = 512 << 10
WINDOW = 8
"""The requests in flight, and so the number of slots."""

_FILE_BYTES = 1 << 30
_CHUNK_BYTES = 8 << 20
_HOT_CHUNKS = 16
_SYNC_SECONDS = StorageLimits().sync_interval_ms / 1000
_MALLOC_THRESHOLDS = {-1: 128 << 20, -3: 32 << 20}
"""For trimming and for mmap. Without them every request gets fresh pages."""


class Log:
    """Files named by their first byte's position. A helper thread recycles the page cache."""

    def __init__(self, folder: Path, keep_bytes: int, syncs: bool) -> None:
        self._folder = folder
        self._keep_bytes = keep_bytes
        self._syncs = syncs
        self._behind, self._syncer, self._deleter = (ThreadPoolExecutor(1) for _ in range(3))
        self._hot: deque[tuple[Path, int, int]] = deque()
        self._starts: deque[int] = deque()
        self._end = self._handed_over = 0
        self._synced_at = time.monotonic()
        self._syncing = self._syncer.submit(os.sync)
        self._roll()

    def append(self, data: memoryview) -> None:
        self._end += os.write(self._descriptor, data)
        size = self._end - self._starts[-1]
        if size - self._handed_over >= _CHUNK_BYTES:
            self._behind.submit(
                self._recycle, self._path, self._handed_over, size - self._handed_over
            )
            self._handed_over = size
        overdue = time.monotonic() - self._synced_at > _SYNC_SECONDS
        if self._syncs and (overdue or size >= _FILE_BYTES):
            self._synced_at = time.monotonic()
            # A writer that ran ahead of its syncs would only be measuring the page cache.
            self._syncing.result()
            self._syncing = self._syncer.submit(os.fdatasync, self._descriptor)
        if size >= _FILE_BYTES:
            self._syncer.submit(os.close, self._descriptor)
            self._roll()

    def _roll(self) -> None:
        self._starts.append(self._end)
        self._path = self._folder / str(self._end)
        self._descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT)
        self._handed_over = 0
        while len(self._starts) > 1 and self._end - self._starts[1] >= self._keep_bytes:
            self._deleter.submit(os.unlink, self._folder / str(self._starts.popleft()))

    def _recycle(self, path: Path, position: int, length: int) -> None:
        with closing(LocalDisk().open(path)) as file:
            file.write_back(position, length, wait=False)
        self._hot.append((path, position, length))
        if len(self._hot) > _HOT_CHUNKS:
            path, position, length = self._hot.popleft()
            with closing(LocalDisk().open(path)) as file:
                file.write_back(position, length, wait=True)
                file.drop_cached(position, length)


def route(address: str, slots: list[memoryview], lengths: int, answers: int) -> None:
    for option, threshold in _MALLOC_THRESHOLDS.items():
        ctypes.CDLL(None).mallopt(option, threshold)
    router = zmq.Context().socket(zmq.ROUTER)
    router.bind(f"tcp://{address}")
    print("listening", flush=True)
    poller = zmq.Poller()
    poller.register(router, zmq.POLLIN)
    poller.register(answers, zmq.POLLIN)
    free = cycle(slots)
    while True:
        ready = dict(poller.poll())
        if router in ready:
            client = router.recv()
            os.write(lengths, router.recv_into(next(free)).to_bytes(4))
        if answers in ready:
            if not (written := os.read(answers, WINDOW)):
                return
            for _ in written:
                router.send_multipart([client, b""])


def main(address: str, folder: str, keep_bytes: str, syncs: str = "") -> None:
    memory = memoryview(mmap.mmap(-1, WINDOW * SLOT_BYTES))
    slots = [memory[at : at + SLOT_BYTES] for at in range(0, len(memory), SLOT_BYTES)]
    (lengths_out, lengths_in), (answers_out, answers_in) = os.pipe(), os.pipe()
    if not os.fork():
        # With this end closed, the router learns of the writer's death.
        os.close(answers_in)
        route(address, slots, lengths_in, answers_out)
        return
    log = Log(Path(folder), int(keep_bytes), bool(syncs))
    for slot in cycle(slots):
        log.append(slot[: int.from_bytes(os.read(lengths_out, 4))])
        os.write(answers_in, b".")


if __name__ == "__main__":
    main(*sys.argv[1:])
