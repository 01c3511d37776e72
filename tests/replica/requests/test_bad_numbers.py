"""No number that a client makes up crashes a shard or spoils its log."""

from itertools import product

from mq.protocol.errors import Error
from mq.records import stamp
from tests.records.batches import build_batch
from tests.replica.stage import Stage

EPOCHS = (-(1 << 31), -1, 0, 1, 2, (1 << 31) - 1)
OFFSETS = (-(1 << 63), -1, 0, 1, 3, 4, (1 << 63) - 1)


def stage_in_its_second_epoch():
    stage = Stage()
    stage.produce(1, b"a", b"b")
    stage.elect(1)
    stage.produce(1, b"c")
    return stage


def test_the_offset_and_leader_epoch_of_a_batch_are_the_leaders_to_give():
    stage = stage_in_its_second_epoch()
    for expected, (offset, epoch) in enumerate(product(OFFSETS, EPOCHS), 3):
        batch = build_batch([b"x"])
        stamp(batch, offset, epoch)
        result = stage.send(1, batch).result
        if isinstance(result, Error):
            result = stage.produce(1, b"x").result
        assert result == expected
    assert stage[2].log.end_of_epoch(1) == (1, expected + 1)


def test_any_position_and_any_time_is_answered():
    stage = stage_in_its_second_epoch()
    for offset, leader_epoch, last_epoch in product(OFFSETS, EPOCHS, EPOCHS):
        call = stage.fetch(1, offset, leader_epoch=leader_epoch, last_epoch=last_epoch)
        assert call.result is not None
    assert [stage.offsets(1, OFFSETS[n]).at_time for n in (0, -1)] == [0, 3]
    assert (stage.fetch(1).result, stage[1].reports) == ([b"a", b"b", b"c"], [])


def test_any_producer_numbers_are_stored_or_refused_and_the_log_opens_again():
    stage = stage_in_its_second_epoch()
    stored = 3
    for id, epoch, sequence, transactional in product(
        (-(1 << 63), -1, 0, (1 << 63) - 1), (-2, -1, 0, 32767), (-1, 0, (1 << 31) - 1), (0, 1)
    ):
        numbers = {"producer_id": id, "producer_epoch": epoch, "base_sequence": sequence}
        result = stage.produce(1, b"x", transactional=transactional, **numbers).result
        assert isinstance(result, Error) or result <= stored
        stored += result == stored
    assert stage[2].host.close()
    stage[2].boot()
    stage.elect(2)
    assert stage.offsets(2).stable == stored
