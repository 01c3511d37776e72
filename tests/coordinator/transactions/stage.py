"""The transaction core beside the group core, over real shards that hold every partition."""

from dataclasses import dataclass

import msgspec
from msgspec.structs import replace

from mq.auth.authorizer import sees_all
from mq.coordinator.core import Request
from mq.coordinator.internal_topics.creation import TRANSACTIONS
from mq.coordinator.transactions.coordinator import TransactionalRequest, TransactionCoordinator
from mq.protocol import fetch, produce
from mq.protocol.metadata import PartitionId
from mq.protocol.transactions import (
    AddPartitionsToTransaction,
    EndTransaction,
    GroupOffsets,
    IdInUse,
    InitProducer,
    ListTransactions,
    TransactionRef,
)
from mq.protocol.wire import Kind
from mq.records import RecordCursor
from tests.coordinator.groups import stage as groups
from tests.log.rig import in_transaction
from tests.protocol import shard_side
from tests.records.batches import build_batch

_REQUEST = msgspec.json.Decoder(Request)


class Cores:
    """Stands where a `Term` has its groups, and calls both cores as `mq.coordinator.core` does."""

    def __init__(self, term, stage):
        self._stage = stage
        self._groups = term.groups
        self._transactions = TransactionCoordinator(
            *(term.turn, term.view, term.leaders, term.groups.transactional),
            *(stage.random, stage.wall_clock_ms, lambda _: None),
        )
        self.begin = term.groups.begin

    @property
    def due(self):
        return min(self._groups.due, self._transactions.due)

    def request(self, caller, request):
        core = self._transactions if isinstance(request, TransactionalRequest) else self._groups
        core.request(caller, request, self._stage.sees)

    def follow(self, change):
        self._groups.follow(change)
        self._transactions.follow(change)

    def tick(self):
        self._groups.tick()
        self._transactions.tick()

    def end(self):
        self._transactions.end()
        self._groups.end()


class Stage(groups.Stage):
    def __init__(self):
        self.unreachable = set()
        """The topics to which the coordinator's requests are lost."""
        self.sees = sees_all
        self.skipped_ms = 0
        self._producers = 0
        super().__init__(**{"orders": 2, "results": 2, TRANSACTIONS: 1})

    def wall_clock_ms(self):
        return super().wall_clock_ms() + self.skipped_ms

    def snapshot(self, deleted=()):
        change = super().snapshot(deleted)
        hosted = tuple(replace(self.state, id=each.id) for each in change.partitions)
        return replace(change, partitions=hosted)

    def new_term(self):
        term = super().new_term()
        term.groups = Cores(term, self)
        return term

    def submit(self, request, term=None, run=True):
        term, call = term or self.term, groups.Call(request)
        term.event(term.groups.request, call, _REQUEST.decode(msgspec.json.encode(request)))
        if run:
            self.run()
        return call

    def producer(self, name="teller", timeout=60):
        self._producers += 1
        request = InitProducer(name, f"p{self._producers}", timeout * 1000)
        if isinstance(reply := self.ask(request), IdInUse):
            reply = self.ask(request := replace(request, replaces=reply.owner))
        return Producer(self, request, reply)

    def results(self, number=0):
        """What a reader of committed records sees."""
        position = fetch.Position(self.partition(number, "results"), 0, 0, None)
        body = fetch.encode_request(fetch.Fetch(0, 1 << 20, [position], True))
        news = self.call(1, Kind.FETCH, body, fetch.decode_reply).result
        return [r.value for _, each in news for r in RecordCursor(each.batches, "results", 0, 0)]

    def states(self):
        return [each.state for each in self.ask(ListTransactions())]

    def _step_term(self, term):
        if term.to_routers and not self.unreachable.isdisjoint(
            self._topics_of(term, term.to_routers[0])
        ):
            term.to_routers.popleft()
            return True
        return super()._step_term(term)

    def _topics_of(self, term, ask):
        body = memoryview(ask.body)
        if ask.header.kind is Kind.COORDINATOR_PRODUCE:
            ids = [each for each, _ in shard_side.decode_coordinator_produce(body).batches]
        elif ask.header.kind is Kind.FETCH:
            ids = [each.partition for each in fetch.decode_request(body).positions]
        else:
            ids = [PartitionId(*each) for each in msgspec.json.decode(body)["partitions"]]
        return {term.view.topics[e.topic_id].name for e in ids if e.topic_id in term.view.topics}


@dataclass
class Producer:
    stage: Stage
    init: InitProducer
    ticket: object

    @property
    def claim(self):
        return TransactionRef(self.init.transactional_id, self.init.owner, self.ticket.number)

    def adding(self, *numbers):
        partitions = tuple(self.stage.partition(number, "results") for number in numbers)
        return AddPartitionsToTransaction(self.claim, partitions)

    def write(self, value, number=0, sequence=0, ticket=None):
        ticket, partition = ticket or self.ticket, self.stage.partition(number, "results")
        batch = build_batch([value], **in_transaction(ticket.producer_id, ticket.epoch, sequence))
        body = produce.encode_table(True, [(partition, len(batch))]) + batch
        client = b"producer %d" % ticket.producer_id
        return self.stage.call(1, Kind.PRODUCE, body, produce.decode_reply, client).result[0]

    def send(self, value, number=0):
        """The transaction's first record to that partition."""
        assert self.stage.ask(self.adding(number)).missed == ()
        assert isinstance(self.write(value, number), int)

    def ending(self, commit=True, member=None, offsets=None):
        group = member and GroupOffsets(member.sender, member.committing(offsets).commits)
        return EndTransaction(self.claim, commit, group)

    def end(self, *arguments, **options):
        return self.hear(self.stage.ask(self.ending(*arguments, **options)))

    def hear(self, ended):
        self.ticket = ended.next
        return ended.outcome
