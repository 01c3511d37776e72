"""`Admin`: topics, groups and the cluster, for blocking code."""

import weakref
from typing import Self

from mq.client import arguments
from mq.client.admin.calls import AdminCalls
from mq.client.arguments import Credentials, Duration, Servers
from mq.client.runtime.driver import Driver
from mq.client.runtime.facade import blocking


class Admin:
    """Creates, changes and describes topics and groups. A call retries for `timeout` seconds."""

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
        self._driver = Driver(session)
        self._carry_out = self._driver.run
        weakref.finalize(self, self._driver.release).atexit = False

    create_topic = blocking(AdminCalls.create_topic)
    delete_topic = blocking(AdminCalls.delete_topic)
    alter_topic = blocking(AdminCalls.alter_topic)
    preview_alter_topic = blocking(AdminCalls.preview_alter_topic)
    add_partitions = blocking(AdminCalls.add_partitions)
    list_topics = blocking(AdminCalls.list_topics)
    describe_topic = blocking(AdminCalls.describe_topic)
    list_groups = blocking(AdminCalls.list_groups)
    summarize_groups = blocking(AdminCalls.summarize_groups)
    describe_group = blocking(AdminCalls.describe_group)
    seek_group = blocking(AdminCalls.seek_group)
    skip_record = blocking(AdminCalls.skip_record)
    delete_group = blocking(AdminCalls.delete_group)
    delete_group_offsets = blocking(AdminCalls.delete_group_offsets)
    list_transactions = blocking(AdminCalls.list_transactions)
    abort_transaction = blocking(AdminCalls.abort_transaction)
    describe_cluster = blocking(AdminCalls.describe_cluster)
    describe_coordinator = blocking(AdminCalls.describe_coordinator)
    move_replicas = blocking(AdminCalls.move_replicas)
    drain_node = blocking(AdminCalls.drain_node)
    undrain_node = blocking(AdminCalls.undrain_node)
    rebalance = blocking(AdminCalls.rebalance)
    remove_nodes = blocking(AdminCalls.remove_nodes)
    set_replicas = blocking(AdminCalls.set_replicas)
    describe_moves = blocking(AdminCalls.describe_moves)
    wait_for_moves = blocking(AdminCalls.wait_for_moves)
    throttle_moves = blocking(AdminCalls.throttle_moves)
    cancel_plan = blocking(AdminCalls.cancel_plan)
    elect_accepting_loss = blocking(AdminCalls.elect_accepting_loss)
    acknowledge_losses = blocking(AdminCalls.acknowledge_losses)
    allow_key = blocking(AdminCalls.allow_key)
    revoke_key = blocking(AdminCalls.revoke_key)
    revoke_certificates = blocking(AdminCalls.revoke_certificates)
    add_acl = blocking(AdminCalls.add_acl)
    remove_acl = blocking(AdminCalls.remove_acl)
    list_principals = blocking(AdminCalls.list_principals)
    whoami = blocking(AdminCalls.whoami)

    def close(self) -> None:
        """Release the connections."""
        self._driver.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
