"""`mq txn`: the transactions that hold readers back."""

from itertools import groupby
from typing import Annotated

import typer

from mq import Error, TransactionDescription
from mq.cli.options import Json, Servers, Timeout, Yes, connect
from mq.cli.output import (
    approximate_seconds,
    confirm,
    counted,
    joined,
    say,
    show_json,
    show_table,
)
from mq.protocol.transactions import MAX_LISTED

app = typer.Typer(name="txn", help="List and abort transactions.")

_HEADINGS = ("ID", "STATE", "AGE", "TIMEOUT", "HOLDS-BACK")


@app.command("list")
def list_transactions(
    servers: Servers = None, timeout: Timeout = None, as_json: Json = False
) -> None:
    """List the unfinished transactions, the oldest first, and the partitions they hold back."""
    with connect(servers, timeout) as admin:
        found = admin.list_transactions()
    if as_json:
        show_json(found)
    elif found:
        show_table([_HEADINGS, *map(_row, found)])
    else:
        say("No transaction is unfinished.")
    if len(found) == MAX_LISTED:
        say(f"These are the oldest {MAX_LISTED:,}.")


@app.command()
def abort(
    name: Annotated[str, typer.Argument(metavar="ID", help="The producer's transactional_id.")],
    yes: Yes = False,
    servers: Servers = None,
    timeout: Timeout = None,
    as_json: Json = False,
) -> None:
    """Abort an open transaction. Its producer, if it lives, gets TransactionAborted and goes on."""
    with connect(servers, timeout) as admin:
        if not (found := admin.list_transactions(name)):
            raise Error(f"{name!r} has no open transaction. `mq txn list` shows those there are.")
        if (transaction := found[0]).state != "open":
            raise Error(
                f"The transaction of {name!r} is {transaction.state} already, and ends once its "
                "partitions take writes. See `mq cluster health`."
            )
        age = approximate_seconds(transaction.age_seconds)
        partitions = counted(transaction.partition_count, "partition")
        confirm(f"Abort the transaction of {name}, {age} old, in {partitions}?", yes)
        if not admin.abort_transaction(name, transaction.number):
            raise Error(f"The transaction of {name!r} has ended meanwhile. Nothing was changed.")
    if as_json:
        show_json({"aborted": name})
    else:
        say(f"The transaction of {name} is aborted.")


def _row(transaction: TransactionDescription) -> tuple[object, ...]:
    partitions = [
        f"{topic}/{joined(number for _, number in pairs)}"
        for topic, pairs in groupby(transaction.partitions, lambda pair: pair[0])
    ]
    if more := transaction.partition_count - len(transaction.partitions):
        partitions.append(f"and {more:,} more")
    seconds = transaction.age_seconds, transaction.timeout_seconds
    return (
        *(transaction.transactional_id, transaction.state),
        *(*map(approximate_seconds, seconds), " ".join(partitions) or None),
    )
