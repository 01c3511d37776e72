"""Stands between clients and the core: what a principal may ask, and what it may be shown."""

from typing import Any, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from mq.auth import needs
from mq.auth.authorizer import Rights
from mq.coordinator.effects import Result
from mq.protocol.acls import AccessChange, AccessQuery, ListPrincipals
from mq.protocol.classic_groups import FetchedOffsets
from mq.protocol.classic_transactions import InitClassic
from mq.protocol.control import Request
from mq.protocol.errors import InvalidConfig
from mq.protocol.groups import GroupInfo, GroupSummary
from mq.protocol.transactions import InitProducer, TransactionDescription
from mq.protocol.view import View

R = TypeVar("R", bound=Request[Any])


def admit(request: R, rights: Rights, *, secured: bool) -> R:
    """The request as it is to be served. Raises if it is not."""
    needs.authorize(rights, request)
    if isinstance(request, AccessChange | AccessQuery) and not secured:
        # Else anybody could plant a key now, and be an administrator once the cluster is secured.
        raise InvalidConfig(
            "This cluster has no key, so everybody may do everything, and it keeps no keys or "
            "rules. To secure it, run `mq key new-cluster` and set key_file on every node."
        )
    if isinstance(request, InitProducer | InitClassic):
        return replace(request, id_space=rights.principal.id_space if secured else None)
    return request


def answer(query: AccessQuery, rights: Rights, view: View) -> Result:
    if isinstance(query, ListPrincipals):
        names = sorted(view.principals) if query.name is None else [query.name]
        known = (view.principals[name] for name in names if name in view.principals)
        return tuple(principal for principal in known if principal.in_use)
    return rights.principal


def shown(result: Result, rights: Rights) -> Result:
    """Without the topics that the principal may not see. The core has left out the rest."""
    if not rights.limited:
        return result
    if isinstance(result, GroupInfo):
        return _shown_group(result, rights)
    if isinstance(result, FetchedOffsets):
        offsets = (each for each in result.offsets if rights.sees_topic(each[0].topic_id))
        unstable = (each for each in result.unstable if rights.sees_topic(each.topic_id))
        return FetchedOffsets(tuple(offsets), tuple(unstable))
    if isinstance(result, tuple):
        return tuple(_shown_entry(entry, rights) for entry in result)
    return result


def _shown_entry(entry: Struct | None, rights: Rights) -> Struct | None:
    if isinstance(entry, GroupSummary):
        return replace(entry, topics=_seen(entry.topics, rights))
    if isinstance(entry, TransactionDescription):
        seen = (each for each in entry.partitions if rights.sees("topic", each[0]))
        return replace(entry, partitions=tuple(seen))
    return entry


def _shown_group(group: GroupInfo, rights: Rights) -> GroupInfo:
    names = {
        topic_id: name for topic_id, name in group.topic_names.items() if rights.sees("topic", name)
    }
    return replace(
        group,
        members=tuple(replace(each, topics=_seen(each.topics, rights)) for each in group.members),
        partitions=tuple(each for each in group.partitions if each.partition.topic_id in names),
        topic_names=names,
    )


def _seen(topics: tuple[str, ...], rights: Rights) -> tuple[str, ...]:
    return tuple(name for name in topics if rights.sees("topic", name))
