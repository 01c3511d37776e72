"""The calls of `Admin` that list and abort transactions."""

from mq.client.admin.steps import CHECKED, ask
from mq.client.arguments import group_name, whole
from mq.client.runtime.session import Operation, Session
from mq.protocol.transactions import AbortTransaction, ListTransactions, TransactionDescription


def list_transactions(
    session: Session, transactional_id: str | None = None
) -> Operation[list[TransactionDescription]]:
    """The unfinished transactions, of all ids or of one: the oldest first, 1,000 at most."""
    if transactional_id is not None:
        group_name(transactional_id, "transactional_id")
    yield CHECKED
    return list((yield from ask(session, ListTransactions(transactional_id))))


def abort_transaction(
    session: Session, transactional_id: str, number: int | None = None
) -> Operation[bool]:
    """Abort the id's open transaction, or only the one with this `number`.

    Returns `False` if there is none, or it was committed first. The producer keeps its id.
    """
    group_name(transactional_id, "transactional_id")
    if number is not None:
        whole("number", number, 0)
    yield CHECKED
    if number is None:
        if not (found := (yield from ask(session, ListTransactions(transactional_id)))):
            return False
        number = found[0].number
    ended = yield from ask(session, AbortTransaction(transactional_id, number))
    return ended.outcome == "aborted"
