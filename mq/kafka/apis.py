"""The APIs that the listener serves. ApiVersions follows from this table."""

from mq.kafka import find_coordinator
from mq.kafka.api import Api
from mq.kafka.broker import Broker
from mq.kafka.metadata import Metadata


def table(broker: Broker) -> tuple[Api, ...]:
    return (
        Metadata(broker).api(),
        find_coordinator.api(broker),
    )
