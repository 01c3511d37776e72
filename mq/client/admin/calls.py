"""The calls of both `Admin` classes: each checks its arguments and returns an operation."""

import time
from collections.abc import Iterable
from typing import Literal

from mq.client import arguments
from mq.client.admin import transactions
from mq.client.admin.acls import AccessCalls
from mq.client.admin.descriptions import AlterationPreview, ClusterDescription, TopicDescription
from mq.client.admin.group_descriptions import GroupDescription, OffsetChange
from mq.client.admin.groups import BeforeEnd, GroupAdministration
from mq.client.admin.reassignments import MoveCalls
from mq.client.admin.topics import Administration
from mq.client.arguments import Config, group_name, topic_name, whole
from mq.client.consumer import arguments as consumer_arguments
from mq.client.consumer.arguments import Place
from mq.client.runtime.session import Operation, Session
from mq.protocol.control import CoordinatorStatus, Election, PossibleLoss
from mq.protocol.errors import InvalidConfig
from mq.protocol.groups import GroupSummary
from mq.protocol.moves import DEFAULT_THROTTLE
from mq.protocol.transactions import TransactionDescription
from mq.records import Record


class AdminCalls(MoveCalls, AccessCalls):
    def __init__(self, session: Session) -> None:
        self._session = session
        self._topics = Administration(session)
        self._groups = GroupAdministration(session)

    def create_topic(
        self,
        name: str,
        partitions: int | None = None,
        replicas: int | None = None,
        config: Config | None = None,
        exist_ok: bool = False,
    ) -> Operation[bool]:
        """Create a topic, and return `True` once it is writable.

        `partitions` defaults to 1. `replicas` defaults to 3. With fewer nodes the topic gains them
        as nodes join, and in a new cluster it waits for the second. With `exist_ok`, a topic that
        exists is left as it is and `False` is returned. A warning then names each way in which it
        differs from the arguments given.
        """
        return self._topics.create_topic(
            topic_name(name),
            None if partitions is None else whole("partitions", partitions, 1),
            None if replicas is None else whole("replicas", replicas, 1),
            arguments.settings(config or {}),
            exist_ok,
        )

    def delete_topic(self, name: str) -> Operation[None]:
        """Delete a topic and all its records."""
        return self._topics.delete_topic(topic_name(name))

    def alter_topic(self, name: str, config: Config) -> Operation[None]:
        """Change the settings named. `None` brings back a setting's default."""
        return self._topics.alter_topic(topic_name(name), arguments.settings(config))

    def preview_alter_topic(self, name: str, config: Config) -> Operation[AlterationPreview]:
        """Check a change as `alter_topic` would, and count the stored records that it removes."""
        return self._topics.preview_alter_topic(topic_name(name), arguments.settings(config))

    def add_partitions(self, name: str, total: int) -> Operation[None]:
        """Raise the number of partitions to `total`. Most keys then go to another partition."""
        return self._topics.add_partitions(topic_name(name), whole("total", total, 1))

    def list_topics(self, *, internal: bool = False) -> Operation[list[str]]:
        """The names of the topics, sorted. `internal` adds mq's own, such as `__offsets`."""
        return self._topics.list_topics(internal)

    def describe_topic(self, name: str) -> Operation[TopicDescription]:
        """A topic's settings, and the leader, replicas, offsets and size of each partition."""
        return self._topics.describe_topic(topic_name(name))

    def list_groups(self) -> Operation[list[str]]:
        """The names of all consumer groups, sorted."""
        return [group.name for group in (yield from self.summarize_groups())]

    def summarize_groups(self) -> Operation[list[GroupSummary]]:
        """Each group's name, number of members and topics."""
        return self._groups.summarize()

    def describe_group(self, name: str) -> Operation[GroupDescription]:
        """A group's members, and each partition's owner, offset and lag, the worst first."""
        now_ms = time.time_ns() // 1_000_000
        return self._groups.describe(group_name(name), now_ms)

    def seek_group(
        self,
        name: str,
        to: Place | Literal["retained"],
        topics: str | Iterable[str] | None = None,
        *,
        partitions: Iterable[int] | None = None,
        dry_run: bool = False,
    ) -> Operation[list[OffsetChange]]:
        """Set the offsets of a group without members, and return them as they were and are.

        `to` is "earliest", "latest", a datetime, an offset in a single partition, or a negative
        number for so many before the end. It covers all the group's topics unless `topics` are
        named, and then it also makes a group that does not exist.

        "retained" moves only the offsets whose records are gone, to the oldest that is left. The
        group's members may be running then.
        """
        names = None if topics is None else consumer_arguments.topic_names(topics)
        if names == []:
            raise InvalidConfig("`topics` is empty. Leave it out to seek in them all.")
        numbers = consumer_arguments.numbers(partitions)
        if to == "retained":
            return self._groups.skip_lost(group_name(name), names, numbers, dry_run)
        target = BeforeEnd(-to) if isinstance(to, int) and to < 0 else consumer_arguments.start(to)
        return self._groups.seek(group_name(name), target, names, numbers, dry_run)

    def skip_record(
        self, group: str, topic: str, partition: int, offset: int
    ) -> Operation[Record | None]:
        """Move a group, live or not, past the record at which it stands or is stuck.

        Returns the record, unless it can no longer be read.
        """
        place = topic_name(topic), whole("partition", partition, 0), whole("offset", offset, 0)
        return self._groups.skip(group_name(group), *place)

    def delete_group(self, name: str) -> Operation[None]:
        """Delete a group without members, and its offsets."""
        return self._groups.delete(group_name(name))

    def delete_group_offsets(self, name: str, topic: str) -> Operation[dict[int, int]]:
        """Drop a group's offsets for a topic that no member reads, and return them by partition."""
        return self._groups.delete_offsets(group_name(name), topic_name(topic))

    def list_transactions(
        self, transactional_id: str | None = None
    ) -> Operation[list[TransactionDescription]]:
        """The unfinished transactions, of all ids or of one: the oldest first, 1,000 at most."""
        if transactional_id is not None:
            group_name(transactional_id, "transactional_id")
        return transactions.list_transactions(self._session, transactional_id)

    def abort_transaction(
        self, transactional_id: str, number: int | None = None
    ) -> Operation[bool]:
        """Abort the id's open transaction, or only the one with this `number`.

        Returns `False` if there is none, or it was committed first. The producer keeps its id.
        """
        name = group_name(transactional_id, "transactional_id")
        checked = None if number is None else whole("number", number, 0)
        return transactions.abort_transaction(self._session, name, checked)

    def describe_cluster(self) -> Operation[ClusterDescription]:
        """The nodes, and where every partition is. It needs no coordinator."""
        return self._topics.describe_cluster()

    def describe_coordinator(self) -> Operation[CoordinatorStatus]:
        """The state of the coordinator's store, and the elections that may have lost records."""
        return self._topics.describe_coordinator()

    def move_replicas(
        self,
        topic: str,
        partition: int,
        replicas: Iterable[int],
        *,
        throttle: int | str | None = DEFAULT_THROTTLE,
    ) -> Operation[None]:
        """Begin to move a partition to these nodes, the preferred leader first.

        New replicas catch up and join before old ones are dropped; `describe_moves` shows how far
        that has come. `throttle` is as for `rebalance`.
        """
        nodes = [whole("A node id", node, 0) for node in replicas]
        return self._topics.move_replicas(
            topic_name(topic), whole("partition", partition, 0), nodes, arguments.throttle(throttle)
        )

    def elect_accepting_loss(
        self, topic: str | None = None, partitions: Iterable[int] | None = None
    ) -> Operation[list[Election]]:
        """Give leaderless partitions their best live replica, which may lack acknowledged records.

        It covers all of them, or those of `topic`, or only its `partitions`.
        """
        if topic is None and partitions is not None:
            raise InvalidConfig("`partitions` needs a `topic`.")
        name = None if topic is None else topic_name(topic)
        numbers = None if partitions is None else [whole("partition", n, 0) for n in partitions]
        return self._topics.elect_accepting_loss(name, numbers)

    def acknowledge_losses(self, through_ms: int | None = None) -> Operation[list[PossibleLoss]]:
        """Take note of the possible losses, so that the cluster can count as healthy again.

        It covers all of them, or those up to a `timestamp_ms`, and returns those that were open.
        """
        limit = None if through_ms is None else whole("through_ms", through_ms, 0)
        return self._topics.acknowledge_losses(limit)
