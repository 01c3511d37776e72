"""Whether each key's records were handled in the order in which they were sent."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from tests.history.checker import Anomaly, Kind, first_few, name_of
from tests.history.history import History, split


class Timing(NamedTuple):
    key: int
    sent_at: float
    acknowledged_at: float = math.inf


def check_order_between_producers(
    times: Mapping[int, Timing], reader: str, sends: Iterable[int]
) -> list[Anomaly]:
    """A record comes before those of its key that anyone sent after it was acknowledged."""
    latest: dict[int, int] = {}
    found = []
    for send in filter(times.__contains__, dict.fromkeys(sends)):
        key, _, acknowledged_at = times[send]
        later = latest.get(key, send)
        if acknowledged_at < times[later].sent_at:
            detail = f"{reader} got {name_of(send)}, of key {key}, after {name_of(later)}"
            found.append(Anomaly(Kind.KEY_ORDER, detail))
        latest[key] = max(later, send, key=lambda each: times[each].sent_at)
    return first_few(found)


def check_key_order(history: History, reader: str, sends: Iterable[int]) -> list[Anomaly]:
    """`sends` are those that a consumer, or all the members of a group, handled: in that order.

    Only the first handling of each counts, since a seek or a successor may repeat some. Sends that
    were invoked without a key are free.
    """
    return first_few(_find_overtaken(history, reader, sends))


def _find_overtaken(history: History, reader: str, sends: Iterable[int]) -> Iterator[Anomaly]:
    keys = {made.producer: made.keys for made in history.producers}
    seen: set[int] = set()
    latest: dict[tuple[int, int], int] = {}
    for send in sends:
        producer, number = split(send)
        if send in seen or number >= len(keys.get(producer, ())):
            continue
        seen.add(send)
        if key := keys[producer][number]:
            if (later := latest.get((producer, key), send)) > send:
                detail = f"{reader} got {name_of(send)}, of key {key}, after {name_of(later)}"
                yield Anomaly(Kind.KEY_ORDER, detail)
            latest[producer, key] = max(later, send)
