"""Which TLS connections the listener has: it times their handshakes, names them after their
certificates, and ends those that are no longer admitted."""

import logging
import math
import os
import socket
import ssl
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from mq.auth.authorizer import Authorizer
from mq.auth.principals import Certificate
from mq.kafka.connections.tls_stream import TlsStream
from mq.kafka.limits import Limits
from mq.process.supervision import TlsFiles
from mq.protocol.errors import InvalidConfig
from mq.protocol.principals import check_principal_name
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
    def __init__(self, loop: Loop, files: TlsFiles, guard: Authorizer, limits: Limits) -> None:
        assert files.ca_file or not guard.secured, (
            "A secured node's configuration names an authority."
        )
        self._files = (
            Path(files.cert_file),
            Path(files.key_file) if files.key_file else None,
            Path(files.ca_file) if files.ca_file else None,
        )
        self._guard = guard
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
        stream = TlsStream(raw, self._context, self._finish, self._forget)
        if len(self._handshakes) >= self._limits.handshakes:
            self._refuse(next(iter(self._handshakes)), "too many handshakes are under way")
        self._handshakes[stream] = _Handshake(
            host, time.monotonic() + self._limits.handshake_seconds
        )
        return stream

    def _finish(self, stream: TlsStream, error: OSError | None) -> None:
        if isinstance(error, ssl.SSLError) and not isinstance(
            error, ssl.SSLEOFError | ssl.SSLZeroReturnError
        ):
            self._refuse(stream, _cause_of(error))
        elif error is None:
            try:
                certificate = self._identify(stream) if self._guard.secured else None
            except ValueError as flaw:
                self._refuse(stream, str(flaw))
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
        if self._guard.has_revoked(certificate):
            raise ValueError(_revoked(certificate))
        return certificate

    def _refuse(self, stream: TlsStream, cause: str) -> None:
        peer = self._handshakes.pop(stream, None) or self._admitted.pop(stream)
        self._refusals.add(f"The Kafka client at {peer.host}: {cause}.")
        stream.end()

    def _forget(self, stream: TlsStream) -> None:
        self._handshakes.pop(stream, None)
        self._admitted.pop(stream, None)

    def _sweep(self) -> None:
        now = time.monotonic()
        for stream in [each for each, began in self._handshakes.items() if began.deadline <= now]:
            self._refuse(
                stream, f"its TLS handshake took over {self._limits.handshake_seconds:g} s"
            )
        today = time.time()
        for stream in [each for each, known in self._admitted.items() if known.expires_at < today]:
            self._refuse(stream, "its certificate has expired. Issue a new one")
        if self._checked_revision != self._guard.view.revision:
            self._checked_revision = self._guard.view.revision
            for stream, (_, certificate, _) in list(self._admitted.items()):
                if certificate and self._guard.has_revoked(certificate):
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
            outcome = "keeps its old TLS files" if old else "admits nobody"
            logger.warning("The Kafka listener %s. %s", outcome, error)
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
