"""A secured cluster, and clients of it with chosen rights."""

import os
import uuid
from pathlib import Path

import msgspec

import mq
from mq.protocol.errors import Error
from mq.protocol.wire import Kind
from mq.records import BatchBuilder, set_producer
from mq.transport.curve import CONNECTION_ID_BYTES
from mq.transport.keys import public_bytes, read_key
from tests.wire_client import WireClient

NO_TIMEOUT = 3600.0
"""A refusal that waited for this would hang its test."""


class User:
    """A new name with one key. `rights` maps "read" and the like to what `add_acl` takes."""

    def __init__(self, cluster, **rights):
        self.cluster = cluster
        self.name = f"user-{uuid.uuid4().hex[:8]}"
        self.file = cluster.new_key(self.name)
        self.options = {"credentials": self.file, "timeout": NO_TIMEOUT}
        with root(cluster) as admin:
            for right, things in rights.items():
                admin.add_acl(self.name, right, **things)

    def admin(self):
        return mq.Admin(self.cluster.servers, **self.options)

    def producer(self, **options):
        return mq.Producer(self.cluster.servers, **self.options, **options)

    def consumer(self, topics, **options):
        return mq.Consumer(self.cluster.servers, topics, **self.options, **options)

    def wire(self, **options):
        return KeyedWire(self.cluster.address(1), self.file, **options)


def root(cluster):
    return mq.Admin(cluster.servers, credentials=cluster.credentials)


class KeyedWire(WireClient):
    def __init__(self, address, key_file, **options):
        key = read_key(Path(key_file))
        defaults = {
            "curve_serverkey": public_bytes(key.cluster),
            "curve_publickey": public_bytes(key.public),
            "curve_secretkey": key.secret,
            "routing_id": b"x" + os.urandom(CONNECTION_ID_BYTES - 1),
        }
        super().__init__(address, **{k: v for k, v in (defaults | options).items() if v})

    def control(self, route, request):
        """The decoded reply, or the error."""
        reply = self.ask(Kind.CONTROL, route, msgspec.json.encode(request))
        return reply if isinstance(reply, Error) else request.decode_reply(reply)


def batch(producer_id=-1, epoch=-1, sequence=-1):
    builder = BatchBuilder(1000)
    builder.append(b"value")
    set_producer(data := builder.finish(), producer_id, epoch, sequence)
    return bytes(data)
