import json

import pytest

from mq.node.folder import DataFolder
from mq.protocol.errors import InvalidConfig, StorageFailed, UnsupportedVersion
from mq.protocol.metadata import MetadataDelta
from mq.protocol.view import View


def view_at(revision):
    view = View()
    view.apply(
        MetadataDelta("cluster", base=None, revision=revision, coordinator=1, coordinator_epoch=1)
    )
    return view


def reopened(path):
    with DataFolder(path, None) as folder:
        folder.check_clean_stop()
        return folder.record


def test_a_folder_remembers_who_it_is_and_what_it_has_seen(tmp_path):
    with DataFolder(tmp_path / "new" / "data", 7) as folder:
        folder.begin_incarnation()
        for revision in [*range(1, 200), 5]:
            folder.remember(view_at(revision))
    record = reopened(tmp_path / "new" / "data")
    assert record == folder.record
    assert (record.node_id, record.incarnation) == (7, 1)
    assert (record.cluster_id, record.highest_revision) == ("cluster", 199)
    assert reopened(tmp_path / "other").folder_id != record.folder_id


def test_a_start_on_a_full_disk_frees_the_room_that_an_earlier_one_took(tmp_path, monkeypatch):
    reopened(tmp_path)
    assert (tmp_path / "spare").stat().st_blocks * 512 >= 4 << 20
    monkeypatch.setattr("mq.log.LocalDisk.free_bytes", lambda disk, path: 0)
    reopened(tmp_path)
    assert not (tmp_path / "spare").exists()


def test_a_clean_stop_is_forgotten_on_disk_before_writing_begins(tmp_path):
    with DataFolder(tmp_path, None) as folder:
        folder.record_clean_stop(3)
    with DataFolder(tmp_path, None) as folder:
        folder.begin_incarnation().result()
        assert json.loads((tmp_path / "node.json").read_text())["clean_stop"]["node_epoch"] == 3
        folder.begin_writing(view_at(1)).result()
        assert json.loads((tmp_path / "node.json").read_text())["clean_stop"] is None


@pytest.mark.parametrize(("removed", "clean"), [("9-1", False), ("9-2.0.trash", True)])
def test_a_stop_is_not_clean_once_a_partition_is_missing(tmp_path, removed, clean):
    with DataFolder(tmp_path, None) as folder:
        for name in ("9-0", "9-1", "9-2.0.trash"):
            (tmp_path / "partitions" / name).mkdir()
        folder.record_clean_stop(3)
    (tmp_path / "partitions" / removed).rmdir()
    assert bool(reopened(tmp_path).clean_stop) is clean


def test_somebody_elses_folder_is_refused_and_left_as_it_is(tmp_path):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(InvalidConfig, match=r"not an mq data folder: it holds 'notes.txt'"):
        DataFolder(tmp_path, None)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]
    with pytest.raises(InvalidConfig, match="Cannot use the data folder"):
        DataFolder(tmp_path / "notes.txt", None)


def test_a_mount_point_or_a_crashed_first_start_counts_as_empty(tmp_path):
    (tmp_path / "lost+found").mkdir()
    (tmp_path / "node.json.new").write_text('{"vers')
    assert reopened(tmp_path).node_id == 1


def test_another_nodes_folder_is_refused(tmp_path):
    reopened(tmp_path)
    with pytest.raises(InvalidConfig, match="belongs to node 1, not node 2"):
        DataFolder(tmp_path, 2)


@pytest.mark.parametrize(
    ("contents", "error", "message"),
    [
        (b'{"version": 3, "node": "x"}', UnsupportedVersion, "format version 3"),
        (b'{"version": 1, "node_', StorageFailed, "damaged"),
        (b'{"version": 1, "node_id": 1, "folder_id": "\xff"}', StorageFailed, "damaged"),
    ],
)
def test_a_record_that_cannot_be_read_is_refused(tmp_path, contents, error, message):
    (tmp_path / "node.json").write_bytes(contents)
    with pytest.raises(error, match=message):
        DataFolder(tmp_path, None)
