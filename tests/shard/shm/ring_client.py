"""A client on the node's machine that uses its rings by hand, well or badly."""

import itertools
import mmap
import os
import select
import socket
import struct
from contextlib import suppress
from pathlib import Path

import msgspec

from mq.protocol.limits import MAX_REPLY_BYTES
from mq.protocol.shm import GetShmTicket, namespace_id, socket_name
from mq.protocol.wire import HEADER_BYTES, Header, Kind, decode_error, decode_header
from mq.ring import RingConnection

AT_TAIL, AT_RESTART, AT_HEAD, AT_READER_SLEEPS, AT_WRITER_SLEEPS = 128, 136, 256, 384, 512
AT_DATA = 4096


def get_ticket(wire, purpose="produce", where=None):
    request = GetShmTicket(where or namespace_id(), purpose)
    reply = wire.ask(Kind.CONTROL, 0, msgspec.json.encode(request))
    return reply if isinstance(reply, Exception) else request.decode_reply(reply)


def knock(door):
    peer = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    peer.settimeout(30)
    peer.connect(socket_name(door))
    return peer


def present(ticket, secret=None):
    """The socket, the proof and the memfds. The last two are empty if the shard hangs up."""
    peer = knock(ticket.socket_id)
    peer.send(secret or ticket.secret)
    proof, memories, _, _ = socket.recv_fds(peer, 64, 2)
    return peer, proof, memories


def rings_of(pid):
    """The clients' rings that a process has mapped, by inode."""
    lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
    return {line.split()[4] for line in lines if "memfd:mq-ring" in line}


class RingClient:
    def __init__(self, wire, purpose="produce"):
        self.kind = Kind[purpose.upper()]
        self.peer, _, self.memories = present(get_ticket(wire, purpose))
        self.peer.setblocking(False)
        requests, replies = self.memories
        self.rings = RingConnection(self.peer, replies, requests, MAX_REPLY_BYTES, bytearray)
        self.requests, self.replies = mmap.mmap(requests, 0), mmap.mmap(replies, 0)
        self._ids = itertools.count(1)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.peer.close()
        for memory in self.memories:
            os.close(memory)

    def send(self, body, kind=None):
        header = Header(self.kind if kind is None else kind, next(self._ids), 0, len(body))
        self.rings.writer.send(header.encode(), body)

    def receive(self):
        """The body of the next reply, or its error."""
        while (reply := self.rings.reader.take()) is None:
            if self.rings.reader.sleep():
                assert select.select([self.peer], [], [], 30)[0]
                assert self.rings.hear(), "the shard has hung up"
        body = bytes(reply[HEADER_BYTES:])
        is_error = decode_header(reply[:HEADER_BYTES]).kind is Kind.ERROR
        return decode_error(body) if is_error else body

    def ask(self, body):
        self.send(body)
        return self.receive()

    def ring_bell(self):
        with suppress(BlockingIOError, ConnectionError):
            self.peer.send(b"!")

    def is_dropped(self):
        poll = select.poll()
        poll.register(self.peer, select.POLLRDHUP)
        return bool(poll.poll(0))

    def used_bytes(self):
        return sum(os.fstat(memory).st_blocks * 512 for memory in self.memories)

    def unread_bytes(self):
        """Of requests that the shard has left in the ring."""
        tail, restart, head = (get(self.requests, at) for at in (AT_TAIL, AT_RESTART, AT_HEAD))
        return tail - max(head, restart)


def get(memory, at):
    return struct.unpack_from("Q", memory, at)[0]


def put(memory, at, number):
    memory[at : at + 8] = struct.pack("Q", number)
