"""`with producer.transaction(consumer):`, as scripts whose steps run in either client's session."""

from collections.abc import Generator
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from mq.client.consumer.group.transactions import OffsetsToCommit, TransactionalOffsets
from mq.client.producer.transaction_queue import TransactionState
from mq.client.producer.transactions import Transactor
from mq.client.runtime.session import Operation
from mq.protocol.errors import ClientClosed, Error, InvalidConfig
from mq.protocol.transactions import TransactionResult

T = TypeVar("T")


class TransactionStep(NamedTuple):
    """The facade runs it, and sends its result back in or throws any exception in."""

    operation: Operation[Any]
    on_consumer: bool = False


TransactionSteps = Generator[TransactionStep, Any, T]


class TransactionScript:
    """Follow `enter`; if that succeeds, follow `commit` or `abort`."""

    def __init__(
        self, transactor: Transactor | None, participant: TransactionalOffsets | None
    ) -> None:
        if transactor is None:
            raise InvalidConfig(
                "A transaction needs a transactional_id. Give the producer one that stays the same "
                'when its process restarts, as in Producer(transactional_id="billing-1").'
            )
        self._transactor = transactor
        self._participant = participant
        self._transaction = TransactionState()

    def enter(self) -> TransactionSteps[None]:
        if self._transaction.ticket is not None:
            raise InvalidConfig("A transaction is used once. Call producer.transaction() again.")
        try:
            yield TransactionStep(self._transactor.begin(self._transaction))
            if self._participant:
                self._participant.enlist(self)
        except GeneratorExit:
            raise
        except BaseException:
            yield from self.cancel_entry()
            raise

    def cancel_entry(self) -> TransactionSteps[None]:
        """It cannot begin. Take back the records in hand, or the next would commit past them."""
        if self._participant and not self._participant.is_enlisted:
            self._participant.enlist(self)
        yield from self.abort()

    def commit(self) -> TransactionSteps[None]:
        participant, contribution = self._participant, OffsetsToCommit()
        try:
            if participant:
                contribution = yield TransactionStep(participant.contribute(), on_consumer=True)
            yield TransactionStep(self._transactor.commit(self._transaction, contribution))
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
        if self._participant:
            with suppress(ClientClosed):
                yield TransactionStep(self._participant.conclude(self, outcome), on_consumer=True)
