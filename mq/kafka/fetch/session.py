"""What a connection's fetches ask for, and what the shards' sessions have been told of that.

A Kafka client names its offsets itself, while a shard moves a session on as it serves. So a shard
hears of a partition only when the two differ, and an idle one costs it nothing. With incremental
fetches (KIP-227) it costs nothing here either. Such a session lasts as long as its connection.
"""

import secrets
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from kio.schema.errors import ErrorCode

from mq.kafka.broker import LocalLeader
from mq.kafka.error_codes import KafkaError, code_of
from mq.kafka.fetch.codec import (
    NEW_SESSION_EPOCH,
    NO_MARKS,
    NO_SESSION,
    NO_SESSION_EPOCH,
    FetchedPartition,
    FetchPosition,
    FetchRequest,
    Records,
    size_of,
)
from mq.kafka.pacing import Steps
from mq.protocol.errors import Error, InvalidRequest, NotLeader
from mq.protocol.fetch import MAX_POSITIONS
from mq.protocol.metadata import PartitionId
from mq.protocol.sendfile import LogOffsets, PartitionFetch, SendfileFetch

_MAX_INT32 = (1 << 31) - 1

_RENEW_SECONDS = 4.0
"""A shard's session is begun anew after this long, which brings the marks that changed without
any news, such as the start offset. It is less than the time in which an idle one expires."""


@dataclass(eq=False, slots=True)
class CachedPartition:
    """A partition that the client reads."""

    topic: str
    number: int
    asked: FetchPosition
    led: LocalLeader | None = None
    """Set while it is in a shard's session, which then stands at `standing`."""

    standing: FetchPosition | None = None
    marks: LogOffsets = NO_MARKS
    told_marks: LogOffsets | None = None
    served_in: int = 0
    """The number of the last fetch that brought it records."""

    error: Error | None = None
    records: list[Records] = field(default_factory=list)
    size_bytes: int = 0
    """These three are of the fetch under way."""


class ShardSession:
    """The listener's end of a session in a shard."""

    def __init__(self) -> None:
        self.places: dict[PartitionId, CachedPartition] = {}
        self._changed: dict[PartitionId, None] = {}
        self._sequence = 0
        self._committed = False
        self._renew_at = 0.0

    @property
    def is_new(self) -> bool:
        """Whether its last request began it."""
        return self._sequence == 1

    def add(self, partition: PartitionId, place: CachedPartition) -> None:
        self.places[partition] = place
        self._changed[partition] = None

    def remove(self, partition: PartitionId) -> None:
        del self.places[partition]
        self._changed[partition] = None
        if len(self._changed) > MAX_POSITIONS or not self.places:
            self.renew()

    def renew(self) -> None:
        self._renew_at = 0.0
        self._changed.clear()

    def next_request(
        self, wait_ms: int, max_bytes: int, committed: bool, now: float
    ) -> SendfileFetch:
        places = self.places
        changed: Iterable[PartitionId] = self._changed
        if now >= self._renew_at or committed != self._committed:
            self._sequence, self._committed, self._renew_at = 0, committed, now + _RENEW_SECONDS
            changed = sorted(places, key=lambda partition: places[partition].served_in)
        added = [_wanted(places[partition]) for partition in changed if partition in places]
        removed = [partition for partition in changed if partition not in places]
        self._changed.clear()
        self._sequence += 1
        return SendfileFetch(self._sequence - 1, wait_ms, max_bytes, committed, added, removed)


