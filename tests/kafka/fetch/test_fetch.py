"""Fetch, request by request, on a node with two shards."""

from collections import Counter
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from uuid import uuid4

import psutil
import pytest
from kio.schema.delete_records.v1 import request as purging

import mq
from mq.protocol.sendfile import MAX_SHARED_FILES
from tests.kafka.fetching import codes_in, fetch_request, partitions_in, values_in
from tests.kafka.raw import RawClient
from tests.waiting import eventually

FOR_EVER_MS = 3_600_000
FROM_THE_START = {0: 0, 1: 0, 2: 0, 3: 0}
LENT = bytes(100_000)


@pytest.fixture(scope="module")
def admin(kafka):
    with mq.Admin(kafka.servers) as connected:
        yield connected


@pytest.fixture(scope="module")
def producer(kafka):
    with mq.Producer(kafka.servers, linger=0) as connected:
        yield connected


@pytest.fixture
def topic(admin):
    name = f"fetched-{uuid4().hex}"
    admin.create_topic(name, partitions=4, config={"max.message.bytes": "16MiB"})
    return name


@pytest.fixture
def write(producer, topic):
    """Each value gets a batch to itself."""
    return lambda number, *values: [
        producer.send(topic, value, partition=number).result() for value in values
    ]


@pytest.fixture
def client(kafka):
    with RawClient(kafka.kafka_address(1)) as connected:
        yield connected


def borrowed_files(cluster):
    listener = Path(f"/proc/{cluster.processes(1)['kafka']}/fd")
    found = []
    for path in listener.iterdir():
        with suppress(FileNotFoundError):
            found += [path] if "partitions" in path.readlink().parts else []
    return found


def bytes_sent_from_files(cluster):
    """The kernel counts `sendfile` as writing, and a socket's `sendmsg` as nothing."""
    return psutil.Process(cluster.processes(1)["kafka"]).io_counters().write_chars


@pytest.mark.parametrize("version", [4, 5, 7, 9, 11])
def test_one_fetch_brings_the_records_and_ends_of_every_shard(client, topic, write, version):
    write(0, b"a", b"b")
    write(1, LENT, b"c")
    write(3, b"d")
    request = fetch_request(topic, {3: 0, 0: 1, 1: 0, 2: 0}, version=version, replica_id=2)
    response = client.ask(request)
    assert values_in(response) == {0: [b"b"], 1: [LENT, b"c"], 3: [b"d"]}
    ends = [(n, p.high_watermark, p.last_stable_offset) for n, p in partitions_in(response).items()]
    assert ends == [(3, 1, 1), (0, 2, 2), (1, 2, 2), (2, 0, 0)]
    assert values_in(client.ask(request)) == values_in(response)


@pytest.mark.parametrize("number", [0, 1])
def test_a_record_on_either_shard_ends_the_wait_on_both(client, topic, write, number):
    client.send(fetch_request(topic, FROM_THE_START, wait_ms=FOR_EVER_MS))
    write(number, b"news")
    assert values_in(client.receive()) == {number: [b"news"]}


def test_a_fetch_waits_for_its_min_bytes_from_all_shards_together(client, topic, write):
    client.send(fetch_request(topic, FROM_THE_START, wait_ms=FOR_EVER_MS, min_bytes=2900))
    for number in (0, 1, 0):
        write(number, bytes(1000))
    assert values_in(client.receive()) == {0: [bytes(1000)] * 2, 1: [bytes(1000)]}


def test_a_fetch_that_has_waited_its_time_brings_what_there_is(client, topic, write):
    write(0, b"little")
    response = client.ask(fetch_request(topic, FROM_THE_START, wait_ms=20, min_bytes=1 << 20))
    assert values_in(response) == {0: [b"little"]}


@pytest.mark.parametrize("size", [1000, 100_000])
def test_only_the_very_first_batch_may_pass_a_limit(client, topic, write, size):
    for number in (0, 1):
        write(number, *[bytes(size)] * 3)

    def batches(**limits):
        found = values_in(client.ask(fetch_request(topic, FROM_THE_START, **limits)))
        return sorted(map(len, found.values()))

    assert batches(max_bytes=0) == batches(limit=0) == batches(limit=size) == [1]
    assert batches(limit=2 * size + 200) == [2, 2]
    assert 1 <= sum(batches(max_bytes=4 * size + 400)) <= 4


def test_partitions_take_turns_when_a_response_has_room_for_one(client, topic, write):
    for number in range(4):
        write(number, *[b"x"] * 8)
    offsets = Counter(FROM_THE_START)
    for _ in range(8):
        offsets.update(list(values_in(client.ask(fetch_request(topic, offsets, max_bytes=1)))))
    assert sum(offsets.values()) == 8
    assert min(offsets.values()) >= 1


