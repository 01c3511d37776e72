"""What a `Player` is made to do through the kills, and how its history is judged."""

import enum

from tests.history.checker import Kind, check
from tests.history.groups import Member, Moment, check_group
from tests.history.history import History, tag
from tests.history.transactions import check_pipeline
from tests.kafka.clients.programs import PARTITIONS


class Promise(enum.Enum):
    """What a producer's settings entitle it to, on Kafka as on mq."""

    ONCE = "idempotent: nothing lost, repeated or out of order"
    KEPT = "acks=all: nothing lost, but a retry may be stored twice, and late"


class Stream:
    """A producer, and a group of two members that read what it sends."""

    def __init__(self, bed, player, name, promise, producer=None, members=({}, {})):
        self.name, self._bed, self._player, self._promise = name, bed, player, promise
        bed.group_at_start(name, bed.topic(name))
        self._producer = f"{name}-producer"
        self.members = []
        player.play(self._producer, "produce", topic=name, settings=producer or {})
        for settings in members:
            self.add_member(settings)

    def add_member(self, settings):
        self.members.append(member := f"{self.name}-member-{len(self.members)}")
        self._player.play(member, "consume", topic=self.name, group=self.name, settings=settings)
        return member

    def progress(self):
        counts, roles = self._player.counts, ([self._producer], self.members)
        return [sum(counts[n][p] for n in names) for names in roles for p in range(PARTITIONS)]

    def stop_sending(self):
        self._player.play(self._producer, "stop")

    def judge(self):
        bed, player = self._bed, self._player
        bed.until(f"{self._producer} ends", lambda: player.said(self._producer, "stopped"))
        final = bed.records(self.name)
        places = {(record.partition, record.offset) for record in final}
        bed.until(f"{self.name} is read", lambda: places <= self._places_read())
        bed.until(f"{self.name} is committed", lambda: bed.lag(self.name) == [0] * PARTITIONS)

        history = History()
        for record in final:
            history.final.read(record.partition, record.offset, tag(int(record.value)))
        self._add_sends(history)
        members = [self._member(history, name) for name in self.members]
        excused = () if self._promise is Promise.ONCE else (Kind.DUPLICATE, Kind.REORDERED)
        found = [*check(history), *check_group(history, members, "after")]
        found = [str(anomaly) for anomaly in found if anomaly.kind not in excused]
        assert not found, f"{self.name}: {found}"

    def _places_read(self):
        return {read[2:4] for name in self.members for read in self._player.said(name, "read")}

    def _add_sends(self, history):
        sends = history.add_producer()
        ((count,),) = self._player.said(self._producer, "sent")
        acknowledged = self._player.said(self._producer, "acknowledged")
        assert len(acknowledged) == count, f"{self.name}: {len(acknowledged)} of {count} answered"
        for _ in range(count):
            sends.invoke()
        for send, partition, offset in acknowledged:
            sends.acknowledge(send, partition, offset)

    def _member(self, history, name):
        member = Member(history, name)
        for event, numbers in self._player.events[name]:
            match event, numbers:
                case "assigned", (asked, got, *partitions):
                    for partition in partitions:
                        member.assign(partition, Moment(asked, got))
                case "revoked", (_, _, *partitions):
                    for partition in partitions:
                        member.release(partition)
                case "read", (asked, got, partition, offset, send):
                    member.handle(partition, offset, tag(send), Moment(asked, got))
        return member


class Pipeline:
    """A worker copies a stream in transactions and aborts some. A consumer follows its output.

    It is judged after that stream. `reader` has the settings for reading only what is committed.
    """

    def __init__(self, bed, player, stream, reader, producer=None):
        self.name = f"{stream.name}-copy"
        self._bed, self._player, self._input = bed, player, stream.name
        self._worker = bed.group_at_start(f"{self.name}-worker", stream.name)
        self._reader = bed.group_at_start(f"{self.name}-reader", bed.topic(self.name))
        places = {"topic": stream.name, "group": self._worker, "output": self.name}
        player.play(self._worker, "copy", **places, settings=producer or {})
        player.play(self._reader, "consume", topic=self.name, group=self._reader, settings=reader)

    def progress(self):
        ends = [len(self._player.said(self._worker, end)) for end in ("committed", "aborted")]
        return [*ends, len(self._player.said(self._reader, "read"))]

    def stop_sending(self):
        """The stream's producer does."""

    def judge(self):
        bed = self._bed
        bed.until(f"{self._worker} is done", lambda: bed.lag(self._worker) == [0] * PARTITIONS)
        inputs = [int(record.value) for record in bed.records(self._input)]
        bed.until(f"{self.name} is read", lambda: set(inputs) <= set(self._read().values()))
        outputs = {(r.partition, r.offset): int(r.value) for r in bed.records(self.name)}
        found = list(map(str, check_pipeline(inputs, outputs.values())))
        assert not found, f"{self.name}: {found}"
        bed.until(f"{self.name} is read to its end", lambda: outputs.keys() <= self._read().keys())
        assert self._read() == outputs, f"{self._reader} read what was not committed"

    def _read(self):
        return {read[2:4]: read[4] for read in self._player.said(self._reader, "read")}
