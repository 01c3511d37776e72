"""A producer's transactions, without I/O.

`TransactionScript` is the `with` block. It drives the `Transactor`, which talks to the coordinator,
and the consumer whose offsets go with the commit. A `TransactionalQueue` holds its batches back
until the coordinator has added its partition to the transaction. Each transaction has a phase:

    Phase    Sends     Ends when                                              Next
    NEW      refused   `begin` has seen the last one end, and has a ticket    OPEN
    OPEN     taken     `commit` or `give_up`, with nothing to end             ENDED
                       `commit` has flushed, or `give_up` follows a send      ENDING
    ENDING   refused   the coordinator replies, or refuses for good. Until    ENDED
                       then a background task repeats `EndTransaction`
    ENDED    refused   That task goes on until readers see the outcome

A `failure` dooms an OPEN transaction: its batches fail, sends are refused, and `commit` aborts it.
Once the producer is fenced, no transaction begins again.
"""

import math
from collections.abc import Callable, Generator
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum
from functools import partial
from typing import Any, NamedTuple, TypeVar

from msgspec.structs import replace

from mq.client.consumer.group.transactions import OffsetsToCommit, TransactionalOffsets
from mq.client.net import calls
from mq.client.net.metadata import MetadataCache
from mq.client.net.requests import Backoff
from mq.client.producer.accumulator import ProducerSettings, RunBlocking
from mq.client.producer.failures import copy_error
from mq.client.producer.partition_queue import PartitionQueue, ProducerBatch
from mq.client.producer.sender import Sender
from mq.client.runtime.session import Operation, Session, Task
from mq.protocol.control import TopicInfo
from mq.protocol.errors import (
    ClientClosed,
    CommitUnknown,
    Error,
    Fenced,
    InvalidConfig,
    NotEnrolled,
    OutOfSequence,
    TimedOut,
    TransactionAborted,
    Unavailable,
)
from mq.protocol.metadata import PartitionId
from mq.protocol.transactions import (
    AddPartitionsToTransaction,
    Ended,
    EndTransaction,
    GroupOffsets,
    IdInUse,
    InitProducer,
    TransactionRef,
    TransactionResult,
    TransactionTicket,
)

T = TypeVar("T")

_ABORT_WAIT_SECONDS = 2.0
"""How long an abort holds up its caller. The coordinator's timeout stands behind it."""

_ADD_PARTITIONS_SECONDS = 5.0

Phase = Enum("Phase", "NEW OPEN ENDING ENDED")
NEW, OPEN, ENDING, ENDED = Phase


@dataclass(frozen=True)
class TransactionSettings:
    transactional_id: str
    timeout: float = 60.0


@dataclass(eq=False)
class TransactionState:
    """One transaction as its producer knows it."""

    phase: Phase = NEW
    ticket: TransactionTicket | None = None
    """The coordinator's producer id and epoch for it, from OPEN on."""

    to_add: dict["TransactionalQueue", None] = field(default_factory=dict)
    """The queues whose partitions the coordinator has yet to add to it."""

    added: set[PartitionId] = field(default_factory=set)
    has_sends: bool = False
    failure: Error | None = None
    """Why it can no longer be committed."""

    request: EndTransaction | None = None
    """From ENDING on, if it got there."""

    ended: Ended | None = None
    """Its outcome, once it is ENDED."""

    def fail(self, error: Error) -> None:
        self.failure = self.failure or error


class TransactionalQueue(PartitionQueue):
    """It numbers its batches under the transaction's ticket, and so can never renumber one."""

    def __init__(
        self,
        current: Callable[[], TransactionState],
        topic: TopicInfo,
        number: int,
        metadata: MetadataCache,
    ) -> None:
        super().__init__(topic, number, metadata)
        self.is_transactional = True
        self._current = current
        self._transaction = TransactionState()

    def may_send(self) -> bool:
        return self.partition in self._transaction.added and self.is_intact and super().may_send()

    def must_join_transaction(self) -> bool:
        transaction = self._current()
        if self._transaction is not transaction:
            assert transaction.ticket is not None, "a record was taken outside a transaction"
            self._transaction, transaction.has_sends = transaction, True
            self._number_under(transaction.ticket.producer_id, transaction.ticket.epoch)
        if self.partition in transaction.added:
            return False
        transaction.to_add[self] = None
        return True

    def on_reply(self, batch: ProducerBatch, error: Error | None, now: float) -> bool:
        if isinstance(error, NotEnrolled | Fenced) and not batch.is_resolved:
            # The leader is new, or the transaction has ended. The coordinator will say which.
            self._transaction.added.discard(self.partition)
            error = Unavailable(str(error), maybe_written=error.maybe_written)
        return super().on_reply(batch, error, now)

    def resolve(self, batch: ProducerBatch, succeeded: bool) -> None:
        if batch.result.error is not None:
            self._current().fail(batch.result.error)
        super().resolve(batch, succeeded)

    def break_sequence(self) -> None:
        super().break_sequence()
        self._transaction.fail(
            OutOfSequence(
                f"Partition {self.partition.number} of topic {self.topic.name!r} no longer has "
                "all the records that it was sent."
            )
        )


