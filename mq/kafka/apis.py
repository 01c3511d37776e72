"""The APIs that the listener serves. ApiVersions follows from this table."""

from mq.kafka import find_coordinator, groups, producer_ids
from mq.kafka.api import Api
from mq.kafka.broker import Broker
from mq.kafka.metadata import Metadata
from mq.kafka.produce import Produce


def table(broker: Broker) -> tuple[Api, ...]:
    return (
        Metadata(broker).api(),
        Produce(broker).api(),
        producer_ids.api(broker),
        find_coordinator.api(broker),
        *groups.apis(broker),
    )