class KafkaFetchSession:
    def __init__(self) -> None:
        self.id = NO_SESSION
        self.shards: defaultdict[int, ShardSession] = defaultdict(ShardSession)
        self.news: dict[CachedPartition, None] = {}
        """Those that the fetch under way has learnt something about."""

        self._epoch = NO_SESSION_EPOCH
        self._is_incremental = False
        self._fetches = 0
        self._places: dict[tuple[str, int], CachedPartition] = {}
        self._unsettled: dict[CachedPartition, None] = {}
        """Those that a shard may not have as the client asks."""

    def begin(
        self, request: FetchRequest, find: Callable[[str, int, int], LocalLeader]
    ) -> Steps[None]:
        """Take in a request. A `KafkaError` is for the whole of it, and changes nothing."""
        self._follow(request.session_id, request.session_epoch)
        places, asked = self._places, request.partitions
        left = request.forgotten if self._is_incremental else places.keys() - asked.keys()
        for key in left:
            if place := places.pop(key, None):
                self._take_out(place)
                self._unsettled.pop(place, None)
        for key, wish in asked.items():
            if (place := places.get(key)) is None:
                place = places[key] = CachedPartition(*key, wish)
                yield
            place.asked = wish
            if place.standing != wish:
                self._unsettled[place] = None
        if len(places) > MAX_POSITIONS:
            raise InvalidRequest(f"A connection fetches from {MAX_POSITIONS:,} partitions at most.")
        unsettled, self._unsettled = self._unsettled, {}
        for place in unsettled:
            if place.standing != place.asked:
                self._put_in(place, find)
                yield

    def add_records(self, place: CachedPartition, records: Records, next_offset: int) -> None:
        assert place.standing is not None
        place.standing = place.standing._replace(offset=next_offset)
        place.records.append(records)
        place.size_bytes += size_of(records)
        self.news[place] = self._unsettled[place] = None

    def fail(self, place: CachedPartition, error: Error) -> None:
        self._take_out(place)
        # The Java consumer gives up on most codes that say to try again.
        place.error = NotLeader(str(error)) if error.retriable else error
        self.news[place] = self._unsettled[place] = None

    def finish(self, request: FetchRequest) -> Steps[list[FetchedPartition]]:
        """End a fetch, with what its response says."""
        news, self.news = self.news, {}
        self._fetches += 1
        self._share_out([place for place in news if place.records], request.max_bytes)
        if self._is_incremental:
            told = [p for p in news if p.error or p.records or p.marks != p.told_marks]
            told.sort(key=lambda place: place.topic)
        else:
            told = [self._places[key] for key in request.partitions]
        found = []
        for place in told:
            yield
            found.append(_tell(place))
        return found

    def _follow(self, session_id: int, epoch: int) -> None:
        self._is_incremental = epoch not in (NEW_SESSION_EPOCH, NO_SESSION_EPOCH)
        if epoch == NO_SESSION_EPOCH:
            self.id = NO_SESSION
        elif epoch == NEW_SESSION_EPOCH:
            self.id = 1 + secrets.randbelow(_MAX_INT32)
        elif session_id != self.id or session_id == NO_SESSION:
            raise KafkaError(
                ErrorCode.fetch_session_id_not_found, "There is no such fetch session."
            )
        elif epoch != self._epoch:
            raise KafkaError(ErrorCode.invalid_fetch_session_epoch, "The fetch is out of sequence.")
        self._epoch = epoch % _MAX_INT32 + 1

    def _put_in(self, place: CachedPartition, find: Callable[[str, int, int], LocalLeader]) -> None:
        self._take_out(place)
        try:
            led = find(place.topic, place.number, place.asked.leader_epoch)
        except Error as error:
            self.fail(place, error.with_traceback(None))
        else:
            place.led, place.standing = led, place.asked
            self.shards[led.shard].add(led.partition, place)

    def _take_out(self, place: CachedPartition) -> None:
        if place.led:
            self.shards[place.led.shard].remove(place.led.partition)
        place.led = place.standing = None

    def _share_out(self, places: list[CachedPartition], room_bytes: int) -> None:
        """Each shard has filled the response as if it were alone. Those who have waited longest
        go first, and only the very first batch may pass a limit (KIP-74)."""
        is_first = True
        for place in sorted(places, key=lambda place: place.served_in):
            own_room_bytes = place.asked.max_bytes
            for number, size in enumerate(map(size_of, place.records)):
                if size > min(room_bytes, own_room_bytes) and not is_first:
                    del place.records[number:]
                    break
                room_bytes, own_room_bytes = room_bytes - size, own_room_bytes - size
                place.served_in, is_first = self._fetches, is_first and not size


def _wanted(place: CachedPartition) -> PartitionFetch:
    assert place.led is not None
    assert place.standing is not None
    _, offset, max_bytes = place.standing
    return PartitionFetch(place.led.partition, place.led.leader_epoch, offset, max(max_bytes, 1))


def _tell(place: CachedPartition) -> FetchedPartition:
    if place.error:
        found = FetchedPartition(place.topic, place.number, code_of(place.error), NO_MARKS, ())
    else:
        found = FetchedPartition(
            place.topic, place.number, ErrorCode.none, place.marks, place.records
        )
    place.told_marks, place.error, place.records, place.size_bytes = found.marks, None, [], 0
    return found
