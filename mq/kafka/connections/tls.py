"""The listener's TLS: each connection's stream, and which peers are admitted.

A stream has a state, and `TlsAcceptor` tracks it in the first two:

    State        Next state
    HANDSHAKING  ESTABLISHED when OpenSSL accepts the peer. ENDED if it does not, if the handshake
                 takes too long, or if it is the oldest of too many
    ESTABLISHED  ENDED at once if the certificate names no principal or is revoked. Later, when the
                 certificate expires or is revoked, or the peer leaves
    ENDED        None. It reads as if the peer had left, so its connection closes it

When an authority is removed from `kafka_ca_file`, every stream ends.
"""

import logging
import math
import os
import socket
import ssl
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from enum import Enum, auto
from pathlib import Path
from typing import Any, NamedTuple

from mq.auth.authorizer import Authorizer
from mq.auth.principals import Certificate
from mq.kafka.connections.stream import ByteStream
from mq.kafka.limits import Limits
from mq.process.supervision import TlsFiles
from mq.protocol.errors import InvalidConfig
from mq.protocol.principals import check_principal_name
from mq.protocol.wire import Buffer
from mq.transport.loop import Loop
from mq.transport.refusal_log import RefusalLog
from mq.transport.tls_files import server_context

logger = logging.getLogger(__name__)

_SWEEP_SECONDS = 1.0
_IN_THE_CLEAR = "it does not speak TLS. Give the client security.protocol=SSL"
_DISTRUSTED = "it does not trust this node's certificate. Check its authority, names and dates"
_CAUSES = {
    "WRONG_VERSION_NUMBER": _IN_THE_CLEAR,
    "HTTP_REQUEST": _IN_THE_CLEAR,
    "UNKNOWN_PROTOCOL": _IN_THE_CLEAR,
    "UNSUPPORTED_PROTOCOL": "it has no TLS 1.2 or 1.3",
    "PEER_DID_NOT_RETURN_A_CERTIFICATE": "it shows no certificate. Give it one from kafka_ca_file",
    "TLSV1_ALERT_UNKNOWN_CA": _DISTRUSTED,
    "SSLV3_ALERT_BAD_CERTIFICATE": _DISTRUSTED,
    "SSLV3_ALERT_CERTIFICATE_EXPIRED": _DISTRUSTED,
    "SSLV3_ALERT_CERTIFICATE_UNKNOWN": _DISTRUSTED,
}

_PIECE_BYTES = 64 << 10
"""The most that is copied for one write, and so kept for a client that does not read."""


class _State(Enum):
    HANDSHAKING = auto()
    ESTABLISHED = auto()
    ENDED = auto()


