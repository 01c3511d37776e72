"""The calls of both `Admin` classes that change where leaders and replicas are."""

from collections.abc import Iterable

from mq.client import arguments
from mq.client.admin import move_operations
from mq.client.arguments import Duration, topic_name, whole
from mq.client.runtime.session import Operation, Session
from mq.protocol.errors import InvalidConfig
from mq.protocol.moves import (
    DEFAULT_THROTTLE,
    DescribeMoves,
    DrainNode,
    Handover,
    Move,
    MoveStatus,
    PlanProgress,
    Rebalance,
    RemoveNodes,
    SetReplicas,
    ThrottleMoves,
    UndrainNode,
)


class MoveCalls:
    _session: Session

    def drain_node(
        self, node: int, *, force: bool = False, dry_run: bool = False
    ) -> Operation[list[Handover]]:
        """Hand a node's leaderships over, and keep new ones and new replicas off it.

        It stays drained through restarts. Unless `force` is set, this is refused if stopping the
        node would leave a partition below its minimum ISR.
        """
        request = DrainNode(whole("node", node, 0), bool(force), bool(dry_run))
        return list((yield from move_operations.ask(self._session, request)))

    def undrain_node(self, node: int, *, dry_run: bool = False) -> Operation[list[Handover]]:
        """Let a node lead again: at once where it is in sync, and elsewhere when it is."""
        request = UndrainNode(whole("node", node, 0), bool(dry_run))
        return list((yield from move_operations.ask(self._session, request)))

    def rebalance(
        self, *, throttle: int | str | None = DEFAULT_THROTTLE, dry_run: bool = False
    ) -> Operation[list[Move]]:
        """Begin to even out replicas and leaders over the nodes, and return the moves.

        `throttle` is the bytes a second that each node may send, and receive, for new replicas: a
        number, a size such as "50MiB", or `None` for no limit. If this plan is running already,
        it keeps its throttle, and what it has left is returned.
        """
        return move_operations.start(
            self._session, Rebalance(), arguments.throttle(throttle), bool(dry_run)
        )

    def remove_nodes(
        self,
        nodes: int | Iterable[int],
        *,
        throttle: int | str | None = DEFAULT_THROTTLE,
        dry_run: bool = False,
    ) -> Operation[list[Move]]:
        """Begin to move every replica off these nodes, live or dead, and then forget them.

        The rest is as for `rebalance`.
        """
        listed = nodes if isinstance(nodes, Iterable) else [nodes]
        ids = sorted({whole("A node id", node, 0) for node in listed})
        if not ids:
            raise InvalidConfig("`nodes` is empty. Name a node to remove.")
        goal = RemoveNodes(tuple(ids))
        return move_operations.start(
            self._session, goal, arguments.throttle(throttle), bool(dry_run)
        )

    def set_replicas(
        self,
        topic: str,
        replicas: int,
        *,
        throttle: int | str | None = DEFAULT_THROTTLE,
        dry_run: bool = False,
    ) -> Operation[list[Move]]:
        """Begin to give each partition of a topic this many replicas. Otherwise as `rebalance`."""
        goal = SetReplicas(topic_name(topic), whole("replicas", replicas, 1))
        return move_operations.start(
            self._session, goal, arguments.throttle(throttle), bool(dry_run)
        )

    def describe_moves(self) -> Operation[MoveStatus]:
        """How far the latest plan has come, the moves under way, and what holds them up."""
        return move_operations.ask(self._session, DescribeMoves())

    def wait_for_moves(self, timeout: Duration | None = None) -> Operation[MoveStatus]:
        """Return once no plan runs and no replica moves, or raise `TimedOut` while they go on."""
        return move_operations.wait(self._session, arguments.wait_seconds(timeout))

    def throttle_moves(self, throttle: int | str | None) -> Operation[None]:
        """Change the throttle of the running plan, and of every move under way."""
        yield from move_operations.ask(self._session, ThrottleMoves(arguments.throttle(throttle)))

    def cancel_plan(self) -> Operation[PlanProgress | None]:
        """End the running plan, if there is one, and return how far it came.

        Moves under way are undone, and finished ones stay.
        """
        return move_operations.cancel(self._session)
