"""Produce and InitProducerId, request by request."""

import os
import signal
import struct

import cramjam
import pytest
from kio.schema.errors import ErrorCode
from kio.schema.init_producer_id import v0, v4

import mq
from mq.kafka.error_codes import NO_THROTTLE, produce_code_of
from mq.protocol import errors
from mq.protocol.limits import MAX_BATCH_BYTES, MAX_BODY_BYTES, MAX_REQUEST_ENTRIES
from mq.records import HEADER_BYTES
from mq.testing import Cluster
from tests.kafka.producing import (
    new_topic,
    produce_request,
    records_of,
    results_of,
    to_first_partition,
    values_of,
)
from tests.kafka.raw import RawClient, encode, leader_of
from tests.records.batches import build_batch
from tests.records.oracle import altered
from tests.waiting import eventually

ONE = build_batch([b"v"])
AGAIN = "not_enough_replicas"
LAST_SEQUENCE = 2**31 - 1


@pytest.fixture
def client(kafka):
    with RawClient(kafka.kafka_address(1)) as connected:
        yield connected


@pytest.fixture
def topic(kafka):
    return new_topic(kafka)


def numbered(sequence, count=1, epoch=0):
    values = [b"%d" % sequence] * count
    return build_batch(values, producer_id=7, producer_epoch=epoch, base_sequence=sequence)


def send(client, topic, *batches, **options):
    return results_of(client.ask(to_first_partition(topic, *batches, **options)))


def pipeline(client, topic, batches):
    for batch in batches:
        client.send(to_first_partition(topic, batch))
    return [results_of(client.receive())[0] for _ in batches]


def test_every_version_and_acks_gets_the_base_offset(client, topic):
    asked = [(version, acks) for version in range(3, 9) for acks in (1, -1)]
    pair = build_batch([b"a", b"b"])
    offsets = [send(client, topic, pair, version=v, acks=acks)[0] for v, acks in asked]
    assert offsets == list(range(0, 24, 2))


def test_one_reply_covers_all_shards_and_repeats_and_errors_in_the_order_asked(kafka, client):
    name = new_topic(kafka, 2)
    topics = [
        (name, [(1, ONE), (0, ONE), (2, ONE), (1, ONE), (-1, ONE)]),
        ("missing", [(0, ONE)]),
        (name, [(0, ONE)]),
        (name, []),
    ]
    response = client.ask(produce_request(topics))
    unknown = "unknown_topic_or_partition"
    assert results_of(response) == [0, 0, unknown, 1, unknown, unknown, 1]
    assert response.responses[0].partition_responses[0].log_start_offset == 0
    assert "'missing'" in response.responses[1].partition_responses[0].error_message
    assert client.ask(produce_request([])).responses == ()


def test_the_log_start_offset_follows_retention(kafka, client):
    name = new_topic(kafka, config={"retention.ms": 1})

    def start_has_moved():
        response = client.ask(to_first_partition(name, ONE))
        return response.responses[0].partition_responses[0].log_start_offset > 0

    eventually(start_has_moved)


def test_a_flawed_batch_fails_alone_with_a_code_that_says_whether_to_retry(kafka, client):
    name = new_topic(kafka, config={"max.message.bytes": 1024, "cleanup.policy": "compact"})
    sound = build_batch([b"v"], keys=[b"k"])
    cases = [
        (None, "invalid_record"),
        (b"", "invalid_record"),
        (sound[:-1], "invalid_record"),
        (sound + sound, "invalid_record"),
        (altered(sound, magic=1), "invalid_record"),
        (altered(sound, magic=0)[:26], "invalid_record"),
        (altered(sound, attributes=32), "invalid_record"),
        (altered(sound, count=2, last_offset_delta=1), "invalid_record"),
        (ONE, "invalid_record"),
        (sound[:-2] + b"w\0", "corrupt_message"),
        (build_batch([bytes(2000)], keys=[b"k"]), "message_too_large"),
        (sound, 0),
    ]
    assert send(client, name, *[batch for batch, _ in cases]) == [result for _, result in cases]


