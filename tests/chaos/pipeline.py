"""The transaction workload: two workers turn transfers into debits and credits, exactly once."""

import signal
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from random import Random
from typing import NamedTuple

import mq
from tests.chaos.child import Child
from tests.chaos.faults import Fault, Scene
from tests.chaos.worker import (
    CREDITS,
    DEBITS,
    ENTRY,
    FENCED_STATUS,
    TRANSFER,
    TRANSFERS,
    Began,
    Ended,
)
from tests.faults.load import PATIENCE_SECONDS, Writes
from tests.faults.observing import create, paused
from tests.history.checker import check
from tests.history.history import History, Outcome
from tests.history.transactions import Transaction, check_pipeline, check_transactions
from tests.waiting import eventually

_INPUT_PARTITIONS = 4
_OUTPUTS = (DEBITS, CREDITS)
_OUTPUT_PARTITIONS = 3  # of each topic
_ACCOUNTS = 50

HASTY_SECONDS = 1.0
"""A worker with this timeout gives up before a failover is over, and so meets unknown outcomes.
On a busy machine it may commit nothing at all."""


class Entry(NamedTuple):
    topic: str
    partition: int  # numbered through both topics
    transfer: int
    account: int
    cents: int


class Worker(Child):
    def __init__(self, folder, servers, sends, seat, timeout, transactional_id=None):
        name = f"worker-{sends.producer}"
        self.seat, self.transactional_id = seat, transactional_id or name
        self.transactions = []
        self.committed = []  # transfers
        self._sends, self._in_hand = sends, []
        arguments = servers, self.transactional_id, sends.producer, timeout
        super().__init__(name, folder, Began | Ended, "tests.chaos.worker", *arguments)

    def note(self, event):
        if isinstance(event, Began):
            self._in_hand = event.transfers
            sends = [self._sends.invoke() for _ in _OUTPUTS for _ in event.transfers]
            name = f"transaction {len(self.transactions)} of {self.name}"
            self.transactions.append(Transaction(name, sends))
        else:
            self.transactions[-1].outcome = event.outcome
            if event.outcome == Outcome.ACKNOWLEDGED:
                self.committed += self._in_hand

    def await_commit(self):
        """A new one, which shows that it has its id and some partitions."""
        self.follow()
        before = len(self.committed)
        eventually(lambda: self.follow() or len(self.committed) > before, PATIENCE_SECONDS)


@contextmanager
def worker_ended(scene, signal_number=signal.SIGKILL, *, keeping_id=True):
    """Without its id, the successor leaves an open transaction to its timeout."""
    pipeline = scene.workloads["pipeline"]
    victim = pipeline.draw(scene.random)
    victim.end(signal_number)
    yield
    pipeline.start(victim.seat, victim.transactional_id if keeping_id else None)


def end_worker(scene, **how):
    with worker_ended(scene, **how):
        pass


def kill_worker_and_node(scene, role):
    with worker_ended(scene), scene.down(getattr(scene, role)):
        pass


def pause_worker(scene, until):
    with paused(scene.workloads["pipeline"].draw(scene.random).process.pid):
        until(scene)


def pause_worker_and_kill_coordinator(scene):
    """The next coordinator must time out a transaction that it knows only from the log."""
    with (
        paused(scene.workloads["pipeline"].draw(scene.random).process.pid),
        scene.down(scene.coordinator),
    ):
        past_the_transaction(scene)


def pause_and_replace_worker(scene):
    pipeline = scene.workloads["pipeline"]
    zombie = pipeline.draw(scene.random)
    with paused(zombie.process.pid):
        pipeline.start(zombie.seat, zombie.transactional_id).await_commit()
    status = zombie.process.wait(PATIENCE_SECONDS)
    assert status == FENCED_STATUS, f"{zombie.name} was replaced, and exited with {status}"


def past_the_session(scene):
    scene.workloads["pipeline"].commits()


def past_the_transaction(scene):
    """An open transaction holds the reader back until it has timed out."""
    scene.workloads["pipeline"].flows()


