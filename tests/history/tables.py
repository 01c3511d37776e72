"""Whether a compacted topic, read as a table, holds what its one producer last wrote."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol

from tests.history.checker import Anomaly, Kind, first_few
from tests.history.history import TAG_BYTES, Outcome, Sends, split


class Update(NamedTuple):
    key: bytes
    deletes: bool


class Row(Protocol):
    key: bytes
    value: bytes | None


def check_table(sends: Sends, updates: Sequence[Update], rows: Iterable[Row]) -> list[Anomaly]:
    """`updates` has one entry for each send. `rows` come in the order of their partitions' logs."""
    return first_few(_anomalies(sends, updates, {row.key: row.value for row in rows}))


def _anomalies(
    sends: Sends, updates: Sequence[Update], table: dict[bytes, bytes | None]
) -> Iterator[Anomaly]:
    # A key may rest at its last acknowledged send, or at any later one that may have been written.
    acknowledged: dict[bytes, int] = {}
    may_be_deleted: dict[bytes, bool] = {}
    for number, (outcome, update) in enumerate(zip(sends.outcomes, updates, strict=True)):
        if outcome == Outcome.ACKNOWLEDGED:
            acknowledged[update.key] = number
            may_be_deleted[update.key] = update.deletes
        elif outcome != Outcome.FAILED and update.deletes:
            may_be_deleted[update.key] = True

    for key, last in acknowledged.items():
        if table.get(key) is None and not may_be_deleted[key]:
            yield Anomaly(Kind.LOST, f"key {key!r} lacks send {last}")
    for key, value in table.items():
        if value is None:
            continue
        _, number = split(int.from_bytes(value[:TAG_BYTES], "big"))
        if number >= len(updates) or updates[number] != Update(key, deletes=False):
            yield Anomaly(Kind.PHANTOM, f"nobody sent key {key!r} its value")
        elif sends.outcomes[number] == Outcome.FAILED:
            yield Anomaly(Kind.ABORTED_READ, f"key {key!r} has send {number}, which failed")
        elif number < (last := acknowledged.get(key, number)):
            kind = Kind.REVIVED if updates[last].deletes else Kind.STALE
            yield Anomaly(kind, f"key {key!r} has send {number}, not send {last}")
