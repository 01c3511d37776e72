"""What the members of a consumer group were handed, and the anomalies in it.

A member can be paused between any two instructions, so it cannot tell when exactly its consumer
gave it something. It knows only that this was after it asked, and before it next saw the clock.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from tests.history.checker import Anomaly, Kind, first_few
from tests.history.history import History, Reads


class Moment(NamedTuple):
    """On a clock that all members share."""

    asked_at: float
    got_at: float


@dataclass
class Spell:
    """One member's hold on one partition, from an assignment on."""

    member: str
    partition: int
    began_by: float
    lasted_until: float


class Member:
    def __init__(self, history: History, name: str) -> None:
        self.reads: Reads = history.add_consumer(name)
        self.spells: list[Spell] = []
        self.unowned: list[tuple[int, int]] = []
        self._held: dict[int, Spell] = {}

    def assign(self, partition: int, moment: Moment) -> None:
        self.reads.seek(partition, None)
        self._held[partition] = Spell(self.reads.consumer, partition, *reversed(moment))
        self.spells.append(self._held[partition])

    def release(self, partition: int) -> None:
        """It was revoked or lost."""
        self._held.pop(partition, None)

    def handle(self, partition: int, offset: int, value: bytes, moment: Moment) -> None:
        self.reads.read(partition, offset, value)
        if spell := self._held.get(partition):
            spell.lasted_until = moment.asked_at
        else:
            self.unowned.append((partition, offset))


def check_group(
    history: History, members: list[Member], commit: Literal["after", "before"]
) -> list[Anomaly]:
    """For a group that began at the start. `checker.check` judges each member's own reads."""
    promise = _find_skips(history, members) if commit == "after" else _find_repeats(members)
    return first_few([*promise, *_find_two_owners(members)])


def handled(members: Iterable[Member]) -> Iterator[tuple[int, int]]:
    for member in members:
        yield from zip(member.reads.partitions, member.reads.offsets, strict=True)


def _find_skips(history: History, members: list[Member]) -> Iterator[Anomaly]:
    """The group must have been given the time to reach the end."""
    seen = set(handled(members))
    for partition, offset in zip(history.final.partitions, history.final.offsets, strict=True):
        if (partition, offset) not in seen:
            yield Anomaly(Kind.SKIPPED, f"nobody handled partition {partition} offset {offset}")


def _find_repeats(members: list[Member]) -> Iterator[Anomaly]:
    seen = set()
    for partition, offset in handled(members):
        if (partition, offset) in seen:
            yield Anomaly(Kind.REPEATED, f"partition {partition} offset {offset} was handled again")
        seen.add((partition, offset))


def _find_two_owners(members: list[Member]) -> Iterator[Anomaly]:
    """Two spells overlap for certain if each was still going after the other had begun."""
    spells = defaultdict(list)
    for member in members:
        for partition, offset in member.unowned:
            detail = f"{member.reads.consumer} got partition {partition} offset {offset} unassigned"
            yield Anomaly(Kind.TWO_OWNERS, detail)
        for spell in member.spells:
            spells[spell.partition].append(spell)
    for same_partition in spells.values():
        going: list[Spell] = []
        for spell in sorted(same_partition, key=lambda spell: spell.began_by):
            going = [earlier for earlier in going if earlier.lasted_until > spell.began_by]
            for earlier in going:
                if spell.lasted_until > earlier.began_by:
                    yield Anomaly(Kind.TWO_OWNERS, f"{earlier} and {spell}")
            going.append(spell)
