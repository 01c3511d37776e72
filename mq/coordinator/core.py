"""The coordinator without I/O: events and the time go in, and effects come out.

    Role     Event                                             Next role
    STANDBY  The lease is free, and its claim is stored        ACTIVE
    STANDBY  `stop`, or the store is not this cluster's        STOPPED
    ACTIVE   A write finds that another has taken the lease    STANDBY
    ACTIVE   Most nodes are silent, so it releases the lease   STANDBY, for at least a second
    ACTIVE   `stop`: it releases the lease if the store is up  STOPPED

`_live` is that life as one script: a generator that pauses at each store call, and goes on when the
result comes in as an event.
"""

import math
from collections.abc import Callable
from enum import Enum, auto
from logging import INFO, WARNING
from random import Random

from mq.auth.authorizer import Authorizer, Sees, sees_all
from mq.coordinator.active import Term
from mq.coordinator.effects import Effect, LogLine, Reply, Script, StoreResult, Turn, Wait
from mq.coordinator.standby import Standby, Takeover
from mq.coordinator.store import StoreUnavailable
from mq.coordinator.store.contract import StoreRefused
from mq.coordinator.store.metadata_log import Deposed, LeaseHolder, UnusableStore
from mq.coordinator.transactions.coordinator import TransactionalRequest
from mq.process.supervision import Fatal
from mq.protocol.acls import AccessChange
from mq.protocol.classic_groups import ClassicRequest
from mq.protocol.control import CoordinatorRequest, CoordinatorStatus, DescribeCoordinator
from mq.protocol.errors import Error, NotCoordinator, Unavailable
from mq.protocol.groups import GroupRequest
from mq.protocol.membership import ToCoordinator
from mq.protocol.moves import DescribeMoves, MoveRequest

Request = (
    CoordinatorRequest
    | AccessChange
    | MoveRequest
    | DescribeMoves
    | GroupRequest
    | ClassicRequest
    | TransactionalRequest
)

TICK_INTERVAL = 0.4
PAUSE_SECONDS = 0.7
"""No event for this long, though ticks were due, means that the process itself stood still."""

RESIGNED_SECONDS = 1.0
"""How long a coordinator that resigned leaves the lease to the others."""


class Role(Enum):
    STANDBY = auto()
    ACTIVE = auto()
    STOPPED = auto()


