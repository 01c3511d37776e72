"""`Transaction`: the `with` block for blocking code. It only follows the scripts of
`TransactionScript`."""

from contextlib import suppress
from types import TracebackType
from typing import Self

from mq.client.arguments import Duration, wait_seconds
from mq.client.producer.transaction_script import TransactionScript, TransactionSteps
from mq.client.runtime.driver import Driver


class Transaction:
    """What `Producer.transaction` returns, for one `with` block."""

    def __init__(self, block: TransactionScript, producer: Driver, consumer: Driver) -> None:
        self._block = block
        self._producer = producer
        self._consumer = consumer

    def committed(self, timeout: Duration | None = None) -> bool:
        """After the block, wait for its outcome. That settles a `CommitUnknown`."""
        return self._producer.run(self._block.is_committed(wait_seconds(timeout)))

    def __enter__(self) -> Self:
        self._follow(self._block.enter())
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._follow(self._block.commit() if kind is None else self._block.abort())

    def _follow(self, steps: TransactionSteps[None]) -> None:
        with suppress(StopIteration):
            step = next(steps)
            while True:
                try:
                    driver = self._consumer if step.on_consumer else self._producer
                    result = driver.run(step.operation)
                except BaseException as error:
                    step = steps.throw(error)
                else:
                    step = steps.send(result)
