"""Checks and drafts changes to keys and rules. A repeat changes nothing more."""

from itertools import count
from logging import INFO

from msgspec.structs import replace

from mq.cluster.view import View
from mq.coordinator.draft import Draft
from mq.protocol import principals as limits
from mq.protocol.access import AccessChange, AddRules, AllowKey, RemoveRules, RevokeKeys
from mq.protocol.errors import InvalidConfig
from mq.protocol.principals import Principal, check_principal_name, check_rule, parse_public_key

_LOGGED_ITEMS = 10


def decide(draft: Draft, request: AccessChange) -> Principal:
    """Takes an empty draft, which is void if this raises an `Error`."""
    view = draft.state.view
    check_principal_name(request.name)
    old = view.principals.get(request.name) or Principal(request.name, _free_id_space(view))
    keys, rules = set(old.keys), set(old.rules)
    match request:
        case AllowKey():
            keys.add(_unclaimed(view, request))
        case RevokeKeys():
            keys.difference_update(map(parse_public_key, request.keys))
        case AddRules():
            for rule in request.rules:
                check_rule(rule)
            rules.update(request.rules)
        case RemoveRules():
            rules.difference_update(request.rules)
    new = replace(old, keys=tuple(sorted(keys)), rules=tuple(sorted(rules)))
    if new != old:
        _check_room(view, new)
        draft.principals.append(new)
        draft.log(INFO, _account(old, new))
    return new


def _unclaimed(view: View, request: AllowKey) -> str:
    key = parse_public_key(request.key)
    if (owner := view.key_names.get(key, request.name)) != request.name:
        raise InvalidConfig(
            f"That key is allowed as {owner!r} already, and a key has one name. "
            f"Make another for {request.name!r} with `mq key new`."
        )
    return key


def _free_id_space(view: View) -> int:
    """Space 0 is the cluster key's."""
    taken = {principal.id_space for principal in view.principals.values()}
    return next(space for space in count(1) if space not in taken)


def _check_room(view: View, new: Principal) -> None:
    everyone = (view.principals | {new.name: new}).values()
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
    before, after = ({*each.keys, *map(str, each.rules)} for each in (old, new))
    changed = sorted(before ^ after)
    more = f", and {len(changed) - _LOGGED_ITEMS:,} more" if changed[_LOGGED_ITEMS:] else ""
    verb = "gains" if after > before else "loses"
    return f"Principal {new.name!r} {verb} {', '.join(changed[:_LOGGED_ITEMS])}{more}"
