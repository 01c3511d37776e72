"""Asks the nodes themselves what the metadata cannot tell of a cluster's health."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from mq import NodeInfo
from mq.client.runtime.session import Operation, Session
from mq.monitor.samples import NodeSample, ask_once, sample_node, together
from mq.protocol import wire
from mq.protocol.control import GetMetadata, Metadata
from mq.protocol.errors import Unauthorized
from mq.transport.address import Address

_PATIENCE_SECONDS = 5.0
_DEAD_PATIENCE_SECONDS = 0.3
"""For the address of a node that is down, where another cluster may have been started."""


class ClusterSample(NamedTuple):
    samples: Mapping[int, NodeSample]
    """By node. One that did not answer is left out."""

    clusters: Mapping[str, str]
    """By each address that the user gave, the id of the cluster that answered there."""


def sample_cluster(
    session: Session, servers: Sequence[Address], cluster_id: str, nodes: Sequence[NodeInfo]
) -> Operation[ClusterSample]:
    answers = yield from identify(session, servers, nodes)
    # An address that works comes first: the advertised one may be useless from here.
    reached = {m.answered_by: given for given, m in answers.items() if m.cluster_id == cluster_id}
    addresses = [reached.get(n.id) or Address.parse(n.address) for n in nodes if n.alive]
    deadline = session.now + min(session.timeout, _PATIENCE_SECONDS)
    samples = yield from sample_nodes(session, addresses, deadline)
    return ClusterSample(samples, clusters_of(answers))


def identify(
    session: Session, servers: Sequence[Address], nodes: Sequence[NodeInfo]
) -> Operation[dict[Address, Metadata]]:
    """What answers at each address, if anything does."""
    dead = {node.address for node in nodes if not node.alive}

    def ask(address: Address) -> Operation[Metadata]:
        patience = _DEAD_PATIENCE_SECONDS if str(address) in dead else _PATIENCE_SECONDS
        deadline = session.now + min(session.timeout, patience)
        return ask_once(session, address, wire.ROUTER, GetMetadata(()), deadline)

    answers = yield from together(session, map(ask, servers))
    return {a: m for a, m in zip(servers, answers, strict=True) if isinstance(m, Metadata)}


def clusters_of(answers: Mapping[Address, Metadata]) -> dict[str, str]:
    return {str(address): metadata.cluster_id for address, metadata in answers.items()}


def sample_nodes(
    session: Session, addresses: Sequence[Address], deadline: float
) -> Operation[dict[int, NodeSample]]:
    """Raises if this key may not look."""
    results = yield from together(session, (sample_node(session, a, deadline) for a in addresses))
    if refusal := next((each for each in results if isinstance(each, Unauthorized)), None):
        raise refusal
    return {each.router.node_id: each for each in results if isinstance(each, NodeSample)}
