from typing import final

from mq.kafka.broker import Broker
from mq.kafka.call import ApiCall

@final
class ProduceHandler:
    def __init__(self, broker: Broker) -> None: ...
    def serve(self, call: ApiCall) -> None: ...
