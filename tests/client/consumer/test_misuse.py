"""Errors that are the program's, and that `run` must not blame on a record."""

from contextlib import closing

import pytest

import mq

pytestmark = pytest.mark.transport("tcp")


def in_a_transaction(consumer, producer, out):
    with producer.transaction(consumer):
        pass


def wrapped(consumer, producer, out):
    try:
        producer.send(out, b"v", partition=-1)
    except mq.Error as error:
        raise LookupError from error


def after_closing(consumer, producer, out):
    producer.close()
    producer.send(out, b"v")


MISUSES = {
    "a consumer that commits by itself": (in_a_transaction, mq.InvalidConfig),
    "a closed producer": (after_closing, mq.ClientClosed),
    "a misspelt topic": (lambda _, producer, out: producer.send("x" + out, b"v"), mq.UnknownTopic),
    "no serializer": (lambda _, producer, out: producer.send(out, {"a": 1}), TypeError),
    "no value": (lambda _, producer, out: producer.send(out), TypeError),
    "an unknown argument": (lambda consumer, *_: consumer.commit(wait=True), TypeError),
    "the cause of another error": (wrapped, LookupError),
}


@pytest.mark.parametrize("misuse", MISUSES)
def test_a_misuse_is_raised_at_once(cluster, filled, new_topic, join, read, committed, misuse):
    (act, raised), dead, handled = MISUSES[misuse], new_topic(), []
    consumer = join(filled(3), until="end")
    options = {"transactional_id": dead} if act is in_a_transaction else {}

    def handle(record):
        handled.append(record.offset)
        act(consumer, producer, dead)

    with closing(mq.Producer(cluster.servers, **options)) as producer, pytest.raises(raised):
        consumer.run(handle, dead_letter=dead, backoff=0)
    consumer.close()
    assert (handled, read(dead), committed()) == ([0], [], [0])


@pytest.mark.parametrize("handler", [mq.Record.json, int, lambda record: record.value + 1])
def test_a_handlers_own_errors_are_still_the_records(filled, new_topic, join, read, handler):
    dead = new_topic()
    join(filled(2), until="end").run(handler, dead_letter=dead, retries=0)
    assert len(read(dead)) == 2


def test_so_is_what_a_compiled_serializer_refuses(cluster, filled, new_topic, join, read):
    dead = new_topic()
    with mq.Producer(cluster.servers, serializer=str.encode) as producer:
        consumer = join(filled(2), until="end")
        consumer.run(lambda record: producer.send(dead, record.offset), dead_letter=dead, retries=0)
    assert len(read(dead)) == 2


def test_a_kind_that_is_named_as_transient_is_retried(filled, join):
    errors = [mq.UnknownTopic("not yet")]

    def handle(record):
        if errors:
            raise errors.pop()

    join(filled(1), until="end").run(handle, transient=mq.UnknownTopic, backoff=0)
    assert errors == []


def test_a_handler_that_cannot_take_a_record_is_refused(filled, new_topic, join):
    with pytest.raises(mq.InvalidConfig, match="one argument"):
        join(filled(1), until="end").run(
            lambda key, value: None, dead_letter=new_topic(), retries=0
        )
