"""The store in etcd, reached through its JSON gateway."""

import logging
import ssl
from typing import Any, TypeVar

import msgspec
import urllib3
from msgspec import Struct
from urllib3.exceptions import ConnectTimeoutError, HTTPError

from mq.coordinator.store.contract import (
    TIMEOUT_SECONDS,
    StoreUnavailable,
    Values,
    check_limits,
    key_range,
)
from mq.coordinator.store.location import EtcdLocation
from mq.protocol.errors import InvalidConfig

logger = logging.getLogger(__name__)

KEPT_REVISIONS = 10_000
"""About an hour of lease renewals. etcd drops no history unless asked, and stops at its quota."""

_PAGE_KEYS = 2000
_PAGE_BYTES = 2 << 20
"""A guess, from which a page's timeout follows."""

_SLOWEST_BYTES_PER_SECOND = 512 << 10
"""Large calls get more time, or a busy member might never finish one within it."""

# Without this header a member that has no leader holds a request instead of refusing it.
_HEADERS = {"Content-Type": "application/json", "Grpc-Metadata-Hasleader": "true"}


# The gateway leaves out every field that is zero, empty or false.


class _Header(Struct):
    revision: int


class _Reply(Struct):
    header: _Header


class _Entry(Struct):
    key: bytes
    value: bytes = b""


class _Page(_Reply):
    kvs: tuple[_Entry, ...] = ()
    more: bool = False


class _Outcome(_Reply):
    succeeded: bool = False


Reply = TypeVar("Reply", bound=_Reply)


def tls_context(
    ca_file: str | None, cert_file: str | None, key_file: str | None
) -> ssl.SSLContext | None:
    """TLS is on once any file is given."""
    if not (ca_file or cert_file):
        return None
    try:
        context = ssl.create_default_context(cafile=ca_file)
        if cert_file:
            context.load_cert_chain(cert_file, key_file, password="")
    except OSError as error:
        raise InvalidConfig(
            f"Cannot load the store's TLS files: {error}. store_ca_file, store_cert_file and "
            "store_key_file take PEM files, and the key must have no password."
        ) from None
    return context


class EtcdStore:
    """Talks to one endpoint for as long as it answers, and then to the next."""

    def __init__(
        self,
        location: EtcdLocation,
        tls: ssl.SSLContext | None,
        kept_revisions: int = KEPT_REVISIONS,
    ) -> None:
        self.name = str(location)
        self._root = f"/{location.prefix}/"
        self._endpoints = [
            urllib3.HTTPSConnectionPool(*address, ssl_context=tls)
            if tls
            else urllib3.HTTPConnectionPool(*address)
            for address in location.endpoints
        ]
        self._kept_revisions = kept_revisions
        self._compacted = 0

    def read(self, prefix: str) -> dict[str, bytes]:
        start, end = key_range(self._root + prefix)
        values = {}
        # A first page of one key finds a live endpoint quickly, and fixes the moment for the rest.
        revision, limit, reply_bytes = 0, 1, 0
        while True:
            request = {"key": start, "range_end": end, "limit": limit, "revision": revision}
            page = self._call("range", request, _Page, repeatable=True, reply_bytes=reply_bytes)
            for entry in page.kvs:
                values[entry.key.decode().removeprefix(self._root)] = entry.value
            if not page.more:
                return values
            start = page.kvs[-1].key + b"\0"
            revision, limit, reply_bytes = revision or page.header.revision, _PAGE_KEYS, _PAGE_BYTES

    def swap(self, expected: Values, writes: Values) -> bool:
        check_limits(expected, writes)
        request = {
            "compare": [_comparison(self._key(key), value) for key, value in expected.items()],
            "success": [_operation(self._key(key), value) for key, value in writes.items()],
        }
        outcome = self._call("txn", request, _Outcome, repeatable=False)
        self._drop_history_before(outcome.header.revision - self._kept_revisions)
        return outcome.succeeded

    def close(self) -> None:
        for endpoint in self._endpoints:
            endpoint.close()

    def _key(self, key: str) -> bytes:
        return (self._root + key).encode()

    def _drop_history_before(self, revision: int) -> None:
        if revision >= self._compacted + self._kept_revisions:
            self._compacted = revision
            try:
                self._post("compaction", {"revision": revision}, _Reply)
            except HTTPError as error:
                # Usually another coordinator, or etcd itself, has compacted further already.
                logger.debug("etcd's history was not compacted: %s", error)

    def _call(
        self,
        method: str,
        request: object,
        reply: type[Reply],
        *,
        repeatable: bool,
        reply_bytes: int = 0,
    ) -> Reply:
        """Try each endpoint once, but repeat what may have been heard only if `repeatable`."""
        causes = []
        for _ in range(len(self._endpoints)):
            try:
                return self._post(method, request, reply, reply_bytes)
            except HTTPError as error:
                failed = self._endpoints.pop(0)
                self._endpoints.append(failed)
                causes.append(f"{failed.host}:{failed.port}: {_cause(error)}")
                never_sent = isinstance(error, ConnectTimeoutError)  # A refusal is one of these.
                if not (repeatable or never_sent):
                    break
        raise StoreUnavailable(f"The store {self.name} is unavailable: {'; '.join(causes)}.")

    def _post(
        self, method: str, request: object, reply: type[Reply], reply_bytes: int = 0
    ) -> Reply:
        body = msgspec.json.encode(request)
        seconds = TIMEOUT_SECONDS + (len(body) + reply_bytes) / _SLOWEST_BYTES_PER_SECOND
        response = self._endpoints[0].urlopen(
            "POST",
            f"/v3/kv/{method}",
            body,
            _HEADERS,
            retries=False,
            redirect=False,
            timeout=urllib3.Timeout(connect=seconds / 2, read=seconds),
        )
        try:
            return msgspec.json.decode(response.data, type=reply, strict=False)
        except msgspec.DecodeError:
            answer = response.data[:160].decode(errors="replace").strip()
            raise HTTPError(f"HTTP {response.status} {answer!r}") from None


def _comparison(key: bytes, value: bytes | None) -> dict[str, Any]:
    if value is None:
        return {"key": key, "result": "EQUAL", "target": "VERSION", "version": 0}
    return {"key": key, "result": "EQUAL", "target": "VALUE", "value": value}


def _operation(key: bytes, value: bytes | None) -> dict[str, Any]:
    if value is None:
        return {"request_delete_range": {"key": key}}
    return {"request_put": {"key": key, "value": value}}


def _cause(error: BaseException) -> str:
    """The innermost error, without urllib3's account of its own objects."""
    return _cause(error.__cause__) if error.__cause__ else str(error)
