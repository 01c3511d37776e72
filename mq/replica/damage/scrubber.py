"""Reads a log through when damage is found in it, or by one of its peers.

Nobody reads a follower's old batches, so its damage would wait until it leads, or until the last
sound copy is gone too. A shard reads one log at a time, and one piece in each tick.
"""

from collections import OrderedDict
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

from mq.log import IoThreads, JobResult, Log, LogDamaged, ReadResult, ReadStale
from mq.protocol.errors import Error
from mq.protocol.metadata import PartitionId
from mq.records import scratch

if TYPE_CHECKING:
    from mq.replica.partition import Replica

_PIECE_BYTES = 4 << 20
_REMEMBERED_ALERTS = 1024


@dataclass
class _Scrub:
    replica: "Replica"
    log: Log
    offset: int
    below: int
    failed_at: int | None = None
    stride: int = 1
    """How many offsets to pass over if the damage here lasts. Nothing tells how far it reaches."""


class Scrubber:
    def __init__(self, threads: IoThreads) -> None:
        self._threads = threads
        self._scrubs: dict[PartitionId, _Scrub] = {}
        self._alerts: OrderedDict[tuple[PartitionId, int], None] = OrderedDict()
        self._is_reading = False

    def alert(self, replica: "Replica", log: Log, offset: int) -> None:
        """A peer asks again and again for what it cannot get, so an offset alerts only once."""
        if (id := log.id, offset) in self._alerts:
            return
        self._alerts[id, offset] = None
        if len(self._alerts) > _REMEMBERED_ALERTS:
            self._alerts.popitem(last=False)
        self._scrubs.setdefault(id, _Scrub(replica, log, log.base_offset, log.end_offset))

    def tick(self) -> None:
        for id, scrub in list(self._scrubs.items()):
            if self._is_reading:
                return
            if not scrub.replica.patching.has_untried_damage and not self._read_on(scrub):
                del self._scrubs[id]

    def _read_on(self, scrub: _Scrub) -> bool:
        """False once there is nothing more to read."""
        replica, log = scrub.replica, scrub.log
        if replica.log is not log or log.is_closed:
            return False
        offset = max(scrub.offset, log.base_offset)
        read = log.plan_read(offset, scrub.below, _PIECE_BYTES)
        if read is None:
            return False

        def done(result: JobResult[ReadResult]) -> None:
            self._is_reading = False
            read.close()
            try:
                with suppress(ReadStale):
                    scrub.offset = max(result.result().next_offset, offset + 1)
                    scrub.stride = 1
            except Error as error:
                replica.read_failed(log, error)
                if not isinstance(error, LogDamaged):
                    scrub.offset = scrub.below
                elif scrub.failed_at == offset:  # The replica knows, and goes on asking.
                    scrub.offset, scrub.stride = offset + scrub.stride, 2 * scrub.stride
                scrub.failed_at = offset

        self._is_reading = True
        self._threads.submit(lambda: read.into(scratch(read.size), True), done)
        return True
