"""How a client on a node's own machine gets a pair of rings to a shard.

1. Over its usual connection the client sends the shard a `GetShmTicket`.
2. It connects a packet socket to `socket_name(ticket.socket_id)`, and sends the ticket's `secret`.
3. The shard answers with the ticket's `proof` and two memfds: the requests' ring and the replies'.

The secret tells the shard who the client is, and the proof tells the client that this is the shard
that it asked. A message in either ring is a wire header and its body.
"""

import hashlib
import os
from functools import cache
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from mq.protocol.control import Request

TOKEN_BYTES = 16
TICKET_SECONDS = 5.0

Token = Annotated[bytes, Meta(min_length=TOKEN_BYTES, max_length=TOKEN_BYTES)]
Purpose = Literal["produce", "fetch"]


class ShmTicket(Struct, frozen=True, tag="Ticket"):
    """Good for one use, within `TICKET_SECONDS`."""

    socket_id: Token = field(name="door")
    secret: Token
    proof: Token


class NoShmTicket(Struct, frozen=True, tag="NoTicket"):
    reason: str
    lasting: bool
    """Whether it holds until the node restarts."""


class GetShmTicket(Request[ShmTicket | NoShmTicket], frozen=True, tag="GetTicket"):
    place: Token
    """The client's `namespace_id()`."""

    purpose: Purpose
    """The one kind of request that the rings will carry, for which they are sized."""


def socket_name(socket_id: bytes) -> str:
    """An abstract name: it needs no file, and goes when the shard does."""
    return f"\0mq-{socket_id.hex()}"


def namespace_id() -> bytes:
    """The same for processes that see the same abstract sockets.

    Anywhere else another process could take the name of a shard's socket, and get the secret.
    """
    network_namespace = os.readlink("/proc/thread-self/ns/net")
    return hashlib.blake2b(
        f"{_boot_id()} {network_namespace}".encode(), digest_size=TOKEN_BYTES
    ).digest()


@cache
def _boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text(encoding="ascii")
