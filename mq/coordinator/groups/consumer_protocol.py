"""Reads the topics out of a consumer's subscription and assignment, to show them to operators.

Every version of both begins alike: a 16-bit version, then an array of topics. The bytes are a
client's own and may be anything, so what cannot be read counts as empty.
"""

import struct
from contextlib import suppress

from mq.protocol.errors import InvalidConfig, InvalidRequest
from mq.protocol.groups import MAX_MEMBER_TOPICS
from mq.protocol.settings import check_topic_name
from mq.protocol.wire import take, unpack

_OPENING = struct.Struct(">hI")
_NAME_BYTES = struct.Struct(">H")
_COUNT = struct.Struct(">I")
_UNREADABLE = (InvalidRequest, InvalidConfig)


def subscribed_topics(subscription: bytes) -> tuple[str, ...]:
    """Sorted. Those past the limit of a native member are left out."""
    with suppress(*_UNREADABLE):
        body, position, names = memoryview(subscription), _OPENING.size, set()
        for _ in range(min(unpack(_OPENING, body)[1], MAX_MEMBER_TOPICS)):
            name, position = _topic_name(body, position)
            names.add(name)
        return tuple(sorted(names))
    return ()


def assigned_partitions(assignment: bytes) -> dict[str, tuple[int, ...]]:
    with suppress(*_UNREADABLE):
        body, position, found = memoryview(assignment), _OPENING.size, {}
        for _ in range(unpack(_OPENING, body)[1]):
            name, position = _topic_name(body, position)
            (count,) = unpack(_COUNT, body, position)
            numbers = take(body, position + _COUNT.size, 4 * count)
            found[name] = struct.unpack(f">{count}i", numbers)
            position += _COUNT.size + len(numbers)
        return found
    return {}


def _topic_name(body: memoryview, position: int) -> tuple[str, int]:
    """The name, and where the next field begins."""
    (size,) = unpack(_NAME_BYTES, body, position)
    name = str(take(body, position + _NAME_BYTES.size, size), "latin-1")
    check_topic_name(name)
    return name, position + _NAME_BYTES.size + size
