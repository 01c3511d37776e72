"""A pipeline's worker, as a `Child`. It turns each transfer into a debit and a credit."""

import logging
import signal
import struct
import sys
import time
from random import Random

import msgspec

import mq
from tests.chaos.member import SESSION_SECONDS
from tests.chaos.telling import run, tell
from tests.history.history import Outcome, Sends

TRANSFERS, DEBITS, CREDITS = "transfers", "debits", "credits"
TRANSFER = struct.Struct(">QHHi")  # its send, the payer, the payee, cents
ENTRY = struct.Struct(">QQHi")  # its send, its transfer's send, the account, cents
FENCED_STATUS = 3

# A pause can end between the two, when only the group knows that the worker has been replaced.
TRANSACTION_SECONDS = 2 * SESSION_SECONDS

_PATIENCE_SECONDS = 90
_ABORTING_SHARE = 0.1
_DWELLING_SECONDS = 0.03  # after each topic, so that most faults find a transaction half written


class Began(msgspec.Struct, array_like=True, tag=True):
    """Told before anything is sent. Each transfer takes two of the worker's sends."""

    transfers: list[int]


class Ended(msgspec.Struct, array_like=True, tag=True):
    outcome: Outcome


class OnPurposeError(Exception):
    pass


def work(servers, transactional_id, number, timeout):
    sends, random = Sends(int(number)), Random(number)
    with (
        mq.Producer(
            servers,
            transactional_id=transactional_id,
            transaction_timeout=TRANSACTION_SECONDS,
            timeout=float(timeout),
        ) as producer,
        mq.Consumer(
            servers,
            TRANSFERS,
            group="pipeline",
            commit="manual",
            session_timeout=SESSION_SECONDS,
            timeout=_PATIENCE_SECONDS,
            on_data_loss="raise",
        ) as consumer,
    ):
        signal.signal(signal.SIGTERM, lambda *_: consumer.stop())
        for records in consumer.batches(wait=0.01):
            transfers = [TRANSFER.unpack(record.value) for record in records]
            tell(Began([transfer for transfer, *_ in transfers]))
            entries = {DEBITS: [], CREDITS: []}
            for transfer, payer, payee, cents in transfers:
                entries[DEBITS].append((transfer, payer, -cents))
                entries[CREDITS].append((transfer, payee, cents))
            values = {
                topic: [ENTRY.pack(sends.invoke(), *entry) for entry in each]
                for topic, each in entries.items()
            }
            tell(Ended(_transact(producer, consumer, values, random.random() < _ABORTING_SHARE)))


def _transact(producer, consumer, values, aborts):
    try:
        with producer.transaction(consumer):
            for topic, each in values.items():
                for value in each:
                    producer.send(topic, value, key=str(ENTRY.unpack(value)[2]))
                time.sleep(_DWELLING_SECONDS)
            if aborts:
                raise OnPurposeError
    except OnPurposeError:
        return Outcome.FAILED
    except mq.Fenced as error:
        tell(Ended(Outcome.UNKNOWN if error.maybe_written else Outcome.FAILED))
        sys.exit(FENCED_STATUS)
    except (mq.TransactionAborted, mq.CommitUnknown, mq.Unavailable) as error:
        logging.info("%r", error)
        return Outcome.UNKNOWN if isinstance(error, mq.CommitUnknown) else Outcome.FAILED
    return Outcome.ACKNOWLEDGED


if __name__ == "__main__":
    run(work)
