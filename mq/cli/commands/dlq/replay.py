"""Sends dead letters back, each once: one transaction commits the copies and the progress.

The letters of each group have a progress of their own, so a replay of one group's and a replay of
all never overlap. It is kept as the offsets of a consumer group.
"""

import hashlib
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from itertools import filterfalse
from typing import Literal

from mq import (
    Admin,
    Consumer,
    DeadLetter,
    Delivery,
    Error,
    InvalidConfig,
    Producer,
    Receipt,
    Record,
    Unavailable,
    UnknownGroup,
)
from mq.protocol.groups import MAX_NAME_LENGTH, REPLAY_GROUP_PREFIX
from mq.records import partition_for

_RECORDS_A_TRANSACTION = 500
_POLL_SECONDS = 0.2


@dataclass
class PendingLetters:
    """One group's letters that have not been replayed."""

    origins: Counter[str] = field(default_factory=Counter)
    compacted: list[Record] = field(default_factory=list)
    """Those that go back to a compacted topic, without their values."""


@dataclass
class ReplayCounts:
    sent: Counter[str] = field(default_factory=Counter)
    """By topic."""

    outdated: int = 0
    """Left out, since their key has been written or deleted since."""


class KeyOverwritten(Exception):
    """Somebody wrote a key between its check and the copy. Abort, and check again."""


class LatestByKey:
    """Keeps a replay into one compacted partition from putting an old value over a newer one.

    It reads the partition to learn which dead letters still hold the latest record of their key.
    A copy that is not committed yet already has its offset. Whatever comes after that replaces
    it, so only the records before it need checking for the replay to be a compare-and-swap.
    """

    def __init__(
        self, admin: Admin, servers: str | None, timeout: float, topic: str, partition: int
    ) -> None:
        self._admin, self._servers, self._timeout = admin, servers, timeout
        self._topic, self._partition = topic, partition
        self._by_key: dict[bytes | None, tuple[int, int] | None] = {}
        """By a letter's key, the offset and the timestamp of its latest committed record."""

        self._position: int | None = None

    def watch(self, record: Record) -> None:
        """Call for every letter before the first `catch_up`."""
        self._by_key[record.key] = None
        if self._position is None or record.offset < self._position:
            self._position = record.offset

    def catch_up(self) -> None:
        with self._reader("read_committed", "end") as reader:
            for record in reader:
                if record.key is not None and record.key in self._by_key:
                    self._by_key[record.key] = record.offset, record.timestamp
            self._position = reader.position(self._topic, self._partition)

    def is_latest(self, record: Record) -> bool:
        """A record that compaction has removed is not, though its tombstone may be gone too."""
        return self._by_key.get(record.key) == (record.offset, record.timestamp)

    def check(self, copies: list[tuple[bytes | None, Receipt]]) -> None:
        """Raises `KeyOverwritten`. The copies' transaction is still open."""
        offsets = {key: receipt.offset or 0 for key, receipt in reversed(copies)}
        with self._reader("read_uncommitted", max(offsets.values())) as reader:
            if any(record.offset < offsets.get(record.key, 0) for record in reader):
                raise KeyOverwritten

    def _reader(
        self, isolation: Literal["read_committed", "read_uncommitted"], until: Literal["end"] | int
    ) -> Consumer:
        found = self._admin.describe_topic(self._topic).partitions[self._partition]
        return Consumer(
            self._servers,
            self._topic,
            partitions=[self._partition],
            start=max(self._position or 0, found.start_offset or 0),
            until=until,
            isolation=isolation,
            timeout=self._timeout,
        )


