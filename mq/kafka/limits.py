"""What connections may cost the listener, each and together."""

import resource
from dataclasses import dataclass

MAX_REQUEST_BYTES = 100 << 20
"""Kafka's `socket.request.max.bytes`. A producer would send a refused request again for ever."""

MAX_ENTRIES = 1 << 16
"""In all the arrays of one request, other than a Fetch."""

MAX_CALLS_IN_FLIGHT = 64
"""Per connection. Beyond this it is not read."""

_MAX_CONNECTIONS = 10_000


@dataclass(frozen=True)
class Limits:
    connections: int = _MAX_CONNECTIONS
    request_memory_bytes: int = 256 << 20
    reply_memory_bytes: int = 256 << 20
    stall_seconds: float = 30.0
    """For the first request, and without progress in the middle of a request or a reply."""

    sendfile_seconds: float = 60.0
    """To take the whole of a reply that keeps a shard's files open. Clients give up sooner."""

    handshakes: int = 1024
    """Of TLS. One more ends the oldest, so that peers that stall cannot keep others out."""

    handshake_seconds: float = 10.0
    contended_seconds: float = 2.0
    """How long a request may keep memory that others wait for."""

    idle_seconds: float = 600.0
    """Kafka's `connections.max.idle.ms`, which its clients expect."""

    @classmethod
    def of_this_process(cls) -> "Limits":
        """Half of the descriptors are left for rings and for the files of fetches."""
        most_files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        return cls(connections=min(_MAX_CONNECTIONS, most_files // 2))
