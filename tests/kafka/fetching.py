"""Fetch requests in any version, and what their responses hold."""

from dataclasses import fields
from datetime import timedelta
from importlib import import_module

from mq.records import RecordCursor

PLENTY = 1 << 26


def make(schema, **values):
    """The fields that this version lacks are left out."""
    return schema(
        **{each.name: values[each.name] for each in fields(schema) if each.name in values}
    )


def fetch_request(
    topic, offsets, *, version=11, wait_ms=0, limit=PLENTY, epoch=-1, forgotten=(), **options
):
    """`offsets` maps partitions to where they are read from."""
    schema = import_module(f"kio.schema.fetch.v{version}.request")
    each = {"current_leader_epoch": epoch, "partition_max_bytes": limit}
    partitions = tuple(
        make(schema.FetchPartition, partition=number, fetch_offset=offset, **each)
        for number, offset in offsets.items()
    )
    left = (schema.ForgottenTopic(topic=topic, partitions=forgotten),) if forgotten else ()
    return make(
        schema.FetchRequest,
        max_wait=timedelta(milliseconds=wait_ms),
        topics=(schema.FetchTopic(topic=topic, partitions=partitions),) if partitions else (),
        forgotten_topics_data=left,
        **{"min_bytes": 1} | options,
    )


def partitions_in(response):
    return {each.partition_index: each for topic in response.responses for each in topic.partitions}


def values_in(response):
    """By partition, without those that got no records."""
    return {
        number: [record.value for record in RecordCursor(each.records, "", number, 0)]
        for number, each in partitions_in(response).items()
        if each.records
    }


def codes_in(response):
    return {number: each.error_code.name for number, each in partitions_in(response).items()}
