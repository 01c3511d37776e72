"""`Producer.transaction` on real nodes."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest

import mq
from mq.testing import Cluster
from tests.waiting import eventually

pytestmark = pytest.mark.transport("shm")


@pytest.fixture
def clients(cluster):
    with ExitStack() as stack:
        yield lambda kind, *given, **options: stack.enter_context(
            kind(cluster.servers, *given, **options)
        )


@pytest.fixture
def output(new_topic):
    return new_topic(2)


@pytest.fixture
def writer(clients, output):
    return clients(mq.Producer, transactional_id=output)


@pytest.fixture
def source(new_topic, producer):
    """Two partitions of three records each."""
    name = new_topic(2)
    for value in range(6):
        producer.send(name, str(value), partition=value % 2)
    producer.flush()
    return name


@pytest.fixture
def member(clients, source):
    return lambda **options: clients(mq.Consumer, source, group=source, commit="manual", **options)


@pytest.fixture
def values(read):
    return lambda name, **options: sorted(record.value for record in read(name, **options))


ALL = [b"%d" % value for value in range(6)]


def take(consumer, count):
    records = []
    eventually(
        lambda: records.extend(consumer.poll(0.05, count - len(records))) or records[count - 1 :]
    )
    return records


def forward(writer, records, output):
    for record in records:
        writer.send(output, record.value)


def drain(writer, consumers, output, values):
    def step():
        for consumer in consumers:
            with writer.transaction(consumer):
                forward(writer, consumer.poll(0.05), output)
        return all(consumer.caught_up() for consumer in consumers)

    eventually(step)
    return values(output)


@contextmanager
def frozen(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


@pytest.mark.transport("tcp", "shm")
def test_a_commit_is_visible_at_once_in_every_topic(writer, output, new_topic, values):
    other = new_topic()
    for count in range(1, 6):
        with writer.transaction() as transaction:
            writer.send_many(output, [b"x"] * 8, keys=list("abcdefgh"))
            writer.send(other, b"y").result()
            assert len(values(other)) == count - 1
        assert (len(values(output)), len(values(other))) == (8 * count, count)
        assert transaction.committed()


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
@pytest.mark.transport("tcp", "shm")
def test_an_exception_aborts_and_rewinds(writer, output, member, values, admin, error):
    consumer = member()
    with writer.transaction(consumer):
        forward(writer, take(consumer, 2), output)

    def fail():
        with writer.transaction(consumer):
            forward(writer, take(consumer, 3), output)
            writer.flush()
            raise error

    with pytest.raises(error):
        fail()
    assert admin.list_transactions(output) == []
    assert (len(values(output)), len(values(output, isolation="read_uncommitted"))) == (2, 5)
    assert drain(writer, [consumer], output, values) == ALL


def test_iteration_commits_each_record_with_its_result(
    writer, output, member, source, admin, values
):
    consumer = member(until="end")
    for count, record in enumerate(consumer, 1):
        with writer.transaction(consumer):
            writer.send(output, record.value)
        assert sum(each.committed for each in admin.describe_group(source).partitions) == count
    assert values(output) == ALL


def test_an_empty_transaction_stores_nothing(writer, output, read):
    with writer.transaction():
        pass
    for _ in range(3):
        with writer.transaction():
            pass
    assert sum(output.encode() in record.key for record in read("__transactions")) == 1


def test_records_that_an_abort_took_back_cannot_be_committed(writer, output, member, values):
    consumer = member()
    records = take(consumer, 6)
    with pytest.raises(ZeroDivisionError), writer.transaction(consumer):
        _ = 1 / 0
    with pytest.raises(mq.TransactionAborted, match="Poll again"), writer.transaction(consumer):
        forward(writer, records, output)
    assert drain(writer, [consumer], output, values) == ALL


def test_a_rebalance_waits_for_the_commit_of_what_was_polled(writer, output, member, values):
    first, second = member(), member()
    records = take(first, 4)
    assert second.assignment() == set()
    with writer.transaction(first):
        forward(writer, records, output)
    assert drain(writer, [first, second], output, values) == ALL


def test_a_partition_given_up_inside_the_block_aborts_it(writer, output, member, values):
    first, second = member(), member()

    def straddle():
        with writer.transaction(first):
            forward(writer, take(first, 6), output)
            eventually(lambda: not first.poll(0.02) and second.assignment())

    with pytest.raises(mq.TransactionAborted, match="given up a partition"):
        straddle()
    assert drain(writer, [first, second], output, values) == ALL


def test_a_consumer_that_was_removed_aborts(writer, output, member, source, admin, values):
    slow = member(max_poll_interval=0.3)
    records = take(slow, 1)
    eventually(lambda: not admin.describe_group(source).members)
    with pytest.raises(mq.TransactionAborted, match="max_poll_interval"), writer.transaction(slow):
        forward(writer, records, output)
    assert drain(writer, [member()], output, values) == ALL


def test_a_failed_send_aborts_even_if_its_error_was_caught(writer, output, values):
    def swallow():
        with writer.transaction():
            writer.send(output, b"with it").result()
            assert writer.send("__transactions", b"refused", key=b"key").exception()

    with pytest.raises(mq.TransactionAborted, match="internal topic"):
        swallow()
    with writer.transaction():
        writer.send(output, b"next")
    writer.flush()
    assert values(output) == [b"next"]


@pytest.mark.parametrize("sends_again", [False, True])
@pytest.mark.transport("tcp", "shm")
def test_a_second_producer_fences_the_first_for_good(writer, output, clients, values, sends_again):
    successor = clients(mq.Producer, transactional_id=output)

    def overlap():
        with writer.transaction():
            writer.send(output, b"zombie", partition=0).result()
            with successor.transaction():
                successor.send(output, b"live")
            if sends_again:
                writer.send(output, b"zombie", partition=0).result()

    with pytest.raises(mq.Fenced):
        overlap()
    with pytest.raises(mq.Fenced), writer.transaction():
        pass
    assert values(output) == [b"live"]


@pytest.mark.parametrize("sends_again", [False, True])
def test_a_timeout_aborts_and_the_producer_goes_on(output, clients, admin, values, sends_again):
    writer = clients(mq.Producer, transactional_id=output, transaction_timeout=4)

    def dawdle():
        with writer.transaction():
            writer.send(output, b"slow", partition=0).result()
            eventually(lambda: not admin.list_transactions(output))
            if sends_again:
                writer.send(output, b"slow", partition=0).result()

    with pytest.raises(mq.TransactionAborted, match="transaction_timeout"):
        dawdle()
    with writer.transaction():
        writer.send(output, b"next", partition=0)
    assert values(output) == [b"next"]


def test_closing_a_producer_aborts_its_open_transaction(writer, output, admin, values):
    writer.transaction().__enter__()
    writer.send(output, b"left open").result()
    writer.close()
    assert (admin.list_transactions(output), values(output)) == ([], [])


def test_misuse_names_the_fix(writer, output, source, member, producer, clients, values):
    def refused(fix):
        return pytest.raises(mq.InvalidConfig, match=fix)

    consumer, other = member(), clients(mq.Producer, transactional_id=source)
    with refused("needs a transactional_id"):
        producer.transaction()
    with refused("Leave out `acks`"):
        mq.Producer(transactional_id="a", acks=1)
    with refused("from 0.1 to 900 seconds"):
        mq.Producer(transactional_id="a", transaction_timeout=0)
    with refused("'read_committed' or"):
        mq.Consumer(topics=source, isolation="committed")
    with refused('group="billing"'):
        writer.transaction(clients(mq.Consumer, source))
    with refused('commit="manual"'):
        writer.transaction(clients(mq.Consumer, source, group=source))
    with refused("takes an mq.Consumer"):
        writer.transaction(source)
    with writer.transaction(consumer):
        writer.send(output, b"inside", partition=0)
        with refused("do not nest"), writer.transaction():
            pass
        with refused("another transaction"), other.transaction(consumer):
            pass
        with refused("Remove the call"):
            consumer.commit()
    with refused("only inside"):
        writer.send(output, b"outside", partition=0)
    consumer.commit()
    assert values(output) == [b"inside"]


def test_an_unknown_commit_is_settled_and_both_clients_go_on(tmp_path):
    with (
        Cluster(directory=tmp_path) as cluster,
        mq.Admin(cluster.servers) as admin,
        mq.Producer(cluster.servers, transactional_id="copy", timeout=2) as writer,
        mq.Consumer(cluster.servers, "in", group="copy", commit="manual") as consumer,
    ):

        def values(name):
            with mq.Consumer(cluster.servers, name, until="end") as reader:
                return sorted(record.value for record in reader)

        def fill():
            with writer.transaction():
                writer.send_many("in", ALL)
            return True

        admin.create_topic("in")
        admin.create_topic("out")
        eventually(fill, ignoring=(mq.Unavailable, mq.TransactionAborted))
        transaction = writer.transaction(consumer).__enter__()
        forward(writer, take(consumer, 4), "out")
        writer.flush()
        with frozen(cluster.processes(1)["coordinator"]), pytest.raises(mq.CommitUnknown):
            transaction.__exit__(None, None, None)
        assert transaction.committed()
        eventually(lambda: values("out") == ALL[:4])
        assert drain(writer, [consumer], "out", values) == ALL


def test_a_new_coordinator_finishes_a_decided_transaction(tmp_path):
    with Cluster(nodes=3, directory=tmp_path) as cluster, mq.Admin(cluster.servers) as admin:
        admin.create_topic("out", partitions=3, replicas=1)
        leaders = [partition.leader for partition in admin.describe_topic("out").partitions]
        with mq.Producer(cluster.servers, transactional_id="copy") as writer:
            transaction = writer.transaction().__enter__()
            for number in range(3):
                writer.send("out", b"%d" % number, partition=number).result()
            first = admin.describe_cluster().coordinator
            cluster.stop(away := next(node for node in leaders if node != first))
            with ThreadPoolExecutor() as pool:
                committing = pool.submit(transaction.__exit__, None, None, None)
                eventually(lambda: admin.list_transactions()[0].state == "committing")
                os.kill(cluster.processes(first)["coordinator"], signal.SIGKILL)
                cluster.start(away)
                committing.result()
        with mq.Consumer(cluster.servers, "out", until="end") as reader:
            assert sorted(record.value for record in reader) == ALL[:3]
