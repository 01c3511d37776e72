"""Every setting of a peer that is not its default. The report lists them from here."""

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
    "replica.socket.receive.buffer.bytes": "-1",
    "replica.fetch.max.bytes": "4194304",
    # By default retention would not act within a run, and nothing would bound the disk.
    "log.initial.task.delay.ms": "0",
    "log.retention.check.interval.ms": "1000",
    "log.segment.delete.delay.ms": "100",
    # The nodes are frozen while other systems run, and must not take each other for dead.
    "broker.session.timeout.ms": "7200000",
    # For the consumers' groups: one node cannot hold three replicas, and nobody else will join.
    "offsets.topic.replication.factor": "1",
    "offsets.topic.num.partitions": "1",
    "group.initial.rebalance.delay.ms": "0",
}

KAFKA_DURABILITY = {"acks": "all", "enable.idempotence": "true"}
JAVA_PRODUCER = KAFKA_DURABILITY | {
    "buffer.memory": "67108864",
    "send.buffer.bytes": "-1",
}
JAVA_INGEST = JAVA_PRODUCER | {"batch.size": "1000000", "linger.ms": "5"}
JAVA_TIMED = JAVA_PRODUCER | {
    "batch.size": "524288",
    "linger.ms": "1",
    "receive.buffer.bytes": "-1",
    "max.poll.records": "10000",
    "max.partition.fetch.bytes": "4194304",
}
JAVA_BACKLOG = {
    # The tool sets these two properties from its flags.
    "--fetch-size": "4194304",
    "--socket-buffer-size": "-1",
    "max.poll.records": "10000",
}
JAVA_WAITING = KAFKA_DURABILITY | {"linger.ms": "0"}

CONFLUENT_INGEST = KAFKA_DURABILITY | {
    "batch.size": "1000000",
    "linger.ms": "50",
    "queue.buffering.max.kbytes": "65536",
    "socket.nagle.disable": "true",
}
CONFLUENT_KEYED = CONFLUENT_INGEST | {"linger.ms": "100", "partitioner": "murmur2_random"}
CONFLUENT_BACKLOG = {
    "max.partition.fetch.bytes": "4194304",
    # By default it stops fetching for a second whenever its queue is full.
    "fetch.queue.backoff.ms": "5",
}

JNATS = {"unacknowledged": "4096", "buffer.bytes": "1048576"}

KAFKA_DESCRIPTION = {
    "Kafka's brokers": " ".join(map("=".join, KAFKA_BROKER.items())),
    "Their JVM": " ".join(KAFKA_JVM),
    "The clients' JVM": " ".join(CLIENT_JVM),
}
