"""The transaction calls of `Admin`, as operations."""

from mq.client.net import calls
from mq.client.runtime.session import Operation, Session
from mq.protocol.transactions import AbortTransaction, ListTransactions, TransactionDescription


def list_transactions(
    session: Session, transactional_id: str | None
) -> Operation[list[TransactionDescription]]:
    request, deadline = ListTransactions(transactional_id), session.now + session.timeout
    return list((yield from calls.ask_coordinator(session, request, deadline)))


def abort_transaction(
    session: Session, transactional_id: str, number: int | None
) -> Operation[bool]:
    if number is None:
        if not (found := (yield from list_transactions(session, transactional_id))):
            return False
        number = found[0].number
    request, deadline = AbortTransaction(transactional_id, number), session.now + session.timeout
    return (yield from calls.ask_coordinator(session, request, deadline)).outcome == "aborted"
