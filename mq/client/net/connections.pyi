from typing import final

from mq.client.runtime.session import Session
from mq.transport.sockets import Context

@final
class Connections:
    def __init__(self, session: Session, context: Context) -> None: ...
    def fileno(self) -> int:
        """Readable when a turn has something to read."""
    def close(self) -> None:
        """Close the sockets, which never waits. The context is the caller's to end."""
