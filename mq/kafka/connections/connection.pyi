from collections.abc import Callable
from typing import final

from mq.kafka.connections.listener import KafkaListener
from mq.kafka.connections.stream import ByteStream
from mq.kafka.pacing import PausedRequests

@final
class Connection:
    def __init__(
        self, listener: KafkaListener, stream: ByteStream, host: str, name: bytes
    ) -> None: ...
    @property
    def host(self) -> str: ...
    @property
    def client(self) -> bytes:
        """Who it is to shards, the coordinator and the authorizer. Its first request sets this."""
    @property
    def accepted_at(self) -> float: ...
    @property
    def closed(self) -> bool: ...
    @property
    def pauses(self) -> PausedRequests: ...
    def on_close(self, callback: Callable[[], object]) -> None: ...
    def hold(self) -> Callable[[], None]:
        """Until the result is called, once, no request begins and the last one's body is valid."""
    def close(self, reason: str | None = None) -> None:
        """Replies that are not yet sent are dropped. A reason is logged."""
    def fail(self, error: Exception) -> None:
        """Close because of whatever serving it has raised."""
    def flush(self) -> None:
        """Send the replies that are ready, as far as the socket takes them."""
    def expire(self, now: float) -> None:
        """Close it if the peer has kept it waiting for too long. Call this every few seconds."""
