"""`Admin`: topics, groups and the cluster, for blocking code."""

import time
import weakref
from collections.abc import Iterable
from typing import Self

from mq.client import arguments, consumer_arguments
from mq.client.administration import Administration
from mq.client.arguments import Config, Credentials, Servers, group_name, topic_name, whole
from mq.client.consumer_arguments import Place
from mq.client.descriptions import ClusterDescription, TopicDescription
from mq.client.driver import Driver
from mq.client.group.administration import BeforeEnd, GroupAdministration
from mq.client.group.descriptions import GroupDescription, OffsetChange
from mq.protocol.control import CoordinatorStatus, Election
from mq.protocol.errors import InvalidConfig
from mq.protocol.groups import GroupSummary
from mq.records import Record


class Admin:
    """Creates, changes and describes topics and groups. A call retries for `timeout` seconds."""

    def __init__(
        self,
        servers: Servers = None,
        *,
        timeout: float = 30.0,
        credentials: Credentials = None,
        transport: str | None = None,
    ) -> None:
        session = arguments.new_session(servers, timeout, credentials, transport)
        self._calls = Administration(session)
        self._groups = GroupAdministration(session)
        self._driver = Driver(session)
        weakref.finalize(self, self._driver.release).atexit = False

    def create_topic(
        self,
        name: str,
        partitions: int = 1,
        replicas: int | None = None,
        config: Config | None = None,
        exist_ok: bool = False,
    ) -> None:
        """Create a topic, and return once it is writable.

        `replicas` defaults to 3, or to every registered node if there are fewer. With `exist_ok`,
        a topic that exists is left as it is.
        """
        self._driver.run(
            self._calls.create_topic(
                topic_name(name),
                whole("partitions", partitions, 1),
                None if replicas is None else whole("replicas", replicas, 1),
                arguments.settings(config or {}),
                exist_ok,
            )
        )

    def delete_topic(self, name: str) -> None:
        """Delete a topic and all its records."""
        self._driver.run(self._calls.delete_topic(topic_name(name)))

    def alter_topic(self, name: str, config: Config) -> None:
        """Change the settings named. `None` brings back a setting's default."""
        self._driver.run(self._calls.alter_topic(topic_name(name), arguments.settings(config)))

    def add_partitions(self, name: str, total: int) -> None:
        """Raise the number of partitions to `total`. Most keys then go to another partition."""
        self._driver.run(self._calls.add_partitions(topic_name(name), whole("total", total, 1)))

    def list_topics(self) -> list[str]:
        """The names of all topics, sorted."""
        return self._driver.run(self._calls.list_topics())

    def describe_topic(self, name: str) -> TopicDescription:
        """A topic's settings, and the leader, replicas, offsets and size of each partition."""
        return self._driver.run(self._calls.describe_topic(topic_name(name)))

    def list_groups(self) -> list[str]:
        """The names of all consumer groups, sorted."""
        return [group.name for group in self.summarize_groups()]

    def summarize_groups(self) -> list[GroupSummary]:
        """Each group's name, number of members and topics."""
        return self._driver.run(self._groups.summarize())

    def describe_group(self, name: str) -> GroupDescription:
        """A group's members, and each partition's owner, offset and lag, the worst first."""
        now_ms = time.time_ns() // 1_000_000
        return self._driver.run(self._groups.describe(group_name(name), now_ms))

    def seek_group(
        self,
        name: str,
        to: Place,
        topics: str | Iterable[str] | None = None,
        *,
        partitions: Iterable[int] | None = None,
        dry_run: bool = False,
    ) -> list[OffsetChange]:
        """Set the offsets of a group without members, and return them as they were and are.

        `to` is "earliest", "latest", a datetime, an offset in a single partition, or a negative
        number for so many before the end. It covers all the group's topics unless `topics` are
        named, and then it also makes a group that does not exist.
        """
        target = BeforeEnd(-to) if isinstance(to, int) and to < 0 else consumer_arguments.start(to)
        names = None if topics is None else consumer_arguments.topic_names(topics)
        if names == []:
            raise InvalidConfig("`topics` is empty. Leave it out to seek in them all.")
        numbers = consumer_arguments.numbers(partitions)
        return self._driver.run(
            self._groups.seek(group_name(name), target, names, numbers, dry_run)
        )

    def skip_record(self, group: str, topic: str, partition: int, offset: int) -> Record | None:
        """Move a group, live or not, past the record at which it stands or is stuck.

        Returns the record, unless it can no longer be read.
        """
        place = topic_name(topic), whole("partition", partition, 0), whole("offset", offset, 0)
        return self._driver.run(self._groups.skip(group_name(group), *place))

    def delete_group(self, name: str) -> None:
        """Delete a group without members, and its offsets."""
        self._driver.run(self._groups.delete(group_name(name)))

    def describe_cluster(self) -> ClusterDescription:
        """The nodes, and where every partition is. It needs no coordinator."""
        return self._driver.run(self._calls.describe_cluster())

    def describe_coordinator(self) -> CoordinatorStatus:
        """The state of the coordinator's store, and the elections that may have lost records."""
        return self._driver.run(self._calls.describe_coordinator())

    def move_replicas(self, topic: str, partition: int, replicas: Iterable[int]) -> None:
        """Begin to move a partition to these nodes, the preferred leader first.

        New replicas catch up and join before old ones are dropped; `describe_topic` shows how far
        that has come.
        """
        nodes = [whole("A node id", node, 0) for node in replicas]
        self._driver.run(
            self._calls.move_replicas(topic_name(topic), whole("partition", partition, 0), nodes)
        )

    def elect_accepting_loss(
        self, topic: str | None = None, partitions: Iterable[int] | None = None
    ) -> list[Election]:
        """Give leaderless partitions their best live replica, which may lack acknowledged records.

        It covers all of them, or those of `topic`, or only its `partitions`.
        """
        if topic is None and partitions is not None:
            raise InvalidConfig("`partitions` needs a `topic`.")
        name = None if topic is None else topic_name(topic)
        numbers = None if partitions is None else [whole("partition", n, 0) for n in partitions]
        return self._driver.run(self._calls.elect_accepting_loss(name, numbers))

    def close(self) -> None:
        self._driver.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
