"""What clients did and saw, in a form that `checker.check` can judge.

Each client keeps a part of its own. The parts are flat arrays, some 20 bytes an event, and they
pickle, so clients in other processes can hand theirs over. Partitions are plain numbers: a
workload with several topics numbers them all.
"""

import enum
from array import array
from dataclasses import dataclass, field
from typing import NamedTuple

NUMBER_BITS = 40
TAG_BYTES = 8


def send_id(producer: int, number: int) -> int:
    """Name the `number`th send of a producer. Both count from 0."""
    return producer << NUMBER_BITS | number


def split(send: int) -> tuple[int, int]:
    """The producer and the number in a send's id."""
    return divmod(send, 1 << NUMBER_BITS)


def tag(send: int) -> bytes:
    """The bytes with which the value of a send must begin."""
    return send.to_bytes(TAG_BYTES, "big")


class Outcome(enum.IntEnum):
    PENDING = 0
    ACKNOWLEDGED = 1
    FAILED = 2  # certainly not written
    UNKNOWN = 3  # failed, but may have been written


class Sends:
    """One producer's sends, in the order of its calls."""

    def __init__(self, producer: int) -> None:
        self.producer = producer
        self.outcomes = bytearray()
        self.partitions = array("I")  # these two mean something only once acknowledged
        self.offsets = array("Q")
        self.keys = array("I")

    def invoke(self, key: int = 0) -> int:
        """Note a send about to be made, and return its id. A key is a number above 0."""
        self.keys.append(key)
        self.outcomes.append(Outcome.PENDING)
        self.partitions.append(0)
        self.offsets.append(0)
        return send_id(self.producer, len(self.outcomes) - 1)

    def acknowledge(self, send: int, partition: int, offset: int) -> None:
        _, number = split(send)
        self.outcomes[number] = Outcome.ACKNOWLEDGED
        self.partitions[number] = partition
        self.offsets[number] = offset

    def fail(self, send: int, *, maybe_written: bool) -> None:
        _, number = split(send)
        self.outcomes[number] = Outcome.UNKNOWN if maybe_written else Outcome.FAILED


class Seek(NamedTuple):
    partition: int
    offset: int | None  # None where the consumer cannot know, as after a reassignment


class Reads:
    """The records that one consumer was handed, in order, and its seeks between them."""

    def __init__(self, consumer: str) -> None:
        self.consumer = consumer
        self.partitions = array("I")
        self.offsets = array("Q")
        self.sends = array("Q")
        self.seeks: dict[int, list[Seek]] = {}  # by the number of reads that came before

    def read(self, partition: int, offset: int, value: bytes) -> None:
        self.partitions.append(partition)
        self.offsets.append(offset)
        self.sends.append(int.from_bytes(value[:TAG_BYTES], "big"))

    def seek(self, partition: int, offset: int | None) -> None:
        """Note a jump that is no fault: a seek, a reassignment, a reported loss to retention."""
        self.seeks.setdefault(len(self.offsets), []).append(Seek(partition, offset))


@dataclass
class History:
    producers: list[Sends] = field(default_factory=list)
    consumers: list[Reads] = field(default_factory=list)
    # Every partition from its start to its end, read once the sends and the faults are over.
    final: Reads = field(default_factory=lambda: Reads("the final read"))
    # By partition, the offset below which retention had the right to delete.
    retained_from: dict[int, int] = field(default_factory=dict)

    def add_producer(self) -> Sends:
        self.producers.append(Sends(len(self.producers)))
        return self.producers[-1]

    def add_consumer(self, name: str) -> Reads:
        self.consumers.append(Reads(name))
        return self.consumers[-1]

    def count(self, outcome: Outcome) -> int:
        return sum(sends.outcomes.count(outcome) for sends in self.producers)
