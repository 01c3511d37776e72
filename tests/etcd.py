"""A real etcd cluster, whose members tests can kill and start."""

import base64
import json
import os
import shutil
import signal
import subprocess
from contextlib import ExitStack

import pytest
import urllib3

from mq.testing.ports import reserved_port
from tests.waiting import eventually


def require_etcd():
    if not shutil.which("etcd"):
        if os.environ.get("MQ_REQUIRE_ETCD") == "1":
            pytest.fail("MQ_REQUIRE_ETCD=1, but etcd is not installed", pytrace=False)
        pytest.skip("etcd is not installed")


class Etcd:
    """A context manager. Members count from 0, and `url` is what a node's `store` takes.

    `tls` is a folder with ca.pem, and cert.pem and key.pem for both the server and its clients.
    `hosts` has an address for each member, and `prefixes` a command that each runs under.
    """

    def __init__(self, folder, members=1, *, tls=None, flags=(), hosts=None, prefixes=None):
        require_etcd()
        self.members = range(members)
        self._folder = folder
        self._tls = tls
        self._flags = list(flags)
        self._processes = {}
        self._cleanup = ExitStack()
        self._prefixes = prefixes or [()] * members
        hosts = hosts or ["127.0.0.1"] * members
        self.ports = [self._cleanup.enter_context(reserved_port()) for _ in hosts]
        self._addresses = [f"{host}:{port}" for host, port in zip(hosts, self.ports, strict=True)]
        self._peers = [
            f"http://{host}:{self._cleanup.enter_context(reserved_port())}" for host in hosts
        ]
        self.url = "etcd://" + ",".join(self._addresses)
        self._scheme = "https" if tls else "http"
        self._http = urllib3.PoolManager(retries=False, timeout=10)
        if tls:
            self._http.connection_pool_kw.update(
                ca_certs=tls / "ca.pem", cert_file=tls / "cert.pem", key_file=tls / "key.pem"
            )
            self._flags += [f"--cert-file={tls}/cert.pem", f"--key-file={tls}/key.pem"]
            self._flags += [f"--trusted-ca-file={tls}/ca.pem", "--client-cert-auth"]
        if members == 1:  # Nobody to vote against, so it need not wait for an election.
            self._flags += ["--heartbeat-interval=10", "--election-timeout=100"]

    def __enter__(self):
        with ExitStack() as on_failure:
            on_failure.push(self)
            for member in self.members:
                self.start(member)
            self.leader()
            on_failure.pop_all()
        return self

    def __exit__(self, *exception):
        for member in list(self._processes):
            self.kill(member)
        self._http.clear()
        self._cleanup.close()
        for member in self.members:  # Each holds 128 MB of preallocated log.
            shutil.rmtree(self._folder / f"etcd-{member}", ignore_errors=True)

    def start(self, member):
        """Launch a member. `leader()` waits until the cluster works."""
        everybody = ",".join(f"m{number}={peer}" for number, peer in enumerate(self._peers))
        command = [
            *self._prefixes[member],
            *("setpriv", "--pdeathsig=KILL", "etcd"),
            f"--name=m{member}",
            f"--data-dir={self._folder}/etcd-{member}",
            f"--listen-client-urls={self._client_url(member)}",
            f"--advertise-client-urls={self._client_url(member)}",
            f"--listen-peer-urls={self._peers[member]}",
            f"--initial-advertise-peer-urls={self._peers[member]}",
            f"--initial-cluster={everybody}",
            *self._flags,
        ]
        with open(self._folder / f"etcd-{member}.log", "ab") as log:
            self._processes[member] = subprocess.Popen(command, stdout=log, stderr=log)

    def kill(self, member):
        process = self._processes.pop(member)
        process.kill()
        process.wait()

    def pause(self, member):
        self._processes[member].send_signal(signal.SIGSTOP)

    def resume(self, member):
        self._processes[member].send_signal(signal.SIGCONT)

    def leader(self):
        """The member that leads, once every running member follows it."""

        def agreed():
            statuses = {each: self.call(each, "maintenance/status") for each in self._processes}
            leaders = {status.get("leader") for status in statuses.values()}
            return [
                member
                for member, status in statuses.items()
                if leaders == {status["header"]["member_id"]}
            ]

        return eventually(agreed, ignoring=(urllib3.exceptions.HTTPError, KeyError, ValueError))[0]

    def call(self, member, method, token=None, **request):
        url = f"{self._client_url(member)}/v3/{method}"
        headers = {"Authorization": token} if token else {}
        return json.loads(self._http.request("POST", url, json=request, headers=headers).data)

    def revision(self):
        return int(self.call(0, "maintenance/status")["header"]["revision"])

    def turn_on_users(self, name, password):
        """Adds root, and a user who may read and write /mq/ alone. Both get the password."""
        for user in ("root", name):
            self.call(0, "auth/user/add", name=user, password=password)
            self.call(0, "auth/role/add", name=user)
            self.call(0, "auth/user/grant", user=user, role=user)
        first, end = (base64.b64encode(key).decode() for key in (b"/mq/", b"/mq0"))
        right = {"permType": "READWRITE", "key": first, "range_end": end}
        self.call(0, "auth/role/grant", name=name, perm=right)
        assert "header" in self.call(0, "auth/enable")

    def _client_url(self, member):
        return f"{self._scheme}://{self._addresses[member]}"
