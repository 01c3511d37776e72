"""Real Kafka clients read what the SDK wrote, to the very end."""

import asyncio
from contextlib import closing, suppress
from typing import NamedTuple
from uuid import uuid4

import aiokafka
import confluent_kafka
import kafka as kafka_python
import pytest

import mq
from mq.records import read_header
from tests.kafka.fetching import fetch_request, partitions_in
from tests.kafka.raw import RawClient
from tests.waiting import eventually

COMPACTED = {
    "cleanup.policy": "compact",
    "segment.ms": "100",
    "delete.retention.ms": "0",
    "min.cleanable.dirty.ratio": "0",
}


class Written(NamedTuple):
    topic: str
    values: list[bytes]
    end: int


def create(cluster, **config):
    topic = f"written-{uuid4().hex}"
    with mq.Admin(cluster.servers) as admin:
        admin.create_topic(topic, partitions=1, config=config)
    return topic


def transact(producer, topic, values, *, commit):
    with suppress(InterruptedError), producer.transaction():
        producer.send_many(topic, values, [value[:8] for value in values]).result()
        if not commit:
            raise InterruptedError


def numbered(start, stop, size):
    return [b"%8d" % number + uuid4().bytes * (size // 16) for number in range(start, stop)]


def look(cluster, topic, offset=0):
    with RawClient(cluster.kafka_address(1)) as client:
        return partitions_in(client.ask(fetch_request(topic, {0: offset})))[0]


@pytest.fixture(scope="module")
def transactions(kafka):
    """Committed and aborted ones in turn, compressed and not, and then one that stays open."""
    topic, values = create(kafka), []
    for compression in ("lz4", None):
        with mq.Producer(kafka.servers, transactional_id=topic, compression=compression) as writer:
            for commit in (False, True, False):
                batch = numbered(0, 300, 1000)
                transact(writer, topic, batch, commit=commit)
                values += batch if commit else []
    writer = mq.Producer(kafka.servers, transactional_id=topic, transaction_timeout=600)
    with writer, writer.transaction():
        yield Written(topic, values, writer.send(topic, b"open").result().offset)


@pytest.fixture(scope="module")
def aborted(kafka):
    """A read ends with its segment, so many responses in a row have no record."""
    topic = create(kafka, **{"segment.bytes": "64KiB"})
    with mq.Producer(kafka.servers, transactional_id=topic) as writer:
        with suppress(InterruptedError), writer.transaction():
            for _ in range(15):
                writer.send(topic, bytes(40_000)).result()
            raise InterruptedError
        transact(writer, topic, [b"kept"], commit=True)
    return Written(topic, [b"kept"], 18)


@pytest.fixture(scope="module")
def compacted(kafka):
    """It has gaps and thinned batches, and ends in a marker that has lost its record."""
    topic = create(kafka, **COMPACTED)
    first, second = numbered(0, 100, 1000), numbered(50, 100, 1000)
    with mq.Producer(kafka.servers, transactional_id=topic) as writer:
        transact(writer, topic, first, commit=True)
        transact(writer, topic, second, commit=True)
        transact(writer, topic, numbered(0, 100, 10), commit=False)

    def is_emptied():
        """The marker that stands for an empty batch has no time. A fetch brings nothing if
        compaction replaces the file as it is read."""
        batches = look(kafka, topic, 252).records
        return batches and read_header(batches).max_timestamp == 0

    eventually(is_emptied)
    return Written(topic, first[:50] + second, 253)


@pytest.fixture(scope="module")
def expired(kafka):
    topic, values = create(kafka, **{"segment.bytes": "64KiB", "retention.bytes": "64KiB"}), []
    with mq.Producer(kafka.servers) as writer:
        for value in numbered(0, 5, 50_000):
            writer.send(topic, value).result()
            values.append(value)
    eventually(lambda: look(kafka, topic, 4).log_start_offset == 3)
    return Written(topic, values[3:], 5)


def read_with_confluent(servers, topic, end):
    settings = {"bootstrap.servers": servers, "group.id": topic, "auto.offset.reset": "earliest"}
    strict = {"enable.partition.eof": True, "check.crcs": True, "enable.auto.commit": False}
    values = []
    with closing(confluent_kafka.Consumer(settings | strict | {"fetch.wait.max.ms": 20})) as reader:
        reader.assign([confluent_kafka.TopicPartition(topic, 0, 0)])
        while not (message := reader.poll(60)).error():
            values.append(message.value())
        assert (message.error().name(), message.offset()) == ("_PARTITION_EOF", end)
    return values


def read_with_kafka_python(servers, topic, end):
    reader = kafka_python.KafkaConsumer(
        bootstrap_servers=servers, isolation_level="read_committed", auto_offset_reset="earliest"
    )
    partition, values = kafka_python.TopicPartition(topic, 0), []

    def has_ended():
        values.extend(record.value for record in reader.poll(50).get(partition, ()))
        return reader.position(partition) == end

    with closing(reader):
        reader.assign([partition])
        reader.seek(partition, 0)
        eventually(has_ended)
        assert reader.end_offsets([partition]) == {partition: end}
    return values


def read_with_aiokafka(servers, topic, end):
    async def read():
        partition, values = aiokafka.TopicPartition(topic, 0), []
        settings = {"isolation_level": "read_committed", "auto_offset_reset": "earliest"}
        async with aiokafka.AIOKafkaConsumer(bootstrap_servers=servers, **settings) as reader:
            reader.assign([partition])
            reader.seek(partition, 0)
            while await reader.position(partition) != end:
                found = await reader.getmany(timeout_ms=50)
                values += [record.value for record in found.get(partition, ())]
        return values

    return asyncio.run(asyncio.wait_for(read(), 60))


@pytest.mark.parametrize("read", [read_with_confluent, read_with_kafka_python, read_with_aiokafka])
@pytest.mark.parametrize("log", ["transactions", "aborted", "compacted", "expired"])
def test_a_client_reads_the_committed_records_and_reaches_the_end(kafka, request, log, read):
    topic, values, end = request.getfixturevalue(log)
    assert read(kafka.kafka_servers, topic, end) == values
