"""A partition's part in a transaction: being added, markers, and what readers see."""

import pytest

from mq.protocol.control import OpenTransaction
from mq.protocol.errors import (
    Busy,
    CorruptRecord,
    DiskFull,
    Fenced,
    InvalidRequest,
    NotEnrolled,
    NotLeader,
    Unconfirmed,
)
from mq.replica import transactions
from tests.log.rig import in_transaction, marker
from tests.replica.stage import Stage

ID = 5


def begin(stage, value, epoch=0, producer_id=ID):
    assert stage.add_partition(stage.state.leader, producer_id, epoch) is None
    return write(stage, value, epoch, producer_id=producer_id)


def write(stage, value, epoch=0, sequence=0, producer_id=ID, client=None):
    options = in_transaction(producer_id, epoch, sequence)
    return stage.produce(stage.state.leader, value, client=client, **options).result


def end(stage, epoch=0, *, producer_id=ID, **options):
    return stage.coordinator_produce(stage.state.leader, marker(producer_id, epoch, **options))


def committed(stage):
    return stage.fetch(stage.state.leader, committed=True).result


def test_a_reader_of_committed_records_waits_for_the_outcome_and_sees_no_aborted_one():
    stage = Stage()
    begin(stage, b"aborted")
    begin(stage, b"committed", producer_id=6)
    stage.produce(1, b"plain")
    end(stage, commit=True, producer_id=6)
    poll = stage.fetch(1, committed=True, wait_ms=5000)
    assert poll.result is None
    assert stage.fetch(1).result == [b"aborted", b"committed", b"plain"]
    offsets = stage.offsets(1)
    assert (offsets.stable, offsets.end) == (0, 4)
    assert offsets.transactions == (OpenTransaction(ID, 0, 0),)

    end(stage, commit=False)
    assert poll.result == [b"committed", b"plain"]
    stage.elect(2)
    assert committed(stage) == [b"committed", b"plain"]


def test_a_first_batch_needs_its_partition_added_in_its_own_epoch_under_this_leader():
    stage = Stage()
    assert isinstance(write(stage, b"a"), NotEnrolled)
    stage.add_partition(1, ID, epoch=0)
    assert isinstance(write(stage, b"a", epoch=1), NotEnrolled)
    stage.elect(2)
    assert isinstance(stage.add_partition(1, ID), NotLeader)
    stage.elect(1)
    assert isinstance(write(stage, b"a"), NotEnrolled)
    assert begin(stage, b"a") == 0


def test_an_open_transaction_need_not_add_its_partition_again_after_an_election():
    stage = Stage()
    begin(stage, b"a")
    stage.elect(2)
    assert write(stage, b"a") == 0
    assert write(stage, b"b", sequence=1) == 1


def test_a_shard_forgets_the_partitions_that_were_added_first(monkeypatch):
    monkeypatch.setattr(transactions, "_MAX_ADDED", 2)
    stage = Stage()
    for producer_id in range(3):
        stage.add_partition(1, producer_id)
    assert isinstance(write(stage, b"a", producer_id=0), NotEnrolled)
    assert write(stage, b"a", producer_id=1) == 0


def test_a_late_write_is_fenced_even_where_the_producer_never_wrote():
    stage = Stage()
    stage.add_partition(1, ID)
    end(stage, commit=False)
    assert isinstance(write(stage, b"late"), Fenced)
    stage.elect(2)
    assert isinstance(stage.add_partition(2, ID), Fenced)
    assert isinstance(write(stage, b"late"), Fenced)


def test_a_late_marker_cannot_end_the_next_transaction():
    stage = Stage()
    begin(stage, b"first")
    end(stage, commit=True)
    begin(stage, b"second", epoch=1)
    assert isinstance(end(stage, commit=True).result, int)
    assert (stage.offsets(1).end, committed(stage)) == (3, [b"first"])


@pytest.mark.parametrize("leader", [1, 2])
@pytest.mark.parametrize("commit", [True, False])
def test_a_late_marker_cannot_end_the_next_round_of_its_epoch(leader, commit):
    stage = Stage()
    begin(stage, b"first")
    end(stage, commit=commit, round=0)
    stage.add_partition(1, ID, round=1)
    assert end(stage, commit=commit, round=0).result == 1
    if not commit:
        assert isinstance(write(stage, b"second", sequence=1, client=b"live"), Unconfirmed)
    assert write(stage, b"second", sequence=1, client=b"live") == 2
    stage.elect(leader)
    end(stage, commit=commit, round=0)
    offsets = stage.offsets(leader)
    assert (offsets.stable, offsets.end) == (2, 3)
    end(stage, commit=not commit, round=1)
    assert committed(stage) == [b"first" if commit else b"second"]


