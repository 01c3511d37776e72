"""Whatever form of a codec a Kafka client sends is checked, read, searched and thinned."""

import gzip
import random
import resource
import struct
import subprocess
import sys
from contextlib import suppress

import cramjam
import lz4.frame
import pytest
from aiokafka import codec as theirs
from aiokafka.record.default_records import DefaultRecordBatch

from mq.protocol.errors import CorruptRecord, MessageTooLarge
from mq.protocol.limits import MAX_BATCH_BYTES
from mq.records import (
    HEADER_BYTES,
    OffsetMap,
    RecordCursor,
    check_produced,
    drop_obsolete_records,
    first_at_or_after,
    read_header,
)
from tests.records.batches import build_batch
from tests.records.oracle import altered, exact

GZIP, SNAPPY, LZ4, ZSTD = 1, 2, 3, 4
XERIAL = b"\x82SNAPPY\0" + struct.pack(">ii", 1, 1)
PLENTY = 1 << 30

VALUES = [b"%d," % number * 20_000 for number in range(4)]
PLAIN = build_batch(VALUES, keys=[b"a", b"b", b"a", b"c"], timestamp=[10, 20, 30, 40])


def lz4_frame(**options):
    return lambda data: lz4.frame.compress(data, block_linked=False, **options)


def zstd_stream(data):
    compressor = cramjam.zstd.Compressor()
    compressor.compress(data)
    return compressor.finish()


FORMS = {
    "gzip": (GZIP, lambda data: gzip.compress(data, 1)),
    "snappy, bare": (SNAPPY, cramjam.snappy.compress_raw),
    "snappy, framed": (SNAPPY, theirs.snappy_encode),
    "lz4": (LZ4, lz4_frame(store_size=False)),
    "lz4 with its size": (LZ4, lz4_frame(store_size=True)),
    "lz4 with checksums": (LZ4, lz4_frame(content_checksum=True, block_checksum=True)),
    "lz4 in 4 MiB blocks": (LZ4, lz4_frame(block_size=lz4.frame.BLOCKSIZE_MAX4MB)),
    "zstd with its size": (ZSTD, cramjam.zstd.compress),
    "zstd without": (ZSTD, zstd_stream),
    "zstd in two frames": (ZSTD, lambda d: bytes(zstd_stream(d[:9])) + bytes(zstd_stream(d[9:]))),
}
every_form = pytest.mark.parametrize("form", FORMS)
every_format = pytest.mark.parametrize(
    "form", ["gzip", "snappy, bare", "snappy, framed", "lz4", "zstd without"]
)


def compressed(form, batch=PLAIN):
    codec, compress = FORMS[form]
    return altered(batch, bytes(compress(bytes(batch[HEADER_BYTES:]))), attributes=codec)


@every_form
def test_a_compressed_batch_is_checked_read_and_searched(form):
    batch = compressed(form)
    assert check_produced(exact(batch), PLENTY)[1] == len(PLAIN)
    assert [record.value for record in RecordCursor(batch, "t", 0, 0)] == VALUES
    assert first_at_or_after(batch, 25) == 2


@every_form
def test_a_thinned_batch_keeps_its_codec_and_a_kafka_client_reads_it(form):
    batch = compressed(form)
    latest = OffsetMap(0, 4, bytes(16))
    latest.note(batch)
    thinned = bytes(drop_obsolete_records(batch, latest, 0))
    assert read_header(thinned).codec == FORMS[form][0]
    assert [(r.offset, r.value) for r in DefaultRecordBatch(thinned)] == [*enumerate(VALUES)][1:]
    assert [record.value for record in RecordCursor(thinned, "t", 0, 0)] == VALUES[1:]


@every_form
def test_data_that_is_cut_or_followed_by_more_is_refused(form):
    batch = compressed(form)
    data = batch[HEADER_BYTES:]
    for flawed in (b"", data[:12], data[:-1], data + b"x"):
        with pytest.raises(CorruptRecord):
            check_produced(exact(altered(batch, flawed)), PLENTY)


@every_format
def test_changed_bytes_get_a_named_error_or_can_be_read(form):
    batch, rng = compressed(form, build_batch([b"abc" * 30] * 3)), random.Random(form)
    for _ in range(300):
        data = batch[HEADER_BYTES:]
        data[rng.randrange(len(data))] = rng.randrange(256)
        changed, is_accepted = altered(batch, data), False
        with suppress(CorruptRecord, MessageTooLarge):
            is_accepted = check_produced(changed, PLENTY)
        assert not is_accepted or len(list(RecordCursor(changed, "t", 0, 0))) == 3


@every_format
def test_the_limit_on_expansion_holds_to_the_byte(form):
    largest = build_batch([bytes(MAX_BATCH_BYTES - HEADER_BYTES - 13)])
    assert check_produced(compressed(form, largest), PLENTY)[1] == MAX_BATCH_BYTES
    with pytest.raises(MessageTooLarge, match="expands"):
        check_produced(compressed(form, largest + b"\0"), PLENTY)


def test_a_bomb_is_refused_without_being_expanded():
    bomb = altered(PLAIN, bytes(cramjam.zstd.compress(bytes(1 << 20))) * 2048, attributes=ZSTD)
    before_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    with pytest.raises(MessageTooLarge, match="expands"):
        check_produced(bomb, PLENTY)
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before_kib < 256 << 10


@pytest.mark.parametrize(
    ("codec", "data", "reason"),
    [
        (SNAPPY, bytes.fromhex("80808004 00 00"), "claims"),
        (SNAPPY, XERIAL + b"\0\0\0\1\0" * 40_000, "blocks"),
        (LZ4, lz4.frame.compress(PLAIN[HEADER_BYTES:], block_linked=True), "linked"),
        (GZIP, gzip.compress(PLAIN[HEADER_BYTES:99]) + gzip.compress(PLAIN[99:]), "does not end"),
    ],
    ids=["a false size", "endless blocks", "linked blocks", "two members"],
)
def test_what_is_dear_to_expand_or_would_stop_a_kafka_consumer_is_refused(codec, data, reason):
    with pytest.raises(CorruptRecord, match=reason):
        check_produced(altered(PLAIN, data, attributes=codec), PLENTY)


def test_the_library_for_snappy_and_zstd_is_not_loaded_until_needed():
    code = "import sys, mq.records; sys.exit('cramjam' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
