"""Transactions whose marker a partition has lost with its tail."""

import pytest

from mq.protocol import produce
from mq.protocol.wire import Kind
from tests.coordinator.transactions.stage import Stage
from tests.log.rig import in_transaction
from tests.records.batches import build_batch


@pytest.fixture
def stage():
    return Stage()


def leave_unmarked(stage, ticket, value, number=1):
    """Give a partition a batch of the transaction, as if its marker had come and been lost."""
    batch = build_batch([value], **in_transaction(ticket.producer_id, ticket.epoch, 0))
    body = produce.encode_coordinator_request(
        stage.epoch, [(stage.partition(number, "results"), batch)]
    )
    assert isinstance(
        stage.call(1, Kind.COORDINATOR_PRODUCE, body, produce.decode_reply).result[0], int
    )


@pytest.mark.parametrize("event", ["publish", "take_over"])
@pytest.mark.parametrize(
    ("outcomes", "kept"), [([True], [b"hanging"]), ([False], []), ([False, True], [])]
)
def test_a_lost_marker_is_written_again(stage, event, outcomes, kept):
    producer, other = stage.producer(), stage.producer("other")
    stage.wait(1)
    leave_unmarked(stage, producer.ticket, b"hanging")
    for commit in outcomes:
        producer.send(b"elsewhere", 0)
        producer.end(commit)
    other.send(b"behind it", 1)
    other.end()
    assert stage.results(1) == []
    getattr(stage, event)()
    stage.wait(1)
    assert stage.results(1) == [*kept, b"behind it"]
    assert sum("has lost the end" in line for line in stage.log) == 1


def test_an_open_transaction_is_not_taken_for_hanging(stage):
    producer = stage.producer()
    producer.send(b"slow")
    stage.take_over()
    stage.wait(2)
    assert producer.end() == "committed"
    assert stage.results() == [b"slow"]
    assert not any("has lost the end" in line for line in stage.log)
