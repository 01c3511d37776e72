"""Kafka's Java client."""

from tests.kafka.clients.kills import await_progress, ride_out_kills
from tests.kafka.clients.loads import Pipeline, Promise, Stream
from tests.kafka.clients.programs import PARTITIONS

_COOPERATIVE = {
    "partition.assignment.strategy": "org.apache.kafka.clients.consumer.CooperativeStickyAssignor"
}
_STATIC = [{"group.instance.id": name} for name in ("first", "second")]


def through_kills(bed):
    """Eager, cooperative and static groups and an exactly-once pipeline ride out two kills."""
    java = bed.java_player()
    eager = Stream(bed, java, "eager", Promise.ONCE)
    loads = [
        eager,
        Pipeline(bed, java, eager, {"isolation.level": "read_committed"}),
        Stream(bed, java, "cooperative", Promise.ONCE, members=[_COOPERATIVE] * 2),
        Stream(bed, java, "static", Promise.ONCE, members=_STATIC),
    ]
    ride_out_kills(bed, loads)


def codecs(bed):
    """What it writes with gzip, snappy, lz4 and zstd, both it and the SDK read."""
    java = bed.java_player()
    streams = [
        Stream(bed, java, codec, Promise.ONCE, {"compression.type": codec}, members=[{}])
        for codec in ("gzip", "snappy", "lz4", "zstd")
    ]
    _finish(bed, streams)


def cooperative(bed):
    """A member that joins takes from the other only what it gets."""
    java = bed.java_player()
    stream = Stream(bed, java, "cooperative", Promise.ONCE, members=[_COOPERATIVE])
    await_progress(bed, [stream])
    first, second = stream.members[0], stream.add_member(_COOPERATIVE)
    bed.until("the second member reads", lambda: java.said(second, "read"))
    assert _moved(java, first, "revoked") == _moved(java, second, "assigned")
    assert len(_moved(java, second, "assigned")) < PARTITIONS
    _finish(bed, [stream])


def static(bed):
    """A static member that restarts gets its partitions back, and the other notices nothing."""
    java = bed.java_player()
    stream = Stream(bed, java, "static", Promise.ONCE, members=_STATIC)
    first, second = stream.members

    def share(member):
        return {p for numbers in java.said(member, "assigned")[-1:] for p in numbers[2:]}

    def settled():
        return share(first) and share(second) and not share(first) & share(second)

    bed.until("both members have a share", settled)
    rebalances = len(java.said(first, "assigned"))
    java.play(second, "stop")
    bed.until("the second member ends", lambda: java.said(second, "stopped"))
    successor = stream.add_member(_STATIC[1])
    bed.until("its successor reads", lambda: java.said(successor, "read"))
    _finish(bed, [stream])
    assert share(successor) == share(second)
    assert len(java.said(first, "assigned")) == rebalances


def _moved(java, member, event):
    return sorted(partition for numbers in java.said(member, event) for partition in numbers[2:])


def _finish(bed, streams):
    await_progress(bed, streams)
    for stream in streams:
        stream.stop_sending()
    for stream in streams:
        stream.judge()
