"""Clients as processes: starting them, hearing what they print, and waiting on them."""

import itertools
import threading
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import msgspec

import mq
from mq.testing import Cluster
from perf.peers.install import java_program
from perf.process import Program, python_program
from tests.kafka.clients.roles import SEND_INTERVAL_SECONDS, Order
from tests.waiting import eventually

PARTITIONS = 3
PATIENCE_SECONDS = 90
"""Twice the clients' longest default session."""

_LOOK_SECONDS = 0.1


def java(main, *arguments):
    """The JVM's options make it start sooner, and touch no client."""
    options = "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC"
    return [*java_program(*options, sources=Path(__file__).with_name("java")), main, *arguments]


class Client(Program):
    """A program whose stdout is gathered in `lines` as it comes."""

    def __init__(self, name, command, log):
        super().__init__(name, command, log, talks=True)
        self.lines = []
        self._terminated = False
        self._listening = threading.Thread(target=self._listen, daemon=True)
        self._listening.start()

    def __exit__(self, *exception):
        self.process.kill()
        self._listening.join()
        super().__exit__(*exception)

    def check(self):
        if self.process.poll() and not self._terminated:
            raise self.failure(f"exited with {self.process.returncode}")

    def terminate(self):
        """A JVM that ends cleanly on SIGTERM still exits with 143."""
        self._terminated = True
        self.process.terminate()
        self.process.wait(PATIENCE_SECONDS)

    def finish(self):
        """End its input, see it succeed, and return all its lines."""
        self.process.stdin.close()
        self.process.wait(PATIENCE_SECONDS)
        self.check()
        self._listening.join()
        return self.lines

    def _listen(self):
        for line in self.process.stdout:
            self._heard(line.decode().rstrip("\n"))

    def _heard(self, line):
        self.lines.append(line)


class Player(Client):
    """One that speaks as `roles.py` says."""

    def __init__(self, name, command, log):
        self.events = defaultdict(list)
        """By role, each event's name and numbers."""
        self._said = defaultdict(list)
        self.counts = defaultdict(Counter)
        """By role, how many records of each partition it has had acknowledged, or has read."""
        self._failed = None
        super().__init__(name, command, log)

    def play(self, name, role, **details):
        self.tell(msgspec.json.encode(Order(name, role, **details)))

    def said(self, name, event):
        return self._said[name, event][:]

    def check(self):
        super().check()
        if self._failed:
            raise self.failure(f"failed as {self._failed}")

    def _heard(self, line):
        name, event, *numbers = line.split()
        numbers = tuple(map(int, numbers))
        self.events[name].append((event, numbers))
        self._said[name, event].append(numbers)
        if event in ("acknowledged", "read"):
            self.counts[name][numbers[1 if event == "acknowledged" else 2]] += 1
        if event == "failed":
            self._failed = name


class Clients(ExitStack):
    """The clients of a cluster that has the listener on. Leaving ends them all."""

    def __init__(self, folder, cluster):
        super().__init__()
        self.folder, self.cluster, self.servers = folder, cluster, cluster.kafka_servers
        self.admin = self.enter_context(mq.Admin(cluster.servers))
        self._clients = []
        self._numbers = itertools.count(1)

    def start(self, name, command, kind=Client):
        log = self.folder / f"{next(self._numbers)}-{name}.log"
        self._clients.append(self.enter_context(kind(name, command, log)))
        return self._clients[-1]

    def run(self, name, command, lines=()):
        client = self.start(name, command)
        for line in lines:
            client.tell(line.encode())
        return client.finish()

    def repeat(self, step):
        """Call `step` at a producer's pace on a thread, until the function returned is called."""
        stopping = threading.Event()

        def go_on():
            while not stopping.wait(SEND_INTERVAL_SECONDS):
                step()

        def stop():
            stopping.set()
            going.result()

        going = self.enter_context(ThreadPoolExecutor(1)).submit(go_on)
        self.callback(stopping.set)
        return stop

    def python_player(self, module):
        command = python_program("tests.kafka.clients.roles", module, self.servers)
        return self.start(module, command, Player)

    def java_player(self):
        return self.start("java", java("Roles", self.servers), Player)

    def topic(self, name):
        self.admin.create_topic(name, PARTITIONS)
        return name

    def group_at_start(self, name, topic):
        """With this a client that starts at the end by default needs no setting to read it all."""
        self.admin.seek_group(name, "earliest", [topic])
        return name

    def lag(self, group):
        return [each.lag for each in self.admin.describe_group(group).partitions]

    def ends(self, topic):
        return [each.end_offset or 0 for each in self.admin.describe_topic(topic).partitions]

    def records(self, topic):
        """All the committed ones, as mq's own SDK reads them."""
        with mq.Consumer(self.cluster.servers, topic, until="end") as consumer:
            return list(consumer)

    def until(self, what, condition):
        """A client that fails ends the wait at once."""

        def holds():
            for client in self._clients:
                client.check()
            return condition()

        try:
            return eventually(holds, PATIENCE_SECONDS, interval=_LOOK_SECONDS)
        except AssertionError as error:
            raise AssertionError(f"Waited in vain until {what}: {error}") from None


@contextmanager
def three_nodes(folder):
    """The `Clients` of a new cluster, whose logs stay in the folder."""
    with Cluster(3, kafka=True, directory=folder) as cluster, Clients(folder, cluster) as clients:
        try:
            yield clients
        finally:
            for node in cluster.ids:
                (folder / f"node-{node}.log").write_text(cluster.log(node))
