from collections.abc import Iterable, Mapping
from typing import Any, Generic, final

from typing_extensions import TypeVar

_K_co = TypeVar("_K_co", covariant=True, default=bytes)
_V_co = TypeVar("_V_co", covariant=True, default=bytes)

@final
class Record(Generic[_K_co, _V_co]):
    """One message, as read from a partition.

    The types of its key and value are those that the consumer's deserializers return.
    To test a handler, make one yourself: `Record("orders", value=b"paid")`.
    """

    def __init__(
        self,
        topic: str = "",
        partition: int = 0,
        offset: int = 0,
        timestamp: int = 0,
        key: _K_co | None = None,
        value: _V_co | None = None,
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
    def key(self) -> _K_co | None: ...
    @property
    def value(self) -> _V_co | None: ...
    @property
    def headers(self) -> list[tuple[str, bytes | None]]:
        """In the order sent. Names may repeat."""
    @property
    def raw(self) -> Record:
        """The record as it is stored, with its key and value as bytes."""
    def json(self) -> Any:
        """The stored value parsed as JSON, or None if there is none. Bad JSON is a `ValueError`."""

def deserialized(raw: Record, key: _K_co | None, value: _V_co | None) -> Record[_K_co, _V_co]:
    """The record with another key and value, and with this one as its `raw`."""
