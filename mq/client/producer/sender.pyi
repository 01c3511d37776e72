from typing import Final, final

from mq.client.producer.accumulator import ProducerSettings, RecordAccumulator, RunBlocking
from mq.client.producer.partition_queue import PartitionQueue, QueueFactory
from mq.client.runtime.session import Session

REQUEST_BYTES: Final[int]
WINDOW_BYTES: Final[int]

@final
class Sender:
    accumulator: Final[RecordAccumulator]
    def __init__(
        self,
        session: Session,
        settings: ProducerSettings,
        run_blocking: RunBlocking,
        new_queue: QueueFactory = ...,
    ) -> None: ...
    def schedule(self, queue: PartitionQueue) -> None: ...
