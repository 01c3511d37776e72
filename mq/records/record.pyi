from collections.abc import Iterable, Mapping
from typing import Any, final

@final
class Record:
    """One message, as read from a partition.

    To test a handler, make one yourself: `Record("orders", value=b"paid")`.
    """

    def __init__(
        self,
        topic: str = "",
        partition: int = 0,
        offset: int = 0,
        timestamp: int = 0,
        key: bytes | None = None,
        value: bytes | None = None,
        headers: Mapping[str, bytes | None] | Iterable[tuple[str, bytes | None]] = (),
    ) -> None: ...
    @property
    def topic(self) -> str: ...
    @property
    def partition(self) -> int: ...
    @property
    def offset(self) -> int:
        """The record's place in its partition."""
    @property
    def timestamp(self) -> int:
        """Milliseconds since the epoch."""
    @property
    def key(self) -> bytes | None: ...
    @property
    def value(self) -> bytes | None: ...
    @property
    def headers(self) -> list[tuple[str, bytes | None]]:
        """In the order sent. Names may repeat."""
    def json(self) -> Any:
        """The value parsed as JSON, or None if there is no value. Bad JSON is a `ValueError`."""
