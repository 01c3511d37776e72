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
PATIENCE_SECONDS = 7.0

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
        hear: Callable[["FetchSession", InFlightFetch, ReplyOrError], None],
    ) -> None:
        """`opening` has what the session's fetches have in common."""
        self.shard = shard
        self.streams: dict[PartitionId, PartitionState] = {}
        self.polls: list[InFlightFetch] = []
        self._requests = requests
        self._opening = opening
        self._hear = hear
        self._joining: list[PartitionState] = []
        self._fetches = 0
        self._is_behind = False

    def add(self, streams: Iterable[PartitionState]) -> None:
        """The next fetch lists them. A shard serves them in that order at first."""
        for stream in sorted(streams, key=lambda stream: stream.turn):
            self.streams[stream.partition] = stream
            self._joining.append(stream)

    def remove(self, stream: PartitionState) -> None:
        """The shard has sent a notice for it, and so has dropped it."""
        del self.streams[stream.partition]
        for poll in self.polls:
            poll.listed.pop(stream, None)

    def top_up(self) -> None:
        """Send as many fetches as should be in flight."""
        wanted = _FETCHES_WHEN_BEHIND if self._is_behind else 1
        if self._joining and len(self.polls) < MAX_FETCHES_IN_FLIGHT:
            self._send()
        while len(self.polls) < wanted:
            self._send()

    def end(self) -> None:
        """Stop waiting. The shard forgets the session when the next begins, or after a while."""
        polls, self.polls = self.polls, []
        if polls:
            for stream in self.streams.values():
                if stream.unserved_since is None:
                    stream.unserved_since = polls[0].sent_at
        for poll in polls:
            self._requests.abandon(poll.id)

    def _send(self) -> None:
        joining, self._joining = self._joining, []
        wait_ms, max_bytes, _, committed, number, _ = self._opening
        positions = [stream.fetch_position() for stream in joining]
        request = Fetch(wait_ms, max_bytes, positions, committed, number, self._fetches)
        self._fetches += 1
        poll = InFlightFetch(self._requests.now, dict.fromkeys(joining))
        self.polls.append(poll)
        poll.id = self._requests.send(
            self.shard.address,
            Kind.FETCH,
            self.shard.route,
            [fetch.encode_request(request)],
            partial(self._answered, poll),
            timeout=PATIENCE_SECONDS,
            expected=wait_ms / 1000,
        )

    def _answered(self, poll: InFlightFetch, answer: ReplyOrError) -> None:
        if poll in self.polls:
            self._is_behind = isinstance(answer, memoryview) and len(answer) >= FETCH_BYTES // 2
            self._hear(self, poll, answer)
