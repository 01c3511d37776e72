"""Asks the nodes themselves for what the metadata cannot tell: their routers' and shards' stats."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from mq import ClusterDescription, NodeInfo
from mq.client.tooling import ControlClient, Operation
from mq.protocol import wire
from mq.protocol.control import GetMetadata, Metadata
from mq.protocol.errors import Error, Unauthorized
from mq.protocol.stats import GetRouterStats, GetShardStats, RouterStats, ShardStats
from mq.transport.address import Address

_TIMEOUT_SECONDS = 5.0
_DEAD_TIMEOUT_SECONDS = 0.3
"""For the address of a node that is down, where another cluster may have been started."""


class NodeSample(NamedTuple):
    router: RouterStats
    shards: dict[int, ShardStats]
    """By number. One that did not reply in time is left out."""

    @property
    def silent_shards(self) -> list[int]:
        return [number for number in range(len(self.router.rings)) if number not in self.shards]

    @property
    def short_of_files(self) -> bool:
        return self.router.short_of_files or any(s.short_of_files for s in self.shards.values())


class ClusterSample(NamedTuple):
    nodes: Mapping[int, NodeSample]
    """By id. One that did not reply is left out."""

    cluster_ids: Mapping[str, str]
    """By each address that the user gave, the id of the cluster that replied there."""


def sample_node(client: ControlClient, address: Address, deadline: float) -> Operation[NodeSample]:
    """Raises if the router does not reply."""
    router = yield from client.ask(address, wire.ROUTER, GetRouterStats(), deadline)
    replies = yield from client.gather(
        client.ask(address, shard, GetShardStats(), deadline) for shard in range(len(router.rings))
    )
    return NodeSample(router, {n: r for n, r in enumerate(replies) if not isinstance(r, Error)})


def sample_nodes(
    client: ControlClient, addresses: Iterable[Address], deadline: float
) -> Operation[dict[int, NodeSample]]:
    """By node id, those that reply. Raises if the client's key may not read the cluster."""
    results = yield from client.gather(sample_node(client, each, deadline) for each in addresses)
    if refusal := next((each for each in results if isinstance(each, Unauthorized)), None):
        raise refusal
    return {each.router.node_id: each for each in results if isinstance(each, NodeSample)}


def sample_cluster(client: ControlClient, cluster: ClusterDescription) -> Operation[ClusterSample]:
    replies = yield from identify_servers(client, cluster.nodes)
    # An address that works comes first: the advertised one may be useless from here.
    reached = {m.answered_by: given for given, m in replies.items() if m.cluster_id == cluster.id}
    addresses = [reached.get(n.id) or Address.parse(n.address) for n in cluster.nodes if n.alive]
    deadline = client.now + min(client.timeout, _TIMEOUT_SECONDS)
    nodes = yield from sample_nodes(client, addresses, deadline)
    return ClusterSample(nodes, cluster_ids_of(replies))


def identify_servers(
    client: ControlClient, nodes: Sequence[NodeInfo]
) -> Operation[dict[Address, Metadata]]:
    """The metadata from each of the client's `servers` that replies."""
    dead = {node.address for node in nodes if not node.alive}

    def ask(address: Address) -> Operation[Metadata]:
        seconds = _DEAD_TIMEOUT_SECONDS if str(address) in dead else _TIMEOUT_SECONDS
        deadline = client.now + min(client.timeout, seconds)
        return client.ask(address, wire.ROUTER, GetMetadata(()), deadline)

    replies = yield from client.gather(map(ask, client.servers))
    return {a: m for a, m in zip(client.servers, replies, strict=True) if isinstance(m, Metadata)}


def cluster_ids_of(replies: Mapping[Address, Metadata]) -> dict[str, str]:
    return {str(address): metadata.cluster_id for address, metadata in replies.items()}
