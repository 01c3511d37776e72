"""Retention at a moment of the test's choosing."""

import msgspec

from mq.protocol.control import DeleteRecords
from mq.protocol.wire import Kind
from tests.wire_client import WireClient


def expire(cluster, name, below=None, partition=0):
    """Remove the records below an offset, or all of them, on a cluster of one shard."""
    with WireClient(cluster.address(1)) as wire:
        first, info = wire.locate(name)
        request = DeleteRecords(((first._replace(number=partition), below),))
        reply = wire.ask(Kind.CONTROL, info.shard, msgspec.json.encode(request))
        (start,) = request.decode_reply(reply)
        assert isinstance(start, int), start
