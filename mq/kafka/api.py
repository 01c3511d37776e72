"""One row of the table of APIs."""

from collections.abc import Callable
from dataclasses import dataclass

from mq.kafka.call import ApiCall
from mq.protocol.limits import MAX_CONTROL_BYTES


@dataclass(frozen=True, slots=True)
class Api:
    key: int
    name: str
    versions: range
    serve: Callable[[ApiCall], object]
    """Answers the call, now or later. If it raises, the connection is closed."""

    flexible_from: int | None = None
    """The first version whose headers end in tagged fields."""

    pipelined: bool = False
    """Whether a call begins while earlier pipelined ones are unanswered. Any other runs alone on
    its connection, as all do in Kafka."""

    max_bytes: int = MAX_CONTROL_BYTES
