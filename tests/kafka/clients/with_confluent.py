"""The roles of `roles.py`, played with confluent-kafka."""

import time

from confluent_kafka import Consumer, KafkaError, KafkaException, Producer, TopicPartition

from tests.kafka.clients.roles import POLL_SECONDS, SEND_INTERVAL_SECONDS

_STUCK_SECONDS = 20


def produce(role):
    def delivered(error, message):
        if error:
            role.fail(KafkaException(error))
        else:
            role.say("acknowledged", int(message.value()), message.partition(), message.offset())

    producer = Producer({"bootstrap.servers": role.servers, **role.order.settings})
    for value in role.values():
        producer.produce(role.order.topic, value, key=value, on_delivery=delivered)
        producer.poll(0)
        time.sleep(SEND_INTERVAL_SECONDS)
    producer.flush()


def consume(role):
    consumer = _member(role, role.order.settings)
    while role.polls_again():
        # Unlike `consume`, `poll` cannot return a record from before a revocation that it reported.
        if message := _checked(consumer.poll(POLL_SECONDS)):
            role.report("read", message.partition(), message.offset(), int(message.value()))
    consumer.close()


def copy(role):
    consumer = _member(role, {"enable.auto.commit": False})
    producers = [_transactional(role)]  # One that has hung would also hang when it is freed.
    while role.polls_again():
        if not (messages := list(map(_checked, consumer.consume(500, POLL_SECONDS)))):
            continue
        (producer := producers[-1]).begin_transaction()
        try:
            for message in messages:
                producer.produce(role.order.output, message.value(), key=message.key())
            ends = _places(role, {each.partition(): each.offset() + 1 for each in messages})
            _retrying(_send_offsets, producer, ends, consumer.consumer_group_metadata())
            if not role.aborts_this_one():
                _retrying(producer.commit_transaction)
                role.say("committed")
                continue
            producer.flush()
        except KafkaException as error:
            if not error.args[0].txn_requires_abort():
                raise
        except TimeoutError:
            producers.append(_transactional(role))  # which aborts the transaction
        if producer is producers[-1]:
            _retrying(producer.abort_transaction)
        role.say("aborted")
        starts = {each.partition(): each.offset() for each in reversed(messages)}
        for place in _places(role, starts):
            consumer.seek(place)
    consumer.close()


def _transactional(role):
    own = {"bootstrap.servers": role.servers, "transactional.id": role.order.name}
    producer = Producer(own | role.order.settings)
    _retrying(producer.init_transactions)
    return producer


def _send_offsets(producer, *offsets_and_group):
    """librdkafka can wait for ever on a coordinator that it has dropped, as the manual says."""
    try:
        producer.send_offsets_to_transaction(*offsets_and_group, _STUCK_SECONDS)
    except KafkaException as error:
        if error.args[0].code() == KafkaError._TIMED_OUT:
            raise TimeoutError from error
        raise


def _member(role, settings):
    consumer = Consumer(
        {"bootstrap.servers": role.servers, "group.id": role.order.group, **settings}
    )
    consumer.subscribe(
        [role.order.topic],
        on_assign=lambda _, partitions: role.moved("assigned", partitions),
        on_revoke=lambda _, partitions: role.moved("revoked", partitions),
    )
    return consumer


def _checked(message):
    if message is not None and message.error():
        raise KafkaException(message.error())
    return message


def _places(role, offsets):
    return [TopicPartition(role.order.topic, *place) for place in offsets.items()]


def _retrying(call, *arguments):
    while True:
        try:
            return call(*arguments)
        except KafkaException as error:
            if not error.args[0].retriable():
                raise
