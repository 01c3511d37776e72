"""What the device takes in synced direct writes: four threads, 1 MiB a write, to allocated files.

The order's `servers` is the folder. Its account counts the bytes as messages of the order's size.
"""

import mmap
import os
import time
from concurrent.futures import ThreadPoolExecutor
from tempfile import NamedTemporaryFile

from perf.drivers.protocol import carry_out, read_order

_THREADS = 4
_WRITE_BYTES = 1 << 20
_FILE_BYTES = 768 << 20


def write_until(folder: str, end: float) -> tuple[int, float]:
    """The bytes written, and when the last were. A full file is deleted, as a segment would be."""
    # A map is aligned as direct writes need.
    block = mmap.mmap(-1, _WRITE_BYTES)
    block.write(os.urandom(_WRITE_BYTES))
    written = 0
    while True:
        with NamedTemporaryFile(dir=folder) as file:
            os.posix_fallocate(file.fileno(), 0, _FILE_BYTES)
            with open(
                os.open(file.name, os.O_WRONLY | os.O_DIRECT | os.O_DSYNC), "wb", 0
            ) as direct:
                for _ in range(_FILE_BYTES // _WRITE_BYTES):
                    written += direct.write(block)
                    if (now := time.monotonic()) >= end:
                        return written, now


def main() -> None:
    order = read_order()

    def load(seconds: float) -> tuple[int, float]:
        began = time.monotonic()
        with ThreadPoolExecutor(_THREADS) as pool:
            jobs = [
                pool.submit(write_until, order.servers, began + seconds) for _ in range(_THREADS)
            ]
        written, ends = zip(*(job.result() for job in jobs), strict=True)
        return sum(written) // order.load.size_bytes, max(ends) - began

    carry_out(load, lambda: "O_DIRECT")


if __name__ == "__main__":
    main()
