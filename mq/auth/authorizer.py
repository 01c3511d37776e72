"""What a principal may do, as a process's view has it. Whatever no rule allows is denied.

On a secured cluster a client's id, in rings and on the way to the coordinator, is that of its
connection followed by the public key that its handshake proved, or by `CLUSTER` for the cluster's.
So what is kept for a client is kept apart from other keys', and each process sees for itself when
a key is revoked. A Kafka client's ends with `Certificate.key`, whose prefix neither of those has.
"""

import shlex
from collections.abc import Callable, Iterable
from typing import Literal, NoReturn

from mq.protocol.errors import Unauthorized, Unavailable
from mq.protocol.metadata import PartitionId, is_internal
from mq.protocol.principals import (
    CERTIFICATE_PREFIX,
    CLUSTER,
    NOBODYS_ID_SPACE,
    RIGHTS,
    Certificate,
    Principal,
    Resource,
    Right,
    id_space_of,
)
from mq.protocol.view import View
from mq.transport.refusal_log import RefusalLog

Access = Right | Literal["see"]
"""Any right on a thing lets a principal see it, and so does read on the cluster."""

Sees = Callable[[Resource, str], bool]
"""Whether the sender of a request may learn of the thing with this name."""

_SEPARATOR = b"\0"
_EVERYTHING: frozenset[Access] = frozenset((*RIGHTS, "see"))
_MEETS: dict[Right, frozenset[Access]] = {
    "read": frozenset(("read", "see")),
    "write": frozenset(("write", "see")),
    "admin": _EVERYTHING,
}


def sees_all(resource: Resource, name: str) -> bool:
    return True


def client_id(connection: bytes, key: str) -> bytes:
    return connection + _SEPARATOR + key.encode()


def connection_of(client: bytes) -> bytes:
    return client.rpartition(_SEPARATOR)[0]


def key_of(client: bytes) -> str:
    return client.rpartition(_SEPARATOR)[2].decode("latin-1")


class Rights:
    """Those of one principal. Each `require` method raises `Unauthorized`, and logs it."""

    def __init__(self, principal: Principal, view: View, refusals: RefusalLog) -> None:
        self.principal = principal
        self.limited = principal.name != CLUSTER
        """False for the cluster key, and for everybody on an open cluster: skip the checks."""

        self._view = view
        self._refusals = refusals
        self._by_topic: dict[int, frozenset[Access]] = {}
        self._names: dict[tuple[Resource, Access], set[str]] = {}
        prefixes: dict[tuple[Resource, Access], list[str]] = {}
        for rule in principal.rules:
            for need in _MEETS[rule.right]:
                if rule.pattern.endswith("*"):
                    prefixes.setdefault((rule.resource, need), []).append(rule.pattern[:-1])
                else:
                    self._names.setdefault((rule.resource, need), set()).add(rule.pattern)
        self._prefixes = {key: tuple(found) for key, found in prefixes.items()}
        self._runs_cluster = not self.limited or ("cluster", "admin") in self._names
        self._watches_cluster = ("cluster", "see") in self._names

    def allows(self, need: Access, resource: Resource, name: str = "") -> bool:
        if self._runs_cluster or (need == "see" and self._watches_cluster):
            return True
        if resource == "topic" and is_internal(name):
            return False  # They hold every principal's offsets and transactions.
        key = resource, need
        return name in self._names.get(key, ()) or name.startswith(self._prefixes.get(key, ()))

    def sees(self, resource: Resource, name: str) -> bool:
        return self.allows("see", resource, name)

    def sees_topic(self, topic_id: int) -> bool:
        topic = self._view.topics.get(topic_id)
        return topic is not None and self.sees("topic", topic.name)

    def require(self, need: Access, resource: Resource, name: str = "") -> None:
        if not self.allows(need, resource, name):
            self.refuse(self._lack(need, resource, name))

    def require_topic(self, need: Access, topic_id: int) -> None:
        """One lookup, once the topic has been asked about."""
        if need in self._by_topic.get(topic_id, ()):
            return
        if topic := self._view.topics.get(topic_id):
            if len(self._by_topic) > 2 * len(self._view.topics):
                self._by_topic.clear()  # Most are deleted.
            if topic_id not in self._by_topic:
                met = (each for each in _EVERYTHING if self.allows(each, "topic", topic.name))
                self._by_topic[topic_id] = frozenset(met)
            if need not in self._by_topic[topic_id]:
                # An id proves nothing, so the name is told only to those who may see it.
                shown = topic.name if "see" in self._by_topic[topic_id] else None
                self.refuse(self._lack(need, "topic", shown))
        else:
            self.require_some_topic(need)  # To hear that it is gone, or is not known here yet.

    def require_some_topic(self, need: Access) -> None:
        key: tuple[Resource, Access] = "topic", need
        if not (key in self._names or key in self._prefixes or self.allows(need, "topic")):
            self.refuse(self._lack(need, "topic", None))

    def require_partitions(self, need: Access, partitions: Iterable[PartitionId]) -> None:
        if self.limited:
            for partition in partitions:
                self.require_topic(need, partition.topic_id)

    def require_producer(self, producer_id: int) -> None:
        """Readers see producer ids. With another's, a writer could fence it or void its batches."""
        if producer_id >= 0 and id_space_of(producer_id) != self.principal.id_space:
            self.refuse(f"Producer id {producer_id} is not one of {self.principal.name!r}.")

    def require_node(self, request: str) -> None:
        if self.limited:
            self.refuse(f"Only nodes send {request}, and {self.principal.name!r} is a client.")

    def refuse(self, reason: str) -> NoReturn:
        self._refusals.add(reason)
        raise Unauthorized(reason)

    def _lack(self, need: Access, resource: Resource, name: str | None) -> str:
        who = self.principal.name
        right = "read" if need == "see" else need
        lacks = f"The name {who!r} has no {'' if need == 'see' else f'{need} '}right on"
        if name is None:
            return f"{lacks} that {resource}. `mq key whoami` shows the rights that it has."
        target, flag = "the cluster", "--cluster"
        if resource == "topic" and is_internal(name):
            target, right = f"the internal topic {name[:250]!r}", "admin"
        elif resource != "cluster":
            shown = name[:250] if name.isprintable() else "NAME"
            target, flag = f"{resource} {name[:250]!r}", f"--{resource} {shlex.quote(shown)}"
        return f"{lacks} {target}. An administrator can run `mq acl add {who} {right} {flag}`."


