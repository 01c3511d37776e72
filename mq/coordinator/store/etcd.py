"""The store in etcd.

etcd keeps every revision of every key until it is compacted, and stops at its quota. Compaction
covers all programs' keys, so mq does it only on an etcd that nobody else has ever written. On any
other it must add few revisions, and so the pulse is no key there but a pair of etcd's leases: a
write to it grants one of them again, for a random time, and its value is the two times. Leases
have no history, and while one is being replaced the other still tells this write from the last.
"""

import hashlib
import logging
import random
from collections import deque
from typing import Any

from msgspec import Struct, field

from mq.coordinator.store.contract import (
    HEAD_KEY,
    PULSE_KEY,
    StoreUnavailable,
    Values,
    check_limits,
    key_range,
)
from mq.coordinator.store.gateway import EtcdReply, Gateway
from mq.coordinator.store.location import EtcdLocation
from mq.process.supervision import StoreCredentials

logger = logging.getLogger(__name__)

KEPT_REVISIONS = 1000

_PAGE_KEYS = 2000
_PAGE_BYTES = 2 << 20
"""A guess, from which a page's timeout follows."""

_PULSE_TTLS = range(3600, 86_400)


class _KeyValue(Struct):
    key: bytes
    value: bytes = b""
    version: int = 0


class _RangeReply(EtcdReply):
    kvs: tuple[_KeyValue, ...] = ()
    more: bool = False


class _TxnReply(EtcdReply):
    succeeded: bool = False


class _LeaseReply(EtcdReply):
    granted_ttl: int = field(name="grantedTTL", default=0)


class EtcdStore:
    def __init__(
        self,
        location: EtcdLocation,
        credentials: StoreCredentials,
        kept_revisions: int = KEPT_REVISIONS,
    ) -> None:
        self.name = str(location)
        self._root = f"/{location.prefix}/"
        self._gateway = Gateway(location, credentials)
        lease_id = int.from_bytes(hashlib.sha256(self._key(PULSE_KEY)).digest()[:7])
        self._pulse_leases = deque([lease_id + 1, lease_id + 2])
        self._kept_revisions = kept_revisions
        self._compacted = 0
        self._is_shared = False

    def read(self, prefix: str) -> dict[str, bytes]:
        # Before the keys, whose read fails on a member that has missed anything.
        pulse = self._read_pulse() if PULSE_KEY.startswith(prefix) else None
        values = self._read_keys(prefix)
        return values | {PULSE_KEY: pulse} if pulse and HEAD_KEY in values else values

    def swap(self, expected: Values, writes: Values) -> bool:
        check_limits(expected, writes)
        operations = [
            _operation(self._key(key), value) for key, value in writes.items() if key != PULSE_KEY
        ]
        if PULSE_KEY in writes:
            self._write_pulse(writes[PULSE_KEY])
        request = {
            "compare": [_comparison(self._key(key), value) for key, value in expected.items()],
            # A member answers a transaction with no operation from its own copy, however stale.
            "success": operations
            or [{"request_range": {"key": self._key(""), "count_only": True}}],
        }
        reply = self._gateway.call("kv/txn", request, _TxnReply, repeatable=not operations)
        self._drop_history_before(reply.header.revision - self._kept_revisions)
        return reply.succeeded

    def close(self) -> None:
        self._gateway.close()

    def _key(self, key: str) -> bytes:
        return (self._root + key).encode()

    def _read_keys(self, prefix: str) -> dict[str, bytes]:
        start, end = key_range(self._root + prefix)
        values = {}
        # A first page of one key finds a live endpoint quickly, and fixes the moment for the rest.
        revision, limit, reply_bytes = 0, 1, 0
        while True:
            request = {"key": start, "range_end": end, "limit": limit, "revision": revision}
            page = self._gateway.call("kv/range", request, _RangeReply, reply_bytes=reply_bytes)
            for entry in page.kvs:
                values[entry.key.decode().removeprefix(self._root)] = entry.value
            if not page.more:
                return values
            start = page.kvs[-1].key + b"\0"
            revision, limit, reply_bytes = revision or page.header.revision, _PAGE_KEYS, _PAGE_BYTES

    def _read_pulse(self) -> bytes | None:
        ttls = tuple(
            self._gateway.call("lease/timetolive", {"ID": lease_id}, _LeaseReply).granted_ttl
            for lease_id in sorted(self._pulse_leases)
        )
        return b"%d %d" % ttls if any(ttls) else None

    def _write_pulse(self, value: bytes | None) -> None:
        call, leases = self._gateway.call, self._pulse_leases
        for lease_id in leases if value is None else [leases[0]]:
            call("lease/revoke", {"ID": lease_id}, EtcdReply, harmless="lease not found")
        if value is not None:
            request = {"ID": leases[0], "TTL": random.choice(_PULSE_TTLS)}
            call("lease/grant", request, EtcdReply, harmless="lease already exists")
            leases.rotate()

    def _drop_history_before(self, revision: int) -> None:
        if self._is_shared or revision < self._compacted + self._kept_revisions:
            return
        self._compacted = revision
        try:
            request = {"key": self._key(HEAD_KEY), "keys_only": True}
            page = self._gateway.call("kv/range", request, _RangeReply)
            # An etcd begins at revision 1, and each of a cluster's writes puts its head.
            self._is_shared = sum(head.version for head in page.kvs) != page.header.revision - 1
            if self._is_shared:
                logger.info("Others have written to this etcd, so mq leaves its history alone.")
            else:
                request = {"revision": revision}
                self._gateway.call(
                    "kv/compaction", request, EtcdReply, harmless="has been compacted"
                )
        except StoreUnavailable as error:
            logger.warning("etcd's history was not compacted. %s", error)


def _comparison(key: bytes, value: bytes | None) -> dict[str, Any]:
    if value is None:
        return {"key": key, "result": "EQUAL", "target": "VERSION", "version": 0}
    return {"key": key, "result": "EQUAL", "target": "VALUE", "value": value}


def _operation(key: bytes, value: bytes | None) -> dict[str, Any]:
    if value is None:
        return {"request_delete_range": {"key": key}}
    return {"request_put": {"key": key, "value": value}}
