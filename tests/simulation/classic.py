"""A transactional producer of Kafka's kind, with the requests that the listener sends for it.

It keeps its epoch and its sequences for as long as it runs.
"""

from collections import Counter
from functools import partial

from msgspec.structs import replace

from mq.client.net import calls
from mq.coordinator.internal_topics.creation import OFFSETS
from mq.protocol import produce
from mq.protocol.classic_groups import ClassicMemberIdentity, FetchOffsets
from mq.protocol.classic_transactions import (
    AddGroupToTransaction,
    AddPartitionsAgain,
    AddPartitionsClassic,
    ClientRequest,
    EndClassic,
    InitClassic,
    ProducerIdAndEpoch,
    StageOffsets,
)
from mq.protocol.errors import Error, Fenced, NotEnrolled, StaleConnection
from mq.protocol.groups import CommittedOffset
from mq.protocol.metadata import PartitionId
from mq.protocol.wire import Kind
from tests.history.history import Outcome, tag
from tests.history.transactions import Transaction, check_pipeline
from tests.log.rig import in_transaction
from tests.records.batches import build_batch
from tests.simulation.moments import Moment
from tests.simulation.programs import Program
from tests.simulation.shape import LEDGER
from tests.simulation.transactions import Transacting

_PAUSE_SECONDS = 0.05


class Counting(Transacting):
    """Each transaction reads a count and commits the next, so every count has one transaction.

    It is kept in a commit's metadata: an election may lower an offset beyond the log's end.
    """

    def __init__(self, world):
        self._counts = {}
        """By the first send of each transaction, the count that it read."""

        super().__init__(world, partial(_Counter, self._counts))
        world.await_topic(OFFSETS)

    def anomalies(self):
        counts = [self._counts[s] for s in self._world.history.final.sends if s in self._counts]
        self._world.coverage["transactions of Kafka's kind"] += len(counts)
        return super().anomalies() + check_pipeline(range(len(counts)), counts)


