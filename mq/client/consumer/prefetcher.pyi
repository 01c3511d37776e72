from collections import deque
from collections.abc import Iterable
from typing import final

from mq.client.consumer.buffer import CompletedFetch
from mq.client.consumer.key_order import KeyOrder
from mq.client.consumer.partition import AtTime, PartitionState
from mq.client.net.metadata import Destination
from mq.client.runtime.session import Session
from mq.protocol.fetch import Fetch
from mq.protocol.metadata import PartitionId

FETCH_BYTES: int
PREFETCH_BYTES: int
"""No fetch is sent while this much waits to be read."""
REQUEST_TIMEOUT_SECONDS: float

@final
class FetchSession:
    """The partitions that a shard remembers for this consumer, and the fetches in flight."""

    destination: Destination
    partitions: dict[PartitionId, PartitionState]
    def __init__(self, fetcher: Prefetcher, shard: Destination, opening: Fetch) -> None:
        """`opening` has what the session's fetches have in common."""
    def add(self, partitions: Iterable[PartitionState]) -> None:
        """The next fetch lists them. A shard serves them in that order at first."""
    def remove(self, partition: PartitionState) -> None:
        """The shard has sent a notice for it, and so has dropped it."""
    def end(self) -> None:
        """Stop waiting. The shard forgets the session when the next begins, or after a while."""

class Prefetcher:
    """The base of `Fetcher`, which it calls for all that is rare."""

    ready: list[CompletedFetch]
    """The completed fetches of all partitions, in the order in which they came."""
    ready_bytes: int
    failed: deque[PartitionState]
    ends: bool
    """Whether reading is to end somewhere."""
    key_order: KeyOrder
    _session: Session
    _until_time: AtTime | None
    _shards: dict[Destination, FetchSession]
    _unserved: PartitionState | None
    """Of those that wait to be located or to join a session, the one that has waited longest."""
    _unserved_since: float
    _plan_at: float
    _awaits_room: bool
    """Whether partitions are to join a session once the caller has read some more."""
    _is_started: bool
    def __init__(
        self, session: Session, ends: bool, until_time: AtTime | None, window_end: AtTime | None
    ) -> None: ...
    def start(self) -> None:
        """Fetch from now on. Until then partitions are only located, as seeks may follow."""
    def retire(self) -> None:
        """Drop the fetches that have been read, and those that key order holds after a seek."""
    def advance(self) -> float: ...
    def longest_unserved(self) -> PartitionState | None:
        """The partition that has waited longest for a reply from its leader."""
    def _replan(self) -> None: ...
    def _drop_ready(self, partition: PartitionState) -> None: ...
