import struct
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from kio.index import load_request_schema
from kio.schema.api_versions.v3 import ApiVersionsRequest
from kio.schema.create_topics.v4 import CreateTopicsRequest
from kio.schema.join_group import v0 as old_join
from kio.schema.join_group import v5 as new_join
from kio.schema.metadata.v1 import MetadataRequest
from kio.schema.offset_commit.v2 import OffsetCommitRequest

from mq.kafka.decoding import decode
from mq.kafka.limits import MAX_ENTRIES
from mq.kafka.pacing import at_once
from mq.protocol.errors import InvalidRequest
from tests.kafka.raw import encode

SAMPLES = [(3, 8), (8, 7), (9, 7), (11, 5), (14, 3), (19, 4), (22, 4), (28, 3), (32, 2), (44, 0)]


def read(body, schema):
    return at_once(decode(memoryview(body), schema, schema))


@pytest.mark.parametrize(("key", "version"), SAMPLES)
@settings(max_examples=60, derandomize=True, deadline=None)
@given(body=st.lists(st.sampled_from(b"\0\0\0\0\0\1\1\2a\x7f\xff"), max_size=60).map(bytes))
def test_any_bytes_are_refused_or_read_as_what_kio_writes_again(key, version, body):
    schema = load_request_schema(key, version)
    with suppress(InvalidRequest):
        request = read(body + bytes(20), schema)
        written = encode(request)
        assert read(written, schema) == request
        with pytest.raises(InvalidRequest):
            read(written[:-1], schema)


@settings(max_examples=30, derandomize=True, deadline=None)
@given(protocols=st.lists(st.tuples(st.text(max_size=5), st.binary(max_size=5)), max_size=3))
def test_an_old_version_is_read_as_the_new_one_with_kafkas_defaults(protocols):
    def join(version, **more):
        return version.JoinGroupRequest(
            group_id="g",
            session_timeout=timedelta(seconds=3),
            member_id="",
            protocol_type="consumer",
            protocols=tuple(
                version.request.JoinGroupRequestProtocol(name=name, metadata=metadata)
                for name, metadata in protocols
            ),
            **more,
        )

    sent = join(old_join)
    request = at_once(decode(memoryview(encode(sent)), type(sent), new_join.JoinGroupRequest))
    absent = {"rebalance_timeout": timedelta(milliseconds=-1), "group_instance_id": None}
    assert request == replace(join(new_join), **absent)


def test_unknown_tagged_fields_are_skipped():
    assert read(b"\2a\2b\1\5\1x", ApiVersionsRequest).client_software_version == "b"


@pytest.mark.parametrize("milliseconds", [-1, -(2**63), 2**63 - 1])
def test_any_duration_is_read(milliseconds):
    request = read(struct.pack(">hihqi", 0, 1, 0, milliseconds, 0), OffsetCommitRequest)
    assert (request.retention_time > timedelta()) == (milliseconds > 0)


@pytest.mark.parametrize(
    ("schema", "body", "cause"),
    [
        (CreateTopicsRequest, struct.pack(">ii?", -1, 5, False), "null for topics"),
        (MetadataRequest, struct.pack(">ih", 1, -1), "null for name"),
        (MetadataRequest, struct.pack(">ihB", 1, 1, 255), "not UTF-8"),
        (MetadataRequest, struct.pack(">i", MAX_ENTRIES + 1), "more than 65,536"),
        (ApiVersionsRequest, b"\xff" * 6, "varint"),
        (ApiVersionsRequest, b"\xff\xff\x03", "string of more than"),
    ],
)
def test_what_no_handler_expects_is_refused(schema, body, cause):
    with pytest.raises(InvalidRequest, match=cause):
        read(body, schema)
