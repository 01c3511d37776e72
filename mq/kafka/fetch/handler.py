"""Fetch: a long poll at each shard that has one of the partitions, and one response from them all.

A shard replies with ranges of its files, and passes their descriptors (`mq.protocol.sendfile`).
Once there is enough for a response, the shards that still wait get `EndWait`, so no request stays
open between two fetches.
"""

import math
import os
import socket
import time
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from mq.kafka.broker import Broker
from mq.kafka.call import ApiCall, FileRange
from mq.kafka.connections.connection import Connection
from mq.kafka.error_codes import KafkaError
from mq.kafka.fetch import codec
from mq.kafka.fetch.codec import NO_SESSION, FetchRequest, Records
from mq.kafka.fetch.session import KafkaFetchSession, ShardSession
from mq.kafka.pacing import Pacer, at_once
from mq.protocol import sendfile
from mq.protocol.errors import Busy, Error
from mq.protocol.limits import MAX_FETCH_BYTES
from mq.protocol.sendfile import FILE_SET, MAX_SHARED_FILES, CloseSession, EndWait
from mq.protocol.wire import Kind
from mq.transport.futures import spawn
from mq.transport.loop import Timer

_MAX_WAIT_WITH_FILES_SECONDS = 5.0
"""How long a fetch that holds a shard's files open goes on waiting for its `min_bytes`."""


class OpenFiles(NamedTuple):
    number: int
    descriptors: list[int]
    is_whole: bool
    """False if the process had no room for them all."""


class FileReceiver:
    """Receives the descriptors that one shard shares, and tells it when they are closed."""

    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._socket.setblocking(False)
        self._arrived: dict[int, OpenFiles] = {}

    def take(self, number: int) -> OpenFiles:
        """A set of files is sent before the reply that names it, but others may come first."""
        while number not in self._arrived:
            packet, descriptors, flags, _ = socket.recv_fds(
                self._socket, FILE_SET.size, MAX_SHARED_FILES
            )
            (arrived,) = FILE_SET.unpack(packet)
            self._arrived[arrived] = OpenFiles(arrived, descriptors, not flags & socket.MSG_CTRUNC)
        return self._arrived.pop(number)

    def release(self, files: OpenFiles) -> None:
        for descriptor in files.descriptors:
            os.close(descriptor)
        with suppress(ConnectionError):  # The shard has stopped first.
            self._socket.send(FILE_SET.pack(files.number))


class FetchHandler:
    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._receivers = [FileReceiver(pair.files_fd) for pair in broker.spec.rings]
        self._sessions: dict[Connection, KafkaFetchSession] = {}

    async def serve(self, call: ApiCall) -> None:
        connection = call.connection
        try:
            request = await call.pacer.run(codec.decode_request(call.body, call.version))
            if connection.closed:
                call.no_reply()
                return
            if (session := self._sessions.get(connection)) is None:
                session = self._sessions[connection] = KafkaFetchSession()
                connection.on_close(partial(self._close_session, connection))
            find = partial(self._broker.local_leader, self._broker.rights(call), "read")
            try:
                await call.pacer.run(session.begin(request, find))
            except KafkaError as refusal:
                encoding = codec.encode_response(call.version, NO_SESSION, (), refusal.kafka_code)
                call.reply(*at_once(encoding))
            else:
                _PendingFetch(self._broker, self._receivers, call, request, session).start()
        except Exception as error:
            connection.fail(error)

    def _close_session(self, connection: Connection) -> None:
        """The shards reply to the open polls, which ends a fetch that is under way."""
        for shard in self._sessions.pop(connection).shards:
            _notify(self._broker, connection, shard, CloseSession())


