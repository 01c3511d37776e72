"""Kills two nodes in turn under clients at work.

A load has a `name`, and three methods. `progress()` gives counters, each of which must go on
growing. `stop_sending()` ends its input, and `judge()` waits for the rest and checks it.
"""

from collections import Counter


def ride_out_kills(bed, loads):
    await_progress(bed, loads)
    kill_twice(bed, lambda: await_progress(bed, loads))
    for load in loads:
        load.stop_sending()
    for load in loads:
        load.judge()


def kill_twice(bed, while_down):
    """First a leader, which returns, and then the coordinator's node, which does not."""
    coordinator = bed.admin.describe_cluster().coordinator
    led = Counter(partition.leader for partition in _partitions(bed))
    leader = max(set(bed.cluster.ids) - {coordinator}, key=led.__getitem__)
    _kill(bed, leader)
    while_down()
    bed.cluster.start(leader)
    bed.until("every ISR is full", lambda: all(len(p.isr) == 3 for p in _partitions(bed)))
    _kill(bed, bed.until("one node coordinates", lambda: bed.admin.describe_cluster().coordinator))
    while_down()


def await_progress(bed, loads):
    for load, before in [(load, load.progress()) for load in loads]:

        def moved(load=load, before=before):
            return all(now > then for now, then in zip(load.progress(), before, strict=True))

        bed.until(f"{load.name} goes on from {before}", moved)


def _kill(bed, node):
    bed.cluster.kill(node)
    survivors = set(bed.cluster.ids) - {node}
    bed.until("others lead", lambda: all(p.leader in survivors for p in _partitions(bed)))


def _partitions(bed):
    return [each for topic in bed.admin.describe_cluster().topics for each in topic.partitions]
