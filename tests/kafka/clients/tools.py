"""Kafka's command-line tools, each started by the class that its shell script names."""

import json
import re
import time
from collections import Counter

import mq
from tests.history.checker import check
from tests.history.history import History, tag
from tests.kafka.clients.kills import ride_out_kills
from tests.kafka.clients.programs import PARTITIONS, java

_CLASSES = {
    "topics": "org.apache.kafka.tools.TopicCommand",
    "configs": "org.apache.kafka.tools.ConfigCommand",
    "console-producer": "org.apache.kafka.tools.ConsoleProducer",
    "console-consumer": "org.apache.kafka.tools.consumer.ConsoleConsumer",
    "consumer-groups": "org.apache.kafka.tools.consumer.group.ConsumerGroupCommand",
    "get-offsets": "org.apache.kafka.tools.GetOffsetShell",
    "delete-records": "org.apache.kafka.tools.DeleteRecordsCommand",
    "verifiable-producer": "org.apache.kafka.tools.VerifiableProducer",
    "verifiable-consumer": "org.apache.kafka.tools.VerifiableConsumer",
}


def topics(bed):
    """kafka-topics creates, lists, describes, grows and deletes a topic."""
    _run(bed, "topics", "--create --topic made --partitions 2 --config retention.ms=3600000")
    assert "made" in _run(bed, "topics", "--list").split()
    _run(bed, "topics", "--alter --topic made --partitions 4")
    said = _run(bed, "topics", "--describe --topic made")
    _expect(r"PartitionCount: 4\s+ReplicationFactor: 3\s+Configs:.*retention.ms=3600000", said)
    for number, partition in enumerate(bed.admin.describe_topic("made").partitions):
        _expect(rf"Partition: {number}\s+Leader: {partition.leader}\s", said)
    _run(bed, "topics", "--delete --topic made")
    assert "made" not in bed.admin.list_topics()


def configs(bed):
    """kafka-configs sets, shows and removes a topic's settings."""
    entity = f"--entity-type topics --entity-name {bed.topic('tuned')}"
    _run(bed, "configs", f"{entity} --alter --add-config cleanup.policy=compact,retention.ms=60000")
    _run(bed, "configs", f"{entity} --alter --delete-config retention.ms")
    said = _run(bed, "configs", f"{entity} --describe")
    _expect("cleanup.policy=compact", said)
    assert "retention.ms" not in said, said
    assert bed.admin.describe_topic("tuned").config["cleanup.policy"] == "compact"


def console(bed):
    """What kafka-console-producer writes, kafka-console-consumer and the SDK read."""
    lines = [f"line {number}" for number in range(100)]
    _run(bed, "console-producer", f"--topic {bed.topic('typed')}", lines)
    said = _run(bed, "console-consumer", "--topic typed --from-beginning --max-messages 100")
    assert sorted(said.splitlines()) == sorted(lines)
    assert sorted(record.value.decode() for record in bed.records("typed")) == sorted(lines)


def groups(bed):
    """kafka-consumer-groups lists, describes, resets and deletes a group."""
    _fill(bed, "orders")
    reading = "--topic orders --group billing --from-beginning --max-messages"
    member = bed.start("member", _command(bed, "console-consumer", f"{reading} 11"))
    bed.until("the member has read all", lambda: len(member.lines) == 10)
    bed.until("it has committed", lambda: bed.lag("billing") == [0] * PARTITIONS)
    assert "billing" in _run(bed, "consumer-groups", "--list").split()
    said = _run(bed, "consumer-groups", "--describe --group billing")
    _expect(r"billing\s+orders\s+0\s+10\s+10\s+0\s+\S+\s+/?127.0.0.1\s+console-consumer", said)
    _expect(
        r"range\s+Stable\s+1", _run(bed, "consumer-groups", "--describe --group billing --state")
    )
    member.terminate()

    reset = "--reset-offsets --group billing --topic orders:0 --to-offset 4 --execute"
    _run(bed, "consumer-groups", reset)
    said = _run(bed, "consumer-groups", "--describe --group billing")
    _expect(r"billing\s+orders\s+0\s+4\s+10\s+6\s", said)
    assert _run(bed, "console-consumer", f"{reading} 1") == "4"
    _expect("successful", _run(bed, "consumer-groups", "--delete --group billing"))
    assert "billing" not in bed.admin.list_groups()


