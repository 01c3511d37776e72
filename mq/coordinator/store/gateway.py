"""Calls to etcd's JSON gateway: to which member, as whom, and why one was turned down."""

import math
import ssl
import time
from typing import TypeVar

import msgspec
import urllib3
from msgspec import Struct
from urllib3.exceptions import ConnectTimeoutError, HTTPError

from mq.coordinator.store.contract import TIMEOUT_SECONDS, StoreRefused, StoreUnavailable
from mq.coordinator.store.credentials import read_password, tls_context
from mq.coordinator.store.location import EtcdLocation
from mq.process.supervision import StoreCredentials
from mq.protocol.errors import InvalidConfig

_SLOWEST_BYTES_PER_SECOND = 512 << 10
"""Large calls get more time, or a busy member might never finish one within it."""

_LOGIN_SECONDS = 4.0
_LOGIN_INTERVAL = 2.0
"""etcd checks a password with bcrypt, which is slow on purpose."""

# Without this header a member that has no leader holds a request instead of refusing it.
_HEADERS = {"Content-Type": "application/json", "Grpc-Metadata-Hasleader": "true"}

_STALE_TOKEN = ("invalid auth token", "revision of auth store is old")
_NO_TOKEN = ("user name is empty", "permission denied")
_NO_USERS = "authentication is not enabled"

# Object identifiers, as DER spells them.
_EXTENDED_KEY_USAGE = bytes.fromhex("0603551d25")
_CLIENT_AUTH = bytes.fromhex("06082b06010505070302")


class EtcdHeader(Struct):
    revision: int = 0


class EtcdReply(Struct):
    """The gateway leaves out every field that is zero, empty or false."""

    header: EtcdHeader


class _Login(EtcdReply):
    token: str


class _Failure(Struct):
    message: str


AnyReply = TypeVar("AnyReply", bound=EtcdReply)


class _Declined(HTTPError):
    """A member has answered, and not with a reply."""

    def __init__(self, status: int, body: bytes) -> None:
        try:
            self.text = msgspec.json.decode(body, type=_Failure).message
        except ValueError:
            self.text = body.decode(errors="replace").strip()
        super().__init__(f"HTTP {status} {self.text[:160]!r}")


class _Misconfigured(HTTPError):
    """The call had no effect, and will have none until somebody does what the text says."""


