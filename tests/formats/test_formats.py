"""Every message and stored record has the bytes that are saved in `saved/`.

A failure here means that a format has changed, and that other releases will not understand it.
To rename a field and keep the format, write `new: int = msgspec.field(name="old")`.

`python -m tests.formats.test_formats` saves the samples that have no file yet. To add a field on
purpose, delete the file first, and read its diff.
"""

import ast
import importlib
import pkgutil
import tempfile
import zlib
from pathlib import Path
from typing import get_args

import msgspec
import pytest

import mq.protocol
from mq.client.consumer.dead_letters import DeadLetter
from mq.client.consumer.group.owned_partition import AttemptsNote, BacklogNote
from mq.coordinator.cluster.state import MetadataEntry
from mq.coordinator.groups import records as group_records
from mq.coordinator.offline.inventory import INVENTORY
from mq.coordinator.store.contract import HEAD_KEY, PULSE_KEY
from mq.coordinator.store.metadata_log import Head, chunk_key, encode_entry
from mq.coordinator.transactions import records as transaction_records
from mq.coordinator.transactions.records import TransactionMetadata
from mq.log.formats import CHECKPOINT, JOURNAL, LABEL, ORIGIN, SNAPSHOT, SYNCED
from mq.log.gaps import Gaps
from mq.log.index import Index
from mq.log.producer_state import CompletedTransaction
from mq.log.transaction_index import TransactionIndex
from mq.node.folder import NodeRecord, write_record
from mq.protocol import checked_json, fetch, membership, produce, replication, sendfile
from mq.protocol.control import Request
from mq.protocol.errors import Error, NotLeader
from mq.protocol.metadata import PartitionId
from mq.protocol.produce import encode_coordinator_request
from mq.protocol.replication import PatchRequest, ReplicaFetch, ShardId, encode_replica_fetch
from mq.protocol.sendfile import CloseSession, EndWait, SendfileFetch, SendfileReply, encode_trailer
from mq.protocol.wire import COORDINATOR, ROUTER, Header, Kind
from mq.records import Record
from mq.transport.keys import Key, write_key
from tests.formats.samples import samples_of
from tests.protocol import shard_side

SAVED = Path(__file__).with_name("saved")
PROTOCOL = [
    importlib.import_module(module.name)
    for module in pkgutil.walk_packages(mq.protocol.__path__, "mq.protocol.")
]
SAMPLED = set()
"""The classes that some sample holds."""


def samples(annotation):
    return samples_of(annotation, SAMPLED)


def defined_in_protocol(base):
    return [
        each
        for module in PROTOCOL
        for each in vars(module).values()
        if isinstance(each, type) and each.__module__ == module.__name__
        if issubclass(each, base) and each is not base
    ]


def as_json(annotation):
    encoded = [msgspec.json.encode(each) for each in samples(annotation)]
    assert [msgspec.json.decode(each, type=annotation) for each in encoded] == samples(annotation)
    return encoded


def control_requests():
    for request in defined_in_protocol(Request):
        (reply,) = get_args(request.__orig_bases__[0])
        yield f"control/{request.__struct_config__.tag}", as_json(request) + as_json(reply)


def headers():
    yield from (Header(kind, 1, 2, 3).encode() for kind in sorted(Kind))
    yield from (Header(Kind.CONTROL, 1, route, 3).reply(4) for route in (ROUTER, COORDINATOR))
    yield b"".join(Header(Kind.FETCH, 1, 2, 3).refusal(NotLeader("text", maybe_written=True)))


def errors():
    """An error travels as its code. Its name is in the nodes' counts of errors, and in metrics."""
    for error in sorted(defined_in_protocol(Error), key=lambda each: (each.code, each.__name__)):
        yield f"{error.code} {error.__name__} retriable={error.retriable}".encode()


def produce_bodies():
    sizes = [(PartitionId(1, 2), 3), (PartitionId(4, 5), 6)]
    yield produce.encode_table(True, sizes, placed_for=[7, 8])
    yield produce.encode_table(False, sizes, resumes=True)
    yield produce.encode_table(False, sizes, tell_starts=True)
    yield encode_coordinator_request(9, [(PartitionId(1, 2), b"batch")])
    yield shard_side.encode_produce_reply([1, NotLeader("text")])
    yield shard_side.encode_produce_reply([1, NotLeader("text", maybe_written=True)], [2, -1])


def fetch_bodies():
    position = samples(fetch.Position)[0]
    yield from map(fetch.encode_request, samples(fetch.Fetch))
    yield shard_side.encode_records_opening(position, 1, 2, (3, 4, 5))
    yield fetch.encode_ages(position, samples(fetch.Age))
    yield from (fetch.encode_notice(position, notice) for notice in samples(fetch.Notice))


def replication_bodies():
    yield encode_replica_fetch(ReplicaFetch(ShardId(1, 2), 3, 4, 5, b"positions"))
    for request in samples(PatchRequest):
        yield replication.encode_patch_request(ShardId(1, 2), request)
    yield replication.encode_reply_opening(1, replication.SESSION_LOST)


