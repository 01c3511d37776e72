"""The settings of Kafka and its clients that are not their defaults. The report lists them."""

KAFKA_JVM = (
    # The heap of kafka-server-start.sh, and the collector's flags from Kafka's operations guide.
    "-Xms1g",
    "-Xmx1g",
    "-XX:MetaspaceSize=96m",
    "-XX:+UseG1GC",
    "-XX:MaxGCPauseMillis=20",
    "-XX:InitiatingHeapOccupancyPercent=35",
    "-XX:G1HeapRegionSize=16M",
    "-XX:MinMetaspaceFreeRatio=50",
    "-XX:MaxMetaspaceFreeRatio=80",
    "-XX:+ExplicitGCInvokesConcurrent",
)
CLIENT_JVM = (
    "-Xms1g",
    "-Xmx1g",
    "-XX:+UseG1GC",
    "-XX:MaxGCPauseMillis=20",
    "-XX:G1HeapRegionSize=16M",
)

KAFKA_BROKER = {
    # With -1 the kernel sizes the buffers, as it does for mq. The defaults are 100 KiB or less.
    "socket.send.buffer.bytes": "-1",
    "socket.receive.buffer.bytes": "-1",
    # By default retention would not act within a run, and nothing would bound the disk.
    "log.initial.task.delay.ms": "0",
    "log.retention.check.interval.ms": "1000",
    "log.segment.delete.delay.ms": "100",
    # The node is frozen while mq runs, and must not take itself for dead.
    "broker.session.timeout.ms": "7200000",
}

_DURABILITY = {"acks": "all", "enable.idempotence": "true"}
JAVA_INGEST = _DURABILITY | {
    "buffer.memory": "67108864",
    "send.buffer.bytes": "-1",
    "batch.size": "1000000",
    "linger.ms": "5",
}
JAVA_BACKLOG = {
    "max.partition.fetch.bytes": "4194304",
    "receive.buffer.bytes": "-1",
    "max.poll.records": "10000",
}

CONFLUENT_INGEST = _DURABILITY | {
    "batch.size": "1000000",
    "linger.ms": "50",
    "queue.buffering.max.kbytes": "65536",
    "socket.nagle.disable": "true",
}
CONFLUENT_KEYED = CONFLUENT_INGEST | {"linger.ms": "100", "partitioner": "murmur2_random"}
CONFLUENT_ONE_BY_ONE = _DURABILITY | {"linger.ms": "0", "socket.nagle.disable": "true"}

KAFKA_DESCRIPTION = {
    "Kafka's broker": " ".join(map("=".join, KAFKA_BROKER.items())),
    "Its JVM": " ".join(KAFKA_JVM),
    "The clients' JVM": " ".join(CLIENT_JVM),
}
