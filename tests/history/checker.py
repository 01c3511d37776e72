"""Finds the anomalies of Jepsen's Kafka workload in a history, in time linear in its length.

Acknowledgements and reads are both sightings: claims that a send lies at an offset. The checker
first lays all sightings over each other, then holds each client's story against that picture.
"""

import enum
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import compress

from tests.history.history import History, Outcome, Reads, send_id, split

MAX_EXAMPLES = 10  # of each kind of anomaly


class Kind(enum.Enum):
    LOST = "lost"  # acknowledged or read, and the final read passed its offset without it
    UNSEEN = "unseen"  # acknowledged or read, and the final read ended before its offset
    DUPLICATE = "duplicate"
    INCONSISTENT_OFFSET = "inconsistent offset"
    REORDERED = "reordered"
    KEY_ORDER = "out of key order"
    SKIPPED = "skipped"
    REWOUND = "rewound"
    ABORTED_READ = "aborted read"
    PHANTOM = "phantom"  # a value that nobody sent
    REPEATED = "repeated"  # handled twice where at most once is promised
    TWO_OWNERS = "two owners"
    TORN = "torn"  # only part of a transaction is there
    STALE = "stale"  # a key has a value that a later one replaced
    REVIVED = "revived"  # a key has a value from before its tombstone


@dataclass(frozen=True)
class Anomaly:
    kind: Kind
    detail: str

    def __str__(self) -> str:
        return f"{self.kind.value}: {self.detail}"


def check(history: History) -> list[Anomaly]:
    """The first few anomalies of each kind. A sound history has none."""
    return first_few(_Picture(history).anomalies())


def first_few(anomalies: Iterable[Anomaly]) -> list[Anomaly]:
    counts: Counter[Kind] = Counter()
    examples = []
    for anomaly in anomalies:
        counts[anomaly.kind] += 1
        if counts[anomaly.kind] <= MAX_EXAMPLES:
            examples.append(anomaly)
    return examples


def name_of(send: int) -> str:
    producer, number = split(send)
    return f"send {number} of producer {producer}"


def _place(partition: int, offset: int) -> str:
    return f"partition {partition} offset {offset}"


class _Layout:
    """Which send was first sighted at each offset of one partition."""

    def __init__(self) -> None:
        self.taken = bytearray()
        self.sends = array("Q")

    def claim(self, offset: int, send: int) -> int:
        """Put the send at the offset unless one is there, and return the one that is."""
        if offset >= len(self.taken):
            growth = offset + 1 + offset // 8 - len(self.taken)
            self.taken.extend(bytes(growth))
            self.sends.frombytes(bytes(growth * self.sends.itemsize))
        if not self.taken[offset]:
            self.taken[offset] = True
            self.sends[offset] = send
        return self.sends[offset]

    def holds(self, offset: int, send: int) -> bool:
        return offset < len(self.taken) and bool(self.taken[offset]) and self.sends[offset] == send

    def __iter__(self) -> Iterator[tuple[int, int]]:
        return compress(enumerate(self.sends), self.taken)


class _Picture:
    def __init__(self, history: History) -> None:
        self._history = history
        self._outcomes = {sends.producer: sends.outcomes for sends in history.producers}
        self._keys = {sends.producer: sends.keys for sends in history.producers}
        self._layouts: defaultdict[int, _Layout] = defaultdict(_Layout)

    def anomalies(self) -> Iterator[Anomaly]:
        yield from self._lay_out()
        yield from self._judge_sends()
        yield from self._find_missing()
        for reads in (*self._history.consumers, self._history.final):
            yield from self._find_jumps(reads)

    def _sightings(self) -> Iterator[tuple[int, int, int]]:
        """Partition, offset and send; the final read comes last, so others' claims stand."""
        for sends in self._history.producers:
            for number, outcome in enumerate(sends.outcomes):
                if outcome == Outcome.ACKNOWLEDGED:
                    send = send_id(sends.producer, number)
                    yield sends.partitions[number], sends.offsets[number], send
        for reads in (*self._history.consumers, self._history.final):
            yield from zip(reads.partitions, reads.offsets, reads.sends, strict=True)

    def _lay_out(self) -> Iterator[Anomaly]:
        for partition, offset, send in self._sightings():
            first = self._layouts[partition].claim(offset, send)
            if first != send:
                detail = f"{_place(partition, offset)} is {name_of(first)} and {name_of(send)}"
                yield Anomaly(Kind.INCONSISTENT_OFFSET, detail)

    def _judge_sends(self) -> Iterator[Anomaly]:
        """Each sighted send was made, did not fail, lies in one place and follows its elders.

        Those of a send with a key are its key's: a growth merges the keys of several partitions.
        """
        sighted = {producer: bytearray(len(made)) for producer, made in self._outcomes.items()}
        for partition, layout in sorted(self._layouts.items()):
            latest: dict[tuple[int, int], int] = {}
            for offset, send in layout:
                producer, number = split(send)
                if number >= len(self._outcomes.get(producer, b"")):
                    yield Anomaly(Kind.PHANTOM, f"nobody sent {_place(partition, offset)}")
                    continue
                if self._outcomes[producer][number] == Outcome.FAILED:
                    detail = f"{name_of(send)} failed, yet is at {_place(partition, offset)}"
                    yield Anomaly(Kind.ABORTED_READ, detail)
                line = producer, self._keys[producer][number]
                if sighted[producer][number]:
                    detail = f"{name_of(send)} is there again at {_place(partition, offset)}"
                    yield Anomaly(Kind.DUPLICATE, detail)
                elif send < latest.get(line, send):
                    where = _place(partition, offset)
                    detail = f"{name_of(send)}, at {where}, follows {name_of(latest[line])}"
                    yield Anomaly(Kind.REORDERED, detail)
                else:
                    latest[line] = send
                sighted[producer][number] = True

    def _find_missing(self) -> Iterator[Anomaly]:
        final = self._history.final
        kept: defaultdict[int, _Layout] = defaultdict(_Layout)
        for partition, offset, send in zip(
            final.partitions, final.offsets, final.sends, strict=True
        ):
            kept[partition].claim(offset, send)
        for partition, layout in sorted(self._layouts.items()):
            start = self._history.retained_from.get(partition, 0)
            end = kept[partition].taken.rfind(True) + 1
            for offset, send in layout:
                if offset >= start and not kept[partition].holds(offset, send):
                    kind = Kind.LOST if offset < end else Kind.UNSEEN
                    yield Anomaly(kind, f"{name_of(send)} was at {_place(partition, offset)}")

    def _find_jumps(self, reads: Reads) -> Iterator[Anomaly]:
        """A consumer may pass offsets that hold no record, and may jump only by a seek."""
        positions: dict[int, int | None] = {}
        places = zip(reads.partitions, reads.offsets, strict=True)
        for index, (partition, offset) in enumerate(places):
            if index in reads.seeks:
                positions.update(reads.seeks[index])
            position = positions.get(partition)
            positions[partition] = offset + 1
            if position is None or offset == position:
                continue
            detail = f"{reads.consumer} went from {position} to {_place(partition, offset)}"
            if offset < position:
                yield Anomaly(Kind.REWOUND, detail)
            elif self._layouts[partition].taken.find(True, position, offset) >= 0:
                yield Anomaly(Kind.SKIPPED, detail)
