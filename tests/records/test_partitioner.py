import random

import pytest
from kafka.partitioner.default import murmur2 as kafka_murmur2

from mq.records import murmur2, partition_for
from tests.records.oracle import exact


def test_hashes_are_those_of_the_java_client():
    assert [murmur2(key) for key in (b"21", b"abc", b"foobar")] == [
        0xC5F2F8EC,
        0x1C94221B,
        0xD0E47BBE,
    ]


def test_keys_of_every_length_go_where_kafka_puts_them():
    rng = random.Random(0)
    for size in range(300):
        key, count = rng.randbytes(size), rng.randint(1, 10_000)
        assert partition_for(exact(key), count) == (kafka_murmur2(key) & 0x7FFFFFFF) % count


def test_a_topic_without_partitions_is_refused():
    with pytest.raises(ValueError, match="0 partitions"):
        partition_for(b"key", 0)
