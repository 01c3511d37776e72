"""mq as a broker for Kafka's clients."""

from contextlib import ExitStack

from confluent_kafka import OFFSET_END, TopicPartition
from confluent_kafka.admin import AdminClient

from perf.mq_runs import Mq


class Listener(Mq):
    def _start(self, cleanup: ExitStack) -> None:
        super()._start(cleanup)
        self.servers = self.cluster.kafka_servers

    def empty(self, topic: str) -> None:
        partitions = range(len(self._admin.describe_topic(topic).partitions))
        admin = AdminClient({"bootstrap.servers": self.servers})
        ends = [TopicPartition(topic, number, OFFSET_END) for number in partitions]
        for answer in admin.delete_records(ends).values():
            answer.result()
