"""How fast a leader fills a move's new replicas, and what it reports."""

from mq.protocol.replication import CopyProgress, ProposeIsr
from tests.replica.stage import Stage

VALUE = bytes(10_000)
RATE = 100_000


def moving_to(*newcomers, throttle=RATE, records=100):
    """Nodes 1 and 2 hold a megabyte, and the newcomers are added."""
    stage = Stage(nodes=4)
    stage.elect(1, replicas=(1, 2), slots=(0, 0), isr=(1, 2))
    for _ in range(records):
        stage.produce(1, VALUE)
    replicas = (1, 2, *newcomers)
    stage.decide(
        replicas=replicas, slots=(0,) * len(replicas), newcomers=newcomers, throttle=throttle
    )
    return stage


def latest(stage, kind):
    return next((each for each in reversed(stage[1].reports) if isinstance(each, kind)), None)


def test_a_new_replica_is_filled_at_the_throttle_and_then_proposed():
    stage = moving_to(3)
    stage.wait(5)
    assert 0.95 * 5 * RATE <= stage[3].log.size_bytes <= 1.05 * 5 * RATE
    progress = latest(stage, CopyProgress)
    assert 0.4 < progress.copied_bytes / progress.copy_bytes < 0.55
    assert not progress.outpaced
    stage.wait(5.5)
    assert latest(stage, ProposeIsr).isr == (1, 2, 3)


def test_the_copies_from_one_node_share_its_throttle():
    stage = moving_to(3, 4)
    stage.wait(4)
    assert 0.9 * 4 * RATE <= stage[3].log.size_bytes + stage[4].log.size_bytes <= 1.1 * 4 * RATE


def test_lifting_the_throttle_takes_effect_at_once():
    stage = moving_to(3, throttle=1)
    stage.wait(2)
    stage.decide(throttle=None)
    stage.wait(0.125)
    assert stage[3].log.end_offset == 100


def test_the_throttle_holds_back_no_follower_that_producers_wait_for():
    stage = moving_to(3, throttle=1, records=0)
    assert latest(stage, ProposeIsr).isr == (1, 2, 3)
    assert [stage.produce(1, VALUE).result for _ in range(3)] == [0, 1, 2]
    stage.decide(isr=(1, 2, 3))
    assert [stage.produce(1, VALUE).result for _ in range(3)] == [3, 4, 5]


def test_an_old_replica_that_is_out_of_sync_is_not_throttled():
    stage = moving_to(3, throttle=1)
    stage.cut_off.add(2)
    stage.decide(isr=(1,), min_isr=1)
    stage.produce(1, VALUE)
    stage.heal()
    assert stage[2].log.end_offset == 101 > stage[3].log.end_offset


def test_the_throttle_is_off_while_the_isr_is_below_its_minimum():
    stage = moving_to(3, throttle=1)
    stage.decide(isr=(1,))
    stage.wait(0.125)
    assert stage[3].log.end_offset == 100


def test_a_partition_written_faster_than_the_throttle_is_reported_until_that_ends():
    stage = moving_to(3)
    for _ in range(32):
        stage.produce(1, VALUE, VALUE)
        stage.wait(0.125)
    assert (latest(stage, CopyProgress).outpaced, latest(stage, CopyProgress).throttled) == (1, 1)
    stage.wait(6)
    assert not latest(stage, CopyProgress).outpaced


def test_a_copy_that_stands_still_is_reported_unless_it_waits_out_a_large_batch():
    stage = moving_to(3, throttle=100, records=3)
    stage.wait(7)
    assert not latest(stage, CopyProgress).outpaced
    stage.cut_off.add(3)
    stage.decide(throttle=None)
    stage.wait(7)
    assert (latest(stage, CopyProgress).outpaced, latest(stage, CopyProgress).throttled) == (1, 0)


def test_a_new_replica_that_fetches_before_its_leader_knows_of_it_joins_an_idle_partition():
    stage = moving_to(records=0)
    stage.decide(tell=[3], replicas=(1, 2, 3), slots=(0, 0, 0), newcomers=(3,))
    stage.decide(tell=[1, 2])
    stage.wait(1)
    assert latest(stage, ProposeIsr).isr == (1, 2, 3)
