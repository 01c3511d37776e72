"""Decides who may join the cluster, and what a node's coming and going does to partitions."""

from collections.abc import Collection
from logging import INFO, WARNING

from msgspec.structs import replace

from mq.coordinator.cluster import isr, partitions
from mq.coordinator.cluster.draft import Draft
from mq.coordinator.cluster.state import UNKNOWN_FOLDER, Registration, Removal
from mq.protocol.limits import MAX_NODES
from mq.protocol.membership import NodeIdentity, Register
from mq.protocol.metadata import Node

_FIND_THE_STORE = (
    "Point every node's --store at the cluster's current store, or if that is lost, "
    "run `mq store rebuild`."
)


def objection(draft: Draft, registration: Register) -> str | None:
    """Why the node must not run, whatever the other nodes do."""
    view, sender = draft.state.view, registration.sender
    if registration.cluster_id not in (None, view.cluster_id):
        return (
            f"Node {sender.node_id}'s data folder belongs to another cluster, "
            f"{registration.cluster_id!r}, and this is {view.cluster_id!r}. "
            "Point --store at the folder's own cluster, or use an empty data folder."
        )
    if is_rolled_back(view.revision, registration.highest_revision):
        return (
            f"The store was rolled back: it is at revision {view.revision}, and node "
            f"{sender.node_id} has seen {registration.highest_revision}. {_FIND_THE_STORE}"
        )
    if draft.state.has_forked_from(registration.highest_revision, registration.term_id):
        return (
            f"The store was rolled back and written again: node {sender.node_id} has seen another "
            f"revision {registration.highest_revision}. {_FIND_THE_STORE}"
        )
    if _was_removed(draft, registration):
        return removed(sender.node_id)
    member = draft.members.get(sender.node_id)
    if member is None:
        full = len(draft.members) >= MAX_NODES
        return f"A cluster has {MAX_NODES:,} nodes at most. Reuse a node id." if full else None
    if member.identity == sender:
        return None
    if _has_run_since_inventory(registration, member):
        return (
            f"Node {sender.node_id} has run since the inventory from which this store was rebuilt, "
            "so the store could drop its later records. Stop every node, take new inventories, "
            "and run `mq store rebuild` into an empty store."
        )
    for known in (member.identity, member.replaced):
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


def duplicate(node: Node) -> str:
    return (
        f"Two nodes have the id {node.id}: the other is running at {node.address}. "
        "Give this one another --node-id, or stop the other first."
    )


def is_rolled_back(store_revision: int, highest_seen: int) -> bool:
    return store_revision < highest_seen


def is_clean_return(registration: Register, node: Node) -> bool:
    """A clean stop in an earlier epoch says nothing about how the last one ended."""
    return registration.clean_epoch == node.epoch


def is_taken(draft: Draft, sender: NodeIdentity) -> bool:
    """Whether a live node on another data folder has the id."""
    member = draft.members.get(sender.node_id)
    other_folder = member is not None and member.identity.folder_id != sender.folder_id
    return other_folder and draft.nodes[sender.node_id].alive


