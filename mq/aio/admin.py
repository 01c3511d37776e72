"""`Admin`: topics, groups and the cluster, for asyncio."""

from typing import Self, TypeVar

from mq.aio.driver import Driver
from mq.aio.facade import awaited
from mq.client import arguments
from mq.client.admin import acls, cluster, groups, reassignments, topics, transactions
from mq.client.admin.steps import run_checks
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
        self._calls = session  # The first argument of each call.
        self._driver = Driver(self, session)

    create_topic = awaited(topics.create_topic)
    delete_topic = awaited(topics.delete_topic)
    alter_topic = awaited(topics.alter_topic)
    preview_alter_topic = awaited(topics.preview_alter_topic)
    add_partitions = awaited(topics.add_partitions)
    list_topics = awaited(topics.list_topics)
    describe_topic = awaited(topics.describe_topic)
    list_groups = awaited(groups.list_groups)
    summarize_groups = awaited(groups.summarize_groups)
    describe_group = awaited(groups.describe_group)
    seek_group = awaited(groups.seek_group)
    skip_record = awaited(groups.skip_record)
    delete_group = awaited(groups.delete_group)
    delete_group_offsets = awaited(groups.delete_group_offsets)
    list_transactions = awaited(transactions.list_transactions)
    abort_transaction = awaited(transactions.abort_transaction)
    describe_cluster = awaited(cluster.describe_cluster)
    describe_coordinator = awaited(cluster.describe_coordinator)
    elect_accepting_loss = awaited(cluster.elect_accepting_loss)
    acknowledge_losses = awaited(cluster.acknowledge_losses)
    move_replicas = awaited(reassignments.move_replicas)
    drain_node = awaited(reassignments.drain_node)
    undrain_node = awaited(reassignments.undrain_node)
    rebalance = awaited(reassignments.rebalance)
    remove_nodes = awaited(reassignments.remove_nodes)
    set_replicas = awaited(reassignments.set_replicas)
    describe_moves = awaited(reassignments.describe_moves)
    wait_for_moves = awaited(reassignments.wait_for_moves)
    throttle_moves = awaited(reassignments.throttle_moves)
    cancel_plan = awaited(reassignments.cancel_plan)
    allow_key = awaited(acls.allow_key)
    revoke_key = awaited(acls.revoke_key)
    revoke_certificates = awaited(acls.revoke_certificates)
    add_acl = awaited(acls.add_acl)
    remove_acl = awaited(acls.remove_acl)
    list_principals = awaited(acls.list_principals)
    whoami = awaited(acls.whoami)

    async def close(self) -> None:
        """Release the connections."""
        with self._driver.closing():
            pass

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def _carry_out(self, call: Operation[T]) -> T:
        steps = run_checks(call)
        await self._driver.give_way()
        return await self._driver.run(steps)
