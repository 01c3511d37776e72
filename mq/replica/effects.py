"""What a shard's core asks its shell to do."""

from typing import TYPE_CHECKING, NamedTuple

from msgspec import Struct

from mq.protocol.replication import Report, ShardId
from mq.protocol.shm import GetShmTicket
from mq.protocol.wire import Header

if TYPE_CHECKING:
    from mq.replica.fetch_response import FetchResponse


class Caller(Struct, frozen=True, gc=False):
    """A request that awaits its reply."""

    client: bytes
    header: Header


class Reply(Struct, frozen=True, gc=False):
    client: bytes
    header: bytes
    body: bytes


class SendFetchResponse(NamedTuple):
    """Fill the response, send it as the reply's body, then finish it."""

    caller: Caller
    response: "FetchResponse"


class SendPeerResponse(NamedTuple):
    """Fill the response, send it to the peer, then finish it."""

    peer: bytes
    response: "FetchResponse"


class IssueTicket(NamedTuple):
    """Reply with a ticket for rings, or with why there is none."""

    caller: Caller
    request: GetShmTicket


class SendPeerRequest(NamedTuple):
    """Send a replica fetch or a patch request, connecting first if need be. It may be lost."""

    peer: ShardId
    address: str
    message: bytes


class Disconnect(NamedTuple):
    peer: ShardId


Effect = (
    Reply
    | SendFetchResponse
    | SendPeerResponse
    | IssueTicket
    | SendPeerRequest
    | Disconnect
    | Report
)
