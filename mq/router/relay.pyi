from collections import Counter
from collections.abc import Callable, Sequence
from typing import final

from mq.process.ring_port import RingPort
from mq.process.supervision import RingPair
from mq.protocol.wire import Header
from mq.router.authentication import ClientAuthenticator
from mq.transport.loop import Loop
from mq.transport.sockets import Frames
from mq.transport.zmq_port import Receiver, ZmqPort

@final
class Relay(Receiver):
    def __init__(
        self,
        loop: Loop,
        node_id: int,
        rings: Sequence[RingPair],
        authenticator: ClientAuthenticator | None,
        serve: Callable[[bytes, Header, Frames], object],
    ) -> None:
        """`serve` gets the client's id, the header and the body of each request whose route is no
        shard. An `Error` that it raises goes to the client."""
    @property
    def shards(self) -> list[RingPort]: ...
    @property
    def refusals(self) -> Counter[str]:
        """By the error's name."""
    def reply_through(self, clients: ZmqPort) -> None:
        """The port whose receiver this is. Call it before the loop's first turn."""
    def forget_identities(self) -> None:
        """Have the authenticator judge every connection again, since keys may have changed."""
    def reply(self, client: bytes, header: Header, body: bytes) -> None:
        """Under the header's kind, id and route. To a client that has left, or reads nothing, it
        is dropped."""
