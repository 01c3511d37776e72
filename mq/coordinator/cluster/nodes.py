"""A node's life: who may join the cluster, and what its coming and going does to partitions.

    State        Event                          Next state                   Function
    (unknown)    It registers                   ALIVE                        _admit
    ALIVE        Its session expires            DEAD                         _mark_dead
    DEAD         Its heartbeats resume          ALIVE, in the same epoch     _mark_alive
    ALIVE, DEAD  It says that it is stopping    LEFT                         _decide_departures
    Any          It registers after a restart   ALIVE, in a new node epoch   _admit
    Any          A plan has moved its replicas  (unknown)                    remove

Only a restart leads out of LEFT: a heartbeat does not. Apart from its state, a node may be drained,
be in the course of removal, or have a full disk. Those affect only placement and leadership.
"""

from collections.abc import Collection
from dataclasses import dataclass, field
from enum import Enum, auto
from logging import INFO, WARNING

from msgspec.structs import replace

from mq.coordinator.cluster import isr, partitions
from mq.coordinator.cluster.draft import Draft
from mq.coordinator.cluster.liveness import Liveness
from mq.coordinator.cluster.publisher import MetadataPublisher
from mq.coordinator.cluster.state import UNKNOWN_FOLDER, ClusterState, Registration, Removal
from mq.coordinator.effects import Turn
from mq.protocol.limits import MAX_NODES
from mq.protocol.membership import Dismissed, Heartbeat, NodeIdentity, NodeRefused, Register
from mq.protocol.metadata import Node

_FIND_THE_STORE = (
    "Point every node's --store at the cluster's current store, or if that is lost, "
    "run `mq store rebuild`."
)


class NodeState(Enum):
    ALIVE = auto()
    DEAD = auto()
    LEFT = auto()


def state_of(cluster: ClusterState | Draft, node: Node) -> NodeState:
    if cluster.registrations[node.id].left:
        return NodeState.LEFT
    return NodeState.ALIVE if node.alive else NodeState.DEAD


@dataclass
class NodeReplies:
    """By peer: what to say once the draft is stored."""

    admitted: list[tuple[bytes, NodeIdentity]] = field(default_factory=list)
    dismissed: list[tuple[bytes, NodeIdentity]] = field(default_factory=list)
    refused: list[tuple[bytes, NodeRefused]] = field(default_factory=list)


class NodeRegistry:
    """Gathers what nodes say about themselves until the next batch of decisions.

    The term then calls `decide`, stores the draft, and passes the result to `send_replies`.
    """

    def __init__(
        self, turn: Turn, state: ClusterState, liveness: Liveness, publisher: MetadataPublisher
    ) -> None:
        self._turn = turn
        self._state = state
        self._liveness = liveness
        self._publisher = publisher
        self._requests: dict[NodeIdentity, tuple[bytes, Register]] = {}
        self._leaving: dict[NodeIdentity, bytes] = {}
        self._resumed: dict[NodeIdentity, None] = {}
        self._disks: dict[NodeIdentity, bool] = {}
        """Whether each is full, where a heartbeat differed from the store."""

    @property
    def has_pending(self) -> bool:
        return bool(self._requests or self._leaving or self._resumed or self._disks)

    def is_current(self, identity: NodeIdentity) -> bool:
        registration = self._state.registrations.get(identity.node_id)
        return registration is not None and registration.identity == identity

    def register(self, peer: bytes, request: Register) -> None:
        if len(self._requests) < MAX_NODES:
            self._requests[request.sender] = peer, request

    def on_heartbeat(self, peer: bytes, heartbeat: Heartbeat) -> None:
        """A heartbeat from a node's current start."""
        view, sender = self._state.view, heartbeat.sender
        self._liveness.renew_session(sender.node_id, self._turn.now)
        state = state_of(self._state, view.nodes[sender.node_id])
        if state is NodeState.LEFT:
            self._publisher.send(peer, Dismissed(sender, view.revision))
        elif heartbeat.leaving:
            self._leaving[sender] = peer
        elif state is NodeState.DEAD:
            self._resumed[sender] = None
        if heartbeat.disk_full != view.nodes[sender.node_id].disk_full:
            self._disks[sender] = heartbeat.disk_full

    def decide(self, draft: Draft, expired: list[int]) -> NodeReplies:
        replies = NodeReplies()
        self._decide_departures(draft, expired, replies)
        resumed, self._resumed = self._resumed, {}
        for identity in filter(self.is_current, resumed):
            node_id = identity.node_id
            if state_of(draft, draft.nodes[node_id]) is NodeState.DEAD:
                _mark_alive(draft, node_id)
                draft.log(INFO, f"Node {node_id} is alive again")
        disks, self._disks = self._disks, {}
        for identity in filter(self.is_current, disks):
            _note_disk(draft, identity.node_id, full=disks[identity])
        requests, self._requests = self._requests, {}
        for peer, request in requests.values():
            sender = request.sender
            if reason := _refusal_reason(draft, request) or self._duplicate(draft, sender):
                replies.refused.append((peer, NodeRefused(sender, reason)))
                draft.log(WARNING, f"Refused the node at {request.address}. {reason}")
            elif not _is_taken(draft, sender):
                _admit(draft, request)
                self._liveness.renew_session(sender.node_id, self._turn.now)
                replies.admitted.append((peer, sender))
        return replies

    def send_replies(self, replies: NodeReplies) -> None:
        for peer, identity in replies.admitted:
            if self.is_current(identity):
                self._publisher.admit(peer, identity)
        for peer, identity in replies.dismissed:
            self._publisher.send(peer, Dismissed(identity, self._state.view.revision))
        for peer, refusal in replies.refused:
            self._publisher.send(peer, refusal)

    def _decide_departures(self, draft: Draft, expired: list[int], replies: NodeReplies) -> None:
        gone = dict.fromkeys(expired)
        for node_id in expired:
            draft.log(WARNING, f"Node {node_id} is dead: it has fallen silent")
        leaving, self._leaving = self._leaving, {}
        for identity in filter(self.is_current, leaving):
            if state_of(draft, draft.nodes[identity.node_id]) is not NodeState.LEFT:
                draft.put_registration(replace(draft.registrations[identity.node_id], left=True))
                draft.log(INFO, f"Node {identity.node_id} is leaving")
                replies.dismissed.append((leaving[identity], identity))
                gone[identity.node_id] = None
        _mark_dead(draft, gone)

    def _duplicate(self, draft: Draft, sender: NodeIdentity) -> str | None:
        if _is_taken(draft, sender) and self._liveness.outlasts(sender, self._turn.now):
            return _duplicate_id(draft.nodes[sender.node_id])
        return None


