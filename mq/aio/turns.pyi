from asyncio import AbstractEventLoop, Future
from collections.abc import Callable
from typing import Final, final

from mq.client.net.connections import Connections
from mq.client.runtime.session import Session, Task

CLOSED: Final[str]

@final
class LoopClients:
    def call_soon(self, callback: Callable[[], object]) -> None: ...

class LoopTurns:
    session: Final[Session]
    _connections: Connections
    _loop: AbstractEventLoop | None
    _ended: str | None
    _last_task: Task[None] | None
    def __init__(self, session: Session) -> None: ...
    def check(self) -> AbstractEventLoop:
        """The client's loop, which must be the running one. The first call starts the client."""
    def pump(self) -> None:
        """Let the session act on what has happened."""
    def wake(self) -> None:
        """Have the loop pump in its next round."""
    def run_callbacks(self) -> None: ...
    def _join_loop(self, loop: AbstractEventLoop, connections: Connections) -> None: ...
    def _leave_loop(self) -> None: ...
    def _begin_time_slice(self) -> LoopClients: ...
    def _serve(self) -> None:
        """Take a turn, and run the callbacks."""

def resolve(future: Future[None]) -> None:
    """Wake whoever waits, unless it or its loop is gone."""
