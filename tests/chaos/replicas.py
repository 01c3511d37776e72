"""What the replicas hold on disk, and whether they agree."""

import hashlib

from mq.log import formats
from mq.log.layout import BATCHES, CHECKPOINT, LABEL, segment_file
from mq.records import RecordCursor
from tests.faults.observing import describe


def folders(cluster, node_id):
    """A node's replicas, by topic name and partition."""
    found = {}
    for folder in cluster.data_dir(node_id).glob("partitions/*[0-9]"):
        label = _label(folder)
        found[label.topic.name, label.number] = folder
    return found


def records(folder):
    for path in _segments(folder):
        yield from RecordCursor(path.read_bytes(), "", 0, 0)


def disagreements(cluster):
    """The partitions whose replicas differ now: in their bytes or, if compacted, their tables."""
    on_disk = {node_id: folders(cluster, node_id) for node_id in cluster.ids}
    found = []
    for topic in describe(cluster).topics:
        for each in topic.partitions:
            digests = {n: _digest(on_disk[n][topic.name, each.partition]) for n in each.replicas}
            if len(set(digests.values())) > 1:
                found.append(f"replicas differ: {topic.name} partition {each.partition}: {digests}")
    return found


def _segments(folder):
    """Those that a start would read. Compaction's drafts and leftovers lie beside them."""
    listed = formats.CHECKPOINT.decode((folder / CHECKPOINT).read_bytes()).segments
    *full, last = (segment_file(folder, s.base_offset, BATCHES, s.generation) for s in listed)
    # The last has no file while it is empty. Those rolled since then have no generation.
    since = (path for path in folder.glob(f"*{BATCHES}") if path.stem.isdecimal() or path == last)
    return full + sorted(path for path in since if path >= last)


def _label(folder):
    return formats.LABEL.decode((folder / LABEL).read_bytes())


def _digest(folder):
    digest = hashlib.sha256()
    if _label(folder).topic.config.compacts:
        latest = {record.key: (record.offset, record.value) for record in records(folder)}
        live = sorted(item for item in latest.items() if item[1][1] is not None)
        digest.update(repr(live).encode())
    else:
        for path in _segments(folder):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:12]
