"""The records of both internal topics: their size, and their replay once they are compacted."""

from random import Random

from msgspec.structs import replace

from mq.coordinator.internal_topics import creation
from mq.coordinator.transactions import lifecycle, records
from mq.protocol import transactions as limits
from mq.protocol.groups import DeleteGroup, ListGroups
from mq.protocol.metadata import PartitionId
from mq.protocol.transactions import TransactionTicket
from tests.coordinator.transactions.stage import Stage

EAGER = replace(
    creation.CONFIG, segment_bytes=1000, delete_retention_ms=0, min_cleanable_dirty_ratio=0
)


class Compacting(Stage):
    def snapshot(self, deleted=()):
        change = super().snapshot(deleted)
        topics = (replace(t, config=EAGER) if t.internal else t for t in change.topics)
        return replace(change, topics=tuple(topics))

    def is_compacted(self):
        """Whether the files of both topics hold less than half of what was written."""
        ids = [self.state.id, self.partition(0, creation.TRANSACTIONS)]
        logs = [self[1].host.replicas.get(each).log for each in ids]
        return all(log.cleaned_offset > log.end_offset / 2 for log in logs)


def test_a_successor_finds_the_same_state_in_compacted_topics(monkeypatch):
    monkeypatch.setattr("mq.coordinator.internal_topics.state_log.SLICE_BYTES", 300)
    stage = Compacting()
    stage.join(group="gone").leave()
    stage.ask(DeleteGroup("gone", stage.describe("gone").token))
    member, producer, idle = stage.join(), stage.producer(), stage.producer("idle")
    idle.send(b"open all along", 1)
    for count in range(1, 31):
        producer.send(b"%d" % count)
        assert producer.end(True, member, {count % 2: count}) == "committed"
        if count % 10 == 0:
            stage.wait(4)
            assert stage.is_compacted()
            before = stage.describe()
            stage.take_over()
            assert stage.describe() == before
    assert [each.name for each in stage.ask(ListGroups())] == ["billing"]
    assert (stage.offsets(), member.error) == ({0: 30, 1: 29}, None)
    assert stage.results() == [b"%d" % count for count in range(1, 31)]
    assert idle.end() == "committed"
    assert stage.results(1) == [b"open all along"]


def test_the_largest_decision_fits_one_record():
    ticket, most = TransactionTicket(1 << 62, 1 << 62, 0), limits.MAX_TRANSACTION_PARTITIONS
    for count in (most // 10, most):
        partitions = tuple(PartitionId((1 << 53) - 1, 10_000 + n) for n in range(count))
        entry = records.TransactionMetadata("owner", 1, ticket, 0, 0, 0, partitions, is_hot=True)
        ended = lifecycle.after_end(entry, lifecycle.next_ticket(ticket, 1, Random(0)), 0, None)
        size = sum(map(len, records.encode("x" * 255, ended))) + limits.MAX_OFFSETS_BYTES
        assert size < creation.CONFIG.max_message_bytes