def _refusal_reason(draft: Draft, request: Register) -> str | None:
    """Why the node must not run, whatever the other nodes do."""
    view, sender = draft.state.view, request.sender
    if request.cluster_id not in (None, view.cluster_id):
        return (
            f"Node {sender.node_id}'s data folder belongs to another cluster, "
            f"{request.cluster_id!r}, and this is {view.cluster_id!r}. "
            "Point --store at the folder's own cluster, or use an empty data folder."
        )
    if is_rolled_back(view.revision, request.highest_revision):
        return (
            f"The store was rolled back: it is at revision {view.revision}, and node "
            f"{sender.node_id} has seen {request.highest_revision}. {_FIND_THE_STORE}"
        )
    if draft.state.has_forked_from(request.highest_revision, request.term_id):
        return (
            f"The store was rolled back and written again: node {sender.node_id} has seen another "
            f"revision {request.highest_revision}. {_FIND_THE_STORE}"
        )
    if _was_removed(draft, request):
        return removed(sender.node_id)
    registration = draft.registrations.get(sender.node_id)
    if registration is None:
        full = len(draft.registrations) >= MAX_NODES
        return f"A cluster has {MAX_NODES:,} nodes at most. Reuse a node id." if full else None
    if registration.identity == sender:
        return None
    if _has_run_since_inventory(request, registration):
        return (
            f"Node {sender.node_id} has run since the inventory from which this store was rebuilt, "
            "so the store could drop its later records. Stop every node, take new inventories, "
            "and run `mq store rebuild` into an empty store."
        )
    for known in (registration.identity, registration.replaced):
        if known and known.folder_id == sender.folder_id:
            is_stale = sender.incarnation <= known.incarnation
            return superseded(draft.nodes[sender.node_id]) if is_stale else None
    return None


def superseded(node: Node) -> str:
    return (
        f"A later start of node {node.id}, at {node.address}, has taken this one's place. "
        "If this data folder is a copy or a backup, use an empty one; "
        "if two nodes share the id, give one another --node-id."
    )


def removed(node_id: int) -> str:
    return (
        f"Node {node_id} was removed from its cluster, which no longer needs this data folder. "
        "To join again, start on an empty one."
    )


def _duplicate_id(node: Node) -> str:
    return (
        f"Two nodes have the id {node.id}: the other is running at {node.address}. "
        "Give this one another --node-id, or stop the other first."
    )


def is_rolled_back(store_revision: int, highest_seen: int) -> bool:
    return store_revision < highest_seen


def is_clean_return(request: Register, node: Node) -> bool:
    """A clean stop in an earlier epoch says nothing about how the last one ended."""
    return request.clean_epoch == node.epoch


def _is_taken(draft: Draft, sender: NodeIdentity) -> bool:
    """Whether a live node on another data folder has the id."""
    registration = draft.registrations.get(sender.node_id)
    other_folder = registration is not None and registration.identity.folder_id != sender.folder_id
    return other_folder and draft.nodes[sender.node_id].alive


