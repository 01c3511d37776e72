"""Checks and drafts the creation, growth, alteration and deletion of topics."""

from collections.abc import Iterable
from random import Random

from msgspec.structs import replace

from mq.coordinator.cluster import isr, placement
from mq.coordinator.cluster.draft import Draft
from mq.protocol.control import AddPartitions, AlterTopic, CreateTopic, DeleteTopic, Placement
from mq.protocol.errors import (
    InvalidConfig,
    InvalidPartitionCount,
    InvalidPlacement,
    InvalidReplicaCount,
    InvalidRequest,
    InvalidTopic,
    TopicExists,
    Unavailable,
    UnknownTopic,
)
from mq.protocol.limits import (
    MAX_CLUSTER_PARTITIONS,
    MAX_CLUSTER_REPLICAS,
    MAX_GROWTHS,
    MAX_PARTITIONS,
)
from mq.protocol.metadata import (
    DEFAULT_REPLICAS,
    INTERNAL_PREFIX,
    Growth,
    Partition,
    PartitionId,
    Topic,
    usual_replica_count,
)
from mq.protocol.settings import TopicConfig, check_topic_name
from mq.protocol.view import View


def create(draft: Draft, request: CreateTopic, random: Random) -> None:
    view, name = draft.state.view, request.name
    check_topic_name(name)
    if name.startswith(INTERNAL_PREFIX):
        raise InvalidTopic(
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
    if not view.nodes:
        raise Unavailable("No node has registered yet. Try again shortly.")
    replicas = default_replica_count(draft) if request.replicas is None else request.replicas
    if request.placement is None:
        check_replica_count(draft, replicas)
    if request.replicas is None:
        require_peers(draft)
        topic = replace(topic, fills_up=replicas < DEFAULT_REPLICAS and not request.placement)
    grow(draft, topic, request.partitions, replicas, random, request.placement)


def add_partitions(draft: Draft, request: AddPartitions, random: Random) -> None:
    topic = find_user_topic(draft, request.id)
    if request.total < topic.partition_count:
        raise InvalidPartitionCount(
            f"Topic {topic.name!r} has {topic.partition_count} partitions, and none can be "
            "removed. Give the total that it should have."
        )
    if request.total > topic.partition_count:
        first = PartitionId(topic.id, 0)
        replicas = len(draft.notes(first).planned or draft.destination(first))
        check_replica_count(draft, replicas)
        grow(draft, _mark_growth(draft, topic), request.total, replicas, random, request.placement)


def _mark_growth(draft: Draft, topic: Topic) -> Topic:
    """Begin one leader epoch in every partition. Where it starts in a log is the boundary."""
    if len(topic.growths) >= MAX_GROWTHS:
        raise InvalidPartitionCount(
            f"Topic {topic.name!r} has grown {MAX_GROWTHS:,} times, which is the limit. "
            "Create a topic with more partitions, and switch the clients over."
        )
    partitions = draft.state.view.partitions_of(topic)
    epoch = max(partition.leader_epoch for partition in partitions) + 1
    for partition in partitions:
        draft.put(replace(partition, leader_epoch=epoch))
    growths = (*topic.growths, Growth(topic.partition_count, epoch))
    return replace(topic, growths=growths, is_about_to_grow=False)


def pause_writes(draft: Draft, topic: Topic) -> None:
    draft.topics[topic.id] = replace(topic, is_about_to_grow=True)


def resume_writes(draft: Draft) -> None:
    for topic in draft.state.view.topics.values():
        if topic.is_about_to_grow:
            draft.topics[topic.id] = replace(topic, is_about_to_grow=False)


def require_leaders(view: View, partitions: Iterable[Partition]) -> None:
    """A leader that is only cut off from the coordinator would write on through a growth."""
    for partition in partitions:
        if partition.leader is None:
            raise Unavailable(
                f"{view.name_of(partition.id)} has no leader, so its topic cannot grow yet. "
                "Run `mq cluster health`."
            )


def grow(
    draft: Draft,
    topic: Topic,
    total: int,
    replica_count: int,
    random: Random,
    chosen: Placement | None = None,
) -> None:
    state, live = draft.state, draft.live_nodes()
    if not 1 <= total <= MAX_PARTITIONS:
        raise InvalidPartitionCount(
            f"A topic has 1 to {MAX_PARTITIONS:,} partitions, not {total:,}."
        )
    added = total - topic.partition_count
    if chosen is not None:
        _check_placement(draft, chosen, added, replica_count)
    check_room(draft, added, added * replica_count)
    check_min_isr(topic.config, replica_count)
    if all(draft.nodes[node_id].removing for node_id in live):
        raise Unavailable("No node is alive to hold new partitions. Start one.")
    draft.topics[topic.id] = replace(topic, partition_count=total)
    min_isr = isr.min_isr_for(topic.config, replica_count)
    slots = placement.SlotAllocator(state)
    siblings = state.view.partitions_of(topic)
    places = chosen or placement.place(state, siblings, added, replica_count, random)
    for number, replicas in enumerate(places, topic.partition_count):
        in_sync = tuple(node_id for node_id in replicas if node_id in live)
        partition = Partition(
            PartitionId(topic.id, number),
            version=0,
            replicas=replicas,
            slots=tuple(slots.take(each, preferred=each == replicas[0]) for each in replicas),
            leader=replicas[0],
            leader_epoch=topic.growths[-1].leader_epoch if topic.growths else 1,
            isr=in_sync,
            min_isr=min_isr,
            last_full_isr=in_sync if len(in_sync) < min_isr else (),
            created=state.view.revision + 1,
        )
        draft.put(partition)


def _check_placement(draft: Draft, chosen: Placement, partitions: int, replica_count: int) -> None:
    if len(chosen) != partitions:
        raise InvalidPlacement(
            f"Nodes are named for {len(chosen):,} partitions, but {partitions:,} are being added."
        )
    for replicas in chosen:
        if not 0 < len(replicas) == len(set(replicas)) == replica_count:
            raise InvalidPlacement(
                f"Each partition needs {max(replica_count, 1)} different nodes, "
                f"and one is given {list(replicas[:20])}."
            )
        for node_id in replicas:
            if node_id not in draft.nodes or not draft.nodes[node_id].takes_replicas:
                raise InvalidPlacement(
                    f"Node {node_id} cannot take a replica: it is unknown, down, drained or being "
                    "removed. `mq cluster status` shows the nodes."
                )


def alter(draft: Draft, request: AlterTopic) -> None:
    topic = find_user_topic(draft, request.id)
    config = topic.config.altered(request.config)
    config = config.with_policies(request.add_policies, request.drop_policies)
    if config == topic.config:
        return
    draft.topics[topic.id] = replace(topic, config=config)
    for partition in draft.state.view.partitions_of(topic):
        if config.min_insync_replicas != topic.config.min_insync_replicas:
            replica_count = len(draft.destination(partition.id))
            check_min_isr(config, replica_count)
            if planned := draft.notes(partition.id).planned:
                check_min_isr(config, len(planned))
            min_isr = isr.min_isr_for(config, replica_count)
            if config.min_insync_replicas is None and draft.notes(partition.id).target:
                min_isr = min(min_isr, partition.min_isr)  # A default rises when the move ends.
            partition = isr.with_min_isr(partition, min_isr)
        draft.update(partition)


def delete(draft: Draft, request: DeleteTopic) -> None:
    if request.id not in draft.state.view.deleted_topics:
        draft.deleted_topics.append(find_user_topic(draft, request.id).id)


def _find_topic(draft: Draft, topic_id: int) -> Topic:
    if topic := draft.state.view.topics.get(topic_id):
        return topic
    raise UnknownTopic(f"No topic has the id {topic_id}. `mq topic list` shows those that exist.")


def find_user_topic(draft: Draft, topic_id: int) -> Topic:
    topic = _find_topic(draft, topic_id)
    if topic.internal:
        raise InvalidTopic(
            f"Topic {topic.name!r} is internal. You can read it, but not change or delete it."
        )
    return topic


def find_partition(draft: Draft, partition_id: PartitionId) -> Partition:
    topic = _find_topic(draft, partition_id.topic_id)
    if not 0 <= partition_id.number < topic.partition_count:
        raise UnknownTopic(
            f"Topic {topic.name!r} has no partition {partition_id.number}. "
            f"Its partitions are 0 to {topic.partition_count - 1}."
        )
    return draft.partition(partition_id)


def default_replica_count(draft: Draft) -> int:
    return usual_replica_count(draft.nodes.values())


def require_peers(draft: Draft) -> None:
    """The first node of a new cluster would acknowledge on one copy, where users count on two."""
    if len(draft.registrations) == 1 and not draft.state.removals:
        ((node_id, registration),) = draft.registrations.items()
        if registration.expects_peers:
            raise Unavailable(
                f"Only node {node_id} has joined this cluster, so a topic would have one replica. "
                "Start another node. If this one is to run alone, start it with --standalone."
            )


def keep_replica_count(draft: Draft, topic: Topic) -> None:
    """Once a user has chosen a number of replicas, new nodes do not change it."""
    if topic.fills_up:
        draft.topics[topic.id] = replace(topic, fills_up=False)


def check_replica_count(draft: Draft, replicas: int) -> None:
    staying = sum(not node.removing for node in draft.nodes.values())
    if not 1 <= replicas <= staying:
        raise InvalidReplicaCount(
            f"A topic cannot have {replicas} replicas: it needs at least one, each on a node of "
            f"its own, and the cluster has {staying}."
        )


def check_min_isr(config: TopicConfig, replica_count: int) -> None:
    if (config.min_insync_replicas or 1) > replica_count:
        raise InvalidConfig(
            f"min.insync.replicas is {config.min_insync_replicas}, above the replica count of "
            f"{replica_count}, so no write could succeed. Lower it, or use more replicas."
        )


def check_room(draft: Draft, more_partitions: int, more_replicas: int) -> None:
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