def test_header_fields_that_clients_leave_to_the_broker_are_filled_in(kafka, client, topic):
    timed = build_batch([b"a", b"b"], timestamp=[5000, 9000])
    sloppy = altered(timed, base_offset=-7, max_timestamp=-1, producer_epoch=0, base_sequence=0)
    assert send(client, topic, sloppy, build_batch([b"c"], timestamp=-1)) == [0, 2]
    assert [(r.offset, r.timestamp, r.value) for r in records_of(kafka, topic)] == [
        (0, 5000, b"a"),
        (1, 9000, b"b"),
        (2, -1, b"c"),
    ]


def test_old_versions_and_unknown_acks_get_the_protocols_errors(client, topic):
    without_id = encode(to_first_partition(topic, ONE))[2:]
    for version, rest in enumerate([b"", bytes(4), b"\xff" * 8 + bytes(4)]):
        client.send_body(0, version, without_id)
        assert client.receive_frame().endswith(struct.pack(">iihq", 1, 0, 35, -1) + rest)
    assert send(client, topic, ONE, acks=2) == ["invalid_required_acks"]
    assert send(client, topic, ONE) == [0]


def test_an_internal_topic_cannot_be_written(kafka, client, topic):
    with mq.Consumer(kafka.servers, topic, group="makes-offsets", until="end") as consumer:
        list(consumer)
    assert send(client, "__offsets", ONE) == ["invalid_topic_exception"]


def test_acks_0_gets_no_reply_and_an_error_closes_the_connection(client, topic):
    client.send(to_first_partition(topic, ONE, acks=0))
    assert send(client, topic, ONE) == [1]
    client.send(to_first_partition(topic, ONE[:-2] + b"w\0", acks=0))
    assert client.is_closed()


def test_what_was_sent_just_before_a_close_is_written(kafka, client, topic):
    values = [b"%d" % number * 4000 for number in range(200)]
    for value in values:
        client.send(to_first_partition(topic, build_batch([value]), acks=0))
    client.close()
    eventually(lambda: values_of(kafka, topic) == values)


