"""Sending dead letters back, each once: a transaction moves the progress with the copies.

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

from mq import (
    Admin,
    Consumer,
    DeadLetter,
    Delivery,
    Error,
    InvalidConfig,
    Producer,
    Record,
    Unavailable,
    UnknownGroup,
)
from mq.cli.commands.dlq.replay_guard import KeyOverwritten, ReplayGuard
from mq.protocol.groups import MAX_NAME_LENGTH, REPLAY_GROUP_PREFIX
from mq.records import partition_for

_RECORDS_A_TRANSACTION = 500
_POLL_SECONDS = 0.2


@dataclass
class PendingLetters:
    """One group's letters that have not been replayed."""

    origins: Counter[str] = field(default_factory=Counter)
    guarded: list[Record] = field(default_factory=list)
    """Those that go back to a compacted topic, without their values."""


@dataclass
class ReplayCounts:
    sent: Counter[str] = field(default_factory=Counter)
    """By topic."""

    outdated: int = 0
    """Left out, since their key has been written or deleted since."""


class Replay:
    def __init__(
        self, admin: Admin, servers: str | None, timeout: float, topic: str, to: str | None
    ) -> None:
        self.admin, self.servers, self.timeout = admin, servers, timeout
        self.topic, self.to = topic, to
        self.tally = ReplayCounts()
        """What has been committed."""

        self._describe = cache(admin.describe_topic)
        self._guards: dict[tuple[str, int], ReplayGuard] = {}

    def find(
        self, letters: Iterator[tuple[Record, DeadLetter]]
    ) -> dict[str | None, PendingLetters]:
        """Sort letters, each with the record that holds it, by the group that gave them up."""
        backlogs: dict[str | None, PendingLetters] = {}
        progress_of = cache(self._progress)
        for stored, letter in letters:
            if stored.offset >= progress_of(letter.group).get(stored.partition, 0):
                record, backlog = letter.record, backlogs.setdefault(letter.group, PendingLetters())
                backlog.origins[record.topic] += 1
                if guard := self._guard_of(record):
                    guard.watch(record)
                    place = record.topic, record.partition, record.offset, record.timestamp
                    backlog.guarded.append(Record(*place, record.key, None, ()))
        return backlogs

    def preview(self, backlogs: dict[str | None, PendingLetters]) -> ReplayCounts:
        for guard in self._guards.values():
            guard.catch_up()
        tally = ReplayCounts()
        for backlog in backlogs.values():
            for origin, count in backlog.origins.items():
                tally.sent[self.to or origin] += count
            outdated = Counter(r.topic for r in backlog.guarded if self._is_outdated(r))
            tally.sent -= outdated
            tally.outdated += outdated.total()
        return tally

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
                self.tally.sent += sent
                self.tally.outdated += len(records) - sent.total()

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
        guarded: dict[ReplayGuard, list[tuple[bytes | None, Delivery]]] = {
            guard: [] for guard in map(self._guard_of, records) if guard
        }
        for each in guarded:
            each.catch_up()
        sent: Counter[str] = Counter()
        for record in filterfalse(self._is_outdated, records):
            topic = self.to or record.topic
            is_pinned = self._goes_home(record) and not self._was_placed_by_key(record)
            partition = record.partition if is_pinned else None
            delivery = producer.send(
                topic, record.value, record.key, headers=record.headers, partition=partition
            )
            sent[topic] += 1
            if guard := self._guard_of(record):
                guarded[guard].append((record.key, delivery))
        for guard, copies in guarded.items():
            if copies:
                guard.check([(key, delivery.result()) for key, delivery in copies])
        return sent

    def _goes_home(self, record: Record) -> bool:
        if self.to not in (None, record.topic):
            return False
        return 0 <= record.partition < len(self._describe(record.topic).partitions)

    def _was_placed_by_key(self, record: Record) -> bool:
        """Its topic may have grown since, which moves most keys."""
        if record.key is None:
            return False
        partitions = self._describe(record.topic).partitions
        home = partitions[record.partition]
        if home.end_offset is None:
            raise Unavailable(
                f"Partition {home.partition} of topic {record.topic!r} has no leader. "
                "Run `mq cluster health`."
            )
        counts = [count for count, end in home.boundaries.items() if record.offset < end]
        return any(
            partition_for(record.key, count) == record.partition
            for count in (*counts, len(partitions))
        )

    def _guard_of(self, record: Record) -> ReplayGuard | None:
        topic = self.to or record.topic
        if "compact" not in str(self._describe(topic).config["cleanup.policy"]):
            return None
        if not self._goes_home(record):
            raise InvalidConfig(
                f"Topic {topic!r} is compacted, and has letters to take that did not come from it. "
                "They could replace newer values: replay --to a topic that is not compacted."
            )
        if (place := (topic, record.partition)) not in self._guards:
            self._guards[place] = ReplayGuard(self.admin, self.servers, self.timeout, *place)
        return self._guards[place]

    def _is_outdated(self, record: Record) -> bool:
        guard = self._guard_of(record)
        return guard is not None and not guard.is_latest(record)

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
