"""Checks an administrator's request and drafts what it asks for. A repeat changes nothing more."""

from collections.abc import Callable
from random import Random

from msgspec.structs import replace

from mq.coordinator import isr, partitions, placement
from mq.coordinator.draft import Draft
from mq.coordinator.reports import Reports
from mq.protocol.control import (
    AddPartitions,
    AlterTopic,
    CreateTopic,
    DeleteTopic,
    Done,
    ElectAcceptingLoss,
    Election,
    MoveReplicas,
)
from mq.protocol.errors import (
    Busy,
    InvalidConfig,
    InvalidRequest,
    TopicExists,
    Unavailable,
    UnknownTopic,
)
from mq.protocol.limits import MAX_CLUSTER_PARTITIONS, MAX_CLUSTER_REPLICAS, MAX_PARTITIONS
from mq.protocol.metadata import INTERNAL_PREFIX, Partition, PartitionId, Topic
from mq.protocol.settings import TopicConfig, check_topic_name

DEFAULT_REPLICAS = 3

Request = CreateTopic | DeleteTopic | AlterTopic | AddPartitions | MoveReplicas | ElectAcceptingLoss


def decide(
    draft: Draft,
    request: Request,
    reports: Reports,
    is_dropping: Callable[[int], bool],
    random: Random,
) -> Done | tuple[Election, ...]:
    """Takes an empty draft, which is void if this raises an `Error`.

    `is_dropping` says whether a node may still be removing the files of a dropped replica.
    """
    match request:
        case CreateTopic():
            _create(draft, request, random)
        case DeleteTopic():
            if request.id not in draft.state.view.deleted_topics:
                draft.deleted_topics.append(_find_user_topic(draft, request.id).id)
        case AlterTopic():
            _alter(draft, request)
        case AddPartitions():
            _add_partitions(draft, request, random)
        case MoveReplicas():
            move(draft, request, is_dropping)
        case ElectAcceptingLoss():
            return _elect(draft, request, reports)
    return Done()


def _create(draft: Draft, request: CreateTopic, random: Random) -> None:
    view, name = draft.state.view, request.name
    check_topic_name(name)
    if name.startswith(INTERNAL_PREFIX):
        raise InvalidConfig(
            f"Names that begin with {INTERNAL_PREFIX!r} are kept for mq's own topics. "
            f"Choose another than {name!r}."
        )
    if view.topic_ids.get(name) == request.id or request.id in view.deleted_topics:
        return
    if name in view.topic_ids:
        raise TopicExists(f"Topic {name!r} exists already. Choose another name, or delete it.")
    if request.id in view.topics:
        raise InvalidRequest(f"Another topic has the id {request.id}. Draw ids at random.")
    topic = Topic(request.id, name, 0, TopicConfig().altered(request.config))
    registered = len(view.nodes)
    if not registered:
        raise Unavailable("No node has registered yet. Try again shortly.")
    replicas = min(DEFAULT_REPLICAS, registered) if request.replicas is None else request.replicas
    if not 1 <= replicas <= registered:
        raise InvalidConfig(
            f"A topic cannot have {replicas} replicas: it needs at least one, each on a node of "
            f"its own, and the cluster has {registered}."
        )
    grow(draft, topic, request.partitions, replicas, random)


def _add_partitions(draft: Draft, request: AddPartitions, random: Random) -> None:
    topic = _find_user_topic(draft, request.id)
    if request.total < topic.partition_count:
        raise InvalidConfig(
            f"Topic {topic.name!r} has {topic.partition_count} partitions, and none can be "
            "removed. Give the total that it should have."
        )
    if request.total > topic.partition_count:
        first = draft.partition(PartitionId(topic.id, 0))
        grow(draft, topic, request.total, _final_replica_count(draft, first), random)


def grow(draft: Draft, topic: Topic, total: int, replica_count: int, random: Random) -> None:
    state, live = draft.state, draft.live_nodes()
    if not 1 <= total <= MAX_PARTITIONS:
        raise InvalidConfig(f"A topic has 1 to {MAX_PARTITIONS:,} partitions, not {total:,}.")
    added = total - topic.partition_count
    _check_room(draft, added, added * replica_count)
    _check_min_isr(topic.config, replica_count)
    if not live:
        raise Unavailable("No node is alive to hold new partitions. Start one.")
    draft.topics[topic.id] = replace(topic, partition_count=total)
    min_isr = isr.min_isr_for(topic.config, replica_count)
    slots = placement.Slots(state)
    places = placement.place(state, state.view.partitions_of(topic), added, replica_count, random)
    for number, replicas in enumerate(places, topic.partition_count):
        in_sync = tuple(node_id for node_id in replicas if node_id in live)
        partition = Partition(
            PartitionId(topic.id, number),
            version=0,
            replicas=replicas,
            slots=tuple(slots.take(each, preferred=each == replicas[0]) for each in replicas),
            leader=replicas[0],
            leader_epoch=1,
            isr=in_sync,
            min_isr=min_isr,
            last_full_isr=in_sync if len(in_sync) < min_isr else (),
        )
        draft.put(partition)


