"""Gathers the nodes' comings and goings, drafts them, and answers them once they are stored."""

from dataclasses import dataclass, field
from logging import INFO, WARNING

from msgspec.structs import replace

from mq.coordinator.cluster import nodes
from mq.coordinator.cluster.draft import Draft
from mq.coordinator.cluster.liveness import Liveness
from mq.coordinator.cluster.publisher import MetadataPublisher
from mq.coordinator.cluster.state import ClusterState
from mq.coordinator.effects import Turn
from mq.protocol.limits import MAX_NODES
from mq.protocol.membership import Dismissed, Heartbeat, NodeIdentity, NodeRefused, Register


@dataclass
class NodeReplies:
    """By peer: what to say once the draft is stored."""

    admitted: list[tuple[bytes, NodeIdentity]] = field(default_factory=list)
    dismissed: list[tuple[bytes, NodeIdentity]] = field(default_factory=list)
    refused: list[tuple[bytes, NodeRefused]] = field(default_factory=list)


class NodeRegistry:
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
        if self._state.registrations[sender.node_id].left:
            self._publisher.send(peer, Dismissed(sender, view.revision))
        elif heartbeat.leaving:
            self._leaving[sender] = peer
        elif not view.nodes[sender.node_id].alive:
            self._resumed[sender] = None
        if heartbeat.disk_full != view.nodes[sender.node_id].disk_full:
            self._disks[sender] = heartbeat.disk_full

    def decide(self, draft: Draft, expired: list[int]) -> NodeReplies:
        replies = NodeReplies()
        self._decide_departures(draft, expired, replies)
        resumed, self._resumed = self._resumed, {}
        for identity in filter(self.is_current, resumed):
            node_id = identity.node_id
            if not draft.registrations[node_id].left and not draft.nodes[node_id].alive:
                nodes.mark_alive(draft, node_id)
                draft.log(INFO, f"Node {node_id} is alive again")
        disks, self._disks = self._disks, {}
        for identity in filter(self.is_current, disks):
            nodes.note_disk(draft, identity.node_id, full=disks[identity])
        requests, self._requests = self._requests, {}
        for peer, request in requests.values():
            sender = request.sender
            if reason := nodes.refusal_reason(draft, request) or self._duplicate(draft, sender):
                replies.refused.append((peer, NodeRefused(sender, reason)))
                draft.log(WARNING, f"Refused the node at {request.address}. {reason}")
            elif not nodes.is_taken(draft, sender):
                nodes.admit(draft, request)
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
            registration = draft.registrations[identity.node_id]
            if not registration.left:
                draft.put_registration(replace(registration, left=True))
                draft.log(INFO, f"Node {identity.node_id} is leaving")
                replies.dismissed.append((leaving[identity], identity))
                gone[identity.node_id] = None
        nodes.mark_dead(draft, gone)

    def _duplicate(self, draft: Draft, sender: NodeIdentity) -> str | None:
        if nodes.is_taken(draft, sender) and self._liveness.outlasts(sender, self._turn.now):
            return nodes.duplicate(draft.nodes[sender.node_id])
        return None