class Transactor:
    """Holds the transactional id, adds partitions to the open transaction, and ends it.

    Only the producer's session runs it. For each transaction its caller runs `begin`, the sends and
    `commit`, in that order. It runs `give_up` to abort, and after any exception. `close` is last.
    """

    def __init__(
        self,
        session: Session,
        sending: ProducerSettings,
        settings: TransactionSettings,
        run_blocking: RunBlocking,
    ) -> None:
        self._session = session
        self._name = settings.transactional_id
        self._transaction = TransactionState(ENDED, ended=Ended("aborted"))
        self._sender = Sender(
            session, sending, run_blocking, partial(TransactionalQueue, self._current)
        )
        self.accumulator = self._sender.accumulator
        self.accumulator.refuse(_outside())
        self._init = InitProducer(self._name, "", round(settings.timeout * 1000))
        self._has_owned = False
        self._ticket: TransactionTicket | None = None
        self._fenced: Fenced | None = None
        self._beginning: TransactionState | None = None
        self._task: Task[None] | None = None
        session.parts.append(self)

    def begin(self, transaction: TransactionState) -> Operation[None]:
        """Only the first call asks the coordinator, and so fences the id's last owner."""
        if self._beginning or self._transaction.phase is OPEN:
            raise InvalidConfig(
                "This producer is in a transaction already, and transactions do not nest. Leave "
                "that block first, or use another producer with a transactional_id of its own."
            )
        session, self._beginning = self._session, transaction
        deadline = session.now + session.timeout
        try:
            if not (yield from self._await_end(self._transaction, deadline)):
                raise Unavailable(f"The last transaction has yet to end. {self._why_no_reply()}")
            if self._ticket is None and self._fenced is None:
                yield from self._take_id(deadline)
        finally:
            self._beginning = None
        if self._fenced:
            raise copy_error(self._fenced, maybe_written=False)
        self._cancel_task()
        self._transaction, transaction.phase, transaction.ticket = transaction, OPEN, self._ticket
        self.accumulator.refuse(None)

    def commit(self, transaction: TransactionState, to_commit: OffsetsToCommit) -> Operation[None]:
        """Return once it is committed. After an error, call `give_up`."""
        session, (offsets, objection) = self._session, to_commit
        self.accumulator.refuse(_outside())
        has_work = transaction.has_sends or bool(offsets and offsets.commits)
        if has_work and objection:
            transaction.fail(objection)
        if transaction.failure is None:
            yield from self.accumulator.flush(math.inf)
        if transaction.failure is not None:
            yield from self.give_up(transaction)
            raise self._refusal(transaction.failure)
        if not has_work:
            transaction.phase, transaction.ended = ENDED, Ended("committed")
            return
        self._end(transaction, commit=True, offsets=offsets)
        deadline = session.now + session.timeout
        while session.now < deadline and not (transaction.ended and transaction.ended.finished):
            yield deadline
        ended = transaction.ended
        if ended and ended.outcome == "committed":
            return
        if self._fenced:
            raise copy_error(self._fenced, self._fenced.maybe_written)
        if ended and ended.outcome == "aborted":
            raise self._refusal(transaction.failure or TransactionAborted.because(ended.cause))
        raise _unknown(ended.cause if ended else self._why_no_reply())

    def give_up(self, transaction: TransactionState) -> Operation[TransactionResult]:
        """Abort the transaction, unless its commit has been asked for, and tell its outcome."""
        if transaction.phase is NEW:
            return "aborted"
        if transaction.phase is OPEN:
            self.accumulator.refuse(_outside())
            self.accumulator.fail_all(self._refusal(transaction.failure or "Its block raised."))
            self.accumulator.failures.dismiss()  # The block's exception stands for them.
            if transaction.has_sends:
                self._end(transaction, commit=False)
                yield from self._await_end(transaction, self._abort_deadline())
            else:
                transaction.phase, transaction.ended = ENDED, Ended("aborted")
        if transaction.request is None or not transaction.request.commit:
            return "aborted"
        return transaction.ended.outcome if transaction.ended else "unknown"

    def is_committed(self, transaction: TransactionState, timeout: float) -> Operation[bool]:
        if transaction.phase in (NEW, OPEN):
            raise InvalidConfig("The transaction is not over. Ask after its `with` block.")
        if transaction.request and not transaction.request.commit:
            return False
        if not (yield from self._await_end(transaction, self._session.now + timeout)):
            raise TimedOut(f"The outcome is still unknown. {self._why_no_reply()}")
        assert transaction.ended is not None
        if transaction.ended.outcome == "unknown":
            raise _unknown(transaction.ended.cause)
        return transaction.ended.outcome == "committed"

    def close(self) -> Operation[None]:
        """A transaction that is still open is aborted."""
        if self._transaction.phase is not OPEN:
            yield from self._await_end(self._transaction, self._abort_deadline())
        else:
            self._transaction.fail(TransactionAborted.because("Its producer was closed."))
            yield from self.give_up(self._transaction)
        yield from self.accumulator.close()

    def advance(self) -> float:
        transaction = self._transaction
        if transaction.phase is not OPEN:
            return math.inf
        if transaction.failure is not None:
            if transaction.added or transaction.to_add:
                self._cancel_task()
                self.accumulator.refuse(refusal := self._refusal(transaction.failure))
                self.accumulator.fail_all(refusal)
                transaction.added.clear()
                transaction.to_add.clear()
        elif transaction.to_add and (self._task is None or self._task.done):
            self._task = self._session.spawn(self._add_partitions(transaction))
        return math.inf

    def abort(self, error: Error) -> None:
        self._transaction.fail(error)

    def _current(self) -> TransactionState:
        return self._transaction

    def _take_id(self, deadline: float) -> Operation[None]:
        if not self._init.owner:
            self._init = replace(self._init, owner=f"{self._session.random.getrandbits(96):024x}")
        while isinstance(reply := (yield from self._ask_for_id(deadline)), IdInUse):
            if self._has_owned:
                self._fenced = Fenced(
                    f"Another producer has taken over the transactional_id {self._name!r}. Close "
                    "this one, and give each running producer an id of its own."
                )
                return
            self._init = replace(self._init, replaces=reply.owner)
        self._ticket, self._has_owned = reply, True

    def _ask_for_id(self, deadline: float) -> Operation[TransactionTicket | IdInUse]:
        return calls.ask_coordinator(self._session, self._init, deadline)

    def _add_partitions(self, transaction: TransactionState) -> Operation[None]:
        session, backoff = self._session, Backoff()
        while transaction.to_add:
            asked = {queue: queue.partition for queue in transaction.to_add}
            request = AddPartitionsToTransaction(
                self._reference(transaction), tuple(asked.values())
            )
            deadline = session.now + min(_ADD_PARTITIONS_SECONDS, session.timeout / 2)
            try:
                missed = set((yield from calls.ask_coordinator(session, request, deadline)).missed)
            except Error as error:
                if not error.retriable:
                    self._fenced = error if isinstance(error, Fenced) else self._fenced
                    transaction.fail(error.with_traceback(None))
                    return
                for queue in asked:
                    queue.last_error = copy_error(error, maybe_written=False)
                continue
            for queue, partition in asked.items():
                if partition not in missed or not queue.unresolved():
                    del transaction.to_add[queue]
                if partition not in missed:
                    transaction.added.add(partition)
                    self._sender.schedule(queue)
            if missed:
                session.metadata.request_update()
                yield from calls.sleep(session, session.now + backoff.next())

    def _end(
        self, transaction: TransactionState, commit: bool, offsets: GroupOffsets | None = None
    ) -> None:
        transaction.phase = ENDED if transaction.ended else ENDING  # An outcome stays known.
        transaction.added.clear()
        transaction.request = EndTransaction(self._reference(transaction), commit, offsets)
        self._cancel_task()
        self._task = self._session.spawn(self._end_until_finished(transaction, transaction.request))

    def _end_until_finished(
        self, transaction: TransactionState, request: EndTransaction
    ) -> Operation[None]:
        while not (transaction.ended and transaction.ended.finished):
            try:
                ended = yield from calls.ask_coordinator(self._session, request, math.inf)
            except Fenced as error:
                self._fenced = error.with_traceback(None)
                ended = Ended("unknown" if error.maybe_written else "aborted", str(error))
            except Error as error:
                transaction.fail(error.with_traceback(None))
                if request.commit:  # An earlier try may have decided it, which an abort will tell.
                    request = EndTransaction(request.claim, commit=False)
                    continue
                ended = Ended("unknown", str(error))
            if transaction.phase is ENDING:
                transaction.phase = ENDED
                self._keep_ticket(ended.next)
            transaction.ended = replace(transaction.ended or ended, finished=ended.finished)
            self._session.again()

    def _keep_ticket(self, ticket: TransactionTicket | None) -> None:
        """Without one, take the id again as its own successor, which ends whatever is open."""
        self._ticket = ticket
        if ticket is None:
            self._init = replace(self._init, owner="", replaces=self._init.owner)

    def _await_end(self, transaction: TransactionState, deadline: float) -> Operation[bool]:
        while transaction.phase is not ENDED and self._session.now < deadline:
            yield deadline
        return transaction.phase is ENDED

    def _abort_deadline(self) -> float:
        return self._session.now + min(_ABORT_WAIT_SECONDS, self._session.timeout)

    def _reference(self, transaction: TransactionState) -> TransactionRef:
        assert transaction.ticket is not None
        return TransactionRef(self._name, self._init.owner, transaction.ticket.number)

    def _cancel_task(self) -> None:
        if self._task is not None:
            self._task.cancelled, self._task = True, None

    def _refusal(self, cause: Error | str) -> Error:
        if self._fenced:
            return copy_error(self._fenced, maybe_written=False)
        if isinstance(cause, TransactionAborted):
            return copy_error(cause, maybe_written=False)
        return TransactionAborted.because(cause)

    def _why_no_reply(self) -> str:
        outage = self._session.metadata.outage()
        return str(outage or "The coordinator does not answer. See `mq cluster health`.")


