"""A producer's dealings with the coordinator: its id, enrolments, and the end of each transaction.

An end is pursued in the background until it is answered, and no transaction begins before that.
"""

import math
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from mq.client.consumer.group.transactions import OffsetsToCommit
from mq.client.net import calls
from mq.client.net.requests import Backoff
from mq.client.producer.accumulator import ProducerSettings, RunBlocking
from mq.client.producer.failures import copy_error
from mq.client.producer.sender import Sender
from mq.client.producer.transaction_queue import TransactionalQueue, TransactionState
from mq.client.runtime.session import Operation, Session, Task
from mq.protocol.errors import (
    CommitUnknown,
    Error,
    Fenced,
    InvalidConfig,
    TimedOut,
    TransactionAborted,
    Unavailable,
)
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

_ABORT_WAIT_SECONDS = 2.0
"""How long an abort holds up its caller. The coordinator's timeout stands behind it."""

_ADD_PARTITIONS_SECONDS = 5.0


@dataclass(frozen=True)
class TransactionSettings:
    transactional_id: str
    timeout: float = 60.0


class Transactor:
    def __init__(
        self,
        session: Session,
        sending: ProducerSettings,
        settings: TransactionSettings,
        run_blocking: RunBlocking,
    ) -> None:
        self._session = session
        self._name = settings.transactional_id
        self._transaction = TransactionState(is_over=True, ended=Ended("aborted"))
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
        if self._beginning or not self._transaction.is_over:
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
        self._transaction, transaction.ticket = transaction, self._ticket
        self.accumulator.refuse(None)

    def commit(
        self, transaction: TransactionState, contribution: OffsetsToCommit
    ) -> Operation[None]:
        """Return once it is committed. After an error, call `give_up`."""
        session, (offsets, objection) = self._session, contribution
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
            transaction.is_over, transaction.ended = True, Ended("committed")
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
        if transaction.ticket is None:
            return "aborted"
        if not transaction.is_over:
            self.accumulator.refuse(_outside())
            self.accumulator.fail_all(self._refusal(transaction.failure or "Its block raised."))
            self.accumulator.failures.dismiss()  # The block's exception stands for them.
            if transaction.has_sends:
                self._end(transaction, commit=False)
                yield from self._await_end(transaction, self._abort_deadline())
            else:
                transaction.is_over, transaction.ended = True, Ended("aborted")
        if transaction.request is None or not transaction.request.commit:
            return "aborted"
        return transaction.ended.outcome if transaction.ended else "unknown"

    def is_committed(self, transaction: TransactionState, timeout: float) -> Operation[bool]:
        if not transaction.is_over:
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
        if self._transaction.is_over:
            yield from self._await_end(self._transaction, self._abort_deadline())
        else:
            self._transaction.fail(TransactionAborted.because("Its producer was closed."))
            yield from self.give_up(self._transaction)
        yield from self.accumulator.close()

    def advance(self) -> float:
        transaction = self._transaction
        if transaction.is_over:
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
            request = AddPartitionsToTransaction(self._claim(transaction), tuple(asked.values()))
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
        transaction.is_over = True
        transaction.added.clear()
        transaction.request = EndTransaction(self._claim(transaction), commit, offsets)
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
            if transaction.ended is None:
                self._adopt(ended.next)
            transaction.ended = replace(transaction.ended or ended, finished=ended.finished)
            self._session.again()

    def _adopt(self, ticket: TransactionTicket | None) -> None:
        """Without one, take the id again as its own successor, which ends whatever is open."""
        self._ticket = ticket
        if ticket is None:
            self._init = replace(self._init, owner="", replaces=self._init.owner)

    def _await_end(self, transaction: TransactionState, deadline: float) -> Operation[bool]:
        while transaction.ended is None and self._session.now < deadline:
            yield deadline
        return transaction.ended is not None

    def _abort_deadline(self) -> float:
        return self._session.now + min(_ABORT_WAIT_SECONDS, self._session.timeout)

    def _claim(self, transaction: TransactionState) -> TransactionRef:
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