def offsets(bed):
    """kafka-get-offsets finds the ends and a time, and kafka-delete-records moves the start."""
    first_ms = _fill(bed, "orders")

    def offset_at(when):
        return _run(bed, "get-offsets", f"--topic-partitions orders:0 --time {when}")

    assert offset_at("latest") == "orders:0:10"
    assert offset_at(first_ms + 7) == "orders:0:7"
    file = bed.folder / "delete.json"
    places = [{"topic": "orders", "partition": 0, "offset": 3}]
    file.write_text(json.dumps({"version": 1, "partitions": places}))
    _expect(r"low_watermark: 3", _run(bed, "delete-records", f"--offset-json-file {file}"))
    assert offset_at("earliest") == "orders:0:3"
    assert [record.offset for record in bed.records("orders")] == list(range(3, 10))


def verifiable(bed):
    """kafka-verifiable-producer and -consumer ride out two kills."""
    ride_out_kills(bed, [_Verifiable(bed)])


class _Verifiable:
    """The producer sets retries=0, so a kill fails some of its sends. The others must be kept."""

    name = "verifiable"

    def __init__(self, bed):
        self._bed, topic = bed, bed.topic(self.name)
        sending = _command(bed, "verifiable-producer", f"--topic {topic} --throughput 50")
        reading = _command(bed, "verifiable-consumer", f"--topic {topic} --group-id g --verbose")
        self._producer, self._member = bed.start("producer", sending), bed.start("member", reading)

    def progress(self):
        counts = [
            Counter(e["partition"] for e in es) for es in (self._acknowledged(), self._read())
        ]
        return [each[partition] for each in counts for partition in range(PARTITIONS)]

    def stop_sending(self):
        self._producer.terminate()

    def judge(self):
        bed, history = self._bed, History()
        (totals,) = bed.until("the producer ends", lambda: _events(self._producer, "tool_data"))
        sends, reads = history.add_producer(), history.add_consumer("the member")
        for _ in range(totals["sent"]):
            sends.invoke()
        for event in self._acknowledged():
            sends.acknowledge(int(event["value"]), event["partition"], event["offset"])
        final = bed.records(self.name)
        for record in final:
            history.final.read(record.partition, record.offset, tag(int(record.value)))
        values = {record.value.decode() for record in final}
        bed.until("the member has it all", lambda: values <= {e["value"] for e in self._read()})
        for event in _events(self._member, "record_data", "partitions_assigned"):
            if event["name"] == "record_data":
                reads.read(event["partition"], event["offset"], tag(int(event["value"])))
            for assigned in event.get("partitions", ()):
                reads.seek(assigned["partition"], None)
        found = list(map(str, check(history)))
        assert not found, found

    def _acknowledged(self):
        return _events(self._producer, "producer_send_success")

    def _read(self):
        return _events(self._member, "record_data")


def _events(client, *names):
    return [event for event in map(json.loads, client.lines) if event["name"] in names]


def _fill(bed, topic):
    """Put ten records a millisecond apart in partition 0, and return the time of the first."""
    first_ms = time.time_ns() // 1_000_000
    with mq.Producer(bed.cluster.servers) as producer:
        bed.topic(topic)
        for number in range(10):
            producer.send(topic, str(number), partition=0, timestamp=first_ms + number)
    return first_ms


def _command(bed, tool, arguments):
    return java(_CLASSES[tool], "--bootstrap-server", bed.servers, *arguments.split())


def _run(bed, tool, arguments, lines=()):
    return "\n".join(bed.run(tool, _command(bed, tool, arguments), lines))


def _expect(pattern, said):
    assert re.search(pattern, said), f"{pattern!r} is not in {said!r}"
