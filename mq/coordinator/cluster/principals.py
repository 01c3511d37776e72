"""Checks and drafts changes to keys and rules. A repeat changes nothing more."""

from datetime import UTC, datetime
from itertools import count
from logging import INFO

from msgspec.structs import replace

from mq.coordinator.cluster.draft import Draft
from mq.protocol import principals as limits
from mq.protocol.acls import (
    AccessChange,
    AccessQuery,
    AddRules,
    AllowKey,
    ListPrincipals,
    RemoveRules,
    RevokeCertificates,
    RevokeKeys,
)
from mq.protocol.errors import InvalidConfig
from mq.protocol.principals import Principal, check_principal_name, check_rule, parse_public_key
from mq.protocol.view import View

_LOGGED_ITEMS = 10


def decide(draft: Draft, request: AccessChange) -> Principal:
    """Takes an empty draft, which is void if this raises an `Error`."""
    view = draft.state.view
    check_principal_name(request.name)
    old = view.principals.get(request.name) or Principal(request.name, _free_id_space(view))
    keys, rules = set(old.keys), set(old.rules)
    revoked_before = old.certificates_revoked_before
    match request:
        case AllowKey():
            keys.add(_unclaimed(view, request))
        case RevokeKeys():
            keys.difference_update(map(parse_public_key, request.keys))
        case RevokeCertificates():
            revoked_before = max(revoked_before or 0, _past_moment(draft, request))
        case AddRules():
            for rule in request.rules:
                check_rule(rule)
            rules.update(request.rules)
        case RemoveRules():
            rules.difference_update(request.rules)
    new = Principal(
        old.name, old.id_space, tuple(sorted(keys)), tuple(sorted(rules)), revoked_before
    )
    if new != old:
        _check_room(view, new)
        if not old.exists and len(view.principals) >= limits.MAX_PRINCIPALS:
            _forget_oldest_revocation(draft)
        draft.principals.append(new)
        draft.log(INFO, _account(old, new))
    return new


def describe(
    view: View, query: AccessQuery, sender: Principal
) -> Principal | tuple[Principal, ...]:
    if isinstance(query, ListPrincipals):
        names = sorted(view.principals) if query.name is None else [query.name]
        known = (view.principals[name] for name in names if name in view.principals)
        return tuple(principal for principal in known if principal.in_use)
    return sender


def _unclaimed(view: View, request: AllowKey) -> str:
    key = parse_public_key(request.key)
    if (owner := view.key_names.get(key, request.name)) != request.name:
        raise InvalidConfig(
            f"That key is allowed as {owner!r} already, and a key has one name. "
            f"Make another for {request.name!r} with `mq key new`."
        )
    return key


def _past_moment(draft: Draft, request: RevokeCertificates) -> int:
    """A mistaken year would otherwise shut out the name's next certificates too, for good."""
    if request.before_ms is None:
        return draft.timestamp_ms
    if request.before_ms > draft.timestamp_ms:
        raise InvalidConfig(
            f"That time is after the coordinator's, {_spelled(draft.timestamp_ms)}, so nothing "
            "was revoked. Give an earlier one, or none for all certificates so far."
        )
    return request.before_ms


def _forget_oldest_revocation(draft: Draft) -> None:
    """Makes room for a name. Only revocations keep unused ones."""
    unused = (each for each in draft.state.view.principals.values() if not each.in_use)
    oldest = min(unused, key=lambda each: each.certificates_revoked_before or 0)
    draft.principals.append(replace(oldest, certificates_revoked_before=None))
    draft.log(INFO, f"Forgot {oldest.name!r} and its revoked certificates, to make room")


def _free_id_space(view: View) -> int:
    """Space 0 is the cluster key's."""
    taken = {principal.id_space for principal in view.principals.values()}
    return next(space for space in count(1) if space not in taken)


def _check_room(view: View, new: Principal) -> None:
    everyone = [
        new,
        *(each for each in view.principals.values() if each.in_use and each.name != new.name),
    ]
    for owner, what, total, limit in (
        (repr(new.name), "keys", len(new.keys), limits.MAX_PRINCIPAL_KEYS),
        (repr(new.name), "rules", len(new.rules), limits.MAX_PRINCIPAL_RULES),
        ("The cluster", "names", len(everyone), limits.MAX_PRINCIPALS),
        ("The cluster", "rules", sum(len(each.rules) for each in everyone), limits.MAX_RULES),
    ):
        if total > limit:
            raise InvalidConfig(
                f"{owner} would have {total:,} {what}, above the limit of {limit:,}. "
                "Remove some first."
            )


def _account(old: Principal, new: Principal) -> str:
    if (moment := new.certificates_revoked_before) != old.certificates_revoked_before:
        return f"Principal {new.name!r} loses its certificates from before {_spelled(moment or 0)}"
    before, after = ({*each.keys, *map(str, each.rules)} for each in (old, new))
    changed = sorted(before ^ after)
    more = f", and {len(changed) - _LOGGED_ITEMS:,} more" if changed[_LOGGED_ITEMS:] else ""
    verb = "gains" if after > before else "loses"
    return f"Principal {new.name!r} {verb} {', '.join(changed[:_LOGGED_ITEMS])}{more}"


def _spelled(timestamp_ms: int) -> str:
    return datetime.fromtimestamp(timestamp_ms // 1000, UTC).isoformat()
