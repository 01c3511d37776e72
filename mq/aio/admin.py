"""`Admin`: topics, groups and the cluster, for asyncio."""

from typing import Self, TypeVar

from mq.aio.driver import Driver
from mq.aio.facade import awaited
from mq.client import arguments
from mq.client.admin.calls import AdminCalls
from mq.client.arguments import Credentials, Duration, Servers
from mq.client.runtime.session import Operation

T = TypeVar("T")


class Admin:
    """`mq.Admin` for asyncio. A call that is cancelled may still take effect."""

    def __init__(
        self,
        servers: Servers = None,
        *,
        timeout: Duration = 30.0,
        credentials: Credentials = None,
        transport: str | None = None,
    ) -> None:
        session = arguments.new_session(servers, timeout, credentials, transport)
        self._calls = AdminCalls(session)
        self._driver = Driver(self, session)

    create_topic = awaited(AdminCalls.create_topic)
    delete_topic = awaited(AdminCalls.delete_topic)
    alter_topic = awaited(AdminCalls.alter_topic)
    preview_alter_topic = awaited(AdminCalls.preview_alter_topic)
    add_partitions = awaited(AdminCalls.add_partitions)
    list_topics = awaited(AdminCalls.list_topics)
    describe_topic = awaited(AdminCalls.describe_topic)
    list_groups = awaited(AdminCalls.list_groups)
    summarize_groups = awaited(AdminCalls.summarize_groups)
    describe_group = awaited(AdminCalls.describe_group)
    seek_group = awaited(AdminCalls.seek_group)
    skip_record = awaited(AdminCalls.skip_record)
    delete_group = awaited(AdminCalls.delete_group)
    delete_group_offsets = awaited(AdminCalls.delete_group_offsets)
    list_transactions = awaited(AdminCalls.list_transactions)
    abort_transaction = awaited(AdminCalls.abort_transaction)
    describe_cluster = awaited(AdminCalls.describe_cluster)
    describe_coordinator = awaited(AdminCalls.describe_coordinator)
    move_replicas = awaited(AdminCalls.move_replicas)
    drain_node = awaited(AdminCalls.drain_node)
    undrain_node = awaited(AdminCalls.undrain_node)
    rebalance = awaited(AdminCalls.rebalance)
    remove_nodes = awaited(AdminCalls.remove_nodes)
    set_replicas = awaited(AdminCalls.set_replicas)
    describe_moves = awaited(AdminCalls.describe_moves)
    wait_for_moves = awaited(AdminCalls.wait_for_moves)
    throttle_moves = awaited(AdminCalls.throttle_moves)
    cancel_plan = awaited(AdminCalls.cancel_plan)
    elect_accepting_loss = awaited(AdminCalls.elect_accepting_loss)
    acknowledge_losses = awaited(AdminCalls.acknowledge_losses)
    allow_key = awaited(AdminCalls.allow_key)
    revoke_key = awaited(AdminCalls.revoke_key)
    revoke_certificates = awaited(AdminCalls.revoke_certificates)
    add_acl = awaited(AdminCalls.add_acl)
    remove_acl = awaited(AdminCalls.remove_acl)
    list_principals = awaited(AdminCalls.list_principals)
    whoami = awaited(AdminCalls.whoami)

    async def close(self) -> None:
        """Release the connections."""
        with self._driver.closing():
            pass

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def _carry_out(self, operation: Operation[T]) -> T:
        await self._driver.give_way()
        return await self._driver.run(operation)
