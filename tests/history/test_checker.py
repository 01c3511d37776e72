import pickle

import pytest

from tests.history.checker import MAX_EXAMPLES, Kind, check
from tests.history.history import History, send_id, tag


def acknowledged(count):
    """A history in which one producer's sends lie at offsets 0, 1, ... of partition 0."""
    history = History()
    producer = history.add_producer()
    sends = [producer.invoke() for _ in range(count)]
    for offset, send in enumerate(sends):
        producer.acknowledge(send, 0, offset)
    return history, sends


def read(reads, records, partition=0):
    for offset, send in records:
        reads.read(partition, offset, tag(send) + b"padding")


def kinds(history):
    return {anomaly.kind for anomaly in check(history)}


def test_a_clean_history_passes_also_after_a_trip_between_processes():
    history = History()
    one, two = history.add_producer(), history.add_producer()
    first, landed, vanished, refused, last, pending = (one.invoke() for _ in range(6))
    other, elsewhere = two.invoke(), two.invoke()
    one.acknowledge(first, 0, 0)
    two.acknowledge(other, 0, 1)
    one.fail(landed, maybe_written=True)
    one.fail(vanished, maybe_written=True)
    one.fail(refused, maybe_written=False)
    one.acknowledge(last, 0, 5)
    two.acknowledge(elsewhere, 1, 0)
    log = [(0, first), (1, other), (2, landed), (5, last), (6, pending)]
    consumer = history.add_consumer("reader")
    read(consumer, log[:2])
    read(consumer, [(0, elsewhere)], partition=1)
    read(consumer, log[2:4])
    read(history.final, log)
    read(history.final, [(0, elsewhere)], partition=1)
    assert check(pickle.loads(pickle.dumps(history))) == []


def test_an_acknowledged_send_that_the_final_read_passes_is_lost():
    history, (a, _, c) = acknowledged(3)
    read(history.final, [(0, a), (2, c)])
    assert kinds(history) == {Kind.LOST, Kind.SKIPPED}
    assert str(check(history)[0]) == "lost: send 1 of producer 0 was at partition 0 offset 1"


@pytest.mark.parametrize("kept", [0, 2])
def test_an_acknowledged_send_beyond_the_final_read_is_unseen(kept):
    history, sends = acknowledged(3)
    read(history.final, enumerate(sends[:kept]))
    assert kinds(history) == {Kind.UNSEEN}


def test_a_record_that_was_read_must_stay_even_if_never_acknowledged():
    history = History()
    read(history.add_consumer("reader"), [(0, history.add_producer().invoke())])
    assert kinds(history) == {Kind.UNSEEN}


def test_retention_excuses_only_what_lies_below_its_offset():
    history, sends = acknowledged(3)
    read(history.final, [(2, sends[2])])
    history.retained_from[0] = 2
    assert kinds(history) == set()
    history.retained_from[0] = 1
    assert kinds(history) == {Kind.LOST}


@pytest.mark.parametrize(("partition", "offset"), [(0, 2), (1, 0)])
def test_one_send_in_two_places_is_a_duplicate(partition, offset):
    history, sends = acknowledged(2)
    read(history.final, enumerate(sends))
    read(history.final, [(offset, sends[0])], partition)
    assert kinds(history) == {Kind.DUPLICATE}


def test_two_sends_acknowledged_at_one_offset_are_inconsistent():
    history, sends = acknowledged(1)
    rival = history.add_producer()
    rival.acknowledge(rival.invoke(), 0, 0)
    read(history.final, enumerate(sends))
    assert kinds(history) == {Kind.INCONSISTENT_OFFSET}


def test_a_send_overwritten_by_another_is_inconsistent_and_lost():
    history, _ = acknowledged(1)
    read(history.final, [(0, history.add_producer().invoke())])
    assert kinds(history) == {Kind.INCONSISTENT_OFFSET, Kind.LOST}


def test_a_later_send_that_lands_first_is_reordered():
    history = History()
    producer = history.add_producer()
    earlier, later = producer.invoke(), producer.invoke()
    read(history.final, [(0, later), (1, earlier)])
    assert kinds(history) == {Kind.REORDERED}


@pytest.mark.parametrize(
    ("before", "after", "kind"), [(0, 2, Kind.SKIPPED), (2, 1, Kind.REWOUND), (1, 1, Kind.REWOUND)]
)
@pytest.mark.parametrize("seek", ["none", "exact", "reassigned", "other partition"])
def test_a_consumer_jumps_only_by_a_seek(before, after, kind, seek):
    history, sends = acknowledged(3)
    read(history.final, enumerate(sends))
    consumer = history.add_consumer("reader")
    read(consumer, [(before, sends[before])])
    if seek != "none":
        consumer.seek(int(seek == "other partition"), None if seek == "reassigned" else after)
    read(consumer, [(after, sends[after])])
    assert kinds(history) == (set() if seek in ("exact", "reassigned") else {kind})


def test_a_consumer_that_lands_beyond_its_seek_skipped():
    history, sends = acknowledged(2)
    read(history.final, enumerate(sends))
    consumer = history.add_consumer("reader")
    consumer.seek(0, 0)
    read(consumer, [(1, sends[1])])
    assert kinds(history) == {Kind.SKIPPED}


def test_reading_a_send_that_certainly_failed_is_an_aborted_read():
    history = History()
    producer = history.add_producer()
    send = producer.invoke()
    producer.fail(send, maybe_written=False)
    read(history.final, [(0, send)])
    assert kinds(history) == {Kind.ABORTED_READ}


@pytest.mark.parametrize("send", [send_id(0, 1), send_id(7, 0), 2**64 - 1])
def test_a_value_that_nobody_sent_is_a_phantom(send):
    history, sends = acknowledged(1)
    read(history.final, enumerate([*sends, send]))
    assert kinds(history) == {Kind.PHANTOM}


def test_a_flood_of_one_anomaly_is_cut_short():
    history, _ = acknowledged(10 * MAX_EXAMPLES)
    assert len(check(history)) == MAX_EXAMPLES
