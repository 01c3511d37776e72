"""As much HTTP as a scraper and a probe need: one GET or HEAD for each connection.

One thread serves all connections, and each is bounded in size and time. The standard library's
server would give every stalled one a thread for as long as it likes.
"""

import asyncio
import re
import socket
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from http import HTTPStatus
from typing import NamedTuple

MAX_CONNECTIONS = 64
"""One more ends the oldest, so idle connections cannot lock a probe out."""

MAX_REQUEST_BYTES = 16 << 10
_REQUEST_SECONDS = 5.0
_REPLY_SECONDS = 10.0
_ACCEPT_RETRY_SECONDS = 0.1
_REQUEST_LINE = re.compile(rb"([A-Z]+) (/[^?\s]*)\S* HTTP/1\.[01]\r?\n")
_END_OF_HEAD = re.compile(rb"\n\r?\n")


class HttpResponse(NamedTuple):
    status: HTTPStatus
    body: bytes
    content_type: str = "text/plain; charset=utf-8"

    @classmethod
    def text(cls, status: HTTPStatus, sentence: str | None = None) -> "HttpResponse":
        return cls(status, f"{sentence or status.phrase}\n".encode())

    def head(self) -> bytes:
        return (
            f"HTTP/1.1 {self.status.value} {self.status.phrase}\r\n"
            f"Content-Type: {self.content_type}\r\nContent-Length: {len(self.body)}\r\n"
            "Allow: GET, HEAD\r\nX-Content-Type-Options: nosniff\r\nConnection: close\r\n\r\n"
        ).encode()


class Server:
    def __init__(self, pages: Mapping[str, Callable[[], Awaitable[HttpResponse]]]) -> None:
        self._pages = pages
        self._handlers: dict[asyncio.Task[None], None] = {}
        """An ordered set, the oldest first."""

    async def serve(self, listener: socket.socket) -> None:
        listener.setblocking(False)
        while True:
            try:
                connection, _ = await asyncio.get_running_loop().sock_accept(listener)
            except OSError:
                await asyncio.sleep(_ACCEPT_RETRY_SECONDS)
                continue
            handler = asyncio.create_task(self._handle(connection))
            self._handlers[handler] = None
            handler.add_done_callback(self._handlers.pop)
            await asyncio.sleep(0)  # Once started, it closes its socket even if it is cancelled.
            if len(self._handlers) > MAX_CONNECTIONS:
                oldest = next(iter(self._handlers))
                oldest.cancel()
                await asyncio.wait([oldest])

    async def _handle(self, connection: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        with connection, suppress(OSError):  # `TimeoutError` is one too.
            async with asyncio.timeout(_REQUEST_SECONDS):
                request = await _read_head(connection)
            response = await self._respond(request)
            async with asyncio.timeout(_REPLY_SECONDS):
                await loop.sock_sendall(connection, response.head())
                if not request.startswith(b"HEAD "):
                    await loop.sock_sendall(connection, response.body)

    async def _respond(self, request: bytes) -> HttpResponse:
        if len(request) > MAX_REQUEST_BYTES:
            return HttpResponse.text(HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE)
        if not (line := _REQUEST_LINE.match(request)):
            return HttpResponse.text(HTTPStatus.BAD_REQUEST, "This port speaks plain HTTP.")
        if line[1] not in (b"GET", b"HEAD"):
            return HttpResponse.text(HTTPStatus.METHOD_NOT_ALLOWED)
        if page := self._pages.get(line[2].decode("latin-1")):
            return await page()
        return HttpResponse.text(HTTPStatus.NOT_FOUND, f"The pages are {', '.join(self._pages)}.")


async def _read_head(connection: socket.socket) -> bytes:
    """Up to the empty line, the limit, or the end of the stream."""
    head, searched = bytearray(), 0
    while len(head) <= MAX_REQUEST_BYTES and not _END_OF_HEAD.search(head, searched):
        searched = max(len(head) - 2, 0)
        if not (more := await asyncio.get_running_loop().sock_recv(connection, 4096)):
            break
        head += more
    return bytes(head)
