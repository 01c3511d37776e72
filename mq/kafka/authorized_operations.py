"""A principal's rights as Kafka's "authorized operations": a bit for each that it may do."""

from enum import IntFlag

from mq.auth.authorizer import Rights
from mq.protocol.apis import Access
from mq.protocol.principals import Resource

NOT_ASKED = -(1 << 31)


class _Operation(IntFlag):
    READ = 1 << 3
    WRITE = 1 << 4
    CREATE = 1 << 5
    DELETE = 1 << 6
    ALTER = 1 << 7
    DESCRIBE = 1 << 8
    DESCRIBE_CONFIGS = 1 << 10
    ALTER_CONFIGS = 1 << 11
    IDEMPOTENT_WRITE = 1 << 12


_LOOK = _Operation.DESCRIBE | _Operation.DESCRIBE_CONFIGS
_CHANGE = _Operation.CREATE | _Operation.ALTER | _Operation.ALTER_CONFIGS
_GRANTS: dict[Resource, dict[Access, _Operation]] = {
    "topic": {
        "see": _LOOK,
        "read": _Operation.READ,
        "write": _Operation.WRITE,
        "admin": _CHANGE | _Operation.DELETE,
    },
    "group": {"see": _Operation.DESCRIBE, "read": _Operation.READ, "admin": _Operation.DELETE},
    "cluster": {"see": _LOOK, "admin": _CHANGE | _Operation.IDEMPOTENT_WRITE},
}


def authorized_operations(rights: Rights, resource: Resource, name: str = "") -> int:
    grants = _GRANTS[resource].items()
    return sum(int(granted) for need, granted in grants if rights.allows(need, resource, name))