def _alter(draft: Draft, request: AlterTopic) -> None:
    topic = _find_user_topic(draft, request.id)
    config = topic.config.altered(request.config)
    if config == topic.config:
        return
    draft.topics[topic.id] = replace(topic, config=config)
    for partition in draft.state.view.partitions_of(topic):
        if config.min_insync_replicas != topic.config.min_insync_replicas:
            replica_count = _final_replica_count(draft, partition)
            _check_min_isr(config, replica_count)
            min_isr = isr.min_isr_for(config, replica_count)
            if config.min_insync_replicas is None and draft.notes(partition.id).target:
                min_isr = min(min_isr, partition.min_isr)  # A default rises when the move ends.
            partition = isr.with_min_isr(partition, min_isr)
        draft.update(partition)


def move(draft: Draft, request: MoveReplicas, is_dropping: Callable[[int], bool]) -> None:
    partition, target = _find_partition(draft, request.partition), request.replicas
    if not target or len(set(target)) < len(target):
        raise InvalidConfig("A partition needs one replica or more. Name each node once.")
    for node_id in target:
        if node_id not in draft.nodes:
            raise InvalidConfig(f"There is no node {node_id}. `mq cluster status` lists them.")
    _check_min_isr(draft.topic(partition.id.topic_id).config, len(target))
    added = tuple(node_id for node_id in target if node_id not in partition.replicas)
    _check_room(draft, 0, len(added))
    for node_id in filter(is_dropping, added):
        # Another shard could open this partition's folder while the last is still removing it.
        raise Busy(f"Node {node_id} has yet to apply an earlier move. Try again shortly.")
    for node_id in added:
        if draft.topic(partition.id.topic_id).config.compacts and not draft.nodes[node_id].alive:
            # A copy that it was too far away to drop may hold keys whose tombstones have gone.
            raise Busy(f"Node {node_id} is down. Start it before it joins a compacted partition.")
    slots = placement.Slots(draft.state)
    added_slots = tuple(slots.take(node_id, preferred=node_id == target[0]) for node_id in added)
    replicas = partition.replicas + added
    draft.update(replace(partition, replicas=replicas, slots=partition.slots + added_slots))
    notes = draft.notes(partition.id)
    if notes.target or target != partition.replicas:
        draft.put_notes(replace(notes, target=target))


def _elect(draft: Draft, request: ElectAcceptingLoss, reports: Reports) -> tuple[Election, ...]:
    """Partitions that have a leader, or no live replica, are left as they are."""
    asked = [_find_partition(draft, each) for each in dict.fromkeys(request.partitions)]
    draft.unsettled.update((partition.id, None) for partition in asked)
    partitions.settle(draft, reports)  # An election that loses nothing may have become possible.
    held = []
    for partition in [draft.partition(each.id) for each in asked]:
        if partition.leader is not None or not partitions.able_replicas(draft, partition):
            continue
        cause = "an operator accepted the loss"
        election = partitions.elect_accepting_loss(draft, partition, reports, cause)
        if election is None:
            raise Unavailable(
                f"The live replicas of {draft.state.view.name_of(partition.id)} have not all said "
                "how far their logs reach. Try again shortly."
            )
        held.append(election)
    return tuple(held)


def _find_topic(draft: Draft, topic_id: int) -> Topic:
    if topic := draft.state.view.topics.get(topic_id):
        return topic
    raise UnknownTopic(f"No topic has the id {topic_id}. `mq topic list` shows those that exist.")


def _find_user_topic(draft: Draft, topic_id: int) -> Topic:
    topic = _find_topic(draft, topic_id)
    if topic.internal:
        raise InvalidConfig(
            f"Topic {topic.name!r} is internal. You can read it, but not change or delete it."
        )
    return topic


def _find_partition(draft: Draft, partition_id: PartitionId) -> Partition:
    topic = _find_topic(draft, partition_id.topic_id)
    if not 0 <= partition_id.number < topic.partition_count:
        raise UnknownTopic(
            f"Topic {topic.name!r} has no partition {partition_id.number}. "
            f"Its partitions are 0 to {topic.partition_count - 1}."
        )
    return draft.partition(partition_id)


def _final_replica_count(draft: Draft, partition: Partition) -> int:
    return len(draft.notes(partition.id).target or partition.replicas)


def _check_min_isr(config: TopicConfig, replica_count: int) -> None:
    if (config.min_insync_replicas or 1) > replica_count:
        raise InvalidConfig(
            f"min.insync.replicas is {config.min_insync_replicas}, above the replica count of "
            f"{replica_count}, so no write could succeed. Lower it, or use more replicas."
        )


def _check_room(draft: Draft, more_partitions: int, more_replicas: int) -> None:
    state = draft.state
    replicas = sum(len(load.partitions) for load in state.loads.values())
    for what, total, limit in (
        ("partitions", len(state.view.partitions) + more_partitions, MAX_CLUSTER_PARTITIONS),
        ("replicas", replicas + more_replicas, MAX_CLUSTER_REPLICAS),
    ):
        if total > limit:
            raise InvalidConfig(
                f"The cluster would have {total:,} {what}, above its limit of {limit:,}. "
                "Ask for fewer, or delete a topic."
            )
