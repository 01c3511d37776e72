"""Sending dead letters back, each once: a transaction moves the progress with the copies.

The letters of each group have a progress of their own, so a replay of one group's and a replay of
all never overlap. It is kept as the offsets of a consumer group.
"""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache

from mq import Admin, Consumer, DeadLetter, Producer, Record, UnknownGroup
from mq.protocol.groups import MAX_NAME_LENGTH, REPLAY_GROUP_PREFIX

_RECORDS_A_TRANSACTION = 500
_POLL_SECONDS = 0.2


@dataclass
class Backlog:
    """One group's letters that have not been replayed."""

    origins: Counter[str] = field(default_factory=Counter)
    ends: dict[int, int] = field(default_factory=dict)
    """By partition of the dead-letter topic, the offset after the last of them."""


@dataclass(frozen=True)
class Replay:
    admin: Admin
    servers: str | None
    timeout: float
    topic: str
    to: str | None

    def find(self, letters: Iterator[tuple[Record, DeadLetter]]) -> dict[str | None, Backlog]:
        """Sort letters, each with the record that holds it, by the group that gave them up."""
        backlogs: dict[str | None, Backlog] = {}
        progress_of = cache(self._progress)
        for stored, letter in letters:
            if stored.offset >= progress_of(letter.group).get(stored.partition, 0):
                backlog = backlogs.setdefault(letter.group, Backlog())
                backlog.origins[letter.record.topic] += 1
                backlog.ends[stored.partition] = stored.offset + 1
        return backlogs

    def send(self, group: str | None, backlog: Backlog) -> Iterator[Counter[str]]:
        """Yield how many went to each topic, once for each commit."""
        name, servers, timeout = self._name_for(group), self.servers, self.timeout
        ends, partition_count = dict(backlog.ends), cache(self._partition_count)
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
                sent: Counter[str] = Counter()
                with producer.transaction(consumer):
                    for stored in self._take(consumer, ends):
                        if (letter := DeadLetter.of(stored)) and letter.group == group:
                            sent[self._copy(producer, letter.record, partition_count)] += 1
                yield sent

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

    def _copy(self, producer: Producer, record: Record, count_of: Callable[[str], int]) -> str:
        """Back to its own partition, if that is where it goes. Returns the topic."""
        topic = self.to or record.topic
        is_home = topic == record.topic and 0 <= record.partition < count_of(topic)
        partition = record.partition if is_home else None
        producer.send(topic, record.value, record.key, headers=record.headers, partition=partition)
        return topic

    def _progress(self, group: str | None) -> dict[int, int]:
        try:
            partitions = self.admin.describe_group(self._name_for(group)).partitions
        except UnknownGroup:
            return {}
        return {each.partition: each.committed or 0 for each in partitions}

    def _partition_count(self, topic: str) -> int:
        return len(self.admin.describe_topic(topic).partitions)

    def _name_for(self, group: str | None) -> str:
        name = f"{REPLAY_GROUP_PREFIX}{self.topic}:{group or ''}"
        if len(name) <= MAX_NAME_LENGTH and name.isprintable() and name == name.strip():
            return name
        return REPLAY_GROUP_PREFIX + hashlib.sha256(name.encode()).hexdigest()
