"""Real producers, with the SDK as their reader, and the reverse."""

import asyncio
from contextlib import contextmanager

import aiokafka
import confluent_kafka
import kafka as kafka_python
import pytest

import mq
from tests.kafka.producing import new_topic, records_of, values_of

ROWS = [
    (b"k", b"text " * 20_000, [("name", b"value"), ("name", b""), ("é", None)]),
    (None, b"", []),
    (b"", None, []),
]


@contextmanager
def confluent_producer(servers, codec=None):
    settings = {"enable.idempotence": True, "compression.type": codec or "none"}
    producer = confluent_kafka.Producer({"bootstrap.servers": servers, **settings})

    def deliver(topic, rows):
        errors = []
        for key, value, headers in rows:
            producer.produce(
                topic, value, key, headers=headers, on_delivery=lambda e, _: errors.append(e)
            )
        producer.flush(60)
        assert list(map(str, errors)) == ["None"] * len(rows)

    yield deliver


@contextmanager
def python_producer(servers, codec=None):
    producer = kafka_python.KafkaProducer(
        bootstrap_servers=servers, compression_type=codec, enable_idempotence=True
    )

    def deliver(topic, rows):
        for sent in [producer.send(topic, value, key, headers) for key, value, headers in rows]:
            sent.get(60)

    try:
        yield deliver
    finally:
        producer.close()


@contextmanager
def aio_producer(servers, codec=None):
    async def start():
        producer = aiokafka.AIOKafkaProducer(
            bootstrap_servers=servers, compression_type=codec, enable_idempotence=True
        )
        await producer.start()
        return producer

    async def deliver(topic, rows):
        await asyncio.gather(*[await producer.send(topic, v, k, headers=h) for k, v, h in rows])

    with asyncio.Runner() as runner:
        producer = runner.run(start())
        try:
            yield lambda topic, rows: runner.run(deliver(topic, rows))
        finally:
            runner.run(producer.stop())


def confluent_rows(servers, topic):
    consumer = confluent_kafka.Consumer({"bootstrap.servers": servers, "group.id": topic})
    consumer.assign([confluent_kafka.TopicPartition(topic, 0, 0)])
    messages = consumer.consume(len(ROWS), 60)
    consumer.close()
    return [(message.key(), message.value(), message.headers() or []) for message in messages]


def python_rows(servers, topic):
    consumer = kafka_python.KafkaConsumer(
        topic, bootstrap_servers=servers, auto_offset_reset="earliest"
    )
    records = [next(consumer) for _ in ROWS]
    consumer.close()
    return [(record.key, record.value, list(record.headers)) for record in records]


def aio_rows(servers, topic):
    async def read():
        async with aiokafka.AIOKafkaConsumer(
            topic, bootstrap_servers=servers, auto_offset_reset="earliest"
        ) as consumer:
            return [await consumer.getone() for _ in ROWS]

    return [(record.key, record.value, list(record.headers)) for record in asyncio.run(read())]


@pytest.mark.parametrize(
    ("producer", "codec"),
    [
        *[(confluent_producer, codec) for codec in ("gzip", "snappy", "lz4", "zstd")],
        *[(aio_producer, codec) for codec in ("gzip", "snappy", "lz4", "zstd")],
        *[(python_producer, codec) for codec in ("gzip", "lz4")],
    ],
)
def test_the_sdk_reads_what_a_kafka_client_has_compressed(kafka, producer, codec):
    topic = new_topic(kafka)
    rows = [(key, value, [h for h in headers if h[1] is not None]) for key, value, headers in ROWS]
    with producer(kafka.kafka_servers, codec) as deliver:
        deliver(topic, rows)
    assert [(r.key, r.value, list(r.headers)) for r in records_of(kafka, topic)] == rows
    with mq.Admin(kafka.servers) as admin:
        assert admin.describe_topic(topic).partitions[0].size_bytes < 20_000


@pytest.mark.parametrize("read", [confluent_rows, python_rows, aio_rows])
def test_kafka_clients_read_what_the_sdk_has_compressed(kafka, read):
    topic = new_topic(kafka)
    with mq.Producer(kafka.servers, compression="lz4") as producer:
        for key, value, headers in ROWS:
            producer.send(topic, value, key, headers=headers)
    assert read(kafka.kafka_servers, topic) == ROWS


@pytest.mark.parametrize("producer", [confluent_producer, python_producer, aio_producer])
def test_an_idempotent_producer_goes_on_where_it_is_no_longer_remembered(kafka, producer):
    topic = new_topic(kafka)
    values = [b"%d," % number * 2000 for number in range(40)]
    with producer(kafka.kafka_servers) as deliver, mq.Admin(kafka.servers) as admin:
        deliver(topic, [(None, b"before", [])])
        admin.delete_topic(topic)
        admin.create_topic(topic)
        deliver(topic, [(None, value, []) for value in values])
    assert values_of(kafka, topic) == values
