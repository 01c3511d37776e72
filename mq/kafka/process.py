"""The listener's process: connections on one side, and the node's other processes on the other."""

import socket

from mq.kafka.apis import ApiTable, table
from mq.kafka.broker import Broker
from mq.kafka.connections.listener import KafkaListener
from mq.kafka.connections.stream import PlainStream
from mq.kafka.connections.tls import TlsAcceptor
from mq.kafka.limits import Limits
from mq.process.child import SupervisorLink
from mq.process.supervision import STATUS_INTERVAL, KafkaReport, KafkaSpec, Update
from mq.protocol.stats import KafkaCounts
from mq.transport.loop import Loop
from mq.transport.turn_timer import turn_times

_REPORT_SECONDS = 2.0
"""The times of its turns always change, so they alone are no reason to report sooner."""


class KafkaProcess:
    def __init__(self, spec: KafkaSpec) -> None:
        loop = self._loop = Loop()
        broker = self._broker = Broker(spec, loop)
        assert spec.tls or not broker.authorizer.secured, "A secured node's configuration has TLS."
        limits = Limits.of_this_process()
        self._listener = KafkaListener(
            loop,
            socket.socket(fileno=spec.listener_fd),
            ApiTable(table(broker)).find,
            TlsAcceptor(loop, spec.tls, broker.authorizer, limits).open
            if spec.tls
            else PlainStream,
            limits,
        )
        self._supervisor = SupervisorLink(loop, spec, self._update)
        self._reported: KafkaCounts | None = None
        self._report_at = loop.now
        self._report()
        loop.every(STATUS_INTERVAL, self._report)

    def run(self) -> None:
        while self._supervisor.running:
            self._loop.turn()
        self._broker.shards.drain()
        self._listener.close()

    def _report(self) -> None:
        listener, refusals = self._listener, dict(self._broker.refusals)
        counts = KafkaCounts(len(listener.connections), refusals, listener.is_crowded)
        if counts != self._reported or self._loop.now >= self._report_at:
            self._reported, self._report_at = counts, self._loop.now + _REPORT_SECONDS
            self._supervisor.send(KafkaReport(counts, turn_times()))

    def _update(self, update: Update) -> None:
        self._broker.apply(update.change)
        self._listener.open()
        self._supervisor.settled(update.change.revision)
