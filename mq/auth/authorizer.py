"""The one place where access is checked. Whatever no rule allows is denied.

Every native request passes `Authorizer.authorize` or `Authorizer.authorize_kind` before it is
served, so a limit on what a principal may use, such as a quota, belongs there too.
"""

import shlex
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

from msgspec.structs import replace

from mq.auth.principals import CERTIFICATE_PREFIX, Certificate, key_of
from mq.protocol.acls import AccessChange, AccessQuery
from mq.protocol.apis import API_OF, CLIENT_KINDS, Access, Need
from mq.protocol.classic_transactions import InitClassic
from mq.protocol.control import Request
from mq.protocol.errors import InvalidConfig, Unauthorized, Unavailable
from mq.protocol.metadata import is_internal
from mq.protocol.principals import (
    CLUSTER,
    NOBODYS_ID_SPACE,
    RIGHTS,
    Principal,
    Resource,
    Right,
    id_space_of,
)
from mq.protocol.transactions import InitProducer
from mq.protocol.view import View
from mq.protocol.wire import Kind
from mq.transport.refusal_log import RefusalLog

R = TypeVar("R", bound=Request[Any])

Sees = Callable[[Resource, str], bool]
"""Whether the sender of a request may learn of the thing with this name."""

_EVERYTHING: frozenset[Access] = frozenset((*RIGHTS, "see"))
_MEETS: dict[Right, frozenset[Access]] = {
    "read": frozenset(("read", "see")),
    "write": frozenset(("write", "see")),
    "admin": _EVERYTHING,
}


def sees_all(resource: Resource, name: str) -> bool:
    return True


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
            for access in _MEETS[rule.right]:
                if rule.pattern.endswith("*"):
                    prefixes.setdefault((rule.resource, access), []).append(rule.pattern[:-1])
                else:
                    self._names.setdefault((rule.resource, access), set()).add(rule.pattern)
        self._prefixes = {key: tuple(found) for key, found in prefixes.items()}
        self._runs_cluster = not self.limited or ("cluster", "admin") in self._names
        self._watches_cluster = ("cluster", "see") in self._names

    def allows(self, access: Access, resource: Resource, name: str = "") -> bool:
        if self._runs_cluster or (access == "see" and self._watches_cluster):
            return True
        if resource == "topic" and is_internal(name):
            return False  # They hold every principal's offsets and transactions.
        key = resource, access
        return name in self._names.get(key, ()) or name.startswith(self._prefixes.get(key, ()))

    def sees(self, resource: Resource, name: str) -> bool:
        return self.allows("see", resource, name)

    def sees_topic(self, topic_id: int) -> bool:
        topic = self._view.topics.get(topic_id)
        return topic is not None and self.sees("topic", topic.name)

    def require(self, access: Access, resource: Resource, name: str = "") -> None:
        if not self.allows(access, resource, name):
            self.refuse(self._lack(access, resource, name))

    def require_topic(self, access: Access, topic_id: int) -> None:
        """One lookup, once the topic has been asked about."""
        if access in self._by_topic.get(topic_id, ()):
            return
        if topic := self._view.topics.get(topic_id):
            if len(self._by_topic) > 2 * len(self._view.topics):
                self._by_topic.clear()  # Most are deleted.
            if topic_id not in self._by_topic:
                met = (each for each in _EVERYTHING if self.allows(each, "topic", topic.name))
                self._by_topic[topic_id] = frozenset(met)
            if access not in self._by_topic[topic_id]:
                # An id proves nothing, so the name is told only to those who may see it.
                shown = topic.name if "see" in self._by_topic[topic_id] else None
                self.refuse(self._lack(access, "topic", shown))
        else:
            self.require_some_topic(access)  # To hear that it is gone, or is not known here yet.

    def require_some_topic(self, access: Access) -> None:
        key: tuple[Resource, Access] = "topic", access
        if not (key in self._names or key in self._prefixes or self.allows(access, "topic")):
            self.refuse(self._lack(access, "topic", None))

    def require_need(self, need: Need, request: Request[Any]) -> None:
        if not need.when(request):
            return
        if need.targets is None:
            self.require_some_topic(need.access)
            return
        for target in need.targets(request):
            if isinstance(target, str):
                self.require(need.access, need.resource, target)
            else:
                self.require_topic(need.access, target)

    def require_producer(self, producer_id: int) -> None:
        """Readers see producer ids. With another's, a writer could fence it or void its batches."""
        if producer_id >= 0 and id_space_of(producer_id) != self.principal.id_space:
            self.refuse(f"Producer id {producer_id} is not one of {self.principal.name!r}.")

    def refuse_as_client(self, request: str) -> NoReturn:
        self.refuse(f"Only nodes send {request}, and {self.principal.name!r} is a client.")

    def refuse(self, reason: str) -> NoReturn:
        self._refusals.add(reason)
        raise Unauthorized(reason)

    def _lack(self, access: Access, resource: Resource, name: str | None) -> str:
        who = self.principal.name
        right = "read" if access == "see" else access
        lacks = f"The name {who!r} has no {'' if access == 'see' else f'{access} '}right on"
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
    """Checks requests against the principals in one process's view of the metadata."""

    def __init__(self, view: View, *, secured: bool) -> None:
        self.secured = secured
        self.view = view
        self._refusals = RefusalLog()
        self._unlimited = Rights(Principal(CLUSTER, id_space=0), view, self._refusals)
        self._known: dict[str, Rights] = {}

    def authorize(self, client: bytes, request: Request[Any]) -> Rights:
        """Raises `Unauthorized` unless the sender has what the request's row in `APIS` needs."""
        rights = self.rights_of(client)
        if rights.limited:
            api = API_OF.get(type(request))
            if api is None or api.needs is None:
                rights.refuse_as_client(api.name if api else type(request).__name__)
            for need in api.needs:
                rights.require_need(need, request)
        if not self.secured and isinstance(request, AccessChange | AccessQuery):
            # Or anybody could plant a key, and be an administrator once the cluster is secured.
            raise InvalidConfig(
                "This cluster has no key, so everybody may do everything, and it keeps no keys or "
                "rules. To secure it, run `mq key new-cluster` and set key_file on every node."
            )
        return rights

    def authorize_kind(self, client: bytes, kind: Kind) -> Rights:
        """For a shard, before it reads a request's body. The handler checks each topic in it."""
        rights = self.rights_of(client)
        if rights.limited and kind not in CLIENT_KINDS:
            rights.refuse_as_client(f"requests of kind {kind.name}")
        return rights

    def with_id_space(self, request: R, rights: Rights) -> R:
        """A producer gets an id in its principal's own range, whichever range it asked for."""
        if isinstance(request, InitProducer | InitClassic):
            return replace(request, id_space=rights.principal.id_space if self.secured else None)
        return request

    def admits(self, key: str) -> bool:
        return not self.secured or key == CLUSTER or key in self.view.key_names

    def rights_of(self, client: bytes) -> Rights:
        """Call it for each request: rights change with the view. Raises for an unknown key."""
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