class Pipeline(Writes):
    """`history` is that of the transfers, and `output` that of the debits and credits."""

    faults = (
        Fault("kill-worker", end_worker),
        Fault("kill-worker-for-good", partial(end_worker, keeping_id=False)),
        Fault("kill-worker-and-leader", partial(kill_worker_and_node, role="leader")),
        Fault("kill-worker-and-coordinator", partial(kill_worker_and_node, role="coordinator")),
        Fault("restart-worker", partial(end_worker, signal_number=signal.SIGTERM)),
        Fault("pause-worker-briefly", partial(pause_worker, until=Scene.linger)),
        Fault("pause-worker-past-session", partial(pause_worker, until=past_the_session)),
        Fault("pause-worker-past-timeout", partial(pause_worker, until=past_the_transaction)),
        Fault("pause-worker-in-failover", pause_worker_and_kill_coordinator),
        Fault("pause-and-replace-worker", pause_and_replace_worker),
    )

    def __init__(self, bed, second_timeout=HASTY_SECONDS):
        create(bed.cluster, TRANSFERS, partitions=_INPUT_PARTITIONS)
        for topic in _OUTPUTS:
            create(bed.cluster, topic, partitions=_OUTPUT_PARTITIONS)
        super().__init__(bed.cluster.servers, TRANSFERS, burst=_INPUT_PARTITIONS, pause=0.2)
        self.output = History()
        self._folder = bed.folder
        self._timeouts = PATIENCE_SECONDS, second_timeout  # by seat
        self._random = Random(0)
        self._ever, self._present = [], {}
        self._transfers, self._live, self._final = [], [], []
        self._cleanup = ExitStack()

    def __enter__(self):
        for seat in range(len(self._timeouts)):
            self.start(seat)
        self._reader = self._output_consumer()
        self._cleanup.callback(self._reader.stop)
        reads = self.output.add_consumer("the live reader")
        self._reading = ThreadPoolExecutor().submit(_read_entries, self._reader, reads, self._live)
        return super().__enter__()

    def __exit__(self, *exception):
        super().__exit__(*exception)
        self._cleanup.close()

    def start(self, seat, transactional_id=None):
        sends = self.output.add_producer()
        worker = Worker(
            self._folder, self.servers, sends, seat, self._timeouts[seat], transactional_id
        )
        self._ever.append(worker)
        self._present[seat] = worker
        self._cleanup.callback(worker.end, signal.SIGKILL)
        return worker

    def draw(self, random):
        """One of the workers, once both are at work."""
        for worker in self._present.values():
            worker.await_commit()
        return random.choice(self._present)

    def commits(self):
        """Wait until a transfer sent from now on has been committed from every partition."""
        first = len(self.sends.outcomes)

        def fresh():
            for worker in self._present.values():
                worker.follow()
                yield from (t % _INPUT_PARTITIONS for t in worker.committed if t >= first)

        eventually(lambda: self._covers(fresh()), PATIENCE_SECONDS)

    def flows(self):
        """Wait until new transfers from every partition have been read, and in every partition."""
        first, seen = len(self.sends.outcomes), len(self._live)

        def has_flowed():
            fresh = [entry for entry in self._entries_from(seen) if entry.transfer >= first]
            reached = {entry.partition for entry in fresh}
            is_all_taken = self._covers(entry.transfer % _INPUT_PARTITIONS for entry in fresh)
            return is_all_taken and len(reached) == len(_OUTPUTS) * _OUTPUT_PARTITIONS

        eventually(has_flowed, PATIENCE_SECONDS)

    def stop(self):
        for worker in self._present.values():
            eventually(lambda w=worker: w.follow() or w.transactions, PATIENCE_SECONDS)
        super().stop()
        with mq.Consumer(self.servers, TRANSFERS, until="end") as consumer:
            for record in consumer:
                self.history.final.read(record.partition, record.offset, record.value)
                self._transfers.append(TRANSFER.unpack(record.value))
        final = self.history.final
        last = set(dict(zip(final.partitions, final.sends, strict=True)).values())
        eventually(lambda: last <= {e.transfer for e in self._entries_from(0)}, PATIENCE_SECONDS)
        for worker in self._present.values():
            worker.end(signal.SIGTERM)
        with mq.Admin(self.servers) as admin:
            eventually(lambda: not admin.list_transactions(), PATIENCE_SECONDS)
        self._reader.stop()
        self._reading.result()
        _read_entries(self._output_consumer(until="end"), self.output.final, self._final)
        for worker in self._ever:
            worker.catch_up()

    def anomalies(self):
        found = check(self.history) + check(self.output)
        found += check_transactions(self.output, self._transactions())
        for topic in _OUTPUTS:
            made_from = (entry.transfer for entry in self._final if entry.topic == topic)
            anomalies = check_pipeline(self.history.final.sends, made_from)
            found += [f"{anomaly}, in {topic}" for anomaly in anomalies]
        return [*found, *self._wrong_balances()]

    def summary(self):
        ends = Counter(transaction.outcome for transaction in self._transactions())
        return (
            f"{len(self._transfers):,} transfers became {len(self._final):,} entries that sum to "
            f"{sum(entry.cents for entry in self._final):,}; {ends[Outcome.ACKNOWLEDGED]:,} "
            f"transactions committed, {ends[Outcome.FAILED]:,} aborted, {ends[Outcome.UNKNOWN]:,} "
            f"unknown, {ends[Outcome.PENDING]:,} cut short by a kill"
        )

    def _record(self, send):
        payer, payee = self._random.sample(range(_ACCOUNTS), 2)
        cents = self._random.randrange(1, 100_000)
        return send % _INPUT_PARTITIONS, None, TRANSFER.pack(send, payer, payee, cents)

    def _output_consumer(self, **options):
        options |= {"isolation": "read_committed", "on_data_loss": "raise"}
        return mq.Consumer(self.servers, _OUTPUTS, timeout=PATIENCE_SECONDS, **options)

    def _entries_from(self, index):
        """What the live reader has got. It fails if the reader or a worker has."""
        assert not self._reading.done(), self._reading.result()
        for worker in self._present.values():
            worker.follow()
        return self._live[index:]

    def _transactions(self):
        return [transaction for worker in self._ever for transaction in worker.transactions]

    def _wrong_balances(self):
        excess = Counter()
        for entry in self._final:
            excess[entry.account] += entry.cents
        for _, payer, payee, cents in self._transfers:
            excess[payer] += cents
            excess[payee] -= cents
        if wrong := {account: cents for account, cents in excess.items() if cents}:
            yield f"wrong balances: by account, the excess in cents is {wrong}"


def _read_entries(consumer, reads, entries):
    with consumer:
        for record in consumer:
            partition = _OUTPUTS.index(record.topic) * _OUTPUT_PARTITIONS + record.partition
            reads.read(partition, record.offset, record.value)
            entries.append(Entry(record.topic, partition, *ENTRY.unpack(record.value)[1:]))
