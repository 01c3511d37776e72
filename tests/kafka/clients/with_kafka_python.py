"""The roles of `roles.py`, played with kafka-python."""

import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from kafka import ConsumerRebalanceListener, KafkaConsumer, KafkaProducer, OffsetAndMetadata
from kafka.errors import KafkaError

from tests.kafka.clients.roles import POLL_SECONDS, SEND_INTERVAL_SECONDS

_STUCK_SECONDS = 5


def produce(role):
    def delivered(value, stored):
        role.say("acknowledged", int(value), stored.partition, stored.offset)

    producer = KafkaProducer(bootstrap_servers=role.servers.split(","), **role.order.settings)
    for value in role.values():
        sent = producer.send(role.order.topic, value, key=value)
        sent.add_callback(partial(delivered, value)).add_errback(role.fail)
        time.sleep(SEND_INTERVAL_SECONDS)
    producer.flush()
    producer.close()


def consume(role):
    consumer = _member(role, **role.order.settings)
    while role.polls_again():
        for records in consumer.poll(POLL_SECONDS * 1000).values():
            for record in records:
                role.report("read", record.partition, record.offset, int(record.value))
    consumer.close()


def copy(role):
    """kafka-python 3.0 forgets a transaction's request if it cannot connect to the coordinator,
    and its caller waits for ever. Such a producer cannot even be closed: a new one fences it.

    On a busy machine a transaction may only be slow, so each that is given up doubles the wait.
    """
    consumer = _member(role, enable_auto_commit=False, isolation_level="read_committed")
    producer, seconds = _transactional(role), _STUCK_SECONDS
    while role.polls_again():
        if not (polled := consumer.poll(POLL_SECONDS * 1000)):
            continue
        try:
            membership = consumer.group_metadata()
            committed = _in_time(seconds, _transact, role, producer, polled, membership)
            seconds = _STUCK_SECONDS
            role.say("committed" if committed else "aborted")
        except TimeoutError:
            producer, committed, seconds = _transactional(role), False, 2 * seconds
        if not committed:
            for partition in consumer.assignment():
                consumer.seek(partition, consumer.committed(partition))
    consumer.close()
    producer.close()


def _transactional(role):
    seconds = _STUCK_SECONDS
    while True:
        producer = KafkaProducer(
            bootstrap_servers=role.servers.split(","), transactional_id=role.order.name
        )
        try:
            _in_time(seconds, producer.init_transactions)
            return producer
        except TimeoutError:
            seconds *= 2


def _transact(role, producer, polled, membership):
    """Return whether it was committed."""
    producer.begin_transaction()
    try:
        for records in polled.values():
            for record in records:
                producer.send(role.order.output, record.value, key=record.key)
        ends = {at: OffsetAndMetadata(got[-1].offset + 1, "", -1) for at, got in polled.items()}
        producer.send_offsets_to_transaction(ends, membership)
        if not role.aborts_this_one():
            producer.commit_transaction()
            return True
        producer.flush()
    except KafkaError:
        # After a fatal one the abort raises too.
        traceback.print_exc()
    producer.abort_transaction()
    return False


def _in_time(seconds, call, *arguments):
    return ThreadPoolExecutor(1).submit(call, *arguments).result(seconds)


def _member(role, **settings):
    class Listener(ConsumerRebalanceListener):
        def on_partitions_assigned(self, partitions):
            role.moved("assigned", partitions)

        def on_partitions_revoked(self, partitions):
            role.moved("revoked", partitions)

    consumer = KafkaConsumer(
        bootstrap_servers=role.servers.split(","), group_id=role.order.group, **settings
    )
    consumer.subscribe([role.order.topic], listener=Listener())
    return consumer
