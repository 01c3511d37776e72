"""Every file decoder returns what was written or refuses by name."""

import zlib
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mq.log import LogDamaged, formats, replace_file
from mq.log.compaction.progress import CleanerProgress, TombstoneRange
from mq.log.index import INTERVAL_BYTES, Index
from mq.log.leader_epochs import EpochStart
from mq.log.producer_state import BatchMetadata, CompletedTransaction, ProducerState
from mq.protocol.errors import CorruptRecord, UnsupportedVersion
from tests.log.rig import Rig, label

seeded = settings(derandomize=True, deadline=None, max_examples=60, database=None)
numbers = st.integers(0, 2**63 - 1)


def tuples_of(elements):
    return st.lists(elements, min_size=1, max_size=2).map(tuple)


epochs = tuples_of(st.builds(EpochStart, numbers, numbers))
batches = tuples_of(st.builds(BatchMetadata, numbers, numbers, numbers))
states = st.builds(ProducerState, numbers, batches, *[st.none() | numbers] * 3)
producers = st.dictionaries(numbers, states, max_size=2)
summaries = tuples_of(st.builds(formats.SegmentSummary, *[numbers] * 9, st.booleans()))
cleanings = st.builds(
    CleanerProgress, numbers, tuples_of(st.builds(TombstoneRange, *[numbers] * 3))
)
ending = tuples_of(st.builds(CompletedTransaction, *[numbers] * 3))
checkpoints = st.builds(
    formats.Checkpoint,
    summaries,
    numbers,
    epochs,
    producers,
    cleanings,
    ending,
    numbers,
    st.booleans(),
)
files = st.one_of(
    st.tuples(st.just(formats.CHECKPOINT), checkpoints),
    st.tuples(st.just(formats.ORIGIN), st.builds(formats.Origin, numbers, epochs, producers)),
    st.tuples(st.just(formats.SNAPSHOT), producers),
    st.tuples(st.just(formats.LABEL), st.builds(label, retention_ms=numbers)),
)


def sealed(title, body):
    return b"%b%08x\n%b" % (title, zlib.crc32(title + body), body)


@seeded
@given(files, st.data())
def test_a_small_file_round_trips_and_any_flip_or_cut_is_caught(file, data):
    format, value = file
    encoded = bytearray(format.encode(value))
    assert format.decode(bytes(encoded)) == value
    position = data.draw(st.integers(0, len(encoded) - 1))
    encoded[position] ^= 1 << data.draw(st.integers(0, 7))
    for harmed in (encoded, encoded[:position]):
        with pytest.raises(CorruptRecord):
            format.decode(bytes(harmed))


@seeded
@given(st.sampled_from([formats.CHECKPOINT, formats.ORIGIN, formats.LABEL]), st.binary())
def test_garbage_is_refused_even_under_a_good_checksum(format, body):
    for garbage in (body, sealed(f"mq {format.kind} 1 ".encode(), body)):
        with pytest.raises(CorruptRecord):
            format.decode(garbage)


def test_a_log_from_a_later_release_is_refused_by_name(sim):
    replace_file(sim.disk, sim.folder / "checkpoint", sealed(b"mq checkpoint 3 ", b"{}"))
    error = sim.try_open()
    assert isinstance(error, UnsupportedVersion)
    assert "7-0/checkpoint" in str(error)
    assert "version 3" in str(error)


@seeded
@given(st.lists(st.integers(61, 2 * INTERVAL_BYTES), max_size=30))
def test_a_stored_index_leads_to_within_an_interval_of_every_batch(sizes):
    index, positions = Index(0), [0]
    for number, size in enumerate(sizes):
        positions.append(positions[-1] + size)
        index.add(number + 1, positions[-1], number)
    loaded = Index(0, index.encode())
    assert (loaded.entries, loaded.crc) == (index.entries, index.crc)
    for offset, position in enumerate(positions):
        entry = loaded.before_offset(offset)
        assert entry.position == positions[entry.offset]
        assert 0 <= position - entry.position < INTERVAL_BYTES
        assert loaded.before_time(offset) == entry


@seeded
@given(st.integers(0, 10), st.integers(0, 1 << 16), st.binary(min_size=1, max_size=80))
def test_bytes_written_over_any_file_are_reported_or_harmless(number, position, garbage):
    rig = Rig()
    rig.open()
    rig.fill(30, size=4000)
    sound = [rig.read(offset, max_bytes=1) for offset in range(30)]
    rig.stop()
    paths = rig.disk.files()
    file = rig.disk.open(paths[number % len(paths)])
    file.write(garbage, position % file.size())
    file.close()
    rig.start()
    rig.log = rig.try_open()
    if not isinstance(rig.log, LogDamaged):
        assert rig.log.end_offset == 30
        for offset in range(30):
            with suppress(LogDamaged):
                assert rig.read(offset, max_bytes=1) == sound[offset]