class _PendingFetch:
    """Polls each shard again until `_end`, and responds when the last poll has returned."""

    def __init__(
        self,
        broker: Broker,
        receivers: list[FileReceiver],
        call: ApiCall,
        request: FetchRequest,
        session: KafkaFetchSession,
    ) -> None:
        self._broker = broker
        self._receivers = receivers
        self._call = call
        self._request = request
        self._session = session
        self._deadline = time.monotonic() + request.max_wait_ms / 1000
        self._lacking_bytes = min(request.min_bytes, max(request.max_bytes, 1), MAX_FETCH_BYTES)
        self._is_ending = (
            bool(session.updated) or min(request.max_wait_ms, self._lacking_bytes) <= 0
        )
        self._polled: set[int] = set()
        self._open_files: list[tuple[FileReceiver, OpenFiles]] = []
        self._timer: Timer | None = None

    def start(self) -> None:
        for shard, session in self._session.shards.items():
            if session.partitions:
                self._poll(shard)
        if not self._polled:
            self._respond()
        elif not self._is_ending:
            # A shard looks at its clock only a few times a second.
            self._timer = self._broker.loop.after(self._request.max_wait_ms / 1000, self._end)

    def _poll(self, shard: int) -> None:
        now, request = time.monotonic(), self._request
        wait_ms = 0 if self._is_ending else max(math.ceil((self._deadline - now) * 1000), 0)
        fetch = self._session.shards[shard].next_request(
            wait_ms, max(request.max_bytes, 1), request.committed, now
        )
        self._polled.add(shard)
        parts, on_reply = (sendfile.encode(fetch),), partial(self._on_reply, shard)
        self._broker.shards.send(self._call.connection, shard, Kind.SENDFILE_FETCH, parts, on_reply)

    def _on_reply(self, shard: int, reply: memoryview | Error) -> None:
        self._polled.remove(shard)
        session, is_closed = self._session.shards[shard], self._call.connection.closed
        if not isinstance(reply, Error):
            is_enough = self._collect(session, self._receivers[shard], reply)
        elif session.is_new or is_closed:
            is_enough = self._fail_all(session, reply)
        else:  # The shard has ended the session.
            session.renew()
            self._poll(shard)
            return
        if is_enough or is_closed or time.monotonic() >= self._deadline:
            self._end()
        if not self._is_ending:
            self._poll(shard)
        elif not self._polled:
            self._respond()

    def _collect(self, session: ShardSession, receiver: FileReceiver, body: memoryview) -> bool:
        """True if the client should wait no longer."""
        reply = sendfile.decode_reply(body)
        descriptors: list[int] = []
        if reply.loan is not None:
            files = receiver.take(reply.loan)
            self._open_files.append((receiver, files))
            if not files.is_whole:
                return self._fail_all(session, Busy("The listener has too many open files."))
            descriptors = files.descriptors
            self._deadline = min(self._deadline, time.monotonic() + _MAX_WAIT_WITH_FILES_SECONDS)
        for partition, offsets in reply.marks:
            cached = session.partitions[partition]
            cached.offsets = offsets
            self._session.updated[cached] = None
        is_full = False
        for batches in reply.batches:
            cached = session.partitions[batches.partition]
            start, size = batches.position, batches.size
            records: Records
            if batches.file is None:
                records = body[start : start + size].tobytes()
            else:
                records = FileRange(descriptors[batches.file], start, size)
            self._session.add_records(cached, records, batches.next_offset)
            self._lacking_bytes -= size
            is_full |= not size or cached.size_bytes >= cached.requested.max_bytes
        for partition, failure in reply.failures:
            self._session.fail(session.partitions[partition], failure.error())
        return is_full or self._lacking_bytes <= 0 or bool(reply.failures)

    def _fail_all(self, session: ShardSession, error: Error) -> bool:
        for cached in list(session.partitions.values()):
            self._session.fail(cached, error)
        return True

    def _end(self) -> None:
        if not self._is_ending:
            self._is_ending = True
            for shard in self._polled:
                _notify(self._broker, self._call.connection, shard, EndWait())

    def _respond(self) -> None:
        if self._timer:
            self._timer.cancel()
        spawn(self._reply())

    async def _reply(self) -> None:
        call, session = self._call, self._session
        pacer = Pacer(call.connection, outlives_connection=True)  # The reply closes the files.
        try:
            fetched = await pacer.run(session.finish(self._request))
            parts = await pacer.run(codec.encode_response(call.version, session.id, fetched))
            call.reply(*parts, done=self._release_files if self._open_files else None)
        except Exception as error:
            call.connection.fail(error)

    def _release_files(self) -> None:
        for receiver, files in self._open_files:
            receiver.release(files)


def _notify(
    broker: Broker, connection: Connection, shard: int, message: EndWait | CloseSession
) -> None:
    broker.shards.send(connection, shard, Kind.SENDFILE_FETCH, (sendfile.encode(message),), None)