class Gateway:
    """Talks to one endpoint for as long as it answers, and then to the next."""

    def __init__(self, location: EtcdLocation, credentials: StoreCredentials) -> None:
        self._location = location
        self._credentials = credentials
        tls = tls_context(credentials)
        read_password(credentials)
        self._endpoints = [
            urllib3.HTTPSConnectionPool(*address, ssl_context=tls)
            if tls
            else urllib3.HTTPConnectionPool(*address)
            for address in location.endpoints
        ]
        self._token = None if credentials.user else ""
        """`None` until the next login, and empty if there is none to show."""

        self._login_refusal = ""
        self._login_at = -math.inf

    def call(
        self,
        method: str,
        request: object,
        reply: type[AnyReply],
        *,
        repeatable: bool = True,
        reply_bytes: int = 0,
        harmless: str | None = None,
    ) -> AnyReply:
        """Try each endpoint once, but repeat what may have been heard only if `repeatable`.

        An error whose text holds `harmless` counts as an empty reply.
        """
        body = msgspec.json.encode(request)
        seconds = TIMEOUT_SECONDS + (len(body) + reply_bytes) / _SLOWEST_BYTES_PER_SECOND
        causes, failure = [], StoreUnavailable
        for _ in range(len(self._endpoints)):
            try:
                return self._post_as_user(method, body, reply, seconds)
            except HTTPError as error:
                if harmless and isinstance(error, _Declined) and harmless in error.text:
                    return reply(EtcdHeader())
                failed = self._endpoints.pop(0)
                self._endpoints.append(failed)
                remedy = self._remedy(error)
                failure = StoreRefused if remedy else failure
                causes.append(f"{failed.host}:{failed.port}: {remedy or _innermost(error)}")
                never_sent = isinstance(error, ConnectTimeoutError)  # A refusal is one of these.
                if not (repeatable or never_sent):
                    break
        raise failure(f"The store {self._location} is unavailable: {'; '.join(sorted(causes))}.")

    def close(self) -> None:
        for endpoint in self._endpoints:
            endpoint.close()

    def _post_as_user(
        self, method: str, body: bytes, reply: type[AnyReply], seconds: float
    ) -> AnyReply:
        if self._token is not None:
            try:
                return self._post(method, body, reply, seconds)
            except _Declined as error:
                signs = _STALE_TOKEN if self._token else _NO_TOKEN
                if not (self._credentials.user and error.text.endswith(signs)):
                    raise
        self._token = None
        self._token = self._log_in()
        return self._post(method, body, reply, seconds)

    def _log_in(self) -> str:
        """The file is read each time, so that a password can change without a restart."""
        if time.monotonic() >= self._login_at:
            try:
                request = {
                    "name": self._credentials.user,
                    "password": read_password(self._credentials),
                }
                body = msgspec.json.encode(request)
                return self._post("auth/authenticate", body, _Login, _LOGIN_SECONDS).token
            except InvalidConfig as error:
                self._login_refusal = str(error).rstrip(".")
            except _Declined as error:
                if _NO_USERS in error.text and self._credentials.cert_file:
                    return ""  # Nodes can be given their user before etcd asks for one.
                if not (remedy := self._remedy(error)):
                    raise
                self._login_refusal = remedy
            self._login_at = time.monotonic() + _LOGIN_INTERVAL
        raise _Misconfigured(self._login_refusal)

    def _post(self, method: str, body: bytes, reply: type[AnyReply], seconds: float) -> AnyReply:
        response = self._endpoints[0].urlopen(
            "POST",
            f"/v3/{method}",
            body,
            _HEADERS | {"Authorization": self._token} if self._token else _HEADERS,
            retries=False,
            redirect=False,
            preload_content=False,
            timeout=urllib3.Timeout(connect=seconds / 2, read=seconds),
        )
        stream = getattr(response.connection, "sock", None)
        is_cut_off = response.status == 503 and isinstance(stream, ssl.SSLSocket)
        certificate = (is_cut_off and stream and stream.getpeercert(binary_form=True)) or b""
        try:
            return msgspec.json.decode(response.data, type=reply, strict=False)
        except msgspec.DecodeError:
            declined = _Declined(response.status, response.data)
        # The gateway is a client of its own member, and shows it the member's certificate.
        is_for_servers = _EXTENDED_KEY_USAGE in certificate and _CLIENT_AUTH not in certificate
        if is_for_servers and not declined.text.startswith("etcdserver:"):
            raise _Misconfigured(
                "etcd's own certificate lacks clientAuth, so its JSON gateway cannot reach it. "
                "Issue its --cert-file with extendedKeyUsage=serverAuth,clientAuth"
            )
        raise declined

    def _remedy(self, error: HTTPError) -> str | None:
        """The cause and its cure, if waiting is none."""
        if isinstance(error, _Misconfigured):
            return str(error)
        user, prefix = self._credentials.user, self._location.prefix
        log_in = "etcd has users and roles on. Set store_user and store_password_file"
        remedies = {
            "user name is empty": log_in,
            "permission denied": (
                f"etcd's user {user!r} needs a role with readwrite on the prefix /{prefix}/"
                if user
                else log_in
            ),
            "invalid user ID or password": (
                f"etcd has no user {user!r} with the password in store_password_file"
            ),
            _NO_USERS: "etcd checks no passwords. Run `etcdctl auth enable`, or remove store_user",
            "CommonName of client": (
                "with users and roles on, etcd's gateway refuses a certificate with a common name. "
                "Give store_cert_file one without a CN, and set store_user"
            ),
            "CERTIFICATE_VERIFY_FAILED": (
                "etcd's certificate is not for this address, has expired, or is not from the "
                "authority in store_ca_file"
            ),
            "_ALERT_": "etcd refuses this client's TLS. Give store_cert_file a certificate from "
            "the authority that etcd trusts",
            "WRONG_VERSION_NUMBER": "etcd does not speak TLS here. Give it an https:// client URL",
            "database space exceeded": (
                "etcd has reached its quota. Compact and defragment it, then run "
                "`etcdctl alarm disarm`"
            ),
        }
        text = _innermost(error)
        return next((remedy for sign, remedy in remedies.items() if sign in text), None)


def _innermost(error: BaseException) -> str:
    """Its text, without urllib3's account of its own objects."""
    return _innermost(error.__cause__) if error.__cause__ else str(error)
