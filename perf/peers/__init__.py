"""What mq is compared with, each started on loopback: Kafka, NATS and a bare pipeline."""
