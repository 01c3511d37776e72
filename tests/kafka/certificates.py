"""An authority for tests, made with openssl, and what a node and its clients get from it."""

import itertools
import ssl
import subprocess
import uuid
from pathlib import Path
from typing import NamedTuple

from tests.kafka.raw import RawClient

_NEW_KEY = ("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes")


def openssl(*arguments):
    subprocess.run(["openssl", *map(str, arguments)], check=True, capture_output=True)


class Identity(NamedTuple):
    ca: Path
    cert: Path
    key: Path

    def context(self):
        """A client's."""
        context = ssl.create_default_context(cafile=self.ca)
        context.load_cert_chain(self.cert, self.key)
        return context

    def settings(self):
        """A node's."""
        return {"kafka_cert_file": self.cert, "kafka_key_file": self.key, "kafka_ca_file": self.ca}


class Authority:
    def __init__(self, folder):
        folder.mkdir(exist_ok=True)
        self.cert, self._key = folder / "ca.pem", folder / "ca.key"
        self._numbers = itertools.count()
        openssl(
            *("req", "-x509", *_NEW_KEY, "-days", 2, "-subj", f"/CN={folder.name}"),
            *("-addext", "keyUsage=keyCertSign", "-out", self.cert, "-keyout", self._key),
        )

    def issue(self, subject):
        """It is good for a client, and for a node on 127.0.0.1."""
        cert = self.cert.with_name(f"{next(self._numbers)}.pem")
        key = cert.with_suffix(".key")
        openssl(
            *("req", "-x509", *_NEW_KEY, "-days", 1, "-utf8", "-subj", subject),
            *("-CA", self.cert, "-CAkey", self._key, "-out", cert, "-keyout", key),
            *("-addext", "basicConstraints=CA:FALSE", "-addext", "subjectAltName=IP:127.0.0.1"),
        )
        return Identity(self.cert, cert, key)


class Holder:
    """A new name with a certificate, on a cluster from the fixture `kafka_tls`."""

    def __init__(self, cluster, authority):
        self.name = f"holder-{uuid.uuid4().hex[:8]}"
        self.identity = authority.issue(f"/O=mq/CN={self.name}")
        self._cluster = cluster
        self._rules = set()

    def connect(self, address=None):
        return RawClient(address or self._cluster.kafka_address(1), self.identity.context())

    def set_rules(self, admin, *rules):
        """Each is a right, a keyword of `add_acl` and its value."""
        for change, changed in (
            (admin.add_acl, set(rules) - self._rules),
            (admin.remove_acl, self._rules - set(rules)),
        ):
            for right, keyword, pattern in changed:
                change(self.name, right, **{keyword: pattern})
        self._rules = set(rules)
