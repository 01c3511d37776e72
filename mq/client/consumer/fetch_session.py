"""A consumer's fetch session with one shard: the partitions in it, and the fetches in flight."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

from mq.client.consumer.partition import PartitionState
from mq.client.net.metadata import Destination
from mq.client.net.requests import ReplyOrError, Requests
from mq.protocol import fetch
from mq.protocol.fetch import Fetch
from mq.protocol.limits import MAX_FETCHES_IN_FLIGHT
from mq.protocol.metadata import PartitionId
from mq.protocol.wire import Kind

FETCH_BYTES = 2 << 20
REQUEST_TIMEOUT_SECONDS = 7.0

_FETCHES_WHEN_BEHIND = 3
"""One each for the shard, the router and the socket to work on. A consumer that keeps up has a
single fetch in flight, so that what arrives meanwhile shares the next reply."""


@dataclass(eq=False, slots=True)
class InFlightFetch:
    sent_at: float
    listed: dict[PartitionState, None]
    """The streams that it added to the session, and that the shard has not turned away."""

    id: int = 0


class FetchSession:
    def __init__(
        self,
        requests: Requests,
        shard: Destination,
        opening: Fetch,
        on_reply: Callable[["FetchSession", InFlightFetch, ReplyOrError], None],
    ) -> None:
        """`opening` has what the session's fetches have in common."""
        self.shard = shard
        self.partitions: dict[PartitionId, PartitionState] = {}
        self.in_flight: list[InFlightFetch] = []
        self._requests = requests
        self._opening = opening
        self._on_reply = on_reply
        self._joining: list[PartitionState] = []
        self._fetches = 0
        self._is_behind = False

    def add(self, partitions: Iterable[PartitionState]) -> None:
        """The next fetch lists them. A shard serves them in that order at first."""
        for partition in sorted(partitions, key=lambda partition: partition.turn):
            self.partitions[partition.id] = partition
            self._joining.append(partition)

    def remove(self, partition: PartitionState) -> None:
        """The shard has sent a notice for it, and so has dropped it."""
        del self.partitions[partition.id]
        for sent in self.in_flight:
            sent.listed.pop(partition, None)

    def top_up(self) -> None:
        """Send as many fetches as should be in flight."""
        wanted = _FETCHES_WHEN_BEHIND if self._is_behind else 1
        if self._joining and len(self.in_flight) < MAX_FETCHES_IN_FLIGHT:
            self._send()
        while len(self.in_flight) < wanted:
            self._send()

    def end(self) -> None:
        """Stop waiting. The shard forgets the session when the next begins, or after a while."""
        in_flight, self.in_flight = self.in_flight, []
        if in_flight:
            for partition in self.partitions.values():
                if partition.unserved_since is None:
                    partition.unserved_since = in_flight[0].sent_at
        for sent in in_flight:
            self._requests.abandon(sent.id)

    def _send(self) -> None:
        joining, self._joining = self._joining, []
        wait_ms, max_bytes, _, committed, number, _ = self._opening
        positions = [partition.fetch_position() for partition in joining]
        request = Fetch(wait_ms, max_bytes, positions, committed, number, self._fetches)
        self._fetches += 1
        sent = InFlightFetch(self._requests.now, dict.fromkeys(joining))
        self.in_flight.append(sent)
        sent.id = self._requests.send(
            self.shard.address,
            Kind.FETCH,
            self.shard.route,
            [fetch.encode_request(request)],
            partial(self._received, sent),
            timeout=REQUEST_TIMEOUT_SECONDS,
            expected=wait_ms / 1000,
        )

    def _received(self, sent: InFlightFetch, reply: ReplyOrError) -> None:
        if sent in self.in_flight:
            self._is_behind = isinstance(reply, memoryview) and len(reply) >= FETCH_BYTES // 2
            self._on_reply(self, sent, reply)