class Replay:
    """One run of `mq dlq replay`: call `find`, then `preview`, then `send` for each group."""

    def __init__(
        self, admin: Admin, servers: str | None, timeout: float, topic: str, to: str | None
    ) -> None:
        self.admin, self.servers, self.timeout = admin, servers, timeout
        self.topic, self.to = topic, to
        self.counts = ReplayCounts()
        """What has been committed."""

        self._describe = cache(admin.describe_topic)
        self._latest: dict[tuple[str, int], LatestByKey] = {}

    def find(
        self, letters: Iterator[tuple[Record, DeadLetter]]
    ) -> dict[str | None, PendingLetters]:
        """Sort the letters not yet replayed by the group that gave them up."""
        pending: dict[str | None, PendingLetters] = {}
        progress_of = cache(self._progress)
        for stored, letter in letters:
            if stored.offset >= progress_of(letter.group).get(stored.partition, 0):
                record, found = letter.record, pending.setdefault(letter.group, PendingLetters())
                found.origins[record.topic] += 1
                if latest := self._latest_for(record):
                    latest.watch(record)
                    origin = record.topic, record.partition, record.offset, record.timestamp
                    found.compacted.append(Record(*origin, record.key, None, ()))
        return pending

    def preview(self, pending: dict[str | None, PendingLetters]) -> ReplayCounts:
        for latest in self._latest.values():
            latest.catch_up()
        counts = ReplayCounts()
        for found in pending.values():
            for origin, count in found.origins.items():
                counts.sent[self.to or origin] += count
            outdated = Counter(r.topic for r in found.compacted if self._is_outdated(r))
            counts.sent -= outdated
            counts.outdated += outdated.total()
        return counts

    def send(self, group: str | None, ends: dict[int, int]) -> None:
        """Read each partition to its end, even without a letter: later ones may wait for it."""
        name, servers, timeout = self._name_for(group), self.servers, self.timeout
        committed_at = time.monotonic()
        # As a static member it takes over from a replay that was killed, without a wait.
        with (
            Producer(servers, transactional_id=name, timeout=timeout) as producer,
            Consumer(
                servers,
                self.topic,
                group=name,
                commit="manual",
                instance_id="replay",
                timeout=timeout,
            ) as consumer,
        ):
            while ends:
                try:
                    with producer.transaction(consumer):
                        taken = map(DeadLetter.of, self._take(consumer, left := dict(ends)))
                        records = [each.record for each in taken if each and each.group == group]
                        sent = self._copy(producer, records)
                except KeyOverwritten:
                    if time.monotonic() > committed_at + timeout:
                        raise Error(
                            "An open transaction has written one of the keys. See `mq txn list`."
                        ) from None
                    time.sleep(_POLL_SECONDS)
                    continue
                ends, committed_at = left, time.monotonic()
                self.counts.sent += sent
                self.counts.outdated += len(records) - sent.total()

    def _take(self, consumer: Consumer, ends: dict[int, int]) -> list[Record]:
        """The next records before the ends. Those after them are put back for the next replay."""
        if idle := [pair for pair in consumer.assignment() if pair[1] not in ends]:
            consumer.pause(*idle)
        records = consumer.poll(_POLL_SECONDS, _RECORDS_A_TRANSACTION)
        due = [record for record in records if record.offset < ends.get(record.partition, 0)]
        late = [record for record in records if record.offset >= ends.get(record.partition, 0)]
        for partition, offset in {r.partition: r.offset for r in reversed(late)}.items():
            consumer.seek(self.topic, partition, offset)
        for partition, end in list(ends.items()):
            if consumer.position(self.topic, partition) >= end:
                del ends[partition]
        return due

    def _copy(self, producer: Producer, records: list[Record]) -> Counter[str]:
        """Each follows its key, or else goes back to its own partition. Counts them by topic."""
        compacted: dict[LatestByKey, list[tuple[bytes | None, Delivery]]] = {
            latest: [] for latest in map(self._latest_for, records) if latest
        }
        for each in compacted:
            each.catch_up()
        sent: Counter[str] = Counter()
        for record in filterfalse(self._is_outdated, records):
            topic = self.to or record.topic
            is_pinned = self._returns_to_origin(record) and not self._was_placed_by_key(record)
            partition = record.partition if is_pinned else None
            delivery = producer.send(
                topic, record.value, record.key, headers=record.headers, partition=partition
            )
            sent[topic] += 1
            if latest := self._latest_for(record):
                compacted[latest].append((record.key, delivery))
        for latest, copies in compacted.items():
            if copies:
                latest.check([(key, delivery.result()) for key, delivery in copies])
        return sent

    def _returns_to_origin(self, record: Record) -> bool:
        if self.to not in (None, record.topic):
            return False
        return 0 <= record.partition < len(self._describe(record.topic).partitions)

    def _was_placed_by_key(self, record: Record) -> bool:
        """Its topic may have grown since, which moves most keys."""
        if record.key is None:
            return False
        partitions = self._describe(record.topic).partitions
        origin = partitions[record.partition]
        if origin.end_offset is None:
            raise Unavailable(
                f"Partition {origin.partition} of topic {record.topic!r} has no leader. "
                "Run `mq cluster health`."
            )
        earlier_sizes = [count for count, end in origin.boundaries.items() if record.offset < end]
        return any(
            partition_for(record.key, count) == record.partition
            for count in (*earlier_sizes, len(partitions))
        )

    def _latest_for(self, record: Record) -> LatestByKey | None:
        topic = self.to or record.topic
        if "compact" not in str(self._describe(topic).config["cleanup.policy"]):
            return None
        if not self._returns_to_origin(record):
            raise InvalidConfig(
                f"Topic {topic!r} is compacted, and has letters to take that did not come from it. "
                "They could replace newer values: replay --to a topic that is not compacted."
            )
        if (origin := (topic, record.partition)) not in self._latest:
            self._latest[origin] = LatestByKey(self.admin, self.servers, self.timeout, *origin)
        return self._latest[origin]

    def _is_outdated(self, record: Record) -> bool:
        latest = self._latest_for(record)
        return latest is not None and not latest.is_latest(record)

    def _progress(self, group: str | None) -> dict[int, int]:
        try:
            partitions = self.admin.describe_group(self._name_for(group)).partitions
        except UnknownGroup:
            return {}
        return {each.partition: each.committed or 0 for each in partitions}

    def _name_for(self, group: str | None) -> str:
        name = f"{REPLAY_GROUP_PREFIX}{self.topic}:{group or ''}"
        if len(name) <= MAX_NAME_LENGTH and name.isprintable() and name == name.strip():
            return name
        return REPLAY_GROUP_PREFIX + hashlib.sha256(name.encode()).hexdigest()