class TlsStream(ByteStream):
    """It does its handshake within the first reads, without blocking."""

    def __init__(
        self, raw: socket.socket, context: ssl.SSLContext, acceptor: "TlsAcceptor"
    ) -> None:
        self._socket = context.wrap_socket(raw, server_side=True, do_handshake_on_connect=False)
        self._acceptor = acceptor
        self._state = _State.HANDSHAKING
        self._piece: Buffer | None = None
        """What a write began with and could not finish. OpenSSL must be given it again."""

    @property
    def has_pending(self) -> bool:
        if self._state is _State.ESTABLISHED:
            return self._socket.pending() > 0
        return self._state is _State.ENDED

    def fileno(self) -> int:
        return self._socket.fileno()

    def peer_certificate(self) -> "ssl._PeerCertRetDictType | None":
        return self._socket.getpeercert()

    def recv_into(self, view: memoryview) -> int:
        """A read gives one record, of 16 KiB at most, so it is repeated while there is room."""
        self.wants_write = False
        filled = 0
        try:
            if self._state is _State.HANDSHAKING:
                self._shake_hands()
            while filled < len(view) and self._state is _State.ESTABLISHED:
                size = self._socket.recv_into(view[filled:])
                filled += size
                if not size:
                    self._state = _State.ENDED
        except (ssl.SSLWantReadError, ssl.SSLWantWriteError) as blocked:
            self.wants_write = isinstance(blocked, ssl.SSLWantWriteError)
            if not filled:
                raise BlockingIOError from None
        except OSError:
            if not filled:
                raise
            # What came before the failure is served, as on a plain socket.
            self._state = _State.ENDED
        return filled

    def send(self, buffers: Sequence[Buffer], more: bool) -> int:
        """After `BlockingIOError`, the next call must begin with the same bytes."""
        return self._write(self._piece or _first_piece(buffers))

    def send_file(self, fd: int, offset: int, size: int) -> int:
        """The kernel cannot encrypt it, so a piece is read. As `sendfile`, 0 if the file ends."""
        piece = self._piece or os.pread(fd, min(size, _PIECE_BYTES), offset)
        return self._write(piece) if piece else 0

    def end(self) -> None:
        """Make it read as if the peer had left, so that its connection closes it."""
        self._state = _State.ENDED
        with suppress(OSError):
            # `SSLSocket.shutdown` would drop the TLS layer, and later writes go in the clear.
            socket.socket.shutdown(self._socket, socket.SHUT_RDWR)

    def close(self) -> None:
        self._acceptor.forget(self)
        if self._state is _State.ESTABLISHED:
            with suppress(OSError, ValueError):
                self._socket.unwrap()  # Sends close_notify, without waiting for the peer's.
        self._socket.close()

    def _shake_hands(self) -> None:
        try:
            self._socket.do_handshake()
        except (ssl.SSLWantReadError, ssl.SSLWantWriteError):
            raise
        except OSError as error:
            self._state = _State.ENDED
            self._acceptor.handshake_ended(self, error)
        else:
            self._state = _State.ESTABLISHED
            self._acceptor.handshake_ended(self, None)

    def _write(self, piece: Buffer) -> int:
        self._piece = None
        try:
            return self._socket.send(piece)
        except (ssl.SSLWantReadError, ssl.SSLWantWriteError):
            self._piece = piece
            raise BlockingIOError from None
        except (ssl.SSLEOFError, ssl.SSLZeroReturnError):
            raise BrokenPipeError from None


def _first_piece(buffers: Sequence[Buffer]) -> bytes:
    """Small buffers are joined, or each would be a record and a packet."""
    parts, room = [], _PIECE_BYTES
    for buffer in buffers:
        parts.append(part := memoryview(buffer)[:room])
        if not (room := room - len(part)):
            break
    return b"".join(parts)


class _Handshake(NamedTuple):
    host: str
    deadline: float


class _Admission(NamedTuple):
    host: str
    certificate: Certificate | None
    """An open cluster has no names."""

    expires_at: float
    """By the wall clock."""


