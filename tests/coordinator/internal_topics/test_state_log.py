import pytest

from mq.protocol import produce
from mq.protocol.control import DescribeCoordinator
from mq.protocol.errors import (
    Busy,
    CorruptRecord,
    InvalidRequest,
    NotCoordinator,
    Unavailable,
    UnsupportedVersion,
)
from mq.protocol.groups import JoinGroup, ListGroups, MemberIdentity
from mq.protocol.wire import Kind
from mq.records import BatchBuilder, headers, set_producer
from tests.coordinator.groups.stage import Stage
from tests.coordinator.rig import Rig


def write(stage, key, value, epoch=None):
    builder = BatchBuilder(1000)
    builder.append(value, key)
    batch = builder.finish()
    set_producer(batch, -1, -1, -1)
    body = produce.encode_coordinator_request(epoch or stage.epoch, [(stage.state.id, batch)])
    return stage.call(
        1, Kind.COORDINATOR_PRODUCE, body, lambda body: produce.decode_reply(body)[0]
    ).result


def test_users_cannot_write_an_internal_topic():
    result = Stage().produce(1, b"forged").result
    assert isinstance(result, InvalidRequest)
    assert "read but not write" in str(result)


def test_a_deposed_coordinator_stores_nothing_more():
    stage = Stage()
    member = stage.join()
    member.commit({0: 1})
    stage.take_over(old_one_lives=True)
    with pytest.raises(NotCoordinator):
        stage.ask(member.committing({0: 2}), stage.deposed[0])
    stage.take_over()
    assert stage.offsets() == {0: 1}


def test_a_new_coordinator_serves_only_once_the_leader_shuts_out_the_old_one():
    stage = Stage()
    member = stage.join()
    member.alive = False
    stage.take_over(old_one_lives=True, tell=())
    early = stage.submit(ListGroups())
    stage.wait(0.5)
    stage.ask(member.committing({0: 2}), stage.deposed[0])
    assert early.result is None
    stage.publish()
    assert stage.offsets() == {0: 2}


def test_a_coordinator_without_its_lease_serves_until_it_finds_itself_fenced():
    stage = Stage()
    member = stage.join()
    stage.term.sure_of_lease = False
    stage.wait(3)
    assert member.commit({0: 1}).refused == ()
    stage.take_over(old_one_lives=True)
    stage.wait(1.25)
    with pytest.raises(NotCoordinator):
        stage.ask(member.heartbeat(), stage.deposed[0])


def test_a_write_is_stored_once_through_lost_answers_and_a_change_of_leader():
    stage = Stage(nodes=3)
    member = stage.join()
    before = len(stage.offsets_records())
    stage.answers_lost = True
    calls = [stage.submit(member.committing({0: offset})) for offset in (1, 2)]
    stage.wait(1.5)
    stage.answers_lost = False
    stage.elect(2)
    stage.wait(1.5)
    assert [call.result.refused for call in calls] == [(), ()]
    assert len(stage.offsets_records()) == before + 2
    stage.take_over()
    assert stage.offsets() == {0: 2}


def test_commits_that_arrive_during_a_write_share_the_next():
    stage = Stage()
    member = stage.join()
    for offset in range(50):
        stage.submit(member.committing({0: offset}), run=False)
    stage.run()
    stage.wait(2.5)  # An idle log writes out its tail.
    (segment,) = stage[1].segment_files()
    assert [header.count for header in headers(stage[1].disk.contents(segment))][-2:] == [1, 49]


def test_writes_go_on_after_the_leader_has_forgotten_an_idle_coordinator():
    stage = Stage()
    stage.join().leave()
    for _ in range(2):
        stage.now += 2 * 3600
        stage.wait(0.25)
    assert stage.join().commit({0: 1}).refused == ()


def test_commits_go_on_in_the_reserve_of_a_full_disk():
    stage = Stage(nodes=2)
    member = stage.join()
    for shard in stage.shards.values():
        shard.disk.capacity_bytes = 900 << 10
    stage.wait(1.5)
    assert member.commit({0: 1}).refused == ()


def test_a_replay_comes_in_slices(monkeypatch):
    monkeypatch.setattr("mq.coordinator.internal_topics.state_log.SLICE_BYTES", 300)
    stage = Stage()
    member = stage.join()
    for offset in range(20):
        member.commit({offset % 4: offset})
    stage.take_over()
    assert stage.offsets() == {0: 16, 1: 17, 2: 18, 3: 19}


def test_a_stalled_state_log_says_why_and_takes_no_more_than_its_bound(monkeypatch):
    monkeypatch.setattr("mq.coordinator.internal_topics.service.MAX_BACKLOG_BYTES", 1000)
    stage = Stage(nodes=3)
    member = stage.join()
    stage.decide(isr=(1,))
    calls = [stage.submit(member.committing({0: offset})) for offset in range(20)]
    assert isinstance(calls[-1].result, Busy)
    stage.wait(4.25)
    assert isinstance(calls[0].result, Unavailable)
    assert "1 of its replicas in sync" in str(calls[0].result)
    stage.decide(isr=(1, 2, 3))
    stage.wait(0.5)
    assert member.commit({0: 99}).refused == ()


@pytest.mark.parametrize(
    ("key", "value", "error"),
    [
        (b'["group","g"]', b"[3,{}]", UnsupportedVersion),
        (b'["novelty","g"]', b"[1,{}]", UnsupportedVersion),
        (b'["group","g"]', b"[1,\xff", CorruptRecord),
    ],
)
def test_a_record_that_cannot_be_read_stops_groups_and_is_named(key, value, error):
    stage = Stage()
    offset = write(stage, key, value)
    stage.take_over()
    with pytest.raises(error, match=f"Offset {offset} of __offsets"):
        stage.ask(ListGroups())


def test_the_coordinator_s_status_has_what_a_stalled_state_log_refuses_with():
    rig = Rig()  # No shard answers there.
    assert rig.ask(DescribeCoordinator()).group_error is None
    rig.submit(JoinGroup(MemberIdentity("billing", "m", None), "host:1", ("orders",), 3000, 10_000))
    rig.run(6)
    status = rig.ask(DescribeCoordinator())
    assert "waiting for the topic __offsets" in status.group_error
    assert status.transaction_error is None