def listener_fetches():
    yield from map(sendfile.encode, samples(SendfileFetch | EndWait | CloseSession))
    yield from map(encode_trailer, samples(SendfileReply))


def offsets_records():
    """Each kind of key, and then each kind of value."""
    keys = samples(group_records.RecordKey)
    yield from (group_records.encode(key, None)[0] for key in keys)
    values = [value for kind in get_args(group_records.RecordValue) for value in samples(kind)]
    yield from sorted(group_records.encode(keys[0], value)[1] for value in values)


def transactions_records():
    yield transaction_records.encode("name", None)[0]
    yield from (
        transaction_records.encode("name", each)[1] for each in samples(TransactionMetadata)
    )


def store_entries():
    """Expanded, since zlib's output differs between its builds."""
    for entry in samples(MetadataEntry):
        stored = b"".join(encode_entry(entry))
        assert int.from_bytes(stored[:4], "little") == len(stored) - 4
        yield zlib.decompress(stored[4:])


def written_by(write, values):
    for value in values:
        with tempfile.TemporaryDirectory() as folder:
            write(Path(folder), value)
            for file in sorted(Path(folder).iterdir()):
                yield file.name.encode() + b": " + file.read_bytes()


def key_files():
    public, other = (f"mq-public-{digit * 64}" for digit in "12")
    keys = [Key(public, cluster, bytes(range(32))) for cluster in (public, other)]
    return written_by(lambda folder, key: write_key(folder / "key", key), keys)


def segment_lists():
    index, aborted = Index(0), TransactionIndex()
    index.add(1, 1 << 20, 3)
    aborted.add(samples(CompletedTransaction)[0])
    return [index.encode(), aborted.encode(), Gaps.of([(1, 2)]).encode()]


def dead_letter_headers():
    record = Record("topic", 1, 2, 3, b"key", b"value", [("own", b"header")])
    for group in "group", None:
        yield repr(DeadLetter(record, group, 4, "error").headers(100)).encode()


def all_formats():
    yield from control_requests()
    yield "wire/header", headers()
    yield "wire/errors", errors()
    yield "wire/produce", produce_bodies()
    yield "wire/fetch", fetch_bodies()
    yield "wire/replication", replication_bodies()
    yield "wire/listener-fetch", listener_fetches()
    yield "wire/to-coordinator", map(membership.encode, samples(membership.ToCoordinator))
    yield "wire/to-node", map(membership.encode, samples(membership.Notice))
    yield "stored/offsets", offsets_records()
    yield "stored/transactions", transactions_records()
    yield "stored/store-keys", [key.encode() for key in (HEAD_KEY, PULSE_KEY, chunk_key(1))]
    yield "stored/store-head", map(checked_json.encode, samples(Head))
    yield "stored/store-entry", store_entries()
    yield "stored/node", written_by(write_record, samples(NodeRecord))
    yield "stored/key-file", key_files()
    yield "stored/segment-lists", segment_lists()
    yield "stored/dead-letter", dead_letter_headers()
    yield "stored/commit-metadata", as_json(AttemptsNote | BacklogNote)
    for file in CHECKPOINT, JOURNAL, LABEL, ORIGIN, SYNCED, SNAPSHOT, INVENTORY:
        yield f"stored/{file.kind}", map(file.encode, samples(file.decoder.type))


FORMATS = {name: list(dict.fromkeys(encoded)) for name, encoded in all_formats()}


def as_text(encoded):
    """A line for each sample, with escapes for the bytes that are not printable."""
    return b"".join(each.decode("latin-1").encode("unicode_escape") + b"\n" for each in encoded)


@pytest.mark.parametrize("name", sorted(FORMATS))
def test_the_bytes_are_those_that_were_saved(name):
    saved = (SAVED / f"{name}.txt").read_text()
    assert as_text(FORMATS[name]).decode().splitlines() == saved.splitlines()


def test_no_saved_format_is_gone():
    saved = {f"{file.parent.name}/{file.stem}" for file in SAVED.glob("*/*.txt")}
    assert saved == FORMATS.keys()


def test_every_message_of_the_protocol_has_a_sample():
    assert set(defined_in_protocol(msgspec.Struct)) - SAMPLED == {Request}


def test_no_wire_name_follows_from_the_name_of_a_class():
    tagged = [each for each in SAMPLED if issubclass(each, msgspec.Struct)]
    tagged = [each for each in tagged if each.__struct_config__.tag is not None]
    assert set(tagged) >= set(defined_in_protocol(Request))
    stated = set()
    for module in {each.__module__ for each in tagged}:
        source = Path(importlib.import_module(module).__file__).read_text()
        for node in ast.parse(source).body:
            for keyword in getattr(node, "keywords", ()):
                if keyword.arg == "tag":
                    stated.add((module, node.name, ast.literal_eval(keyword.value)))
    actual = {(each.__module__, each.__name__, each.__struct_config__.tag) for each in tagged}
    assert actual - stated == set()


if __name__ == "__main__":
    for name, encoded in FORMATS.items():
        if not (file := SAVED / f"{name}.txt").exists():
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(as_text(encoded))
            print(f"Saved {file}.")