class TlsAcceptor:
    """Opens streams, names each after its certificate, and ends those that are not admitted."""

    def __init__(self, loop: Loop, files: TlsFiles, authorizer: Authorizer, limits: Limits) -> None:
        assert files.ca_file or not authorizer.secured, (
            "A secured node's configuration names an authority."
        )
        self._files = (
            Path(files.cert_file),
            Path(files.key_file) if files.key_file else None,
            Path(files.ca_file) if files.ca_file else None,
        )
        self._authorizer = authorizer
        self._limits = limits
        self._refusals = RefusalLog()
        self._handshakes: dict[TlsStream, _Handshake] = {}
        """The oldest first."""

        self._admitted: dict[TlsStream, _Admission] = {}
        self._checked_revision = 0
        self._context: ssl.SSLContext | None = None
        """None if the files were spoiled before a restart, which must not take the node down."""

        self._stamps: list[tuple[int, int] | None] = []
        self._load_changed_files()
        loop.every(_SWEEP_SECONDS, self._sweep)

    def open(self, raw: socket.socket) -> TlsStream:
        """Raises `OSError` if the connection is to be dropped."""
        if self._context is None:
            raise ConnectionAbortedError("The listener has no usable certificate.")
        host = raw.getpeername()[0]
        stream = TlsStream(raw, self._context, self)
        if len(self._handshakes) >= self._limits.handshakes:
            self._refuse(next(iter(self._handshakes)), "too many handshakes are under way")
        self._handshakes[stream] = _Handshake(
            host, time.monotonic() + self._limits.handshake_seconds
        )
        return stream

    def handshake_ended(self, stream: TlsStream, error: OSError | None) -> None:
        if isinstance(error, ssl.SSLError) and not isinstance(
            error, ssl.SSLEOFError | ssl.SSLZeroReturnError
        ):
            self._refuse(stream, _cause_of(error))
        elif error is None:
            try:
                certificate = self._identify(stream) if self._authorizer.secured else None
            except ValueError as problem:
                self._refuse(stream, str(problem))
            else:
                stream.key = certificate.key if certificate else ""
                host = self._handshakes.pop(stream).host
                self._admitted[stream] = _Admission(host, certificate, _expiry_of(stream))

    def _identify(self, stream: TlsStream) -> Certificate:
        fields: Any = stream.peer_certificate()
        names = [text for part in fields["subject"] for kind, text in part if kind == "commonName"]
        if len(names) != 1:
            raise ValueError(f"its certificate has {len(names)} common names, and needs one")
        try:
            check_principal_name(names[0])
        except InvalidConfig:
            raise ValueError(
                f"its certificate's common name {names[0][:80]!a} is no principal's. Use 1 to 64 "
                "small letters, digits and '._@-', beginning with a letter or a digit"
            ) from None
        certificate = Certificate(names[0], ssl.cert_time_to_seconds(fields["notBefore"]) * 1000)
        if self._authorizer.has_revoked(certificate):
            raise ValueError(_revoked(certificate))
        return certificate

    def _refuse(self, stream: TlsStream, cause: str) -> None:
        peer = self._handshakes.pop(stream, None) or self._admitted.pop(stream)
        self._refusals.add(f"The Kafka client at {peer.host}: {cause}.")
        stream.end()

    def forget(self, stream: TlsStream) -> None:
        self._handshakes.pop(stream, None)
        self._admitted.pop(stream, None)

    def _sweep(self) -> None:
        now = time.monotonic()
        for stream in [each for each, began in self._handshakes.items() if began.deadline <= now]:
            self._refuse(
                stream, f"its TLS handshake took over {self._limits.handshake_seconds:g} s"
            )
        wall_now = time.time()
        for stream in [
            each for each, known in self._admitted.items() if known.expires_at < wall_now
        ]:
            self._refuse(stream, "its certificate has expired. Issue a new one")
        if self._checked_revision != self._authorizer.view.revision:
            self._checked_revision = self._authorizer.view.revision
            for stream, (_, certificate, _) in list(self._admitted.items()):
                if certificate and self._authorizer.has_revoked(certificate):
                    self._refuse(stream, _revoked(certificate))
        self._load_changed_files()

    def _load_changed_files(self) -> None:
        """A renewal may be half done, so files that do not load leave the old ones in use."""
        if (stamps := _stamps_of(self._files)) == self._stamps:
            return
        self._stamps, old = stamps, self._context
        try:
            self._context = server_context(*self._files)
        except InvalidConfig as error:
            effect = "keeps its old TLS files" if old else "admits nobody"
            logger.warning("The Kafka listener %s. %s", effect, error)
            return
        if old:
            logger.info("The Kafka listener has loaded its new TLS files.")
            if _authorities_of(old) - _authorities_of(self._context):
                for stream in [*self._handshakes, *self._admitted]:
                    self._refuse(stream, "an authority is gone, so it must connect again")


def _expiry_of(stream: TlsStream) -> float:
    fields: Any = stream.peer_certificate()
    return ssl.cert_time_to_seconds(fields["notAfter"]) if fields else math.inf


def _authorities_of(context: ssl.SSLContext) -> set[bytes]:
    return set(context.get_ca_certs(binary_form=True))


def _stamps_of(files: Iterable[Path | None]) -> list[tuple[int, int] | None]:
    """They change when a file is written, replaced, linked elsewhere or given another mode."""
    stamps: list[tuple[int, int] | None] = []
    for file in filter(None, files):
        try:
            status = os.stat(file)
        except OSError:
            stamps.append(None)
        else:
            stamps.append((status.st_ino, status.st_ctime_ns))
    return stamps


def _cause_of(error: ssl.SSLError) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"its certificate fails the check against kafka_ca_file: {error.verify_message}"
    reason = error.reason or "an unknown error"
    return _CAUSES.get(reason, f"its TLS handshake failed with {reason}")


def _revoked(certificate: Certificate) -> str:
    return f"its certificate for {certificate.name!r} is revoked. Issue a new one"
