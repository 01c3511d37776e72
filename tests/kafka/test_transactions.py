"""The transaction APIs on the wire: what each version answers, and a leader's death."""

from copy import copy
from datetime import timedelta
from importlib import import_module
from uuid import uuid4

import pytest

import mq
from mq.testing import Cluster
from tests.kafka.producing import new_topic, results_of, to_first_partition, values_of
from tests.kafka.raw import RawClient, coordinator_of, leader_of
from tests.log.rig import in_transaction
from tests.records.batches import build_batch
from tests.waiting import eventually

NOT_YET = ("concurrent_transactions", "coordinator_not_available", "coordinator_load_in_progress")


def schema(api, version):
    return import_module(f"kio.schema.{api}.v{version}.request")


def settled(ask):
    """The names of the codes, once none of them asks for a retry."""
    return eventually(lambda: (codes := ask()) and set(codes).isdisjoint(NOT_YET) and codes)


class Producer:
    def __init__(self, coordinator, name=None):
        self.coordinator, self.name = coordinator, uuid4().hex if name is None else name
        self.id = self.epoch = -1
        self.sequence = 0

    @property
    def fields(self):
        return {
            "transactional_id": self.name,
            "producer_id": self.id,
            "producer_epoch": self.epoch,
        }

    def init(self, version=4, seconds=60):
        request = schema("init_producer_id", version).InitProducerIdRequest(
            **self.fields if version >= 3 else {"transactional_id": self.name},
            transaction_timeout=timedelta(seconds=seconds),
        )

        def ask():
            response = self.coordinator.ask(request)
            if not response.error_code:
                self.id, self.epoch, self.sequence = (
                    response.producer_id,
                    response.producer_epoch,
                    0,
                )
            return [response.error_code.name]

        return settled(ask)[0]

    def add(self, *places, version=1):
        module = schema("add_partitions_to_txn", version)
        topics = tuple(module.AddPartitionsToTxnTopic(name=t, partitions=(n,)) for t, n in places)
        fields = {f"v3_and_below_{k}": v for k, v in {**self.fields, "topics": topics}.items()}

        def ask():
            response = self.coordinator.ask(module.AddPartitionsToTxnRequest(**fields))
            results = response.results_by_topic_v3_and_below
            return [each.results_by_partition[0].partition_error_code.name for each in results]

        return settled(ask)

    def write(self, leader, topic, value):
        """With one retry, which the first batch after an abort needs."""
        result = self.write_once(leader, topic, value)
        return self.write_once(leader, topic, value) if result == "not_enough_replicas" else result

    def write_once(self, leader, topic, value):
        batch = build_batch([value], **in_transaction(self.id, self.epoch, self.sequence))
        (result,) = results_of(
            leader.ask(to_first_partition(topic, batch, transactional_id=self.name))
        )
        self.sequence += isinstance(result, int)
        return result

    def add_group(self, group, version=1):
        module = schema("add_offsets_to_txn", version)
        request = module.AddOffsetsToTxnRequest(**self.fields, group_id=group)
        return settled(lambda: [self.coordinator.ask(request).error_code.name])[0]

    def bring(self, group, *offsets, version=3, **member):
        module = schema("txn_offset_commit", version)
        topics = tuple(
            module.TxnOffsetCommitRequestTopic(
                name=topic,
                partitions=(
                    module.TxnOffsetCommitRequestPartition(
                        partition_index=0, committed_offset=offset, committed_metadata=metadata
                    ),
                ),
            )
            for topic, offset, metadata in offsets
        )
        request = module.TxnOffsetCommitRequest(
            **self.fields, group_id=group, topics=topics, **member
        )
        return settled(
            lambda: [e.partitions[0].error_code.name for e in self.coordinator.ask(request).topics]
        )

    def end(self, commit=True, version=1):
        request = schema("end_txn", version).EndTxnRequest(**self.fields, committed=commit)
        return settled(lambda: [self.coordinator.ask(request).error_code.name])[0]

    def committed(self, group):
        request = schema("offset_fetch", 7).OffsetFetchRequest(
            group_id=group, topics=None, require_stable=True
        )
        found = [each.partitions[0] for each in self.coordinator.ask(request).topics]
        return [e.error_code.name if e.error_code else e.committed_offset for e in found]


