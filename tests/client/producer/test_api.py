"""`Producer` on real nodes."""

import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import mq
from mq.records import partition_for
from mq.testing import Cluster
from tests.waiting import eventually

pytestmark = pytest.mark.transport("tcp", "shm")


@pytest.mark.parametrize(("acks", "compression"), [("all", None), (1, "lz4"), (0, None)])
def test_records_arrive_in_order(cluster, new_topic, read, acks, compression):
    name, values = new_topic(), [b"%d" % n * (n % 300) for n in range(5000)]
    with mq.Producer(cluster.servers, acks=acks, compression=compression) as producer:
        last = [producer.send(name, value) for value in values][-1]
    assert last.result().offset == (None if acks == 0 else 4999)
    assert [record.value for record in read(name)] == values


def test_every_field_arrives_as_it_was_when_sent(producer, new_topic, read):
    name, changing = new_topic(), bytearray(b"before")
    receipt = producer.send(name, changing, "kéy", headers={"h": "1"}, timestamp=123).result()
    for value in changing, memoryview(b"a-b-")[::2], "text", b"", bytearray(), None:
        producer.send(name, value)
    changing[:] = b"after"
    producer.flush()

    first, *others = read(name)
    assert receipt == mq.Receipt(name, 0, 0, 123)
    assert (first.key, first.headers, first.timestamp) == ("kéy".encode(), [("h", b"1")], 123)
    assert [record.value for record in others] == [b"before", b"ab", b"text", b"", b"", None]


def test_a_serializer_sees_only_values_and_never_none(cluster, new_topic, read):
    name = new_topic()
    with mq.Producer(cluster.servers, serializer=json.dumps) as producer:
        producer.send_many(name, [{"a": 1}, None], keys=["k", None])
    assert [(r.key, r.value) for r in read(name)] == [(b"k", b'{"a": 1}'), (None, None)]


def test_keys_choose_partitions_and_records_without_one_spread(producer, new_topic):
    name, keys = new_topic(5), [b"%d" % n for n in range(200)]
    deliveries = [producer.send(name, b"", key) for key in keys]
    assert [d.result().partition for d in deliveries] == [partition_for(key, 5) for key in keys]
    assert {producer.send(name, b"").result().partition for _ in range(5)} == set(range(5))


def test_send_many_gives_one_delivery_for_all(producer, new_topic, read):
    name, called = new_topic(3), []
    bulk = producer.send_many(name, [b"v"] * 300, keys=map(str, range(300)))
    bulk.add_done_callback(called.append)
    assert bulk.result().topic == name
    assert len(read(name)) == 300
    producer.flush()
    assert called == [bulk]
    assert producer.send_many(name, []).result() is None
    with pytest.raises(mq.InvalidConfig, match="2 values but 1 keys"):
        producer.send_many(name, [b"a", b"b"], [b"k"])
    with pytest.raises(TypeError, match="Use send"):
        producer.send_many(name, "abc")


def test_mistakes_are_raised_by_send_itself(producer, admin, new_topic, topic):
    name = new_topic(config={"max.message.bytes": 100})
    with pytest.raises(mq.UnknownTopic, match="mq topic create"):
        producer.send(topic(), b"")
    with pytest.raises(mq.UnknownTopic, match="no partition 1"):
        producer.send(name, b"", partition=1)
    with pytest.raises(TypeError, match="serializer"):
        producer.send(name, {"a": 1})
    producer.send(name, bytes(60), bytes(40))
    with pytest.raises(mq.MessageTooLarge, match=r"max\.message\.bytes"):
        producer.send(name, bytes(60), bytes(41))
    admin.alter_topic(name, {"max.message.bytes": "16MiB"})
    assert producer.send(name, bytes(16 << 20)).result().offset == 1


def test_a_record_without_a_key_does_not_fail_its_neighbours_when_compacted(producer, new_topic):
    name = new_topic(config={"cleanup.policy": "compact"})
    neighbours = producer.send_many(name, [b"a", b"b"], keys=[b"k", b""])
    with pytest.raises(mq.MissingKey):
        producer.send(name, b"c")
    assert neighbours.result().offset == 1


def test_a_failure_that_nobody_saw_is_raised_once_by_flush(producer, refusing):
    bulk = producer.send_many(refusing, [b"a", b"b", b"c"], keys=[b"k"] * 3)
    with pytest.raises(mq.DeliveryError, match=r"3 sends failed.*internal topic") as raised:
        producer.flush()
    producer.flush()
    assert [type(failure) for failure in raised.value.failures] == [type(bulk.exception())] * 3


