from msgspec.structs import replace

from mq.protocol.metadata import MetadataDelta, Partition, PartitionId, Topic
from mq.protocol.settings import TopicConfig
from mq.protocol.view import View
from mq.router.stats import ClusterCounter

TOPIC = Topic(7, "t", 2, TopicConfig())
FIRST, SECOND = (
    Partition(PartitionId(7, number), 1, (1, 2, 3), (0, 0, 0), 1, 1, (1, 2, 3), 2)
    for number in range(2)
)


def test_the_counts_follow_changes_snapshots_and_deletions():
    view = View()
    counter = ClusterCounter(view)

    def after(*partitions, is_snapshot=False, **records):
        base = None if is_snapshot else view.revision
        change = MetadataDelta("c", base, view.revision + 1, 1, 1, partitions=partitions, **records)
        counter.before_apply(change)
        view.apply(change)
        c = counter.counts()
        return (c.offline, c.under_replicated, c.below_min_isr), (
            c.elections,
            c.isr_shrinks,
            c.isr_expansions,
        )

    alone, orphan = replace(FIRST, leader=2, isr=(2,)), replace(SECOND, leader=None, isr=())
    assert after(FIRST, SECOND, topics=(TOPIC,), is_snapshot=True) == ((0, 0, 0), (0, 0, 0))
    assert after(replace(FIRST, leader=2, isr=(2, 3))) == ((0, 1, 0), (1, 1, 0))
    assert after(alone, orphan) == ((1, 1, 1), (1, 3, 0))
    assert after(alone, SECOND, topics=(TOPIC,), is_snapshot=True) == ((0, 1, 1), (2, 3, 1))
    assert after(deleted_topics=(7,)) == ((0, 0, 0), (2, 3, 1))
    assert after(deleted_topics=(7,)) == ((0, 0, 0), (2, 3, 1))
