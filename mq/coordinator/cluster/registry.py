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
        self._registrations: dict[NodeIdentity, tuple[bytes, Register]] = {}
        self._leaving: dict[NodeIdentity, bytes] = {}
        self._resumed: dict[NodeIdentity, None] = {}
        self._disks: dict[NodeIdentity, bool] = {}
        """Whether each is full, where a heartbeat differed from the store."""

    @property
    def has_news(self) -> bool:
        return bool(self._registrations or self._leaving or self._resumed or self._disks)

    def is_current(self, identity: NodeIdentity) -> bool:
        member = self._state.members.get(identity.node_id)
        return member is not None and member.identity == identity

    def register(self, peer: bytes, registration: Register) -> None:
        if len(self._registrations) < MAX_NODES:
            self._registrations[registration.sender] = peer, registration

    def hear(self, peer: bytes, heartbeat: Heartbeat) -> None:
        """A heartbeat from a node's current start."""
        view, sender = self._state.view, heartbeat.sender
        self._liveness.hear(sender.node_id, self._turn.now)
        if self._state.members[sender.node_id].left:
            self._publisher.send(peer, Dismissed(sender, view.revision))
        elif heartbeat.leaving:
            self._leaving[sender] = peer
        elif not view.nodes[sender.node_id].alive:
            self._resumed[sender] = None
        if heartbeat.disk_full != view.nodes[sender.node_id].disk_full:
            self._disks[sender] = heartbeat.disk_full

    def decide(self, draft: Draft, expired: list[int]) -> NodeReplies:
        answers = NodeReplies()
        self._decide_departures(draft, expired, answers)
        resumed, self._resumed = self._resumed, {}
        for identity in filter(self.is_current, resumed):
            node_id = identity.node_id
            if not draft.members[node_id].left and not draft.nodes[node_id].alive:
                nodes.revive(draft, node_id)
                draft.log(INFO, f"Node {node_id} is alive again")
        disks, self._disks = self._disks, {}
        for identity in filter(self.is_current, disks):
            nodes.note_disk(draft, identity.node_id, full=disks[identity])
        registrations, self._registrations = self._registrations, {}
        for peer, registration in registrations.values():
            sender = registration.sender
            if reason := nodes.objection(draft, registration) or self._duplicate(draft, sender):
                answers.refused.append((peer, NodeRefused(sender, reason)))
                draft.log(WARNING, f"Refused the node at {registration.address}. {reason}")
            elif not nodes.is_taken(draft, sender):
                nodes.admit(draft, registration)
                self._liveness.hear(sender.node_id, self._turn.now)
                answers.admitted.append((peer, sender))
        return answers

    def answer(self, answers: NodeReplies) -> None:
        for peer, identity in answers.admitted:
            if self.is_current(identity):
                self._publisher.admit(peer, identity)
        for peer, identity in answers.dismissed:
            self._publisher.send(peer, Dismissed(identity, self._state.view.revision))
        for peer, refusal in answers.refused:
            self._publisher.send(peer, refusal)

    def _decide_departures(self, draft: Draft, expired: list[int], answers: NodeReplies) -> None:
        gone = dict.fromkeys(expired)
        for node_id in expired:
            draft.log(WARNING, f"Node {node_id} is dead: it has fallen silent")
        leaving, self._leaving = self._leaving, {}
        for identity in filter(self.is_current, leaving):
            member = draft.members[identity.node_id]
            if not member.left:
                draft.put_member(replace(member, left=True))
                draft.log(INFO, f"Node {identity.node_id} is leaving")
                answers.dismissed.append((leaving[identity], identity))
                gone[identity.node_id] = None
        nodes.bury(draft, gone)

    def _duplicate(self, draft: Draft, sender: NodeIdentity) -> str | None:
        if nodes.is_taken(draft, sender) and self._liveness.outlasts(sender, self._turn.now):
            return nodes.duplicate(draft.nodes[sender.node_id])
        return None
