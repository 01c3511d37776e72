"""The metadata store: linearizable, but its calls can time out, and apply all the same."""

from mq.coordinator.effects import StoreRead
from mq.coordinator.store.contract import TIMEOUT_SECONDS, StoreUnavailable, check_limits
from tests.simulation.network import OUTSIDE, Traffic

_LATEST_SECONDS = 3.0


class Store:
    def __init__(self, world):
        self.timeouts = 0.0
        """The share of calls whose caller gives up. Each applies at once, late or never."""

        self._world = world
        self._values = {}

    def call(self, caller, call, on_reply):
        """Make a `StoreRead` or a `Swap` for a process. It outlives the process."""
        clock, network, random = self._world.clock, self._world.network, self._world.random

        def reply(seconds, result):
            caller.after(seconds, on_reply, result)

        def arrive():
            result = self._apply(call)
            if network.block_on(OUTSIDE, caller.node.id, Traffic.STORE):
                reply(TIMEOUT_SECONDS, StoreUnavailable("The reply was lost."))
            else:
                reply(network.latency(), result)

        if network.block_on(caller.node.id, OUTSIDE, Traffic.STORE):
            reply(TIMEOUT_SECONDS * random.random(), StoreUnavailable("The store is unreachable."))
        elif random.random() < self.timeouts:
            reply(TIMEOUT_SECONDS * random.random(), StoreUnavailable("The call timed out."))
            if (delay := random.choice((0, _LATEST_SECONDS * random.random(), None))) is not None:
                clock.after(delay, self._apply, call)
        else:
            clock.after(network.latency(), arrive)

    def _apply(self, call):
        values = self._values
        if isinstance(call, StoreRead):
            return {key: values[key] for key in values if key.startswith(call.prefix)}
        check_limits(call.expected, call.writes)
        if any(values.get(key) != value for key, value in call.expected.items()):
            return False
        for key, value in call.writes.items():
            if value is None:
                values.pop(key, None)
            else:
                values[key] = value
        self._world.watcher.store_written(call.writes)
        return True