@pytest.fixture
def client(kafka):
    with RawClient(coordinator_of(kafka)) as connected:
        yield connected


@pytest.fixture
def producer(client):
    producer = Producer(client)
    assert producer.init() == "none"
    return producer


@pytest.mark.parametrize("version", range(5))
def test_every_version_commits_records_and_offsets_together(kafka, client, version):
    topic, producer, older = new_topic(kafka), Producer(client), min(version, 1)
    assert producer.init(version) == "none"
    for value, offset, commit in ((b"aborted", 3, False), (b"committed", 5, True)):
        assert producer.add((topic, 0), version=older) == ["none"]
        producer.write(client, topic, value)
        assert producer.add_group(producer.name, older) == "none"
        assert producer.bring(producer.name, (topic, offset, None), version=min(version, 3)) == [
            "none"
        ]
        assert producer.committed(producer.name) == ["unstable_offset_commit"]
        assert [producer.end(each, older) for each in (commit, commit, not commit)] == [
            *("none", "none", "invalid_txn_state")
        ]
    assert values_of(kafka, topic) == [b"committed"]
    eventually(lambda: producer.committed(producer.name) == [5])


def test_a_fenced_producer_hears_the_code_that_its_version_knows(kafka, client, producer):
    topic = new_topic(kafka, partitions=1)
    producer.add((topic, 0))
    Producer(client, producer.name).init()
    assert producer.init(4) == "producer_fenced"
    assert {
        producer.init(3),
        *producer.add((topic, 0)),
        producer.write(client, topic, b"late"),
        producer.write(client, new_topic(kafka), b"late"),
        producer.add_group("any"),
        *producer.bring("any", (topic, 1, None)),
        producer.end(),
    } == {"invalid_producer_epoch"}


def test_a_write_outside_a_transaction_begins_none(kafka, client, producer):
    topic = new_topic(kafka)
    assert producer.write(client, topic, b"early") == "invalid_txn_state"
    producer.add((topic, 0))
    producer.end()
    assert producer.write(client, topic, b"late") == "invalid_txn_state"


def test_partitions_are_added_all_or_none(kafka, client, producer):
    topic = new_topic(kafka)
    assert producer.add(
        (topic, 0), (topic, 1), (topic, -1), ("none", 0), ("__transactions", 0)
    ) == [
        "operation_not_attempted",
        *["unknown_topic_or_partition"] * 3,
        "topic_authorization_failed",
    ]
    assert producer.write(client, topic, b"a") == "invalid_txn_state"


def test_each_offset_that_cannot_be_stored_gets_its_own_code(kafka, producer):
    topics, group = [new_topic(kafka) for _ in range(3)], producer.name
    offsets = [(topics[0], 1, ""), (topics[1], 1, "x" * 5000), (topics[2], -1, ""), ("none", 1, "")]
    assert producer.bring(group, offsets[0]) == ["invalid_txn_state"]
    assert (producer.add_group(""), producer.add_group(group)) == ("invalid_group_id", "none")
    assert producer.bring(group, offsets[0], generation_id=1, member_id="gone") == [
        "unknown_member_id"
    ]
    assert producer.bring(group, *offsets) == [
        *("none", "offset_metadata_too_large", "offset_out_of_range", "unknown_topic_or_partition")
    ]
    producer.end()


def test_an_id_needs_a_name_a_timeout_in_range_and_a_start(client):
    assert Producer(client, "").init() == Producer(client, "x" * 300).init() == "invalid_request"
    for seconds in (-1, 0, 901):
        assert Producer(client).init(seconds=seconds) == "invalid_transaction_timeout"
    assert Producer(client).end() == "invalid_producer_id_mapping"


