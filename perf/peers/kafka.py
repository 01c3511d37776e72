"""Apache Kafka in KRaft mode: one node, which is both broker and controller."""

import os
import signal
import time
from collections.abc import Callable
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
_DELETION_SECONDS = 5
_SAY_WHEN_STARTED = "-Dorg.slf4j.simpleLogger.log.kafka.server.KafkaRaftServer=info"


class Kafka(Broker):
    def __init__(self, folder: Path, cleanup: ExitStack) -> None:
        self.folder = folder
        self.servers, controller = (
            f"127.0.0.1:{cleanup.enter_context(reserved_port())}" for _ in range(2)
        )
        file = self._configure(controller)
        _format(file)
        command = [*java_program(*KAFKA_JVM, _SAY_WHEN_STARTED), "kafka.Kafka", str(file)]
        self._node = cleanup.enter_context(Program("Kafka", command, file.with_suffix(".log")))
        self._node.wait_for_log("Kafka Server started")
        self._connect()
        # The client has no `close`, and would go on dialling the port.
        cleanup.callback(delattr, self, "_admin")
        self._partitions: dict[str, range] = {}

    def freeze(self) -> None:
        """It then costs no CPU while others run, and stays warm."""
        os.kill(self._node.pid, signal.SIGSTOP)

    def thaw(self) -> None:
        os.kill(self._node.pid, signal.SIGCONT)
        # A node that was frozen for long closes its idle connections as it wakes.
        self._connect()

    def pids(self) -> dict[str, int]:
        return {self._node.name: self._node.pid}

    def create(self, topic: str, load: Settings) -> None:
        new = NewTopic(topic, load.partitions, 1, config=load.topic_config())
        self._admin.create_topics([new])[topic].result()
        self._partitions[topic] = range(load.partitions)
        self.stored(topic)

    def stored(self, topic: str) -> int:
        ends = {TopicPartition(topic, n): OffsetSpec.latest() for n in self._partitions[topic]}
        return sum(end.offset for end in self._ask_leaders(AdminClient.list_offsets, ends))

    def empty(self, topic: str) -> None:
        ends = [TopicPartition(topic, n, OFFSET_END) for n in self._partitions[topic]]
        self._ask_leaders(AdminClient.delete_records, ends)
        self._await_deletion(f"data/{topic}-*/*.log*", left=len(ends))

    def delete(self, topic: str) -> None:
        self._admin.delete_topics([topic])[topic].result()
        self._await_deletion(f"data/{topic}-*", left=0)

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

    def _configure(self, controller: str) -> Path:
        settings = KAFKA_BROKER | {
            "node.id": "1",
            "process.roles": "broker,controller",
            "listeners": f"PLAINTEXT://{self.servers},CONTROLLER://{controller}",
            "advertised.listeners": f"PLAINTEXT://{self.servers}",
            "controller.listener.names": "CONTROLLER",
            "controller.quorum.voters": f"1@{controller}",
            "log.dirs": str(self.folder / "data"),
        }
        file = self.folder / "kafka.properties"
        file.write_text("".join(f"{name}={value}\n" for name, value in settings.items()))
        return file


def _format(file: Path) -> None:
    tool = [*java_program("-XX:TieredStopAtLevel=1"), "kafka.tools.StorageTool", "format"]
    tool += ["--cluster-id", uuid4().hex[:21] + "A", "--config", str(file)]
    with Program("StorageTool", tool, file.with_suffix(".log")) as program:
        program.wait_for_success()
