"""A client that speaks the wire protocol by hand, well or badly."""

import itertools

import msgspec
import zmq

from mq.protocol import fetch, produce
from mq.protocol.control import GetMetadata
from mq.protocol.metadata import PartitionId
from mq.protocol.wire import ROUTER, Header, Kind, decode_error, decode_header


class WireClient:
    def __init__(self, address, **socket_options):
        self.socket = zmq.Context.instance().socket(zmq.DEALER)
        for name, value in {"linger": 0, "rcvtimeo": 30_000, **socket_options}.items():
            setattr(self.socket, name, value)
        self.socket.connect(f"tcp://{address}")
        self._ids = itertools.count(1)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.socket.close()

    def send(self, kind, route, body):
        header = Header(kind, next(self._ids), route, len(body))
        self.socket.send_multipart([header.encode(), body], copy=False)

    def receive(self):
        """The body of the next reply, or its error."""
        header, *body = self.socket.recv_multipart()
        body = b"".join(body)
        return decode_error(body) if decode_header(header).kind is Kind.ERROR else body

    def ask(self, kind, route, body):
        self.send(kind, route, body)
        return self.receive()

    def locate(self, topic):
        """Partition 0 of a topic, and what the metadata says about it."""
        request = GetMetadata((topic,))
        reply = self.ask(Kind.CONTROL, ROUTER, msgspec.json.encode(request))
        (info,) = request.decode_reply(reply).topics
        return PartitionId(info.id, 0), info.partitions[0]

    def produce_body(self, topic, *batches):
        partition, _ = self.locate(topic)
        table = produce.encode_table(True, [(partition, len(batch)) for batch in batches])
        return table + b"".join(batches)

    def produce(self, topic, *batches):
        return produce.decode_reply(self.ask(Kind.PRODUCE, 0, self.produce_body(topic, *batches)))

    def fetch_body(self, topic, offset=0, wait_ms=0):
        partition, info = self.locate(topic)
        position = fetch.Position(partition, info.leader_epoch, offset, None)
        return fetch.encode_request(fetch.Fetch(wait_ms, 4 << 20, [position]))
