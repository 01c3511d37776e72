from collections.abc import Callable, Sequence
from typing import Final, NamedTuple, TypeAlias, final

from mq.client.net.refusals import HandshakeRefusals
from mq.protocol.errors import Error, Unavailable
from mq.protocol.wire import Buffer, Kind
from mq.transport.address import Address

OVERDUE_SECONDS: Final[float]
"""A reply this much later than expected may mean a dead node, so metadata is requested."""

ReplyOrError: TypeAlias = memoryview | Error
"""A reply's body, or why there is none. `maybe_written` says that the node may have acted."""

class Connect(NamedTuple):
    address: Address

@final
class Flow:
    address: Final[Address]
    route: Final[int]
    kind: Final[Kind]

@final
class SendRequest:
    address: Final[Address]
    request_id: Final[int]
    frames: Final[list[Buffer]]
    flow: Final[Flow | None]

@final
class Requests:
    now: float
    opened: Final[set[Address]]
    """The addresses for which a `Connect` has been issued."""
    connected: Final[set[Address]]
    refusals: Final[HandshakeRefusals]
    def ready(self, address: Address) -> bool:
        """Whether requests can go to the address. The first call for each starts connecting.

        A client that is locked out may send anywhere, and each request fails with the reason.
        """
    def lockout(self) -> Error | None:
        """Why nodes refuse this client, if none admits it. One alone may just be behind."""
    def send(
        self,
        address: Address,
        kind: Kind,
        route: int,
        body: Sequence[Buffer],
        on_reply: Callable[[ReplyOrError], None],
        timeout: float,
        expected: float = 0.0,
    ) -> int:
        """Send a request that should take `expected` seconds, and is lost after `timeout`."""
    def is_pending(self, request_id: int) -> bool: ...
    def fail(self, request_id: int, error: Error) -> None: ...
    def abandon(self, request_id: int) -> None:
        """Stop waiting: the request counts as unanswered, and a late reply is dropped."""

def no_reply_error(address: Address) -> Unavailable: ...

@final
class Backoff:
    def next(self) -> float: ...
    def reset(self) -> None: ...
