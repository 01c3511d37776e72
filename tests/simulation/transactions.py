"""Programs that write in transactions: on their own, and as the workers of a pipeline."""

import math
from functools import partial

from mq.client.consumer.calls import RebalanceCallbacks
from mq.client.producer.accumulator import ProducerSettings
from mq.client.producer.append import PendingRecord
from mq.client.producer.transactions import TransactionScript, TransactionSettings, Transactor
from mq.coordinator.internal_topics.creation import OFFSETS, TRANSACTIONS
from mq.protocol.errors import (
    CommitUnknown,
    Error,
    Fenced,
    PartitionsLost,
    TimedOut,
    TransactionAborted,
)
from tests.history.history import TAG_BYTES, Outcome, tag
from tests.history.keys import check_key_order
from tests.history.transactions import Transaction, check_pipeline, check_transactions
from tests.simulation.groups import Consumer, lag_of
from tests.simulation.moments import Moment
from tests.simulation.programs import Job, Program
from tests.simulation.shape import LEDGER, MOST_PARTITIONS, TOPIC
from tests.simulation.workloads import OUTAGES, REST_SECONDS, Workload, never_wait

_SETTLE_SECONDS = 2.0


class Writer(Program):
    """A producer with its job's name as its transactional id. It exits when it is fenced."""

    def __init__(self, job, sends, transactions):
        super().__init__(job)
        self.sends = sends
        self.consumer = None
        self._transactions = transactions
        self._client = self.add_client()
        timeout = self.world.shape.transaction_seconds
        settings = TransactionSettings(job.name.replace(" ", "-"), timeout)
        self._transactor = Transactor(
            self._client.session, ProducerSettings(), settings, never_wait
        )
        self._deliveries = {}

    def work(self):
        """One round, which calls `transact`."""
        raise NotImplementedError

    def main(self):
        while not self.is_stopping:
            try:
                yield from self.work()
            except (*OUTAGES, TransactionAborted, CommitUnknown, PartitionsLost) as error:
                self.note("%r", error)
                yield from self.sleep(REST_SECONDS)
            except Fenced as error:
                self.note("%r", error)
                self.world.coverage["producers fenced"] += 1
                break
        if self.consumer:
            yield from self.consumer.close()
        yield self._client, self._transactor.close()

    def transact(self, writes, *, aborts):
        """Each of `writes` is a function of a send's id that gives a topic and an
        `PendingRecord`."""
        block = TransactionScript(
            self._transactor, self.consumer and self.consumer.core.transactional_offsets()
        )
        yield from self._follow(block.enter())
        # Until its commit is asked for, it must stay unseen whatever becomes of this program.
        transaction = Transaction(f"transaction {len(self._transactions)}", [], Outcome.FAILED)
        self._transactions.append(transaction)
        self._deliveries = {}
        try:
            yield from self._write(transaction, writes)
        except Error:
            yield from self._follow(block.abort())
            raise
        self.world.nemesis.reached(Moment.ENDING, self)
        if aborts:
            self.note("aborts %s", transaction.name)
            yield from self._follow(block.abort())
        else:
            yield from self._commit(block, transaction)

    def _write(self, transaction, writes):
        random, buffer = self.world.random, self._transactor.accumulator
        self.world.nemesis.reached(Moment.WRITING, self)
        for write in writes:
            send = self.sends.invoke()
            self.sends.fail(send, maybe_written=False)
            transaction.sends.append(send)
            topic, entry = write(send)
            self.note("puts send %x in %s", send, transaction.name)
            self._deliveries[send] = topic, (yield self._client, buffer.send(topic, entry))
            (seconds,) = random.choices((0, 0.05, 1.3), (40, 20, 1))
            if seconds:
                yield from self.sleep(seconds)
        if random.random() < 0.7:
            yield self._client, buffer.flush(math.inf)

    def _commit(self, block, transaction):
        self.note("commits %s", transaction.name)
        self._conclude(transaction, Outcome.UNKNOWN)
        try:
            yield from self._follow(block.commit())
        except CommitUnknown:
            self.world.coverage["commits with an unknown outcome"] += 1
            if self.world.random.random() < 0.5:
                yield from self._settle(block, transaction)
            raise
        except Error as error:
            self._conclude(transaction, Outcome.UNKNOWN if error.maybe_written else Outcome.FAILED)
            raise
        self._conclude(transaction, Outcome.ACKNOWLEDGED)

    def _settle(self, block, transaction):
        try:
            committed = yield self._client, block.is_committed(_SETTLE_SECONDS)
        except TimedOut:
            return
        self._conclude(transaction, Outcome.ACKNOWLEDGED if committed else Outcome.FAILED)

    def _conclude(self, transaction, outcome):
        self.note("takes %s for %s", transaction.name, outcome.name)
        transaction.outcome = outcome
        for send, (topic, delivery) in self._deliveries.items():
            if outcome is Outcome.ACKNOWLEDGED:
                receipt = delivery.result()
                place = self.world.shape.place(topic, receipt.partition)
                self.sends.acknowledge(send, place, receipt.offset)
            else:
                self.sends.fail(send, maybe_written=outcome is Outcome.UNKNOWN)

    def _follow(self, steps):
        def place(step):
            return self.consumer.client if step.on_consumer else self._client, step.operation

        return self.follow(steps, place)


