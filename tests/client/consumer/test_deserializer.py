"""`deserializer=` and `key_deserializer=`, and the records that they refuse."""

import json

import pytest

import mq
from tests.client.consumer.members import offsets, take

pytestmark = pytest.mark.transport("tcp")

STORED = [b"0", b"1", b"{", b"3"]


@pytest.fixture
def spoilt(new_topic, producer):
    producer.send_many(name := new_topic(), STORED, keys=list("abcd")).result()
    return name


def test_keys_and_values_are_converted_unless_they_are_none(new_topic, producer, read):
    producer.send_many(name := new_topic(), [b'{"a": 1}', None], keys=[None, "k"]).result()
    records = read(name, deserializer=json.loads, key_deserializer=bytes.decode)
    assert [(r.key, r.value) for r in records] == [(None, {"a": 1}), ("k", None)]
    assert [record.raw for record in records] == read(name)


@pytest.mark.parametrize("commit", ["after", "before"])
@pytest.mark.parametrize("singly", [True, False])
def test_a_bad_record_is_raised_after_the_good_ones_and_is_not_passed(
    spoilt, join, committed, commit, singly
):
    consumer = join(spoilt, deserializer=json.loads, commit=commit)
    assert [r.value for r in (take(consumer, 2) if singly else consumer.poll(30))] == [0, 1]
    for _ in range(2):
        with pytest.raises(mq.DeserializationError, match="value at offset 2") as raised:
            next(consumer) if singly else consumer.poll(30)
    assert raised.value.record.value == b"{"
    assert isinstance(raised.value.__cause__, json.JSONDecodeError)
    consumer.close()
    assert committed() == [2]


def test_a_seek_passes_a_bad_record(cluster, spoilt):
    with mq.Consumer(cluster.servers, spoilt, start=2, deserializer=json.loads) as consumer:
        with pytest.raises(mq.DeserializationError, match=rf"seek\('{spoilt}', 0, 3\)"):
            consumer.poll(30)
        consumer.seek(spoilt, 0, 3)
        assert next(consumer).value == 3


def test_an_interrupted_deserializer_skips_nothing(spoilt, join):
    interruptions = [KeyboardInterrupt]

    def convert(value):
        if value == b"3" and interruptions:
            raise interruptions.pop()
        return value

    consumer = join(spoilt, deserializer=convert)
    with pytest.raises(KeyboardInterrupt):
        consumer.poll(30)
    assert offsets(consumer.poll(30)) == [0, 1, 2, 3]


def test_dead_letters_keep_the_stored_bytes(spoilt, new_topic, join, read):
    dead, handled = new_topic(), []

    def handle(record):
        handled.append((record.key, record.value))
        assert record.value != 3

    consumer = join(spoilt, deserializer=json.loads, key_deserializer=bytes.decode, until="end")
    consumer.run(handle, dead_letter=dead, retries=0)
    letters = [mq.DeadLetter.of(record) for record in read(dead)]
    assert handled == [("a", 0), ("b", 1), ("d", 3)]
    assert [letter.record for letter in letters] == read(spoilt)[2:]
    assert "JSONDecodeError" in letters[0].error


def test_a_deserializers_transient_error_is_retried(filled, join):
    errors, handled = [ConnectionError()] * 2, []

    def convert(value):
        if errors:
            raise errors.pop()
        return value.decode()

    consumer = join(filled(1), deserializer=convert, until="end")
    consumer.run(handled.append, retries=0, backoff=0, transient=ConnectionError)
    assert [record.value for record in handled] == ["0:0"]


async def later(value): ...


@pytest.mark.parametrize("function", ["json", later, lambda topic, value: value])
@pytest.mark.parametrize("kind", [mq.Consumer, mq.aio.Consumer])
def test_what_cannot_deserialize_is_refused(kind, function):
    with pytest.raises(mq.InvalidConfig, match="key_deserializer is"):
        kind(topics="t", key_deserializer=function)
