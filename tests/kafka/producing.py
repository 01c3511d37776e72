"""Produce requests as kio builds them, and what a topic holds afterwards."""

from datetime import timedelta
from importlib import import_module
from itertools import count

import mq

_names = count()


def new_topic(cluster, partitions=1, **options):
    name = f"produced-{next(_names)}"
    with mq.Admin(cluster.servers) as admin:
        admin.create_topic(name, partitions, **options)
    return name


def produce_request(topics, acks=-1, timeout_ms=60_000, version=8, transactional_id=None):
    """`topics` is pairs of a name and its (partition, records) pairs."""
    schema = import_module(f"kio.schema.produce.v{version}.request")
    return schema.ProduceRequest(
        transactional_id=transactional_id,
        acks=acks,
        timeout=timedelta(milliseconds=timeout_ms),
        topic_data=tuple(
            schema.TopicProduceData(
                name=name,
                partition_data=tuple(
                    schema.PartitionProduceData(index=n, records=r if r is None else bytes(r))
                    for n, r in partitions
                ),
            )
            for name, partitions in topics
        ),
    )


def to_first_partition(topic, *batches, **options):
    return produce_request([(topic, [(0, batch) for batch in batches])], **options)


def results_of(response):
    """Each partition's base offset, or else the name of its error."""
    return [
        each.error_code.name if each.error_code else each.base_offset
        for topic in response.responses
        for each in topic.partition_responses
    ]


def records_of(cluster, topic):
    with mq.Consumer(cluster.servers, topic, until="end") as consumer:
        return list(consumer)


def values_of(cluster, topic):
    return [record.value for record in records_of(cluster, topic)]
