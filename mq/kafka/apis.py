"""The APIs that the listener serves. ApiVersions follows from this table."""

from mq.kafka import find_coordinator, groups, transactions
from mq.kafka.admin import configs, delete_records, topics
from mq.kafka.api import Api
from mq.kafka.broker import Broker
from mq.kafka.fetch import list_offsets
from mq.kafka.fetch.handler import FetchHandler
from mq.kafka.metadata import MetadataHandler
from mq.kafka.produce import producer_ids
from mq.kafka.produce.handler import ProduceHandler


def table(broker: Broker) -> tuple[Api, ...]:
    return (
        MetadataHandler(broker).api(),
        FetchHandler(broker).api(),
        *list_offsets.apis(broker),
        ProduceHandler(broker).api(),
        producer_ids.api(broker),
        find_coordinator.api(broker),
        *topics.apis(broker),
        *configs.apis(broker),
        delete_records.api(broker),
        *groups.apis(broker),
        *transactions.apis(broker),
    )
