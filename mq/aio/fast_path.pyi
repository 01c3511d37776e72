from collections.abc import Awaitable, Callable, Generator
from typing import Any, Generic, Self, final

from mq.aio.driver import Driver
from mq.aio.turns import LoopClients
from mq.aio.waiting_sends import WaitingSends
from mq.client.consumer.unfinished import UnfinishedRecords
from mq.client.producer.arguments import Field, K, V
from mq.client.producer.delivery import Receipt
from mq.protocol.errors import Error
from mq.records import Record, RecordCursor

@final
class TimeSlice:
    """A client's use of one round of the loop."""

    def __new__(cls, on_begin: Callable[[], LoopClients]) -> Self:
        """`on_begin` is called at the first use in each round, and may refuse it."""
    def is_over(self) -> bool:
        """Whether the round has lasted into another tick, so that others should have the loop."""
    async def give_way(self) -> None:
        """Let the loop go round, and begin a new time slice."""
    def end(self) -> None: ...

@final
class Delivery:
    """The result of a send. Await it for the `Receipt`, or for the send's error."""

    def __await__(self) -> Generator[Any, None, Receipt]: ...
    def done(self) -> bool:
        """Whether the send has succeeded or failed."""
    def result(self) -> Receipt:
        """Where the record was written, or raises its error. The delivery must be done."""
    def exception(self) -> Error | None:
        """The send's error, or `None`. The delivery must be done."""
    def add_done_callback(self, callback: Callable[[Delivery], object]) -> None:
        """Call `callback(delivery)` once it is done. An async function runs as a task."""

class AsyncAppender(Generic[K, V]):
    def __init__(
        self,
        serializer: Callable[[V], Field] | None,
        key_serializer: Callable[[K], Field] | None,
        waiting: WaitingSends,
        driver: Driver,
        run_callback: Callable[[Callable[[Delivery], object], Delivery], None],
    ) -> None: ...
    send: Any
    send_many: Any
    """`Producer` has their signatures."""

@final
class RecordIterator:
    def __new__(
        cls,
        time_slice: TimeSlice,
        unfinished: UnfinishedRecords,
        next_cursor: Callable[[], Awaitable[RecordCursor | None]],
    ) -> Self:
        """`next_cursor` gives the next cursor, or `None` if there will be no more."""
    def __aiter__(self) -> Self: ...
    async def __anext__(self) -> Record: ...
