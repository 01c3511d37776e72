"""A killed node whose last acknowledged records are in nothing but its journal."""

import json
import os

import pytest

import mq
from mq.log.journal.frames import BLOCK_BYTES
from mq.records import headers
from mq.testing import Cluster
from tests.cli.running import Mq
from tests.faults.observing import create, flip_a_bit, segment_files, values
from tests.waiting import eventually

command = Mq("")


def journal_files(cluster):
    return sorted(cluster.data_dir(1).glob("partitions/journal/*"))


def find_in_journal(cluster, value):
    found = ((path, path.read_bytes().find(value)) for path in journal_files(cluster))
    return next(((path, at) for path, at in found if at >= 0), None)


def write_and_kill(cluster, partitions=1):
    """Returns what was sent. Each partition's last three records are only in the journal.

    A batch may bypass the journal, and a slow machine gives a checkpoint time to cover it. So this
    tries until neither has happened, and takes from the segments what a power cut could have.
    """
    create(cluster, partitions=partitions)
    sent = []

    def attempt():
        with mq.Producer(cluster.servers, linger=0) as producer:
            for number in [*range(partitions)] * 6:
                sent.append(b"<record %d>" % len(sent))
                producer.send("orders", sent[-1], partition=number).result()
        cluster.kill(1)
        last = sent[-3 * partitions :]
        saved = [
            json.loads(path.with_name("checkpoint").read_bytes().splitlines()[1])["segments"][-1]
            for path in segment_files(cluster, 1)
        ]
        end = len(sent) // partitions - 3
        is_unsaved = all(each["next_offset"] <= end for each in saved)
        if is_unsaved and all(find_in_journal(cluster, value) for value in last):
            return end
        return cluster.start(1)

    end = eventually(attempt, 120)
    for path in segment_files(cluster, 1):
        os.truncate(path, sum(header.size for header in headers(path.read_bytes())[:end]))
    return sent


def dumped(cluster):
    result = command("log", "dump", cluster.data_dir(1), "orders/0", "--records", "--json")
    return [json.loads(line)["value"].encode() for line in result.out.splitlines()], result


@pytest.mark.parametrize(("before", "after"), [(2, 1), (1, 3)])
def test_a_start_with_another_number_of_shards_loses_nothing(before, after):
    with Cluster(shards=before) as cluster:
        sent = write_and_kill(cluster, partitions=3)
        cluster.start(1, config={"shards": after})
        assert sorted(values(cluster, "orders")) == sorted(sent)


def test_the_offline_commands_see_what_only_the_journal_has(tmp_path):
    with Cluster() as cluster:
        sent, folder = write_and_kill(cluster), cluster.data_dir(1)
        before = {path: path.read_bytes() for path in folder.glob("partitions/*/*")}
        (verified,) = command("log", "verify", folder, "--json").json()["logs"]
        assert (verified["verdict"], verified["records"]) == ("ok", len(sent))
        assert dumped(cluster)[0] == sent
        assert command("store", "inventory", folder, tmp_path / "inventory").code == 0
        assert b'"end_offset":%d' % len(sent) in (tmp_path / "inventory").read_bytes()
        for file in cluster.folder.glob("store.db*"):
            file.unlink()
        store = f"sqlite:{cluster.folder}/store.db"
        assert command("store", "rebuild", folder, "--to", store, "-y").code == 0
        assert {path: path.read_bytes() for path in folder.glob("partitions/*/*")} == before
        cluster.start(1)
        assert values(cluster, "orders") == sent


@pytest.mark.parametrize("part", ["batch", "frame"])
def test_damage_in_the_journal_is_named_and_its_repair_costs_one_record(part):
    with Cluster() as cluster:
        sent, folder = write_and_kill(cluster), cluster.data_dir(1)
        offset = len(sent) - 2
        path, at = find_in_journal(cluster, sent.pop(offset))
        flip_a_bit(path, at if part == "batch" else at - at % BLOCK_BYTES + 20)
        found, dump = dumped(cluster)
        assert (found, dump.code) == (sent, 1)
        assert ("journal was damaged" in dump.err) == (part == "frame")
        repaired = command("log", "repair", folder, "--yes")
        assert f"    It drops 1 record: offset {offset}." in repaired.lines
        cluster.start(1)
        assert values(cluster, "orders") == sent
