"""What a consumer hands out after a transaction has failed, on real nodes."""

from collections import Counter

import pytest

import mq
from tests.waiting import eventually

pytestmark = pytest.mark.transport("tcp")


@pytest.fixture
def output(new_topic):
    return new_topic()


@pytest.fixture
def writer(cluster, output):
    with mq.Producer(cluster.servers, transactional_id=output) as made:
        yield made


@pytest.fixture
def source(new_topic, writer):
    """Partition 0 has a, b and c, and partition 1 has x, y and z, each before a marker."""
    name = new_topic(2)
    for pair in ("ax", "by", "cz"):
        with writer.transaction():
            for partition, value in enumerate(pair):
                writer.send(name, value, partition=partition)
    return name


@pytest.fixture
def consumer(cluster, source):
    with mq.Consumer(cluster.servers, source, group=source, commit="manual", until="end") as made:
        yield made


def joined(records):
    return b"".join(sorted(record.value for record in records)).decode()


def copy_the_rest(consumer, writer, output):
    for record in consumer:
        with writer.transaction(consumer):
            writer.send(output, record.value)


def test_passing_a_marker_does_not_make_up_for_a_poll(consumer, writer, source, output, read):
    first = next(consumer)
    place = source, first.partition
    with writer.transaction(consumer):
        writer.send(output, first.value)
    consumer.commit({place: 1})  # The marker had not been fetched yet, say.
    record = next(consumer)
    with pytest.raises(ZeroDivisionError), writer.transaction(consumer):
        _ = 1 / 0
    eventually(lambda: consumer.position(*place) == 2)
    with pytest.raises(mq.TransactionAborted, match="Poll again"), writer.transaction(consumer):
        writer.send(output, record.value)
    copy_the_rest(consumer, writer, output)
    assert joined(read(output)) == "abcxyz"


def test_a_seek_after_an_abort_can_be_committed(consumer, writer, source, output, read):
    record = next(consumer)
    with pytest.raises(ZeroDivisionError), writer.transaction(consumer):
        _ = 1 / 0
    consumer.seek(source, record.partition, record.offset + 1)
    with writer.transaction(consumer):
        writer.send(output, record.value)
    copy_the_rest(consumer, writer, output)
    assert joined(read(output)) == "abcxyz"


def test_run_retries_and_gives_up_handlers_that_use_transactions(
    consumer, writer, output, new_topic, read
):
    dead, tries = new_topic(), Counter()

    def handle(record):
        tries[record.value] += 1
        if tries.total() > 30:
            consumer.stop()
        with writer.transaction(consumer):
            writer.send(output, record.value).result()
            if record.value in b"cy" or (record.value in b"bz" and tries[record.value] == 1):
                raise ValueError("not this one")

    consumer.run(handle, retries=1, backoff=0, dead_letter=dead)
    assert (joined(read(output)), joined(read(dead))) == ("abxz", "cy")


def test_a_retried_record_that_ends_run_is_handed_out_again(consumer, writer, output, read):
    tries = []

    def handle(record):
        tries.append(record)
        if len(tries) == 1:
            with writer.transaction(consumer):
                raise ValueError("in the block")
        raise ValueError("before the block")

    with pytest.raises(ValueError, match="before the block"):
        consumer.run(handle, retries=1, backoff=0)
    copy_the_rest(consumer, writer, output)
    assert joined(read(output)) == "abcxyz"
