"""What mq's own tools may use of the SDK, beyond the public names of `mq`.

Nothing outside the SDK imports any other module of it, and import-linter holds that. Users should
not rely on these names.
"""

from collections.abc import Iterable, Sequence
from typing import Self, TypeVar

from mq.client import arguments
from mq.client.admin import cluster, steps
from mq.client.admin.descriptions import ClusterDescription
from mq.client.arguments import Credentials, Servers
from mq.client.arguments import throttle as parse_throttle
from mq.client.consumer.arguments import topic_pattern
from mq.client.net import calls
from mq.client.net.metadata import EVERY_TOPIC, Destination
from mq.client.runtime.driver import Driver
from mq.client.runtime.session import Operation, Task
from mq.protocol.control import Metadata, Request, TopicInfo
from mq.protocol.errors import Error
from mq.transport.address import Address

__all__ = ["ControlClient", "Operation", "Task", "parse_throttle", "topic_pattern"]

T = TypeVar("T")


class ControlClient:
    """Sends control requests over TCP to chosen processes of a cluster, many at a time.

    The caller writes an `Operation`, a generator that waits with `yield from` on the methods here,
    and gives it to `run`. Any thread may call `run`. The other methods are for use within an
    operation. Only one operation takes a step at a time, so they need no locks.
    """

    def __init__(self, servers: Servers, timeout: float, credentials: Credentials = None) -> None:
        self._session = arguments.new_session(servers, timeout, credentials, "tcp")
        self._driver = Driver(self._session)
        self.servers = arguments.addresses(servers)
        self.timeout = timeout

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        """An operation that another thread is waiting for ends with `ClientClosed`."""
        self._driver.close()

    def run(self, operation: Operation[T]) -> T:
        return self._driver.run(operation)

    @property
    def now(self) -> float:
        """By `time.monotonic`, as all deadlines are."""
        return self._session.now

    def sleep(self, seconds: float) -> Operation[None]:
        return calls.sleep(self._session, self.now + seconds)

    def spawn(self, operation: Operation[T]) -> Task[T]:
        """Run an operation in the background. The others are resumed when it ends."""
        return self._session.spawn(operation, self._session.again)

    def gather(self, operations: Iterable[Operation[T]]) -> Operation[list[T | Error]]:
        """Run operations side by side, until each has its result or its error."""
        tasks = [self.spawn(_result_or_error(operation)) for operation in operations]
        try:
            while not all(task.done for task in tasks):
                yield self.now + self.timeout
            return [task.result() for task in tasks]
        finally:
            for task in tasks:
                task.cancelled = True

    def ask(
        self, address: Address, route: int, request: Request[T], deadline: float
    ) -> Operation[T]:
        """Send a request once, to whichever process is there now. This needs no metadata."""
        destination = Destination(address, 0, route)
        return calls.ask(self._session, destination, request, deadline, lambda: True)

    def ask_coordinator(self, request: Request[T]) -> Operation[T]:
        """Send a request to the active coordinator, and retry for `timeout`."""
        return steps.ask(self._session, request)

    def describe_cluster(self) -> Operation[ClusterDescription]:
        return steps.run_checks(cluster.describe_cluster(self._session))

    def metadata(self, topics: Sequence[str] | None) -> Operation[Metadata]:
        """Fresh metadata, with these topics or with all. The next two methods depend on it."""
        names = [EVERY_TOPIC] if topics is None else topics
        return calls.look_up(self._session, names, self.now + self.timeout)

    def live_nodes(self) -> dict[int, Address]:
        """By node id, the address at which this client reaches each node that counts as up."""
        known = self._session.metadata
        return {node.id: known.address_of(node.id) for node in known.nodes.values() if node.alive}

    def leader(self, topic: TopicInfo, number: int) -> tuple[Address, int] | None:
        """The address and the route of the shard that leads a partition."""
        leader = self._session.metadata.leader(topic, number)
        return leader and (leader.shard.address, leader.shard.route)


def _result_or_error(operation: Operation[T]) -> Operation[T | Error]:
    try:
        return (yield from operation)
    except Error as error:
        return error