class _Counter(Program):
    """It exits when it is fenced, as such programs do."""

    def __init__(self, counts, transactions, job):
        super().__init__(job)
        self._counts, self._transactions = counts, transactions
        self._sends = job.world.history.add_producer()
        self._client = self.add_client()
        self._session = self._client.session
        self._id = job.name.replace(" ", "-")
        self._identity = self._topic_id = None

    def main(self):
        self._session.metadata.watch([LEDGER])
        try:
            while not self.is_stopping:
                yield self._client, self._transact()
        except Fenced as error:
            self.note("%r", error)
            self.world.coverage["producers fenced"] += 1
        except NotEnrolled:
            self.world.clock.after(0, self.world.breach, f"{self._id} lost an open transaction")

    def _transact(self):
        random, nemesis = self.world.random, self.world.nemesis
        if self._topic_id is None:
            yield from self._init()
        count = yield from self._read_count()
        transaction = Transaction(f"transaction {len(self._transactions)} of {self._id}")
        transaction.outcome = Outcome.FAILED
        self._transactions.append(transaction)
        nemesis.reached(Moment.WRITING, self)
        receipts, added = {}, set()
        for _ in range(random.randint(1, 4)):
            partition = PartitionId(self._topic_id, random.randrange(self.world.shape.partitions))
            if partition not in added:
                added.add(partition)
                yield from self._ask(AddPartitionsClassic(self._id, self._identity, (partition,)))
            yield from self._sleep(random.choices((0, 0.05, 1.3), (40, 20, 1))[0])
            send = self._sends.invoke()
            self._sends.fail(send, maybe_written=False)
            transaction.sends.append(send)
            self.note("puts send %x in %s", send, transaction.name)
            receipts[send] = partition.number, (yield from self._write(partition, send))
        self._counts[transaction.sends[0]] = count
        offsets = ((PartitionId(self._topic_id, 0), CommittedOffset(0, metadata=str(count + 1))),)
        yield from self._ask(AddGroupToTransaction(self._id, self._identity, self._id))
        yield from self._ask(
            StageOffsets(self._id, self._identity, ClassicMemberIdentity(self._id), offsets)
        )
        nemesis.reached(Moment.ENDING, self)
        yield from self._end(transaction, receipts, commit=random.random() < 0.75)

    def _end(self, transaction, receipts, commit):
        self.note("%s %s", "commits" if commit else "aborts", transaction.name)
        if commit:
            transaction.outcome = Outcome.UNKNOWN
            for send in receipts:
                self._sends.fail(send, maybe_written=True)
        ended = yield from self._ask(EndClassic(self._id, self._identity, commit))
        if (ended.outcome == "committed") != commit:
            self.world.clock.after(0, self.world.breach, f"{transaction.name} is {ended.outcome}")
        elif commit:
            transaction.outcome = Outcome.ACKNOWLEDGED
            for send, (number, offset) in receipts.items():
                self._sends.acknowledge(send, self.world.shape.place(LEDGER, number), offset)

    def _init(self):
        timeout_ms = round(self.world.shape.transaction_seconds * 1000)
        request = InitClassic(self._id, timeout_ms)
        while not (ended := (yield from self._ask(request))).finished:
            yield from self._sleep(_PAUSE_SECONDS)
        self._identity = ProducerIdAndEpoch(ended.next.producer_id, ended.next.epoch)
        self._sequences = Counter()
        while LEDGER not in self._session.metadata.topics:
            self._session.metadata.request_update()
            yield from self._sleep(_PAUSE_SECONDS)
        self._topic_id = self._session.metadata.topics[LEDGER].id

    def _read_count(self):
        while (fetched := (yield from self._ask(FetchOffsets(self._id, None)))).unstable:
            yield from self._sleep(_PAUSE_SECONDS)
        return int(fetched.offsets[0][1].metadata) if fetched.offsets else 0

    def _write(self, partition, send):
        identity, metadata = self._identity, self._session.metadata
        numbers = in_transaction(identity.producer_id, identity.epoch, self._sequences[partition])
        batch = bytes(build_batch([tag(send)], **numbers))
        body = produce.encode_table(True, [(partition, len(batch))]) + batch

        def find():
            topic = metadata.topics.get(LEDGER)
            leader = topic and metadata.leader(topic, partition.number)
            return leader and leader.shard

        while True:
            result = yield from self._attempt(find, calls.send, Kind.PRODUCE, body)
            if not isinstance(result, Error):
                (result,) = produce.decode_reply(result)
            if isinstance(result, int):
                self._sequences[partition] += 1
                return result
            if isinstance(result, Fenced):
                raise result
            if isinstance(result, NotEnrolled):
                self.world.coverage["partitions added again"] += 1
                yield from self._ask(AddPartitionsAgain(self._id, identity, (partition,)))
            yield from self._back_off()

    def _ask(self, request):
        find = self._session.metadata.coordinator
        while isinstance(reply := (yield from self._attempt(find, self._pass_on, request)), Error):
            if not reply.retriable:
                raise reply
            yield from self._back_off()
        return reply

    def _pass_on(self, session, destination, request, *patience):
        """As the listener does, which knows when it accepted the connection, and can close it."""
        connection = self._client.connections.get(destination.address)
        if isinstance(request, ClientRequest):
            accepted_at = connection.accepted_at if connection else 0.0
            request = replace(request, connected_at=accepted_at)
        try:
            return (yield from calls.ask(session, destination, request, *patience))
        except StaleConnection:
            self.world.coverage["connections fenced"] += 1
            if connection:
                connection.close()
            raise

    def _attempt(self, find, call, *arguments):
        """The answer or the error, once there is somebody to ask."""
        while not (destination := find()):
            yield from self._back_off()
        deadline = self._session.now + self.world.shape.client_timeout_seconds
        try:
            return (
                yield from call(
                    self._session, destination, *arguments, deadline, lambda: find() == destination
                )
            )
        except Error as error:
            return error

    def _back_off(self):
        self._session.metadata.request_update()
        yield from self._sleep(_PAUSE_SECONDS)

    def _sleep(self, seconds):
        return calls.sleep(self._session, self._session.now + seconds)