def admit(draft: Draft, registration: Register) -> None:
    """Give the node its next epoch, unless this start has one already."""
    sender = registration.sender
    node_id = sender.node_id
    before, member = draft.nodes.get(node_id), draft.members.get(node_id)
    if member and member.identity == sender:
        return
    draft.nodes[node_id] = Node(
        node_id,
        epoch=(before.epoch if before else _last_epoch_of_removed(draft, node_id)) + 1,
        alive=True,
        address=registration.address,
        coordinator_address=registration.coordinator_address,
        shard_addresses=registration.shard_addresses,
        rack=registration.rack,
        kafka_address=registration.kafka_address,
        drained=before is not None and before.drained,
        removing=before is not None and before.removing,
    )
    is_new_cluster = member is None or member.expects_peers is not None
    joined = Registration(
        sender,
        expects_peers=registration.expects_peers if is_new_cluster else None,
        settled_revision=registration.settled_revision,
    )
    if before is None or member is None:
        draft.put_member(joined)
        draft.log(INFO, f"Node {node_id} has joined, at {registration.address}")
        return
    new_disk = _has_new_disk(registration, member)
    draft.put_member(replace(joined, replaced=member.identity if new_disk else member.replaced))
    clean = not new_disk and is_clean_return(registration, before)
    after_return = isr.after_clean_return if clean else isr.after_unclean_return
    for partition in draft.partitions_on(node_id):
        draft.update(after_return(partition, node_id))
        partitions.note_restarted(draft, partition.id, node_id)
        if new_disk:
            partitions.note_emptied(draft, partition.id, node_id)
        elif registration.rebooted:
            partitions.note_rebooted(draft, partition.id, node_id)
    stop = "from a clean stop" if clean else "from an unclean stop"
    stop += " and a reboot" * registration.rebooted
    how = "with an empty disk" if new_disk else stop
    draft.log(INFO, f"Node {node_id} is back {how}, at {registration.address}")


def bury(draft: Draft, node_ids: Collection[int]) -> None:
    """Nodes that go together leave each ISR in one step, so all of them stay eligible."""
    for node_id in node_ids:
        draft.nodes[node_id] = replace(draft.nodes[node_id], alive=False)
        for partition in draft.partitions_on(node_id):
            draft.update(isr.without(partition, node_ids))


def revive(draft: Draft, node_id: int) -> None:
    draft.nodes[node_id] = replace(draft.nodes[node_id], alive=True)
    draft.unsettled.update(draft.state.loads[node_id].partitions)


def note_disk(draft: Draft, node_id: int, *, full: bool) -> None:
    """Its leaderships go at once. Each returns as after a restart, once it has caught up."""
    if draft.nodes[node_id].disk_full == full:
        return
    draft.nodes[node_id] = replace(draft.nodes[node_id], disk_full=full)
    draft.unsettled.update(draft.state.loads[node_id].partitions)
    if full:
        draft.log(WARNING, f"Node {node_id}'s disk is full, so it hands over what others can lead")
    else:
        draft.log(INFO, f"Node {node_id}'s disk has room again")


def forget(draft: Draft, node_id: int) -> None:
    """Its id is free again, but its data folders are refused from now on."""
    assert not draft.state.loads[node_id].partitions, f"node {node_id} still has replicas"
    node, member = draft.nodes.pop(node_id), draft.members.pop(node_id)
    for folder_id in _folders(member):
        name = _unknown_folder_of(node_id) if folder_id == UNKNOWN_FOLDER else folder_id
        draft.removals.append(Removal(name, node_id, node.epoch))
    draft.log(INFO, f"Node {node_id} is removed")


def _was_removed(draft: Draft, registration: Register) -> bool:
    """If a rebuilt store never learned the node's folder, any used one that is strange is it."""
    sender, removals = registration.sender, draft.state.removals
    if sender.folder_id in removals:
        return True
    member = draft.members.get(sender.node_id)
    is_strange = member is None or sender.folder_id not in _folders(member)
    is_used = registration.cluster_id is not None
    return is_used and is_strange and _unknown_folder_of(sender.node_id) in removals


def _folders(member: Registration) -> list[str]:
    return [start.folder_id for start in (member.replaced, member.identity) if start]


def _unknown_folder_of(node_id: int) -> str:
    return f"unknown-{node_id}"


def _has_run_since_inventory(registration: Register, member: Registration) -> bool:
    """A start serves nothing until it has saved a new revision. One that found no store has not."""
    described = member.inventory_revision
    return described is not None and registration.highest_revision > described


def _has_new_disk(registration: Register, member: Registration) -> bool:
    if member.identity.folder_id == UNKNOWN_FOLDER:
        return registration.cluster_id is None
    return member.identity.folder_id != registration.sender.folder_id


def _last_epoch_of_removed(draft: Draft, node_id: int) -> int:
    removals = draft.state.removals.values()
    return max((each.node_epoch for each in removals if each.node_id == node_id), default=0)