@pytest.mark.parametrize("leader", [1, 2])
def test_adding_a_partition_does_not_outlive_its_round(leader):
    stage = Stage()
    begin(stage, b"first")
    stage.add_partition(1, ID)
    end(stage, commit=False, round=0)
    stage.elect(leader)
    assert isinstance(write(stage, b"late", sequence=1), NotEnrolled)
    stage.add_partition(leader, ID)
    assert isinstance(write(stage, b"late", sequence=1), NotEnrolled)
    assert write(stage, b"first") == 0


@pytest.mark.parametrize("leader", [1, 2])
def test_the_first_batch_after_an_abort_must_come_twice_in_its_round_and_connection(leader):
    stage = Stage()
    for round in range(2):
        end(stage, commit=False, round=round)
        stage.elect(leader)
        stage.add_partition(leader, ID, round=round + 1)
        for client in (b"one", b"another", b"one"):
            assert isinstance(write(stage, b"a", client=client), Unconfirmed)
    assert write(stage, b"a", client=b"one") == 2
    assert write(stage, b"b", sequence=1) == 3


def test_nothing_else_from_a_producer_joins_its_open_transaction():
    stage = Stage()
    begin(stage, b"first")
    plain = in_transaction(ID, sequence=1) | {"transactional": False}
    assert isinstance(stage.produce(1, b"plain", **plain).result, InvalidRequest)
    assert isinstance(begin(stage, b"second", epoch=1), Busy)
    end(stage, commit=False)
    assert write(stage, b"second", epoch=1) == 2


def test_a_marker_and_its_repeat_are_answered_once_it_is_committed():
    stage = Stage()
    begin(stage, b"a")
    stage.cut_off = {3}
    calls = [end(stage, commit=True), end(stage, commit=True)]
    assert ([call.result for call in calls], committed(stage)) == ([None, None], [])
    stage.heal()
    assert ([call.result for call in calls], committed(stage)) == ([1, 1], [b"a"])


def test_a_marker_that_an_election_cuts_off_leaves_the_transaction_open():
    stage = Stage()
    begin(stage, b"a")
    stage.cut_off = {1}
    end(stage, commit=False)
    stage.elect(2, isr=(2, 3))
    stage.produce(2, b"plain")
    stage.heal()
    stage.elect(1, isr=(1, 2, 3))
    assert stage.offsets(1).transactions == (OpenTransaction(ID, 0, 0),)


def test_only_the_current_coordinator_adds_partitions_and_writes_markers():
    stage = Stage()
    begin(stage, b"a")
    stale = marker(ID, 0, commit=True, coordinator_epoch=0)
    assert isinstance(stage.add_partition(1, 6, coordinator_epoch=0), Fenced)
    assert isinstance(stage.coordinator_produce(1, stale, coordinator_epoch=0).result, Fenced)
    assert isinstance(stage.coordinator_produce(1, stale).result, CorruptRecord)
    assert isinstance(stage.send(1, marker(ID, 0, commit=True)).result, CorruptRecord)
    assert stage.offsets(1).end == 1


@pytest.mark.parametrize("commit", [True, False])
def test_a_transaction_ends_on_full_disks(commit):
    stage = Stage()
    begin(stage, b"a")
    for shard in stage.shards.values():
        shard.disk.capacity_bytes = shard.disk.used_bytes() + 100_000
    stage.wait(1.5)
    stage.decide()
    assert isinstance(write(stage, b"b", sequence=1), DiskFull)
    assert end(stage, commit=commit).result == 1


@pytest.mark.parametrize("slow", [1, 3])
def test_a_transaction_is_synced_everywhere_whatever_its_topic_and_producer_ask_for(slow):
    stage = Stage(flush_messages=-1)
    stage.add_partition(1, 5)
    for write in (
        lambda: stage.produce(1, b"a", wait_for_isr=False, **in_transaction(5)),
        lambda: stage.coordinator_produce(1, marker(5, 0, commit=True)),
    ):
        stage.slow_disks.add(slow)
        call = write()
        assert call.result is None
        stage.slow_disks.clear()
        stage.settle()
        assert isinstance(call.result, int)
    for shard in stage.shards.values():
        shard.disk.crash()
        shard.boot()
    stage.elect(slow)
    assert stage.fetch(slow, committed=True).result == [b"a"]