def count_outcomes(world, transactions):
    for transaction in transactions:
        world.coverage["transactions committed"] += transaction.outcome is Outcome.ACKNOWLEDGED
        world.coverage["transactions aborted"] += transaction.outcome is Outcome.FAILED


def _ledger_entry(world, send):
    value = tag(send) + bytes(world.random.randrange(world.shape.value_bytes))
    partition = world.random.randrange(world.shape.partitions)
    return LEDGER, PendingRecord(value, None, b"", partition, int(world.clock.time() * 1000))


class Transacting(Workload):
    """A producer that commits, aborts, and sometimes outstays its timeout."""

    def __init__(self, world, program=None):
        self._world = world
        self._transactions = []
        make = partial(program or _Scribe, self._transactions)
        self._job = Job(world, f"writer {len(world.jobs)}", make)
        self._finished_at = math.inf
        world.await_topic(TRANSACTIONS)

    def finish(self):
        self._finished_at = len(self._transactions)

    def unfinished(self):
        since = self._transactions[self._finished_at :]
        if not any(transaction.outcome is Outcome.ACKNOWLEDGED for transaction in since):
            return f"{self._job.name} commits nothing"
        return self._job.wind_up()

    def anomalies(self):
        count_outcomes(self._world, self._transactions)
        return check_transactions(self._world.history, self._transactions)


class _Scribe(Writer):
    def __init__(self, transactions, job):
        super().__init__(job, job.world.history.add_producer(), transactions)

    def work(self):
        random = self.world.random
        writes = [partial(_ledger_entry, self.world)] * random.randint(1, 4)
        yield from self.transact(writes, aborts=random.random() < 0.25)
        if random.random() < 0.3:
            yield from self.sleep(0.3)


class Piping(Workload):
    """Two workers of one group, which write an output for each record of the plain topic."""

    def __init__(self, world):
        self._world = world
        self._transactions = []
        self._inputs = {}
        """By the send of each output, that of its input."""

        make = partial(_Worker, self._transactions, self._inputs)
        self._jobs = [Job(world, f"worker {number}", make) for number in range(2)]
        world.await_topic(OFFSETS)
        world.await_topic(TRANSACTIONS)

    def unfinished(self):
        return lag_of(self._world, "pipeline", self._jobs)

    def anomalies(self):
        world, final = self._world, self._world.history.final
        count_outcomes(world, self._transactions)
        places = {world.shape.place(TOPIC, number) for number in range(MOST_PARTITIONS)}
        pairs = zip(final.partitions, final.sends, strict=True)
        inputs = [send for place, send in pairs if place in places]
        outputs = [self._inputs[send] for send in final.sends if send in self._inputs]
        world.coverage["records through the pipeline"] += len(outputs)
        committed = set(final.sends)
        piped = [taken for output, taken in self._inputs.items() if output in committed]
        broken = check_key_order(world.history, "the pipeline", piped)
        broken += check_transactions(world.history, self._transactions)
        return broken + check_pipeline(inputs, outputs)


class _Worker(Writer):
    def __init__(self, transactions, inputs, job):
        super().__init__(job, job.world.history.add_producer(), transactions)
        self.consumer = Consumer(self, "pipeline", "manual", RebalanceCallbacks())
        self._inputs = inputs

    def stop(self):
        super().stop()
        self.consumer.stop()

    def work(self):
        random = self.world.random
        if records := (yield from self.consumer.poll(random.randint(2, 12))):
            writes = [partial(self._output, record) for record in records]
            yield from self.transact(writes, aborts=random.random() < 0.1)

    def _output(self, record, send):
        self.note("takes input %d/%d", record.partition, record.offset)
        self._inputs[send] = int.from_bytes(record.value[:TAG_BYTES], "big")
        return _ledger_entry(self.world, send)
