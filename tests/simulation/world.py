"""One run: a seed becomes a cluster, its clients and its faults, and then a verdict."""

import dataclasses
import itertools
from collections import Counter, defaultdict
from random import Random

from mq.client.admin.steps import run_checks
from mq.client.admin.topics import create_topic
from tests.history.checker import check
from tests.history.history import History, Outcome
from tests.simulation import convergence, mixes
from tests.simulation.client import Client
from tests.simulation.events import Clock, Violation
from tests.simulation.losses import Losses
from tests.simulation.nemesis import Nemesis
from tests.simulation.network import Network
from tests.simulation.node import Node
from tests.simulation.shape import Shape
from tests.simulation.store import Store
from tests.simulation.watcher import Watcher
from tests.simulation.workloads import Reading

_FAULT_SECONDS = 6.0
_ADMIN_SECONDS = 3.0
_LOOK_SECONDS = 0.1
_OPERATOR_SECONDS = 8.0  # What heals by itself has done so by then.


class World:
    patience_seconds = 45.0

    def __init__(self, seed, mix_name, trace=None):
        """`trace` is called with a line for all that happens."""
        self.random = random = Random(seed)
        self._mix = mixes.draw(mix_name, random)
        self.shape = dataclasses.replace(Shape.draw(random), **self._mix.shape)
        self.clock = Clock(trace)
        self.serial_numbers = itertools.count(1)
        self.coverage = Counter()
        self.history = History()
        self.handled = defaultdict(list)
        """The sends that each consumer or group has handled, in that order."""

        self.network = Network(self.clock, random, self.shape.latency_seconds)
        self.store = Store(self)
        self.watcher = Watcher(self)
        self.losses = Losses(self)
        self.nemesis = Nemesis(self, self._mix)
        self.nodes = {n: Node(self, n) for n in range(1, self.shape.nodes + 1)}
        self.coordinator_hosts = {node.coordinator_address: node for node in self.nodes.values()}
        self.workloads = []
        self.jobs = []
        self.faults_end_at = 0.0

    def run(self):
        """Raises `Violation`, or whatever the code under test raises."""
        self.start()
        self.workloads = [workload(self) for workload in self._mix.workloads]
        self.faults_end_at = self.clock.now + _FAULT_SECONDS
        self.nemesis.start()
        while self.clock.now < self.faults_end_at:
            self.clock.run(_LOOK_SECONDS)
        self.nemesis.heal()
        self.finish()
        self.judge()

    def start(self):
        """Bring up the nodes, and create the topics."""
        shape = self.shape
        self.clock.note("world", "%s", shape)
        for node in self.nodes.values():
            node.start()
        self.wait_for(lambda: convergence.unrecovered(self))
        self.admin = Client(self, "admin", _ADMIN_SECONDS)
        for topic in shape.topics:
            config = shape.topic_config(topic)
            created = self.administer(create_topic, topic, shape.partitions, shape.replicas, config)
            self.wait_for(self.admin.unfinished)
            created.result()

    def await_topic(self, internal_topic):
        """`Losses` knows of no harm to a partition from before it was made."""
        known = self.watcher.view.topic_ids
        self.wait_for(lambda: None if internal_topic in known else f"there is no {internal_topic}")

    def wait_for(self, *hindrances):
        """Run until none of these functions names anything to wait for."""
        deadline = self.clock.now + self.patience_seconds
        while hindrance := next(filter(None, (name() for name in hindrances)), None):
            if self.clock.now >= deadline:
                self.breach(f"no convergence in {self.patience_seconds:g} s: {hindrance}")
                return
            self.clock.run(_LOOK_SECONDS)

    def breach(self, text, partition=None, lacking=None):
        """An invariant is broken. If a replica that may lead lacks records, these say which."""
        raise Violation(text)

    def finish(self):
        """Once the faults have ended: wait for recovery, and read everything."""

        def unrecovered():
            if self.clock.now > self.faults_end_at + _OPERATOR_SECONDS:
                convergence.play_operator(self)
            return self.admin.unfinished() or convergence.unrecovered(self)

        self.wait_for(unrecovered)
        for workload in self.workloads:
            workload.finish()
        unfinished = [workload.unfinished for workload in self.workloads]
        self.wait_for(*unfinished)
        final = Reading(self, self.history.final, self.shape.streams)
        self.wait_for(
            final.unfinished, *unfinished, unrecovered, lambda: convergence.unsettled(self)
        )

    def administer(self, call, *arguments, **options):
        """Start a call of `Admin`, and return its task."""
        return self.admin.start(run_checks(call(self.admin.session, *arguments, **options)))

    def anomalies(self):
        """Those in what the clients saw."""
        self.history.retained_from = self.watcher.retained_from
        found = [anomaly for workload in self.workloads for anomaly in workload.anomalies()]
        return check(self.history) + found

    def judge(self):
        if anomalies := self.anomalies():
            raise Violation("\n".join(map(str, anomalies)))
        convergence.compare_replicas(self)
        for workload in self.workloads:
            workload.inspect()
        self.coverage["acknowledged records"] = self.history.count(Outcome.ACKNOWLEDGED)
        self.coverage["sends that failed"] = self.history.count(Outcome.FAILED)
        self.coverage["sends with an unknown outcome"] = self.history.count(Outcome.UNKNOWN)
        self.coverage["coordinator takeovers"] = self.watcher.view.coordinator_epoch - 1
        self.coverage["simulated seconds"] = round(self.clock.now)
        self.coverage["events"] = self.clock.events