class Authorizer:
    """Finds the rights of a request's sender."""

    def __init__(self, view: View, *, secured: bool) -> None:
        self.secured = secured
        self.view = view
        self._refusals = RefusalLog()
        self._unlimited = Rights(Principal(CLUSTER, id_space=0), view, self._refusals)
        self._known: dict[str, Rights] = {}

    def admits(self, key: str) -> bool:
        return not self.secured or key == CLUSTER or key in self.view.key_names

    def rights_of(self, client: bytes) -> Rights:
        """Ask for each request: the answer changes with the view. Raises for an unknown key."""
        if not self.secured or (key := key_of(client)) == CLUSTER:
            return self._unlimited
        if (name := self.view.key_names.get(key)) is not None:
            return self._rights(self.view.principals[name])
        if key.startswith(CERTIFICATE_PREFIX) and self.view.revision:
            return self._certificate_rights(Certificate.from_key(key))
        # The router has let it in, so one of the two views is behind. The retry meets the router
        # again, which has the last word.
        raise Unavailable("The node is still taking in its keys. Try again shortly.")

    def has_revoked(self, certificate: Certificate) -> bool:
        principal = self.view.principals.get(certificate.name)
        return principal is not None and certificate.is_revoked_by(principal)

    def _certificate_rights(self, certificate: Certificate) -> Rights:
        """The authority has admitted it, so a name that is unknown here is one without rules."""
        principal = self.view.principals.get(certificate.name)
        if principal is None or certificate.is_revoked_by(principal):
            return Rights(Principal(certificate.name, NOBODYS_ID_SPACE), self.view, self._refusals)
        return self._rights(principal)

    def _rights(self, principal: Principal) -> Rights:
        name = principal.name
        rights = self._known.get(name)
        if rights is None or rights.principal is not principal:
            if len(self._known) > 2 * len(self.view.principals):
                self._known.clear()  # Most are forgotten.
            rights = self._known[name] = Rights(principal, self.view, self._refusals)
        return rights