def test_a_partition_that_cannot_be_read_is_refused_at_once_and_alone(client, topic, write):
    write(0, b"a")
    write(1, b"a", b"b")
    below = (purging.DeleteRecordsPartition(partition_index=1, offset=1),)
    topics = (purging.DeleteRecordsTopic(name=topic, partitions=below),)
    client.ask(purging.DeleteRecordsRequest(topics=topics, timeout=timedelta(seconds=60)))
    offsets = {0: 0, 1: 0, 2: 1, 3: -5, 4: 0}
    response = client.ask(fetch_request(topic, offsets, wait_ms=FOR_EVER_MS, min_bytes=1 << 20))
    assert codes_in(response) == {
        0: "none",
        **dict.fromkeys((1, 2, 3), "offset_out_of_range"),
        4: "unknown_topic_or_partition",
    }
    assert values_in(response) == {0: [b"a"]}
    assert partitions_in(client.ask(fetch_request(topic, {1: 1})))[1].log_start_offset == 1
    ahead = fetch_request(topic, {0: 0}, epoch=99)
    assert codes_in(client.ask(ahead)) == {0: "unknown_leader_epoch"}


def test_a_waiting_fetch_hears_that_its_topic_is_deleted(client, admin, topic):
    request = fetch_request(topic, {0: 0}, wait_ms=FOR_EVER_MS)
    client.send(request)
    admin.delete_topic(topic)
    assert codes_in(client.receive())[0] in {"not_leader_or_follower", "unknown_topic_or_partition"}
    assert codes_in(client.ask(request)) == {0: "unknown_topic_or_partition"}


def test_an_incremental_fetch_names_and_hears_only_what_has_changed(client, topic, write):
    first = client.ask(fetch_request(topic, FROM_THE_START, session_epoch=0))
    assert len(partitions_in(first)) == 4

    def ask(epoch, offsets, **options):
        session = {"session_id": first.session_id, "session_epoch": epoch}
        return client.ask(fetch_request(topic, offsets, **session | options))

    assert ask(1, {}).responses == ()
    write(2, b"a")
    assert list(partitions_in(ask(2, {}))) == [2]
    assert values_in(ask(3, {})) == {2: [b"a"]}, "only the client moves its offset"
    assert ask(4, {2: 1}).responses == ()
    write(2, b"b")
    write(3, b"c")
    assert values_in(ask(5, {}, forgotten=(2,))) == {3: [b"c"]}
    assert ask(5, {}).error_code.name == "invalid_fetch_session_epoch"
    assert ask(6, {}, session_id=first.session_id ^ 1).error_code.name == (
        "fetch_session_id_not_found"
    )
    assert values_in(ask(6, {2: 1, 3: 1})) == {2: [b"b"]}
    assert ask(-1, {}).session_id == 0
    assert ask(7, {}).error_code.name == "fetch_session_id_not_found"


def test_records_are_read_once_to_be_checked_and_then_go_from_the_file(kafka, client, topic, write):
    value = bytes(range(256)) * 8192
    write(0, value)
    processes = {role: psutil.Process(pid) for role, pid in kafka.processes(1).items()}

    def read():
        return sum(p.io_counters().read_chars for role, p in processes.items() if "shard" in role)

    sent_before, read_before = bytes_sent_from_files(kafka), read()
    assert values_in(client.ask(fetch_request(topic, {0: 0}))) == {0: [value]}
    eventually(lambda: bytes_sent_from_files(kafka) - sent_before >= len(value))
    assert len(value) <= read() - read_before < 2 * len(value)


def test_a_slow_reader_gets_its_records_whole_after_their_topic_is_erased(
    kafka, client, admin, topic, write
):
    value = bytes(range(1, 251)) * 60_000
    write(0, value)
    client.send(fetch_request(topic, {0: 0}))
    (borrowed,) = eventually(lambda: borrowed_files(kafka))
    admin.delete_topic(topic)
    eventually(lambda: borrowed.stat().st_nlink == 0)
    assert values_in(client.receive()) == {0: [value]}
    eventually(lambda: not borrowed_files(kafka))


def test_borrowed_files_are_bounded_and_come_back_when_their_connections_close(
    kafka, admin, producer, client
):
    topic = f"wide-{uuid4().hex}"
    admin.create_topic(topic, partitions=40)
    for number in range(40):
        producer.send(topic, bytes(40_000), partition=number)
    producer.flush()
    everything = dict.fromkeys(range(40), 0)
    waiting = [RawClient(kafka.kafka_address(1)) for _ in range(14)]
    for each in waiting:
        each.send(fetch_request(topic, everything, wait_ms=FOR_EVER_MS, min_bytes=1 << 22))
    assert len(values_in(client.ask(fetch_request(topic, everything)))) == 40
    assert len(borrowed_files(kafka)) <= 2 * MAX_SHARED_FILES
    for each in waiting:
        each.close()
    eventually(lambda: not borrowed_files(kafka))
    before = bytes_sent_from_files(kafka)
    client.ask(fetch_request(topic, everything))
    eventually(lambda: bytes_sent_from_files(kafka) - before >= 40 * 40_000)
