import threading
from typing import TypeVar

from mq.client.net.connections import Connections
from mq.client.runtime.callback_thread import CallbackThread
from mq.client.runtime.session import Completion, Operation, Session
from mq.transport.sockets import Context

_T = TypeVar("_T")

class Turns:
    _session: Session
    _callbacks: CallbackThread
    _connections: Connections
    _context: Context
    _lock: threading.RLock
    _stopped: threading.Lock
    """Held until the session has stopped."""
    _thread: threading.Thread | None
    _ended: str | None
    _is_green: bool
    _served_at: float
    def __init__(self, session: Session, max_callbacks: int) -> None: ...
    @property
    def is_running(self) -> bool: ...
    def run(self, operation: Operation[_T]) -> _T:
        """Carry out an operation, and wait for its result."""
    def watch(self, awaited: Completion, timeout: float) -> None:
        """Wait for it as the watcher, if this thread can be that. It may return early."""
    def pump(self) -> None:
        """Let the session act on what has happened."""
    def keep_up(self) -> None:
        """For a caller that never waits: let the session act if it has been kept from that."""
    def wake(self) -> None:
        """Have the background thread take a turn. Safe in a signal handler and in a finalizer."""
    def _begin(
        self,
        context: Context,
        connections: Connections,
        callbacks: CallbackThread,
        thread: threading.Thread,
    ) -> bool:
        """Become running in one step, unless another caller has been first."""
    def _is_within_turn(self) -> bool:
        """Whether this is a signal handler that has struck in one all the same."""
    def _is_unserved(self) -> bool:
        """Whether the background thread is held up, or is this one."""
    def _turn_for_caller(self) -> None: ...
    def _turn_in_background(self) -> None: ...
    def _sleep(self) -> None:
        """For the background thread, until its next turn is due."""
    def _end_watch(self) -> None:
        """The session has stopped, so no caller may go on watching its sockets."""
    def _close_sleep(self) -> None: ...
