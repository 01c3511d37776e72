"""The calls of `Admin` about keys and ACLs.

A change returns once every live node applies it, and gives the principal as it then stands.
"""

from collections.abc import Iterable
from datetime import datetime

from mq.client.admin.steps import CHECKED, ask
from mq.client.arguments import timestamp_ms
from mq.client.runtime.session import Operation, Session
from mq.protocol.acls import (
    AddRules,
    AllowKey,
    DescribeSelf,
    ListPrincipals,
    RemoveRules,
    RevokeCertificates,
    RevokeKeys,
)
from mq.protocol.errors import InvalidConfig
from mq.protocol.principals import (
    Principal,
    Resource,
    Right,
    Rule,
    check_principal_name,
    check_rule,
    parse_public_key,
)

Rights = Right | Iterable[Right]
Patterns = str | Iterable[str]


def allow_key(session: Session, name: str, public_key: str) -> Operation[Principal]:
    """Let a key connect as `name`, beside any others of that name. It has the name's rules."""
    key, own = parse_public_key(str(public_key)), session.key
    if own and key == own.cluster:
        raise InvalidConfig(
            "That is the cluster key, which may do everything. Make a client's with `mq key new`."
        )
    request = AllowKey(_name(name), key)
    yield CHECKED
    return (yield from ask(session, request))


def revoke_key(session: Session, name: str, public_key: str | None = None) -> Operation[Principal]:
    """Shut out one key of `name`, or all of them and all its certificates so far.

    It applies to open connections too. The rules stay.
    """
    if public_key is None:
        keys = (yield from revoke_certificates(session, name)).keys
    else:
        keys, name = (parse_public_key(str(public_key)),), _name(name)
        yield CHECKED
        known = yield from ask(session, ListPrincipals(name))
        if not (known and keys[0] in known[0].keys):
            raise InvalidConfig(
                f"{name!r} has no such key, so nothing was revoked. `mq key list` shows the keys."
            )
    return (yield from ask(session, RevokeKeys(name, keys)))


def revoke_certificates(
    session: Session, name: str, before: datetime | None = None
) -> Operation[Principal]:
    """Shut out the TLS certificates of `name` that were valid before a time, by default now.

    It applies to open connections too. Keys, rules and later certificates stay.
    """
    if not isinstance(before, datetime | None):
        raise InvalidConfig(f"`before` is a datetime, not {type(before).__name__}.")
    request = RevokeCertificates(_name(name), None if before is None else timestamp_ms(before))
    yield CHECKED
    if not (yield from ask(session, ListPrincipals(name))):
        raise InvalidConfig(
            f"{name!r} has no key and no rule, so nothing was revoked. "
            "`mq key list` shows the names."
        )
    return (yield from ask(session, request))


def add_acl(
    session: Session,
    name: str,
    rights: Rights,
    *,
    topics: Patterns = (),
    groups: Patterns = (),
    transactional_ids: Patterns = (),
    cluster: bool = False,
) -> Operation[Principal]:
    """Give "read", "write" or "admin" on each thing named. A final `*` makes a prefix."""
    rules = _rules(rights, topics, groups, transactional_ids, cluster)
    request = AddRules(_name(name), rules)
    yield CHECKED
    return (yield from ask(session, request))


def remove_acl(
    session: Session,
    name: str,
    rights: Rights,
    *,
    topics: Patterns = (),
    groups: Patterns = (),
    transactional_ids: Patterns = (),
    cluster: bool = False,
) -> Operation[Principal]:
    """Take back rules, spelled as they were added. Unless `name` has them all, none goes."""
    rules = _rules(rights, topics, groups, transactional_ids, cluster)
    _name(name)
    yield CHECKED
    known = yield from ask(session, ListPrincipals(name))
    if missing := sorted(set(rules).difference(known[0].rules if known else ())):
        raise InvalidConfig(
            f"{name!r} has no rule for {missing[0]}, so nothing was removed. "
            f"`mq acl list {name}` shows its rules."
        )
    return (yield from ask(session, RemoveRules(name, rules)))


def list_principals(session: Session, name: str | None = None) -> Operation[list[Principal]]:
    """Every name that has a key or a rule, sorted, or only this one."""
    request = ListPrincipals(None if name is None else _name(name))
    yield CHECKED
    return list((yield from ask(session, request)))


def whoami(session: Session) -> Operation[Principal]:
    """The name, keys and rules of this client's credentials."""
    yield CHECKED
    return (yield from ask(session, DescribeSelf()))


def _name(name: object) -> str:
    if not isinstance(name, str):
        raise InvalidConfig(f"A key's name is a str, not {type(name).__name__}.")
    check_principal_name(name)
    return name


def _rules(
    rights: Rights, topics: Patterns, groups: Patterns, transactional_ids: Patterns, cluster: bool
) -> tuple[Rule, ...]:
    named: dict[Resource, Patterns] = {
        "topic": topics,
        "group": groups,
        "transactional-id": transactional_ids,
        "cluster": "" if cluster else (),
    }
    things = [
        (resource, str(pattern))
        for resource, patterns in named.items()
        for pattern in ([patterns] if isinstance(patterns, str) else patterns)
    ]
    wanted: Iterable[Right] = [rights] if isinstance(rights, str) else rights
    rules = tuple(Rule(right, *thing) for right in wanted for thing in things)
    if not rules:
        raise InvalidConfig(
            "A rule needs a right, and a topic, a group, a transactional id or the cluster."
        )
    for rule in rules:
        check_rule(rule)
    return rules
