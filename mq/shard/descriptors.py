"""How a shard divides its limit on open files."""

import resource
from typing import NamedTuple

from mq.log import StorageLimits
from mq.log.io.disk import MAX_PIPES
from mq.protocol.sendfile import MAX_SHARED_FILES


class DescriptorBudget(NamedTuple):
    """What remains is for rings, peers and the files that helper threads have open."""

    cached: int
    reading: int
    shared: int
    """They count as reading too, and against the limit of the Kafka listener."""

    pipes: int
    clients: int
    """Those on this machine, which have a socket each."""

    @classmethod
    def of_this_process(cls) -> "DescriptorBudget":
        limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        return cls(
            cached=min(limit // 4, StorageLimits.max_open_files),
            reading=limit // 8,
            shared=min(limit // 16, MAX_SHARED_FILES),
            pipes=min(limit // 16, MAX_PIPES),
            clients=limit // 8,
        )
