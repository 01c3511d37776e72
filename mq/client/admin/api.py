"""`Admin`: topics, groups and the cluster, for blocking code."""

import weakref
from typing import Self, TypeVar

from mq.client import arguments
from mq.client.admin import acls, cluster, groups, reassignments, topics, transactions
from mq.client.admin.steps import run_checks
from mq.client.arguments import Credentials, Duration, Servers
from mq.client.runtime.driver import Driver
from mq.client.runtime.facade import blocking
from mq.client.runtime.session import Operation

T = TypeVar("T")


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
        self._calls = session  # The first argument of each call.
        self._driver = Driver(session)
        weakref.finalize(self, self._driver.release).atexit = False

    create_topic = blocking(topics.create_topic)
    delete_topic = blocking(topics.delete_topic)
    alter_topic = blocking(topics.alter_topic)
    preview_alter_topic = blocking(topics.preview_alter_topic)
    add_partitions = blocking(topics.add_partitions)
    list_topics = blocking(topics.list_topics)
    describe_topic = blocking(topics.describe_topic)
    list_groups = blocking(groups.list_groups)
    summarize_groups = blocking(groups.summarize_groups)
    describe_group = blocking(groups.describe_group)
    seek_group = blocking(groups.seek_group)
    skip_record = blocking(groups.skip_record)
    delete_group = blocking(groups.delete_group)
    delete_group_offsets = blocking(groups.delete_group_offsets)
    list_transactions = blocking(transactions.list_transactions)
    abort_transaction = blocking(transactions.abort_transaction)
    describe_cluster = blocking(cluster.describe_cluster)
    describe_coordinator = blocking(cluster.describe_coordinator)
    elect_accepting_loss = blocking(cluster.elect_accepting_loss)
    acknowledge_losses = blocking(cluster.acknowledge_losses)
    move_replicas = blocking(reassignments.move_replicas)
    drain_node = blocking(reassignments.drain_node)
    undrain_node = blocking(reassignments.undrain_node)
    rebalance = blocking(reassignments.rebalance)
    remove_nodes = blocking(reassignments.remove_nodes)
    set_replicas = blocking(reassignments.set_replicas)
    describe_moves = blocking(reassignments.describe_moves)
    wait_for_moves = blocking(reassignments.wait_for_moves)
    throttle_moves = blocking(reassignments.throttle_moves)
    cancel_plan = blocking(reassignments.cancel_plan)
    allow_key = blocking(acls.allow_key)
    revoke_key = blocking(acls.revoke_key)
    revoke_certificates = blocking(acls.revoke_certificates)
    add_acl = blocking(acls.add_acl)
    remove_acl = blocking(acls.remove_acl)
    list_principals = blocking(acls.list_principals)
    whoami = blocking(acls.whoami)

    def close(self) -> None:
        """Release the connections."""
        self._driver.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _carry_out(self, call: Operation[T]) -> T:
        return self._driver.run(run_checks(call))