def test_a_request_may_pass_the_native_limits_and_a_batch_may_not(kafka, client):
    name = new_topic(kafka, config={"retention.ms": 1})
    many = MAX_REQUEST_ENTRIES + 10
    assert send(client, name, *[ONE] * many) == list(range(many))
    large = [build_batch([bytes(1_000_000)])] * (MAX_BODY_BYTES // 1_000_000 + 1)
    assert send(client, name, *large) == list(range(many, many + len(large)))
    assert send(client, name, bytes(MAX_BATCH_BYTES + 1)) == ["message_too_large"]


def test_batches_that_a_busy_shard_turns_away_are_not_overtaken(client, topic):
    """A shard expands only so much of one request, and answers `Busy` for the rest."""
    plain = build_batch([bytes(900_000)] * 10)
    dense = altered(plain, bytes(cramjam.zstd.compress(plain[HEADER_BYTES:])), attributes=4)
    for _ in range(3):
        client.send(to_first_partition(topic, dense, dense, dense))
        client.send(to_first_partition(topic, ONE))
    offsets = [offset for _ in range(6) for offset in results_of(client.receive())]
    assert offsets == [start + step for start in (0, 31, 62) for step in (0, 10, 20, 30)]


def test_any_node_draws_a_new_producer_id_each_time(kafka3):
    terms = {"transactional_id": None, "transaction_timeout": NO_THROTTLE}
    bump = v4.InitProducerIdRequest(**terms, producer_id=5, producer_epoch=0)
    drawn = []
    for node_id in (1, 2, 3):
        with RawClient(kafka3.kafka_address(node_id)) as client:
            drawn += client.ask(v0.InitProducerIdRequest(**terms)), client.ask(bump)
    assert {(each.error_code, each.producer_epoch) for each in drawn} == {(ErrorCode.none, 0)}
    assert len({each.producer_id for each in drawn if each.producer_id >= 0}) == 6


def test_five_batches_in_flight_are_stored_once_however_often_they_come(kafka, client, topic):
    batches = [numbered(sequence) for sequence in range(5)]
    assert pipeline(client, topic, batches * 2) == [0, 1, 2, 3, 4] * 2
    assert send(client, topic, numbered(6)) == ["out_of_order_sequence_number"]
    assert len(values_of(kafka, topic)) == 5


def test_a_producer_may_bump_its_own_epoch_which_fences_the_old(client, topic):
    assert send(client, topic, numbered(0), numbered(1, epoch=1), numbered(0, epoch=1)) == [
        0,
        "out_of_order_sequence_number",
        1,
    ]
    assert send(client, topic, numbered(1)) == ["invalid_producer_epoch"]


def test_an_unknown_producer_resumes_when_it_retries_and_its_sequence_wraps(client, topic):
    batches = [numbered(LAST_SEQUENCE - 1), numbered(LAST_SEQUENCE, count=2), numbered(1)]
    assert send(client, topic, *batches) == [AGAIN] * 3
    assert send(client, topic, batches[2]) == [AGAIN]
    assert pipeline(client, topic, batches * 2) == [0, 1, 3] * 2


def test_a_second_batch_cannot_overtake_a_failed_first_one_however_often_both_come(client, topic):
    garbled = numbered(0)[:-2] + b"w\0"
    for _ in range(3):
        assert send(client, topic, garbled) == ["corrupt_message"]
        assert send(client, topic, numbered(1)) == [AGAIN]
    assert pipeline(client, topic, [numbered(0), numbered(1)]) == [0, 1]


def test_a_batch_times_out_and_its_retry_gets_the_first_offset_from_the_next_leader(tmp_path):
    with Cluster(nodes=3, kafka=True, directory=tmp_path) as cluster:
        name = new_topic(cluster)
        addresses = {cluster.kafka_address(node_id): node_id for node_id in (1, 2, 3)}
        old = leader_of(cluster, name)
        others = [address for address in addresses if address != old]
        with RawClient(others[0]) as client:
            assert send(client, name, ONE) == ["not_leader_or_follower"]
        followers = [pid for each in others for pid in cluster.pids(addresses[each])]
        with RawClient(old) as client:
            assert send(client, name, numbered(0)) == [0]
            for pid in followers:
                os.kill(pid, signal.SIGSTOP)
            try:
                assert send(client, name, numbered(1), timeout_ms=1) == ["request_timed_out"]
            finally:
                for pid in followers:
                    os.kill(pid, signal.SIGCONT)
            eventually(lambda: send(client, name, numbered(2)) == [2])
        cluster.kill(addresses[old])
        with RawClient(others[0]) as first, RawClient(others[1]) as second:
            retries = [numbered(sequence) for sequence in range(4)]
            eventually(lambda: [0, 1, 2, 3] in [send(c, name, *retries) for c in (first, second)])


@pytest.mark.parametrize(
    "kind", [errors.NotLeader, errors.Unavailable, errors.StorageFailed, errors.NotEnoughReplicas]
)
def test_a_batch_that_may_be_written_never_gets_a_code_that_denies_it(kind):
    doubtful = ErrorCode.request_timed_out, ErrorCode.not_enough_replicas_after_append
    assert produce_code_of(kind("", maybe_written=True)) in doubtful
    assert produce_code_of(kind("")) not in doubtful
    assert produce_code_of(kind("")).retriable


@pytest.mark.parametrize("config", [{}, {"kafka_leader_acks": True}], ids=["default", "told"])
def test_acks_1_waits_for_the_followers_unless_the_node_is_told_otherwise(tmp_path, config):
    with Cluster(nodes=2, kafka=True, config=config, directory=tmp_path) as cluster:
        name = new_topic(cluster, replicas=2)
        leader = leader_of(cluster, name)
        with RawClient(leader) as client:
            assert send(client, name, ONE, acks=1) == [0]
            cluster.stop(next(n for n in (1, 2) if cluster.kafka_address(n) != leader))
            (result,) = send(client, name, ONE, acks=1, timeout_ms=500)
    refusals = ("request_timed_out", AGAIN, "not_enough_replicas_after_append")
    assert result == 1 if config else result in refusals