def test_an_operator_sees_and_aborts_a_transaction(kafka, client, producer):
    topic = new_topic(kafka)
    producer.add((topic, 0))
    producer.write(client, topic, b"aborted")
    with mq.Admin(kafka.servers) as admin:
        (listed,) = admin.list_transactions(producer.name)
        assert (listed.state, listed.partitions) == ("open", ((topic, 0),))
        admin.abort_transaction(producer.name)
    assert (producer.end(), producer.end(False)) == ("invalid_producer_epoch", "none")
    assert (producer.init(), values_of(kafka, topic)) == ("none", [])


def test_a_transaction_rides_out_the_death_of_the_leader_that_enrolled_it(tmp_path):
    with Cluster(nodes=3, kafka=True, directory=tmp_path) as cluster:
        coordinator = coordinator_of(cluster)
        topics = (new_topic(cluster) for _ in range(100))
        topic = next(each for each in topics if leader_of(cluster, each) != coordinator)
        doomed = leader_of(cluster, topic)
        with RawClient(coordinator) as client, RawClient(doomed) as standby:
            assert Producer(standby).init() == "not_coordinator"
            producer = Producer(client)
            producer.init()
            producer.add((topic, 0))
            cluster.kill(next(n for n in (1, 2, 3) if cluster.kafka_address(n) == doomed))

            def write(address):
                with RawClient(address) as leader:
                    result = producer.write(leader, topic, b"a")
                assert result != "invalid_txn_state"
                return result == 0

            survivors = {cluster.kafka_address(n) for n in (1, 2, 3)} - {doomed}
            eventually(lambda: any(map(write, survivors)))
            assert producer.end() == "none"
        assert values_of(cluster, topic) == [b"a"]


def is_refused(late):
    try:
        late()
    except ConnectionError:
        return True
    return False


@pytest.mark.parametrize("late", ["commit", "abort", "offsets", "init", "write"])
def test_a_request_that_its_retry_has_overtaken_leaves_the_next_transaction_alone(
    kafka, producer, late
):
    topic, group, given_up = new_topic(kafka), producer.name, producer.coordinator
    producer.add((topic, 0))
    producer.write(given_up, topic, b"first")
    with RawClient(coordinator_of(kafka)) as client:
        producer.coordinator = client
        for value, offset in ((b"second", 1), (b"third", 2)):
            producer.add((topic, 0))
            producer.write(client, topic, value)
            producer.add_group(group)
            assert producer.bring(group, (topic, offset, None)) == ["none"]
            if value == b"second":
                assert producer.end() == "none"
        earlier = copy(producer)
        earlier.coordinator = given_up
        requests = {
            "commit": earlier.end,
            "abort": lambda: earlier.end(commit=False),
            "offsets": lambda: earlier.bring(group, (topic, 1, None)),
            "init": Producer(given_up, producer.name).init,
            "write": lambda: earlier.write(given_up, topic, b"late"),
        }
        assert is_refused(requests[late])
        commit = late != "commit"
        assert producer.end(commit) == "none"
        eventually(lambda: producer.committed(group) == [2 if commit else 1])
    assert values_of(kafka, topic) == [b"first", b"second", b"third"][: 3 if commit else 2]


@pytest.mark.parametrize("has_written", [False, True])
def test_a_write_that_was_given_up_and_aborted_stays_out_of_the_next_transaction(
    kafka, client, producer, has_written
):
    topic = new_topic(kafka)
    with RawClient(coordinator_of(kafka)) as first, RawClient(coordinator_of(kafka)) as second:
        producer.add((topic, 0))
        if has_written:
            producer.write(first, topic, b"aborted")
        earlier = copy(producer)
        assert producer.end(commit=False) == "none"
        producer.add((topic, 0))
        for given_up in (first, second):
            copy(earlier).write_once(given_up, topic, b"late")
    with RawClient(coordinator_of(kafka)) as leader:
        assert isinstance(producer.write(leader, topic, b"next"), int)
    assert producer.end() == "none"
    assert values_of(kafka, topic) == [b"next"]