class Coordinator:
    """Each method takes the monotonic time, and returns effects. The caller's duties, in order:

    1. Pass in each event: `receive` for a node's message, and `request` for a client's request that
       `authorizer` has allowed.
    2. Carry out the effects in the order given.
    3. Report the result of a store call with `store_answered`, and any reply to a `RouterRequest`
       with `router_answered`.
    4. Call `tick` once `due` has come.
    5. To end, call `stop`, and go on with steps 2 to 4 until the role is STOPPED.
    """

    def __init__(
        self,
        holder: LeaseHolder,
        *,
        cluster_id: str | None,
        highest_revision: int,
        term_id: int = 0,
        store_name: str,
        random: Random,
        wall_clock_ms: Callable[[], int],
    ) -> None:
        """`cluster_id`, `highest_revision` and `term_id` are what the data folder remembers."""
        self.due = -math.inf
        """When to call `tick`. Any event may change it."""

        self.role = Role.STANDBY
        """As far as it knows: an ACTIVE one learns of a successor only from the store."""

        self.authorizer: Authorizer | None = None
        """While it is active: the rights that requests are to be checked against."""

        self._secured = holder.key is not None
        self._store_name = store_name
        self._random = random
        self._wall_clock_ms = wall_clock_ms
        self._turn = Turn(now=-math.inf)
        self._standby = Standby(self._turn, holder, cluster_id, highest_revision, term_id, random)
        self._term: Term | None = None
        self._script = self._live()
        self._wait: Wait | None = Wait(-math.inf)
        """What the script waits for, unless that is the store."""

        self._store_error: str | None = None
        self._logged: set[str] = set()
        """What has been logged about the store's present outage."""

        self._stopping = False

    def tick(self, now: float) -> list[Effect]:
        self._begin(now)
        if self._term:
            self._term.groups.tick()
            self._term.transactions.tick()
        return self._end()

    def receive(self, peer: bytes, message: ToCoordinator, now: float) -> list[Effect]:
        """A message from a node, which `peer` reaches."""
        self._begin(now)
        if self._term:
            self._term.receive(peer, message)
        return self._end()

    def request(
        self, caller: object, request: Request, now: float, sees: Sees = sees_all
    ) -> list[Effect]:
        """A client's request. Exactly one `Reply` will name `caller`."""
        self._begin(now)
        if self._term is None:
            self._turn.emit(Reply(caller, not_coordinator()))
        elif isinstance(request, GroupRequest | ClassicRequest):
            self._term.groups.request(caller, request, sees)
        elif isinstance(request, TransactionalRequest):
            self._term.transactions.request(caller, request, sees)
        elif isinstance(request, DescribeCoordinator):
            losses = tuple(self._term.state.losses)
            refusals = self._term.groups.refusal, self._term.transactions.refusal
            errors = (None if refusal is None else str(refusal) for refusal in refusals)
            status = CoordinatorStatus(self._store_name, self._store_error, losses, *errors)
            self._turn.emit(Reply(caller, status))
        elif isinstance(request, DescribeMoves):
            self._turn.emit(Reply(caller, self._term.describe_moves()))
        elif self._store_error is not None:
            self._turn.emit(Reply(caller, self._store_is_down()))
        else:
            self._term.requests.add(caller, request)
        return self._end()

    def store_answered(self, result: StoreResult, now: float) -> list[Effect]:
        """What the open `StoreRead` or `StoreSwap` returned or raised."""
        self._begin(now)
        if self.role is not Role.STOPPED:
            assert self._wait is None, "no store call is open"
            self._note_store_health(result)
            self._resume(result)
        return self._end(resume=False)

    def router_answered(self, request_id: int, reply: bytes | Error, now: float) -> list[Effect]:
        """The body of the reply to a `RouterRequest`, or the error that failed it."""
        self._begin(now)
        if self._term:
            self._term.leaders.answered(request_id, reply)
        return self._end()

    def stop(self, now: float) -> list[Effect]:
        """Release the lease if the store allows. Go on passing events in until it is STOPPED."""
        self._begin(now)
        self._stopping = True
        return self._end()

    def _live(self) -> Script[None]:
        not_before, resigned = -math.inf, False
        while not self._stopping:
            values = yield from self._standby.wait_for_free_lease(not_before)
            try:
                takeover = yield from self._standby.take_over(values)
            except Deposed:
                continue
            try:
                yield from self._serve(takeover, may_resign=not resigned)
                not_before, resigned = self._turn.now + RESIGNED_SECONDS, True
            except Deposed:
                self._turn.emit(LogLine(INFO, "Another coordinator has taken over"))
                resigned = False
            self._standby.remember(takeover.metadata_log.head)

    def _serve(self, takeover: Takeover, *, may_resign: bool) -> Script[None]:
        epoch = takeover.metadata_log.head.epoch
        self._turn.emit(LogLine(INFO, f"This is the active coordinator, in epoch {epoch}"))
        self._term = term = Term(self._turn, takeover, self._random, self._wall_clock_ms)
        self.role, self.authorizer = Role.ACTIVE, Authorizer(term.state.view, secured=self._secured)
        try:
            yield from term.serve(may_resign=may_resign, stopping=lambda: self._stopping)
            yield from takeover.metadata_log.release()
        finally:
            self.role, self._term, self.authorizer = Role.STANDBY, None, None
            term.requests.fail_all(not_coordinator())
            term.transactions.close(not_coordinator())
            term.groups.close(not_coordinator())

    def _begin(self, now: float) -> None:
        if self._term and now - self._turn.now > PAUSE_SECONDS:
            self._term.liveness.extend_sessions(now)
        self._turn.now = now
        if self._term:
            self._term.groups.begin(sure_of_lease=self._term.is_sure_of_lease)

    def _end(self, *, resume: bool = True) -> list[Effect]:
        if self._stopping and (self._term is None or self._store_error is not None):
            self._script.close()
            self.role = Role.STOPPED
        if resume and self._wait and self.role is not Role.STOPPED:
            self._resume(None)
        self.due = self._turn.now + TICK_INTERVAL
        if self._wait and self.role is not Role.STOPPED:
            self.due = min(self.due, self._wait.until)
        if term := self._term:
            term.leaders.review()
            term.transactions.end()
            term.groups.end()
            self.due = min(self.due, term.leaders.due, term.groups.due, term.transactions.due)
        effects, self._turn.effects = self._turn.effects, []
        return effects

    def _resume(self, result: StoreResult | None) -> None:
        script = self._script
        try:
            step = script.throw(result) if isinstance(result, Exception) else script.send(result)
        except StopIteration:
            self.role = Role.STOPPED
        except UnusableStore as error:
            self.role = Role.STOPPED
            self._turn.emit(Fatal(f"The store {self._store_name} {error}"))
        else:
            self._wait = step if isinstance(step, Wait) else None
            if not isinstance(step, Wait):
                self._turn.emit(step)

    def _note_store_health(self, result: StoreResult) -> None:
        was_down = self._store_error is not None
        self._store_error = str(result) if isinstance(result, StoreUnavailable) else None
        if self._store_error is not None:
            # A store that was merely down may come up, and then turn this node down.
            is_new_refusal = isinstance(result, StoreRefused) and str(result) not in self._logged
            if is_new_refusal or not was_down:
                self._logged.add(str(result))
                self._turn.emit(LogLine(WARNING, f"Waiting for the store: {result}"))
            if self._term and not was_down:
                self._term.requests.fail_all(self._store_is_down())
        elif was_down:
            self._logged.clear()
            self._turn.emit(LogLine(INFO, "The store answers again"))
            if self._term:
                self._term.liveness.extend_sessions(self._turn.now)

    def _store_is_down(self) -> Unavailable:
        return Unavailable(f"Nothing can change while the store is down. {self._store_error}")


def not_coordinator() -> NotCoordinator:
    return NotCoordinator("This node's coordinator is a standby. Refresh the metadata.")
