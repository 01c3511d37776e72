from collections.abc import Callable

from mq.client.arguments import Duration
from mq.client.producer.failures import BatchResult, Receipt
from mq.protocol.errors import Error

class Delivery:
    """The result of a send, once it is known."""

    @property
    def _batch_result(self) -> BatchResult:
        """Its batch's."""
    def done(self) -> bool:
        """Whether the send has succeeded or failed."""
    def result(self, timeout: Duration | None = None) -> Receipt:
        """Wait, and return where the record was written, or raise its error.

        For `send_many` that is the last record (`None` if there were none), or the first error.
        """
    def exception(self, timeout: Duration | None = None) -> Error | None:
        """Wait, and return the send's error, or `None`."""
    def add_done_callback(self, callback: Callable[[Delivery], object]) -> None:
        """Call `callback(delivery)` once it is done: on the producer's thread, or here if it is."""