def test_flush_reports_the_records_before_the_one_at_which_send_many_raised(producer, refusing):
    with pytest.raises(mq.MissingKey):
        producer.send_many(refusing, [b"v"] * 4, keys=[b"k", b"k", None, b"k"])
    with pytest.raises(mq.DeliveryError, match="2 sends failed"):
        producer.flush()


def test_a_failure_that_a_callback_saw_is_not_raised_again(producer, refusing):
    seen = []
    producer.send(refusing, b"", b"k").add_done_callback(lambda done: seen.append(done.exception()))
    producer.flush()
    (error,) = seen
    assert "internal topic" in str(error)


def test_a_topic_made_again_takes_sends_from_the_same_producer(producer, admin, new_topic):
    name = new_topic()
    producer.send(name, b"old").result()
    admin.delete_topic(name)
    admin.create_topic(name)
    assert producer.send(name, b"new").result().offset == 0


def test_a_callback_may_send_and_wait_and_fail(producer, new_topic, caplog):
    name, offsets = new_topic(), []

    def chain(delivery):
        offsets.append(producer.send(name, b"next").result().offset)
        raise KeyError("oops")

    producer.send(name, b"first").add_done_callback(chain)
    eventually(lambda: "oops" in caplog.text)
    assert offsets == [1]
    assert producer.send(name, b"last").result().offset == 2


def test_threads_share_a_producer_through_a_small_buffer(cluster, new_topic, read):
    name = new_topic(4)
    with mq.Producer(cluster.servers, buffer_bytes=64 << 10, compression="lz4") as producer:

        def send_all(key):
            return [producer.send(name, b"%50d" % n, key) for n in range(5000)]

        with ThreadPoolExecutor(8) as pool:
            sent = dict(zip("abcdefgh", pool.map(send_all, "abcdefgh"), strict=True))
    records = read(name)
    for key, deliveries in sent.items():
        own = [record for record in records if record.key == key.encode()]
        assert [int(record.value) for record in own] == list(range(5000))
        assert [record.offset for record in own] == [d.result().offset for d in deliveries]


def test_deliveries_that_are_held_keep_no_record_data(cluster, new_topic, admin):
    name, value = new_topic(), os.urandom(500_000)
    before = psutil.Process().memory_info().rss
    with mq.Producer(cluster.servers, buffer_bytes=4 << 20) as producer:
        held = [producer.send(name, value) for _ in range(200)]
    assert psutil.Process().memory_info().rss - before < len(held) * len(value) / 2
    admin.delete_topic(name)


def test_a_closed_producer_says_so(producer, new_topic):
    name = new_topic()
    producer.send(name, b"")
    producer.close()
    with pytest.raises(mq.ClientClosed):
        producer.send(name, b"")


def test_clients_ride_out_the_death_of_a_leader(tmp_path):
    with Cluster(nodes=3, directory=tmp_path) as cluster, mq.Admin(cluster.servers) as admin:
        admin.create_topic("t")
        leader = admin.describe_topic("t").partitions[0].leader
        killer = threading.Thread(target=cluster.kill, args=[leader])
        with (
            mq.Producer(cluster.address(leader)) as producer,
            mq.Consumer(cluster.address(leader), "t", until=20_000) as consumer,
        ):
            producer.send("t", b"0").result()
            values = [next(consumer).value]
            killer.start()
            for number in range(1, 20_000):
                producer.send("t", b"%d" % number)
                if number % 100 == 0:
                    producer.flush()
            values += [record.value for record in consumer]
        killer.join()
        assert values == [b"%d" % number for number in range(20_000)]
        assert admin.describe_topic("t").partitions[0].end_offset == 20_000


def test_a_key_serializer_sees_every_key_but_none(cluster, new_topic, read):
    name = new_topic()
    with mq.Producer[int, str](cluster.servers, key_serializer=hex) as producer:
        producer.send(name, "a", 17)
        producer.send_many(name, ["b", "c"], [0, None])
    assert [record.key for record in read(name)] == [b"0x11", b"0x0", None]
    with pytest.raises(mq.InvalidConfig, match="key_serializer is a function"):
        mq.Producer(key_serializer="hex")
