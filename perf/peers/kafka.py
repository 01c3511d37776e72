"""Apache Kafka in KRaft mode, where each node is both broker and controller."""

import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from uuid import uuid4

from confluent_kafka import OFFSET_END, KafkaException, TopicPartition
from confluent_kafka.admin import AdminClient, NewTopic, OffsetSpec

from mq.bench import Settings
from mq.testing.ports import reserved_port
from perf.broker import Broker
from perf.peers.install import java_program
from perf.peers.tuning import KAFKA_BROKER, KAFKA_JVM
from perf.process import Program

_ANSWER_SECONDS = 3
_DELETION_SECONDS = 10
_SAY_WHEN_STARTED = "-Dorg.slf4j.simpleLogger.log.kafka.server.KafkaRaftServer=info"


class Kafka(Broker):
    def _start(self, cleanup: ExitStack) -> None:
        ids = range(1, self.spec.nodes + 1)
        brokers, controllers = (
            {n: f"127.0.0.1:{cleanup.enter_context(reserved_port())}" for n in ids} for _ in "bc"
        )
        files = {n: self._configure(n, brokers[n], controllers) for n in ids}
        self._format(files)
        java = java_program(*KAFKA_JVM, _SAY_WHEN_STARTED)
        began = time.monotonic()
        self._nodes = [
            cleanup.enter_context(
                Program(f"Kafka {n}", [*java, "kafka.Kafka", str(file)], file.with_suffix(".log"))
            )
            for n, file in files.items()
        ]
        for node in self._nodes:
            node.wait_for_log("Kafka Server started")
        self.ready_seconds = time.monotonic() - began
        self.servers = ",".join(brokers.values())
        self._connect()
        # The client has no `close`, and would go on dialling these ports.
        cleanup.callback(delattr, self, "_admin")
        self._partitions: dict[str, int] = {}

    def pids(self) -> dict[str, int]:
        return {node.name: node.pid for node in self._nodes}

    def create(self, topic: str, load: Settings) -> None:
        config = load.topic_config() | {"min.insync.replicas": str(min(2, self.spec.nodes))}
        # Kafka's segments have 1 MiB at least.
        config["segment.bytes"] = str(max(int(config["segment.bytes"]), 1 << 20))
        # Node 1 leads every topic, so that its code for leading is warm.
        replicas = [list(range(1, self.spec.nodes + 1))] * load.partitions
        new = NewTopic(topic, load.partitions, replica_assignment=replicas, config=config)
        # Nodes that were frozen for long close their idle connections as they wake.
        self._connect()
        self._admin.create_topics([new])[topic].result()
        self._partitions[topic] = load.partitions
        self.stored(topic)

    def stored(self, topic: str) -> int:
        ends = {
            TopicPartition(topic, n): OffsetSpec.latest() for n in range(self._partitions[topic])
        }
        return sum(end.offset for end in self._ask_leaders(AdminClient.list_offsets, ends))

    def empty(self, topic: str) -> None:
        ends = [TopicPartition(topic, n, OFFSET_END) for n in range(self._partitions[topic])]
        self._ask_leaders(AdminClient.delete_records, ends)
        self._await_deletion(f"node-*/{topic}-*/*.log*", left=len(ends) * self.spec.nodes)

    def delete(self, topic: str) -> None:
        self._admin.delete_topics([topic])[topic].result()
        self._await_deletion(f"node-*/{topic}-*", left=0)

    def _ask_leaders(self, call: Callable[..., Any], partitions: object) -> list[Any]:
        """Asked before a new topic's leader knows of it, a client can wait for a minute."""
        while True:
            try:
                answers = call(self._admin, partitions)
                return [answer.result(_ANSWER_SECONDS) for answer in answers.values()]
            except (KafkaException, TimeoutError):
                time.sleep(0.1)
                self._connect()

    def _connect(self) -> None:
        self._admin = AdminClient({"bootstrap.servers": self.servers, "log_level": 0})

    def _await_deletion(self, pattern: str, left: int) -> None:
        """It gives up in the end: a send that was in flight can keep one segment more."""
        deadline = time.monotonic() + _DELETION_SECONDS
        while len([*self.folder.glob(pattern)]) > left and time.monotonic() < deadline:
            time.sleep(0.1)

    def _configure(self, node: int, address: str, controllers: Mapping[int, str]) -> Path:
        settings = KAFKA_BROKER | {
            "node.id": str(node),
            "process.roles": "broker,controller",
            "listeners": f"PLAINTEXT://{address},CONTROLLER://{controllers[node]}",
            "advertised.listeners": f"PLAINTEXT://{address}",
            "controller.listener.names": "CONTROLLER",
            "controller.quorum.voters": ",".join(f"{n}@{at}" for n, at in controllers.items()),
            "log.dirs": str(self.folder / f"node-{node}"),
        }
        file = self.folder / f"kafka-{node}.properties"
        file.write_text("".join(f"{name}={value}\n" for name, value in settings.items()))
        return file

    def _format(self, files: Mapping[int, Path]) -> None:
        """This is not counted in the time to ready."""
        tool = [*java_program("-XX:TieredStopAtLevel=1"), "kafka.tools.StorageTool", "format"]
        tool += ["--cluster-id", uuid4().hex[:21] + "A", "--config"]
        with ExitStack() as cleanup:
            formats = [
                cleanup.enter_context(
                    Program("StorageTool", [*tool, str(f)], f.with_suffix(".log"))
                )
                for f in files.values()
            ]
            for each in formats:
                each.wait_for_success()
