"""Ports that stay free for a server that starts, stops and starts again."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def reserved_port() -> Iterator[int]:
    """A loopback port that only a server which asks for it by number can get.

    Linux hands a bound port to no other `bind` to port 0 and to no outgoing connection, yet lets a
    socket with `SO_REUSEADDR` listen on it as long as this one does not.
    """
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]
