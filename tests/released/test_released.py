"""What a release stored opens whole in every later one."""

import json
import tarfile
from contextlib import closing
from pathlib import Path

import pytest

import mq
from mq.coordinator.store import metadata_log
from mq.coordinator.store.location import SqliteLocation
from mq.coordinator.store.sqlite import SqliteStore
from mq.node.folder import FORMAT_VERSION, load_record
from mq.testing import Cluster
from tests.cli.running import Mq
from tests.released.write import snapshot
from tests.waiting import eventually

NODES = (1, 2, 3)


@pytest.fixture(params=sorted(Path(__file__).parent.glob("*.tar.xz")), ids=lambda path: path.name)
def released(request, tmp_path):
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


def nodes_on(folder, store="store.db"):
    return Cluster(
        len(NODES),
        store=f"sqlite:{folder / store}",
        config={"key_file": folder / "cluster.key"},
        node_config={node: {"data_dir": folder / f"node-{node}"} for node in NODES},
    )


def expected_in(folder):
    return json.loads((folder / "expected.json").read_text())


def verify(folder):
    for node in NODES:
        checked = Mq("")("log", "verify", folder / f"node-{node}")
        assert checked.code == 0, checked.out.decode() + checked.err


def test_every_record_offset_and_rule_is_there_and_work_goes_on(released):
    expected = expected_in(released)
    verify(released)
    with nodes_on(released) as cluster:
        owner = {"servers": cluster.servers, "credentials": cluster.credentials}
        with mq.Admin(**owner) as admin:
            eventually(lambda: not admin.list_transactions())
            assert admin.describe_topic("trimmed").partitions[0].start_offset == 123
        assert snapshot(**owner) == expected

        billing = {"servers": cluster.servers, "credentials": released / "billing.key"}
        with mq.Consumer(**billing, topics="plain", group="billing", until="end") as consumer:
            resumed = sorted([record.partition, record.offset] for record in consumer)
        committed = {partition: offset for _, partition, offset in expected["offsets"]["billing"]}
        assert resumed == [r[:2] for r in expected["records"]["plain"] if r[1] >= committed[r[0]]]
        with mq.Producer(**billing) as producer, pytest.raises(mq.Unauthorized):
            producer.send("plain", "forbidden").result()

        with mq.Producer(**owner, transactional_id="pipeline-1") as out, out.transaction():
            for topic in expected["records"]:
                out.send(topic, "new", key="new")
        for node in NODES:
            cluster.kill(node)

    verify(released)
    with nodes_on(released) as cluster:
        found = snapshot(cluster.servers, cluster.credentials)["records"]
    for topic, records in expected["records"].items():
        assert [record for record in found[topic] if record[3] != "new"] == records
        assert [record[4] for record in found[topic] if record[3] == "new"] == ["new"]

    assert {load_record(released / f"node-{node}").version for node in NODES} == {FORMAT_VERSION}
    with closing(SqliteStore(SqliteLocation(released / "store.db"))) as store:
        assert (
            metadata_log.decode_head(store.read(metadata_log.HEAD_KEY)).format
            == metadata_log.FORMAT
        )


def test_a_lost_store_is_rebuilt_from_the_folders(released):
    folders = [released / f"node-{node}" for node in NODES]
    rebuilt = Mq("")("store", "rebuild", *folders, "--to", f"sqlite:{released}/new.db", "--yes")
    assert rebuilt.code == 0, rebuilt.err
    with nodes_on(released, "new.db") as cluster:
        with mq.Admin(cluster.servers, credentials=cluster.credentials) as admin:
            eventually(lambda: not admin.list_transactions())
        assert snapshot(cluster.servers, cluster.credentials) == expected_in(released) | {
            "rules": {}
        }
