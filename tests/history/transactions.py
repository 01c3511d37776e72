"""Whether transactions were all or nothing, and whether a pipeline took each input once.

All reads must be `read_committed`. `checker.check` judges their order and offsets as usual, if a
transaction's sends are acknowledged in the history only once it is committed, or never.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from tests.history.checker import Anomaly, Kind, first_few, name_of
from tests.history.history import History, Outcome


@dataclass
class Transaction:
    """Its outcome is ACKNOWLEDGED if it was committed, and FAILED if it certainly was not."""

    name: str
    sends: list[int] = field(default_factory=list)
    outcome: Outcome = Outcome.PENDING


def check_transactions(history: History, transactions: Iterable[Transaction]) -> list[Anomaly]:
    """The final read must have been made with no transaction open."""
    return first_few(_find_broken(history, transactions))


def check_pipeline(inputs: Iterable[int], outputs: Iterable[int]) -> list[Anomaly]:
    """Both are ids of the input's sends: those in its final read, and those that outputs name.

    A pipeline that writes several kinds of output for an input checks each kind.
    """
    return first_few(_find_miscounts(Counter(inputs), Counter(outputs)))


def _find_broken(history: History, transactions: Iterable[Transaction]) -> Iterator[Anomaly]:
    kept = set(history.final.sends)
    seen = kept.union(*(reads.sends for reads in history.consumers))
    for transaction in transactions:
        name, sends = transaction.name, transaction.sends
        read = [send for send in sends if send in seen]
        missing = [send for send in sends if send not in kept]
        if transaction.outcome == Outcome.FAILED:
            if read:
                yield Anomaly(Kind.ABORTED_READ, f"{name} aborted, yet {name_of(read[0])} was read")
        elif 0 < len(missing) < len(sends):
            detail = f"{name} lacks {len(missing)} of {len(sends)}, such as {name_of(missing[0])}"
            yield Anomaly(Kind.TORN, detail)
        elif missing and transaction.outcome == Outcome.ACKNOWLEDGED:
            yield Anomaly(Kind.LOST, f"{name} committed, yet none of it is there")
        elif missing and read:
            detail = f"none of {name} is there, yet {name_of(read[0])} was read"
            yield Anomaly(Kind.ABORTED_READ, detail)


def _find_miscounts(inputs: Counter[int], outputs: Counter[int]) -> Iterator[Anomaly]:
    for send in inputs - outputs:
        yield Anomaly(Kind.SKIPPED, f"the input {name_of(send)} has no output")
    for send in outputs - inputs:
        if send in inputs:
            yield Anomaly(Kind.REPEATED, f"the input {name_of(send)} has {outputs[send]} outputs")
        else:
            yield Anomaly(Kind.PHANTOM, f"an output names {name_of(send)}, which is no input")
