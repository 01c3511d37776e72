"""Makes store calls on a helper thread, so that a slow store delays no heartbeat."""

import os
import threading
from collections.abc import Callable
from queue import SimpleQueue

from mq.coordinator.effects import StoreRead, StoreResult, StoreSwap
from mq.coordinator.store import Store, StoreUnavailable
from mq.transport.loop import Loop


class StoreThread:
    """The loop's thread fills `_calls`, one call at a time, and the store's thread drains it.

    `_results` goes the other way. An eventfd wakes the loop, whose thread runs `on_result`.
    """

    def __init__(
        self, loop: Loop, store: Store, on_result: Callable[[StoreResult], object]
    ) -> None:
        self._store = store
        self._on_result = on_result
        self._calls: SimpleQueue[StoreRead | StoreSwap] = SimpleQueue()
        self._results: SimpleQueue[StoreResult | Exception] = SimpleQueue()
        self._eventfd = os.eventfd(0)
        self.is_idle = True
        loop.watch(self._eventfd, self._deliver)
        threading.Thread(target=self._work, name="store", daemon=True).start()

    def call(self, call: StoreRead | StoreSwap) -> None:
        self.is_idle = False
        self._calls.put(call)

    def _work(self) -> None:
        while True:
            call = self._calls.get()
            try:
                if isinstance(call, StoreRead):
                    self._results.put(self._store.read(call.prefix))
                else:
                    self._results.put(self._store.swap(call.expected, call.writes))
            except Exception as error:
                self._results.put(error)
            os.eventfd_write(self._eventfd, 1)

    def _deliver(self) -> None:
        os.eventfd_read(self._eventfd)
        result = self._results.get()
        self.is_idle = True
        if isinstance(result, Exception) and not isinstance(result, StoreUnavailable):
            raise result
        self._on_result(result)