def _admit(draft: Draft, request: Register) -> None:
    """Give the node its next epoch, unless this start has one already."""
    sender = request.sender
    node_id = sender.node_id
    before, registration = draft.nodes.get(node_id), draft.registrations.get(node_id)
    if registration and registration.identity == sender:
        return
    draft.nodes[node_id] = Node(
        node_id,
        epoch=(before.epoch if before else _last_epoch_of_removed(draft, node_id)) + 1,
        alive=True,
        address=request.address,
        coordinator_address=request.coordinator_address,
        shard_addresses=request.shard_addresses,
        rack=request.rack,
        kafka_address=request.kafka_address,
        drained=before is not None and before.drained,
        removing=before is not None and before.removing,
    )
    is_new_cluster = registration is None or registration.expects_peers is not None
    joined = Registration(
        sender,
        expects_peers=request.expects_peers if is_new_cluster else None,
        settled_revision=request.settled_revision,
    )
    if before is None or registration is None:
        draft.put_registration(joined)
        draft.log(INFO, f"Node {node_id} has joined, at {request.address}")
        return
    new_disk = _has_new_disk(request, registration)
    draft.put_registration(
        replace(joined, replaced=registration.identity if new_disk else registration.replaced)
    )
    clean = not new_disk and is_clean_return(request, before)
    after_return = isr.after_clean_return if clean else isr.after_unclean_return
    for partition in draft.partitions_on(node_id):
        draft.update(after_return(partition, node_id))
        partitions.note_restarted(draft, partition.id, node_id)
        if new_disk:
            partitions.note_emptied(draft, partition.id, node_id)
        elif request.rebooted:
            partitions.note_rebooted(draft, partition.id, node_id)
    stop = "from a clean stop" if clean else "from an unclean stop"
    stop += " and a reboot" * request.rebooted
    how = "with an empty disk" if new_disk else stop
    draft.log(INFO, f"Node {node_id} is back {how}, at {request.address}")


def _mark_dead(draft: Draft, node_ids: Collection[int]) -> None:
    """Nodes that go together leave each ISR in one step, so all of them stay eligible."""
    for node_id in node_ids:
        draft.nodes[node_id] = replace(draft.nodes[node_id], alive=False)
        for partition in draft.partitions_on(node_id):
            draft.update(isr.without(partition, node_ids))


def _mark_alive(draft: Draft, node_id: int) -> None:
    draft.nodes[node_id] = replace(draft.nodes[node_id], alive=True)
    draft.unsettled.update(draft.state.loads[node_id].partitions)


def _note_disk(draft: Draft, node_id: int, *, full: bool) -> None:
    """A full node's leaderships go at once. They return as after a restart."""
    if draft.nodes[node_id].disk_full == full:
        return
    draft.nodes[node_id] = replace(draft.nodes[node_id], disk_full=full)
    draft.unsettled.update(draft.state.loads[node_id].partitions)
    if full:
        draft.log(WARNING, f"Node {node_id}'s disk is full, so it hands over what others can lead")
    else:
        draft.log(INFO, f"Node {node_id}'s disk has room again")


def remove(draft: Draft, node_id: int) -> None:
    """Its id is free again, but its data folders are refused from now on."""
    assert not draft.state.loads[node_id].partitions, f"node {node_id} still has replicas"
    node, registration = draft.nodes.pop(node_id), draft.registrations.pop(node_id)
    for folder_id in _folders(registration):
        name = _unknown_folder_of(node_id) if folder_id == UNKNOWN_FOLDER else folder_id
        draft.removals.append(Removal(name, node_id, node.epoch))
    draft.log(INFO, f"Node {node_id} is removed")


def _was_removed(draft: Draft, request: Register) -> bool:
    """If a rebuilt store never learned the node's folder, any used but unknown one is it."""
    sender, removals = request.sender, draft.state.removals
    if sender.folder_id in removals:
        return True
    registration = draft.registrations.get(sender.node_id)
    is_unknown = registration is None or sender.folder_id not in _folders(registration)
    is_used = request.cluster_id is not None
    return is_used and is_unknown and _unknown_folder_of(sender.node_id) in removals


def _folders(registration: Registration) -> list[str]:
    return [start.folder_id for start in (registration.replaced, registration.identity) if start]


def _unknown_folder_of(node_id: int) -> str:
    return f"unknown-{node_id}"


def _has_run_since_inventory(request: Register, registration: Registration) -> bool:
    """A start serves nothing until it has saved a new revision. One that found no store has not."""
    described = registration.inventory_revision
    return described is not None and request.highest_revision > described


def _has_new_disk(request: Register, registration: Registration) -> bool:
    if registration.identity.folder_id == UNKNOWN_FOLDER:
        return request.cluster_id is None
    return registration.identity.folder_id != request.sender.folder_id


def _last_epoch_of_removed(draft: Draft, node_id: int) -> int:
    removals = draft.state.removals.values()
    return max((each.node_epoch for each in removals if each.node_id == node_id), default=0)
