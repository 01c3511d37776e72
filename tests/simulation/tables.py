"""A compacted topic that is kept as a table, with or without transactions."""

from functools import partial

from mq.client.net import calls
from mq.client.producer.accumulator import ProducerSettings
from mq.client.producer.append import PendingRecord
from mq.client.producer.sender import Sender
from mq.coordinator.internal_topics.creation import TRANSACTIONS
from mq.protocol.errors import Error
from tests.history.history import Outcome, Reads, Sends, tag
from tests.history.tables import Update, check_table
from tests.simulation.client import Client
from tests.simulation.convergence import stored_records
from tests.simulation.events import Violation
from tests.simulation.programs import Job
from tests.simulation.shape import TABLE
from tests.simulation.transactions import Writer, count_outcomes
from tests.simulation.workloads import Reading, Workload, never_wait

_LIVE_KEYS = 6
_UPDATES_PER_KEY = 3
_UPDATE_GAP_SECONDS = 0.25
_VALUE_BYTES = 30_000  # A few of them fill a segment.


class _Table(Workload):
    def __init__(self, world):
        self.world = world
        self.sends = Sends(0)
        self._updates = []
        self._reader = None

    def update(self, send):
        """The keys in use move on, so that a key's last value or tombstone has to last."""
        world, random = self.world, self.world.random
        number = len(self._updates) // _UPDATES_PER_KEY + random.randrange(_LIVE_KEYS)
        key, deletes = b"%d" % number, random.random() < 0.4
        self._updates.append(Update(key, deletes))
        world.clock.note("table", "send %x %s %r", send, "deletes" if deletes else "sets", key)
        value = None if deletes else tag(send) + bytes(random.randrange(_VALUE_BYTES))
        return TABLE, PendingRecord(value, key, b"", None, int(world.clock.time() * 1000))

    def unread(self):
        """Read it afresh. Call this once the writing is over."""
        self._reader = self._reader or _TableReading(self.world)
        return self._reader.unfinished()

    def anomalies(self):
        return check_table(self.sends, self._updates, self._reader.rows if self._reader else [])

    def inspect(self):
        """The replicas are known to agree, so one of each partition stands for all."""
        world, rows = self.world, []
        for partition in world.watcher.partitions_of(TABLE):
            log = next(iter(stored_records(world, partition).values()))
            rows += log
            world.coverage["offsets compacted away"] += len(
                world.watcher.committed[partition.id]
            ) - len(log)
        if anomalies := check_table(self.sends, self._updates, rows):
            raise Violation(f"on the replicas' disks: {', '.join(map(str, anomalies))}")
        last = {
            update.key: update
            for update, outcome in zip(self._updates, self.sends.outcomes, strict=True)
            if outcome == Outcome.ACKNOWLEDGED
        }
        gone = last.keys() - {row.key for row in rows}
        world.coverage["tombstones removed"] += len(gone)


class Updating(_Table):
    def __init__(self, world):
        super().__init__(world)
        self._client = Client(world, "updater", world.shape.client_timeout_seconds)
        settings = ProducerSettings(compression=world.random.choice((None, None, "lz4")))
        self._buffer = Sender(self._client.session, settings, never_wait).accumulator
        self._is_finishing = False
        self._task = self._client.start(self._update_all())

    def finish(self):
        self._is_finishing = True

    def unfinished(self):
        if not self._task.done or Outcome.PENDING in self.sends.outcomes:
            return f"{self._client} has sends open"
        return self.unread()

    def _update_all(self):
        session, random = self._client.session, self.world.random
        while not self._is_finishing:
            for _ in range(random.randint(1, 4)):
                send = self.sends.invoke()
                try:
                    delivery = yield from self._buffer.send(*self.update(send))
                except Error as error:
                    self.sends.fail(send, maybe_written=error.maybe_written)
                else:
                    delivery.add_done_callback(partial(self._resolved, send))
            yield from calls.sleep(session, session.now + random.uniform(0, _UPDATE_GAP_SECONDS))

    def _resolved(self, send, delivery):
        self.world.clock.note(self._client, "send %x ends with %r", send, delivery.exception())
        if error := delivery.exception():
            self.sends.fail(send, maybe_written=error.maybe_written)
        else:
            self.sends.acknowledge(send, delivery.result().partition, delivery.result().offset)


class UpdatingInTransactions(_Table):
    """Aborted updates must neither show nor displace committed ones."""

    def __init__(self, world):
        super().__init__(world)
        self._transactions = []
        self._job = Job(world, "updater", partial(_Updater, self, self._transactions))
        world.await_topic(TRANSACTIONS)

    def unfinished(self):
        return self._job.wind_up() or self.unread()

    def anomalies(self):
        count_outcomes(self.world, self._transactions)
        return super().anomalies()


class _Updater(Writer):
    def __init__(self, table, transactions, job):
        super().__init__(job, table.sends, transactions)
        self._table = table

    def work(self):
        random = self.world.random
        writes = [self._table.update] * random.randint(1, 5)
        yield from self.transact(writes, aborts=random.random() < 0.3)


class _TableReading(Reading):
    def __init__(self, world):
        super().__init__(world, Reads("table reader"), [TABLE])
        self.rows = []

    def _take(self, record):
        self.rows.append(record)
