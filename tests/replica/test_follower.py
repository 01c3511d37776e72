"""How a follower's log comes to equal its leader's."""

from mq.protocol.fetch import Diverged, Expired
from tests.replica.stage import Stage


def contents(shard):
    return b"".join(shard.disk.contents(path) for path in shard.segment_files())


def test_a_former_leader_drops_what_it_alone_had():
    stage = Stage()
    stage.produce(1, b"kept")
    stage.cut_off.add(1)
    stage.produce(1, b"lost", wait_for_isr=False)
    stage.elect(2, isr=(2, 3))
    stage.produce(2, b"new")
    stage.heal()
    assert contents(stage[1]) == contents(stage[2])
    assert stage.fetch(2).result == [b"kept", b"new"]


def test_a_follower_keeps_acknowledged_records_beyond_its_own_high_watermark():
    stage = Stage()
    assert stage.produce(1, b"a").result == 0
    assert stage[2].log.high_watermark == 0
    stage.cut_off.update((1, 3))
    stage.elect(3, isr=(2, 3))
    stage.elect(2, isr=(2,))
    stage.heal()
    stage.decide(isr=(1, 2, 3))
    assert stage.fetch(2).result == [b"a"]


def test_logs_that_differ_in_several_epochs_converge():
    stage = Stage(nodes=2, min_isr=1)
    stage.produce(1, b"shared")
    stage.cut_off.add(1)
    for leader in (1, 2, 1, 2):
        stage.elect(leader)
        stage.produce(leader, b"only on %d" % leader, wait_for_isr=False)
    stage.heal()
    assert contents(stage[1]) == contents(stage[2])
    assert stage.fetch(2).result == [b"shared", b"only on 2", b"only on 2"]


def test_a_diverging_fetch_is_no_progress():
    stage = Stage(nodes=2)
    stage.cut_off.add(1)
    stage.produce(1, b"old", wait_for_isr=False)
    stage.elect(2)
    send = stage.produce(2, b"new")
    stage.slow_disks.add(1)  # Its log is as long as the leader's, and cannot be cut yet.
    stage.heal()
    assert send.result is None
    stage.slow_disks.clear()
    stage.settle()
    assert send.result == 0


def test_a_consumer_hears_that_an_unclean_election_took_what_it_read():
    stage = Stage(nodes=2, min_isr=1)
    stage.cut_off.add(1)
    stage.decide(isr=(1,))
    stage.produce(1, b"read", b"read too")
    stage.elect(2, isr=(2,))
    stage.produce(2, b"x", b"y", b"z")
    assert stage.fetch(2, offset=2, last_epoch=0).result == Diverged(None, 0)


def test_a_follower_that_retention_passed_begins_again_and_knows_the_producers():
    stage = Stage(retention_ms=1000)
    stage.cut_off.add(3)
    stage.decide(isr=(1, 2))
    sent = {"producer_id": 5, "producer_epoch": 0, "base_sequence": 0}
    stage.produce(1, b"expires", **sent)
    stage.wait(5)
    assert stage.fetch(1).result == Expired(1)
    stage.heal()
    assert (stage[3].log.start_offset, stage[3].log.end_offset) == (1, 1)
    stage.elect(3, isr=(1, 2, 3))
    assert stage.produce(3, b"expires", **sent).result == 0


def test_retention_reaches_the_followers_of_an_idle_partition():
    stage = Stage(retention_ms=1000)
    stage.produce(1, b"a")
    stage.wait(5)
    assert [shard.log.start_offset for shard in stage.shards.values()] == [1, 1, 1]


def test_a_follower_that_hears_of_an_election_before_the_leader_loses_no_time():
    stage = Stage()
    stage.elect(2, tell=[1, 3])
    stage.decide(tell=[2])
    assert stage.produce(2, b"a").result == 0


def test_a_follower_catches_up_over_a_link_too_slow_for_a_full_reply():
    stage = Stage(nodes=2, min_isr=1)
    stage.cut_off.add(2)
    stage.decide(isr=(1,))
    for _ in range(30):
        stage.produce(1, bytes(50_000))
    stage.largest_reply_bytes = 600_000
    stage.heal()
    stage.wait(10)
    assert stage[2].log.end_offset == 30


def test_a_follower_fetches_nothing_until_its_truncation_is_on_disk():
    stage = Stage()
    stage.cut_off.add(1)
    stage.produce(1, b"lost", wait_for_isr=False)
    stage.elect(2, isr=(2, 3))
    stage.produce(2, b"new")
    stage.slow_disks.add(1)
    stage.heal()
    assert (stage[1].log.last_epoch, stage[2].reports) == (0, [])

    stage.slow_disks.clear()
    stage.wait(0.25)
    assert contents(stage[1]) == contents(stage[2])
    assert 1 in stage[2].reports[-1].isr


def test_a_reply_in_the_turn_of_an_election_does_not_reach_the_new_leader(monkeypatch):
    stage, held = Stage(), []
    host = stage[2].host
    with monkeypatch.context() as holding:
        for name in ("update", "peer_request", "peer_response"):
            event = getattr(host, name)
            holding.setattr(host, name, lambda *a, event=event: held.append((event, a)))
        stage.produce(1, b"uncommitted")
        stage.elect(2, tell=[2, 3], isr=(2, 3))
    reply, *later = held
    for event, arguments in [*later, reply]:
        event(*arguments)
    stage.settle()
    assert stage.produce(2, b"new").result == 0
    assert contents(stage[3]) == contents(stage[2])