def _outside() -> InvalidConfig:
    return InvalidConfig(
        "A producer with a transactional_id sends only inside `with producer.transaction():`. "
        "Move the send there, or use a producer without one."
    )


def _unknown(cause: str) -> CommitUnknown:
    return CommitUnknown(
        "The transaction may or may not be committed, so do not send its records again. Its "
        f"consumer will go on from the right place: poll again. {cause}",
        maybe_written=True,
    )


class TransactionStep(NamedTuple):
    """The facade runs it, and sends its result back in or throws any exception in."""

    operation: Operation[Any]
    on_consumer: bool = False


TransactionSteps = Generator[TransactionStep, Any, T]


class TransactionScript:
    """`with producer.transaction(consumer):`, as steps that run in either client's session.

    The user's thread follows `enter`; if that succeeds, it follows `commit` or `abort`.
    """

    def __init__(
        self, transactor: Transactor | None, consumer: TransactionalOffsets | None
    ) -> None:
        if transactor is None:
            raise InvalidConfig(
                "A transaction needs a transactional_id. Give the producer one that stays the same "
                'when its process restarts, as in Producer(transactional_id="billing-1").'
            )
        self._transactor = transactor
        self._consumer = consumer
        self._transaction = TransactionState()

    def enter(self) -> TransactionSteps[None]:
        if self._transaction.phase is not NEW:
            raise InvalidConfig("A transaction is used once. Call producer.transaction() again.")
        try:
            yield TransactionStep(self._transactor.begin(self._transaction))
            if self._consumer:
                self._consumer.enlist(self)
        except GeneratorExit:
            raise
        except BaseException:
            yield from self.cancel_entry()
            raise

    def cancel_entry(self) -> TransactionSteps[None]:
        """It cannot begin. Rewind the consumer, or the next would commit past its records."""
        if self._consumer and not self._consumer.is_enlisted:
            self._consumer.enlist(self)
        yield from self.abort()

    def commit(self) -> TransactionSteps[None]:
        consumer, to_commit = self._consumer, OffsetsToCommit()
        try:
            if consumer:
                to_commit = yield TransactionStep(consumer.contribute(), on_consumer=True)
            yield TransactionStep(self._transactor.commit(self._transaction, to_commit))
            yield from self._tell_consumer("committed")
        except GeneratorExit:
            raise
        except BaseException:
            yield from self.abort()
            raise

    def abort(self) -> TransactionSteps[None]:
        """It raises no error of its own, which would hide the one that it is called for."""
        outcome: TransactionResult = "unknown"
        try:
            outcome = yield from self._abort_producer()
        except GeneratorExit:
            raise
        except BaseException:
            yield from self._tell_consumer(outcome)
            raise
        yield from self._tell_consumer(outcome)

    def fail(self, error: Error) -> None:
        """One of its sends has failed unseen, so `commit` must abort."""
        self._transaction.fail(error)

    def is_committed(self, timeout: float) -> Operation[bool]:
        return self._transactor.is_committed(self._transaction, timeout)

    def _abort_producer(self) -> TransactionSteps[TransactionResult]:
        outcome: TransactionResult = "aborted" if self._transaction.request is None else "unknown"
        with suppress(ClientClosed):
            outcome = yield TransactionStep(self._transactor.give_up(self._transaction))
        return outcome

    def _tell_consumer(self, outcome: TransactionResult) -> TransactionSteps[None]:
        if self._consumer:
            with suppress(ClientClosed):
                yield TransactionStep(self._consumer.conclude(self, outcome), on_consumer=True)
